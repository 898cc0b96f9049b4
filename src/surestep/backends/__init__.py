"""The backends, and the choice among them. llvmlite and Triton are imported on first use."""

import importlib
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from surestep.backends import devices, self_check
from surestep.backends.contract import Kernel, UnavailableError, Variant
from surestep.backends.lock import COMPILING

if TYPE_CHECKING:
    from surestep.backends.llvm.snapshot import Snapshot

NAMES = ("auto", "llvm", "triton", "portable")
_FASTEST = {"cpu": "llvm", "cuda": "triton"}
_PACKAGES = {"llvm": "llvmlite", "triton": "triton"}


class Choice(NamedTuple):
    name: str
    kernel: Kernel | None = None
    """None for the portable backend, which works on tensors and not on addresses."""
    reason: str | None = None
    """Why `auto` fell back, if it did."""


@cache
def choose(requested: str, variant: Variant, device: torch.device, addressable: bool) -> Choice:
    """Return the backend for a kind of tensor, with its kernel compiled and checked.

    Raises UnavailableError if a backend was asked for by name and cannot serve, or if none can.
    """
    with COMPILING:
        choice = _choose(requested, variant, device, addressable)
        if choice.kernel is None and device.type not in ("cpu", "meta"):
            self_check.require_portable(variant, device)
    return choice


def _choose(requested: str, variant: Variant, device: torch.device, addressable: bool) -> Choice:
    if requested == "portable":
        return Choice("portable")
    name = _FASTEST.get(device.type) if requested == "auto" else requested
    try:
        if name is None:
            raise UnavailableError(f"there is no fused kernel for {device.type} tensors")
        if not addressable:
            raise UnavailableError("a tensor subclass hides the memory of the weight or gradient")
        return Choice(name, _load(name, variant, device))
    except UnavailableError as error:
        # The result is cached for good, so a passing lack of memory must raise, not fall back.
        if shortage := devices.shortage(error):
            raise shortage from None
        if requested == "auto":
            return Choice("portable", reason=str(error))
        raise UnavailableError(
            f"backend='{name}' cannot be used: {error}. backend='auto' picks one that can."
        ) from error


def snapshot(members: int, roles: int) -> "Snapshot | None":
    """Return a quicker check of a batch's tensors, where torch and llvmlite allow one."""
    return make(members, roles) if (make := _snapshot_maker()) else None


@cache
def _snapshot_maker() -> "Callable[[int, int], Snapshot] | None":
    try:
        with COMPILING:
            from surestep.backends.llvm.snapshot import Snapshot, scanner

            return partial(Snapshot, scan) if (scan := scanner()) else None
    except Exception:  # A GPU's kernels work without llvmlite, and the doctor reports it.
        return None


def how_to_install(package: str) -> str:
    """Return advice that can be followed on this platform."""
    if package != "triton":
        return f"`pip install {package}` should mend that"
    if sys.platform == "darwin":
        return "there is no Triton for macOS"
    if sys.platform == "win32":
        return "run `pip install triton-windows`, in the version that its page gives for your torch"
    if torch.version.hip:
        return "install torch again from its ROCm index, with its dependencies, which bring Triton"
    return "`pip install triton` should mend that"


def _load(folder: str, variant: Variant, device: torch.device) -> Kernel:
    try:
        module = importlib.import_module(f"surestep.backends.{folder}.kernel")
    except Exception as error:
        package = _PACKAGES[folder]
        raise UnavailableError(
            f"{package} could not be imported ({error}); {how_to_install(package)}"
        ) from error
    try:
        kernel: Kernel = module.load(variant, device)
    except UnavailableError:
        raise
    except Exception as error:
        raise UnavailableError(f"the {folder} kernel failed to compile ({error!r})") from error
    return kernel
