"""What the optimizers must know of `step_in_backward`, and what cannot be combined with it."""

import warnings
import weakref
from typing import Any, Protocol

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surestep._torch_private import is_called_by_deepspeed, is_fsdp1_shard

CLIPPING = (
    "max_grad_norm and step_in_backward cannot be combined: the global norm is known only after "
    "the last gradient, when the weights have been updated. Use one or the other."
)


class Listener(Protocol):
    """The hooks of `step_in_backward`, as optimizers see them."""

    hooked: dict[Tensor, RemovableHandle]

    def remove(self) -> None: ...

    def finish_step(self, params: list[Tensor], *read: Any) -> list[Any]: ...

    def after_zero_grad(self) -> None: ...

    def abandon_step(self) -> None: ...

    def release_signals(self) -> None: ...


ACTIVE: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def hooks_on(params: list[Tensor]) -> list[Listener]:
    return [hooks for hooks in list(ACTIVE) if not hooks.hooked.keys().isdisjoint(params)]


def take_over(params: list[Tensor]) -> None:
    """Stop an earlier optimizer, which a scheduler may keep alive, from taking these gradients."""
    for hooks in hooks_on(params):
        hooks.remove()
        warnings.warn(
            "Another optimizer was given parameters for which step_in_backward was on, so that "
            "mode is now off. Call step_in_backward on the optimizer that you train with.",
            stacklevel=2,
        )


def refuse_flat_buffers(params: list[Tensor]) -> None:
    """Raise under a wrapper whose gradients reach the optimizer without passing its hooks."""
    wrapper = "FSDP1" if any(map(is_fsdp1_shard, params)) else None
    if wrapper := "DeepSpeed" if is_called_by_deepspeed() else wrapper:
        raise ValueError(
            f"step_in_backward cannot be used under {wrapper}, which reduces gradients across "
            "ranks only after the weights would have been updated. Use FSDP2 (fully_shard), or "
            "take ordinary steps."
        )
