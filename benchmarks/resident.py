"""This process's resident memory, as Linux reports it."""

import re
from collections.abc import Callable
from pathlib import Path

STATUS = Path("/proc/self/status")


def _read(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", STATUS.read_text())[1])


def resident_bytes() -> int:
    return _read("VmRSS")


def peak_bytes(action: Callable[[], object]) -> int:
    """Return the most memory that is resident at any moment of `action`."""
    Path("/proc/self/clear_refs").write_text("5")
    action()
    return _read("VmHWM")
