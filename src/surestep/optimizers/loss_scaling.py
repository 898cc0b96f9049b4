"""Tell whether the running backward pass started from a loss that a GradScaler has scaled.

A scaler is tied to no optimizer and leaves no mark on a gradient. So while `step_in_backward` is
on, `scale` of GradScaler and its subclasses is wrapped
to put a hook on what it returns.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import after_backward, hidden_from_dynamo

_passes: "weakref.WeakSet[_ScaledPass]" = weakref.WeakSet()
_wrappers: dict[Any, Any] = {}


class _ScaledPass:
    """Only the backward pass holds this, so it goes even if that pass fails."""

    def __call__(self) -> None:
        _passes.discard(self)


def _note_scaled_pass(gradient: Tensor) -> None:
    _passes.add(token := _ScaledPass())
    after_backward(token)


@hidden_from_dynamo
def _mark(scaled: object) -> None:
    if isinstance(scaled, list | tuple):
        for each in scaled:
            _mark(each)
    elif isinstance(scaled, Tensor) and scaled.requires_grad:
        scaled.register_hook(_note_scaled_pass)
    elif isinstance(scaled, Tensor) and torch.is_grad_enabled():
        # It may be passed to backward() as the gradient, so any pass in its lifetime counts.
        _passes.add(vars(scaled).setdefault("_scaled_pass", _ScaledPass()))


def is_in_scaled_pass() -> bool:
    return len(_passes) > 0


def _watched(original: Any) -> Any:
    @functools.wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            _mark(scaled)
        return scaled

    return scale


def start_watching() -> None:
    kinds: list[Any] = [torch.amp.GradScaler]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
        if "scale" in vars(kind) and kind not in _wrappers:
            _wrappers[kind] = kind.scale = _watched(kind.scale)


def stop_watching() -> None:
    # If another library has wrapped the method since, leave its wrapper in place.
    for kind in [kind for kind, wrapper in _wrappers.items() if kind.scale is wrapper]:
        kind.scale = _wrappers.pop(kind).__wrapped__
