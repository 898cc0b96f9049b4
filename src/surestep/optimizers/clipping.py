"""`max_grad_norm`: from the gradients' norm to the factor that the kernels apply."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import is_called_by_deepspeed, is_fsdp1_shard
from surestep.optimizers.options import Group

Limit = float | Tensor | None

_KEY = "max_grad_norm"
_GUARD = 1e-6
"""Added to the norm before dividing by it, as `clip_grad_norm_` does."""


def _check_limit(limit: Limit) -> None:
    is_readable = isinstance(limit, Tensor) and limit.numel() == 1 and not limit.is_meta
    number: Any = limit.item() if isinstance(limit, Tensor) and is_readable else limit
    if isinstance(number, bool) or not isinstance(number, Real) or not float(number) > 0:
        raise ValueError(
            f"Invalid max_grad_norm: {limit!r}. Use a number above 0, a one-element tensor, or "
            "None for no clipping."
        )


class Clipper:
    def __init__(self, under_zero: bool) -> None:
        self.under_zero = under_zero
        """Whether the optimizer is one rank's part of a ZeroRedundancyOptimizer."""
        self.limit: Limit = None
        self.norm: Tensor | None = None
        self.skipped = torch.zeros((), dtype=torch.int64, device="cpu")

    def set_limit(self, limit: Limit, params: list[Tensor]) -> None:
        if limit is None:
            self.norm = None
        else:
            _check_limit(limit)
            self._check_view(params)
        self.limit = limit if isinstance(limit, Tensor | None) else float(limit)

    def check(self, groups: list[Group], params: list[Tensor]) -> None:
        """Raise unless these groups and parameters can be clipped as asked."""
        for group in groups:
            # ZeRO copies each of its keywords into the groups, even one that is None.
            if _KEY in group and not (group[_KEY] is None and self.limit is None):
                raise ValueError(
                    "max_grad_norm cannot be set in a parameter group, since the norm is over all "
                    "groups. Pass it to the constructor, or set optimizer.max_grad_norm."
                )
        if self.limit is not None:
            self._check_view(params)
            if isinstance(self.limit, Tensor) and self.limit.is_cpu:
                _check_limit(self.limit)

    def _check_view(self, params: list[Tensor]) -> None:
        if self.under_zero:
            raise ValueError(
                "max_grad_norm cannot be used under ZeroRedundancyOptimizer, where each rank's "
                "optimizer sees only some of the gradients. Leave it out, and call "
                "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm) before step()."
            )
        if is_called_by_deepspeed():
            raise ValueError(
                "max_grad_norm cannot be used under DeepSpeed's ZeRO, where each step sees one "
                "partition of one group. Leave it out, and set gradient_clipping in DeepSpeed's "
                "config."
            )
        if any(map(is_fsdp1_shard, params)):
            raise ValueError(
                "max_grad_norm cannot be used under FSDP1, where the optimizer sees only this "
                "rank's shards. Leave it out, and call the FSDP model's clip_grad_norm_(max_norm) "
                "before step(). Under FSDP2 (fully_shard) it works."
            )

    def scale(self, norm: Tensor) -> Tensor:
        """Record a step's norm. Return the gradients' factor, or NaN to skip the step."""
        assert self.limit is not None
        limit = self.limit
        if isinstance(limit, Tensor):
            limit = limit.item() if limit.is_cpu else limit.to(norm).reshape(())
        is_broken = ~norm.isfinite()
        self.norm = norm
        if self.skipped.device != norm.device or self.skipped.is_inference():
            with torch.inference_mode(False):
                self.skipped = self.skipped.to(norm.device, copy=True)
        # In place, so that the replays of a CUDA graph count too.
        self.skipped += is_broken
        return (limit / (norm + _GUARD)).clamp(max=1).masked_fill(is_broken, torch.nan)
