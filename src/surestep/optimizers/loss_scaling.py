"""Tell whether the running backward pass started from a loss that a GradScaler has scaled.

A scaler is tied to no optimizer and leaves no mark on a gradient. So while `step_in_backward` is
on, `GradScaler.scale` is wrapped to put a hook on what it returns.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import after_backward, hidden_from_dynamo

_passes: "weakref.WeakSet[_ScaledPass]" = weakref.WeakSet()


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


def is_in_scaled_pass() -> bool:
    return len(_passes) > 0


def start_watching() -> None:
    original = torch.amp.GradScaler.scale

    @functools.wraps(original)
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            _mark(scaled)
        return scaled

    if not hasattr(original, "surestep_wraps"):
        scale.surestep_wraps = original  # type: ignore[attr-defined]
        torch.amp.GradScaler.scale = scale  # type: ignore[method-assign]


def stop_watching() -> None:
    scale = torch.amp.GradScaler.scale
    # Another library may have wrapped it since, and copied its attributes.
    if getattr(scale, "surestep_wraps", scale) is getattr(scale, "__wrapped__", None):
        torch.amp.GradScaler.scale = scale.surestep_wraps  # type: ignore[method-assign,attr-defined]
