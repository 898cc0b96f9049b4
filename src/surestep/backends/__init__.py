"""The backends, and the choice among them. Numba and Triton are imported on first use."""

import importlib
from functools import cache
from typing import NamedTuple

import torch

from surestep.backends.contract import Kernel, UnavailableError, Variant

NAMES = ("auto", "numba", "triton", "portable")
_FASTEST = {"cpu": "numba", "cuda": "triton"}


class Choice(NamedTuple):
    name: str
    kernel: Kernel | None = None
    """None for the portable backend, which works on tensors and not on addresses."""
    reason: str | None = None
    """Why `auto` fell back, if it did."""


@cache
def choose(requested: str, variant: Variant, device: torch.device, addressable: bool) -> Choice:
    """Return the backend for a kind of tensor, with its kernel compiled.

    Raises UnavailableError if a backend was asked for by name and cannot serve.
    """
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
        if requested == "auto":
            return Choice("portable", reason=str(error))
        raise UnavailableError(
            f"backend='{name}' cannot be used: {error}. backend='auto' picks one that can."
        ) from error


def _load(name: str, variant: Variant, device: torch.device) -> Kernel:
    try:
        module = importlib.import_module(f"surestep.backends.{name}.kernel")
    except Exception as error:
        raise UnavailableError(
            f"{name} could not be imported ({error}); `pip install {name}` should mend that"
        ) from error
    try:
        kernel: Kernel = module.load(variant, device)
    except UnavailableError:
        raise
    except Exception as error:
        raise UnavailableError(f"the {name} kernel failed to compile ({error!r})") from error
    return kernel
