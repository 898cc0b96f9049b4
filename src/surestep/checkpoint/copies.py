"""Notice writes into a state dict whose tensors are copies.

torch's state dict shares its tensors with the optimizer, so a program may load a checkpoint by
filling them, as `torch.distributed.checkpoint.load` does. With copies it would train on without it.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from surestep._torch_private import version
from surestep.sharding import shards
from surestep.state.layout import has_address

_SAMPLES = 256


class _Watch:
    """Holds aliases, so that the copy can still be looked at just as its owner lets go of it."""

    def __init__(self, copy: Tensor) -> None:
        self._aliases = shards.local(copy).detach(), copy.detach()
        self._versions = list(map(version, self._aliases))
        # A write through `.data`, NumPy or a collective has no version. It changes these values.
        self._sample = self._take_sample() if self._aliases[0].is_cpu else None

    def _take_sample(self) -> bytes:
        part = self._aliases[0]
        count = min(part.numel(), _SAMPLES)
        spread = part.as_strided((count,), (part.numel() // max(count, 1),))
        dense = spread.clone(memory_format=torch.contiguous_format)
        return dense.view(torch.uint8).numpy().tobytes()

    def was_written(self) -> bool:
        sample, self._sample = self._sample, None
        is_edited = list(map(version, self._aliases)) != self._versions
        return is_edited or (sample is not None and sample != self._take_sample())


class Copies:
    """The copies that one optimizer has handed out. It keeps none of them alive."""

    def __init__(self) -> None:
        self._watches: dict[_Watch, weakref.finalize[..., Tensor]] = {}
        self._was_written = False

    def watch(self, copies: Iterable[object]) -> None:
        for copy in copies:
            part = shards.local(copy) if isinstance(copy, Tensor) else None
            if part is not None and has_address(part) and part.layout == torch.strided:
                assert isinstance(copy, Tensor)
                watch = _Watch(copy)
                self._watches[watch] = weakref.finalize(copy, self._look_last, watch)
                self._watches[watch].atexit = False

    def _look_last(self, watch: _Watch) -> None:
        self._watches.pop(watch, None)
        self._was_written |= watch.was_written()

    def require_unwritten(self) -> None:
        if any(watch.was_written() for watch in list(self._watches)):
            self._was_written = True
        if self._was_written:
            raise RuntimeError(
                "A tensor from optimizer.state_dict() has been written to, as by "
                "torch.distributed.checkpoint.load. With this optimizer's formats those tensors "
                "are copies, so its state has not changed. Pass that dict to "
                "optimizer.load_state_dict(). To keep the present state instead, call "
                "optimizer.load_state_dict(optimizer.state_dict())."
            )

    def forget(self) -> None:
        while self._watches:
            self._watches.popitem()[1].detach()
        self._was_written = False
