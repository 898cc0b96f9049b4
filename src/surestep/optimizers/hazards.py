"""Detect what would make stepping in the backward pass train wrongly.

DDP and GradScaler leave no mark on a parameter or on an optimizer, so the garbage collector is
asked for their instances. That takes a moment, and is done only at the start.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import has_scaled, is_fsdp1_shard

CLIPPING = (
    "max_grad_norm and step_in_backward cannot be combined: the global norm is known only after "
    "the last gradient, when the weights have been updated. Use one or the other."
)


def _instances(kind: type) -> list[Any]:
    kinds = [kind]
    for each in kinds:
        kinds.extend(each.__subclasses__())
    return [thing for thing in gc.get_referrers(*kinds) if type(thing) in kinds]


def _is_under_ddp(params: list[Tensor]) -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    wrappers = _instances(torch.nn.parallel.DistributedDataParallel)
    # A wrapper whose construction failed has no module.
    modules = [wrapper.module for wrapper in wrappers if hasattr(wrapper, "module")]
    return not set(map(id, params)).isdisjoint(id(p) for m in modules for p in m.parameters())


def refuse_late_reduction(params: list[Tensor]) -> None:
    wrapper = "FSDP1" if any(map(is_fsdp1_shard, params)) else None
    # The second look is for a wrapper that was only waiting to be collected.
    if _is_under_ddp(params) and (gc.collect(), _is_under_ddp(params))[1]:
        wrapper = "DistributedDataParallel"
    if wrapper:
        raise ValueError(
            f"step_in_backward cannot be used under {wrapper}, which reduces gradients across "
            "ranks only after the weights would have been updated. Use FSDP2 (fully_shard), or "
            "take ordinary steps."
        )


def watch() -> Callable[[list[Tensor]], None]:
    """Return a check for the first backward pass, of what has been set up since this call."""
    # A scaler that is in use already serves another optimizer, or an earlier run.
    earlier = weakref.WeakSet(filter(has_scaled, _instances(torch.amp.GradScaler)))

    def check(params: list[Tensor]) -> None:
        refuse_late_reduction(params)
        if any(has_scaled(s) and s not in earlier for s in _instances(torch.amp.GradScaler)):
            raise ValueError(
                "step_in_backward cannot be used with a GradScaler: the weights would be updated "
                "with scaled gradients, and an overflow could not skip the step. Train in bf16, "
                "which needs no scaler, or take ordinary steps."
            )

    return check
