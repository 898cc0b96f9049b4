"""Learn what a device has computed, without waiting for it."""

from collections import deque
from typing import Any

from torch import Tensor

from surestep.backends import devices


class Poll:
    """Flags go in as tensors and come out as bools, in order: from a GPU, a few calls later."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Tensor, Any]] = deque()

    def exchange(self, *flags: Tensor) -> list[bool]:
        """Send these flags on their way, and return all that have arrived."""
        if devices.is_capturing():  # Replays run no Python, and a capture allows no query.
            return []
        self._pending += map(devices.send_to_host, flags)
        arrived = []
        while self._pending and ((event := self._pending[0][1]) is None or event.query()):
            arrived.append(bool(self._pending.popleft()[0]))
        return arrived
