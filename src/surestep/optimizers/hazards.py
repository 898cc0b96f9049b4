"""Detect what would make stepping in the backward pass train wrongly.

DDP and trainers leave no mark on a parameter or on an optimizer, so the garbage
collector is asked for their instances. That takes a moment, and is done only at the start.
"""

import contextlib
import gc
import sys
import warnings
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surestep._torch_private import is_fsdp1_shard
from surestep.optimizers import loss_scaling

CLIPPING = (
    "max_grad_norm and step_in_backward cannot be combined: the global norm is known only after "
    "the last gradient, when the weights have been updated. Use one or the other."
)

_LIGHTNING = ("training", "gradient_clip_val", "lightning_module")
_TRAINERS = {
    "transformers.trainer": ("is_in_train", "args.max_grad_norm", "model"),
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
}
"""For each module's Trainer: whether it is training, its limit for clipping, and its model."""


class Hooks(Protocol):
    """The handle of `step_in_backward`, as optimizers see it."""

    _hooks: dict[Tensor, RemovableHandle]

    def remove(self) -> None: ...

    def _finish_step(self, params: list[Tensor], values: np.ndarray) -> None: ...

    def _abandon_step(self) -> None: ...

    def _release_signals(self) -> None: ...


ACTIVE: "weakref.WeakSet[Hooks]" = weakref.WeakSet()


def activate(hooks: Hooks) -> None:
    ACTIVE.add(hooks)
    loss_scaling.start_watching()


def deactivate(hooks: Hooks) -> None:
    ACTIVE.discard(hooks)
    if not ACTIVE:
        loss_scaling.stop_watching()


def hooks_on(params: list[Tensor]) -> list[Hooks]:
    return [hooks for hooks in list(ACTIVE) if not hooks._hooks.keys().isdisjoint(params)]


def take_over(params: list[Tensor]) -> None:
    """Stop an earlier optimizer, which a scheduler may keep alive, from taking these gradients."""
    for hooks in hooks_on(params):
        hooks.remove()
        warnings.warn(
            "Another optimizer was given parameters for which step_in_backward was on, so that "
            "mode is now off. Call step_in_backward on the optimizer that you train with.",
            stacklevel=2,
        )


def _persists(finding: Callable[[], bool]) -> bool:
    """Say whether something is found, and was not only waiting to be collected."""
    if not finding():
        return False
    gc.collect()
    return finding()


def _instances(kind: type) -> list[Any]:
    kinds = [kind]
    for each in kinds:
        kinds.extend(each.__subclasses__())
    return [thing for thing in gc.get_referrers(*kinds) if type(thing) in kinds]


def _holds(module: object, params: list[Tensor]) -> bool:
    return isinstance(module, torch.nn.Module) and not set(params).isdisjoint(module.parameters())


def _is_under_ddp(params: list[Tensor]) -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    wrappers = _instances(torch.nn.parallel.DistributedDataParallel)
    # A wrapper whose construction failed has no module.
    return any(_holds(getattr(wrapper, "module", None), params) for wrapper in wrappers)


def refuse_late_reduction(params: list[Tensor]) -> None:
    wrapper = "FSDP1" if any(map(is_fsdp1_shard, params)) else None
    if _persists(lambda: _is_under_ddp(params)):
        wrapper = "DistributedDataParallel"
    if wrapper:
        raise ValueError(
            f"step_in_backward cannot be used under {wrapper}, which reduces gradients across "
            "ranks only after the weights would have been updated. Use FSDP2 (fully_shard), or "
            "take ordinary steps."
        )


def _refuse_a_trainers_clipping(params: list[Tensor]) -> None:
    for name, (is_running, limit, model) in _TRAINERS.items():
        for trainer in _instances(sys.modules[name].Trainer) if name in sys.modules else ():
            with contextlib.suppress(AttributeError):  # Its construction failed.
                active, value, module = attrgetter(is_running, limit, model)(trainer)
                if active and (value or 0) > 0 and _holds(module, params):
                    raise ValueError(
                        "step_in_backward cannot be used with a trainer that clips, which would "
                        f"find no gradients. Set {limit.removeprefix('args.')}=0, or take ordinary "
                        "steps."
                    )


def check_first_pass(params: list[Tensor]) -> None:
    """Check what has been set up between `step_in_backward` and the first backward pass."""
    refuse_late_reduction(params)
    _refuse_a_trainers_clipping(params)


def refuse_scaled_pass() -> None:
    if loss_scaling.is_in_scaled_pass():
        raise ValueError(
            "step_in_backward cannot be used with a GradScaler: the weights would be updated "
            "with scaled gradients, and an overflow could not skip the step. Train in bf16, which "
            "needs no scaler, or take ordinary steps. If this loss is another optimizer's, run its "
            "backward pass under `with handle.pause():`."
        )
