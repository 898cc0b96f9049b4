"""`max_grad_norm`: from the gradients' norm to the factor that the kernels apply."""

import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import is_called_by_deepspeed, is_fsdp1_shard
from surestep.backends.devices import widest_float
from surestep.core.keywords import NormGroup
from surestep.groups.config import clean
from surestep.groups.options import Group
from surestep.sharding import shards
from surestep.sharding.ranks import Ranks, restored
from surestep.step.polling import Poll

Limit = float | Tensor | None

_PATIENCE = 10
"""A GradScaler's first steps never get here, and bad batches seldom come ten in a row."""
_GUARD = 1e-6
"""Added to the norm before dividing by it, as `clip_grad_norm_` does."""


def _check_limit(limit: Limit) -> None:
    is_readable = isinstance(limit, Tensor) and limit.numel() == 1 and not limit.is_meta
    number: Any = limit.item() if isinstance(limit, Tensor) and is_readable else limit
    if isinstance(number, bool) or not isinstance(number, Real) or not float(number) > 0:
        raise ValueError(
            f"Invalid max_grad_norm: {limit!r}. Use a number above 0, a one-element tensor, or "
            "None or 0 for no clipping."
        )


class Clipper:
    def __init__(self, under_zero: bool) -> None:
        self.under_zero = under_zero
        """Whether the optimizer is one rank's part of a ZeroRedundancyOptimizer."""
        self.limit: Limit = None
        self.ranks: Ranks | list[int] | None = None
        """A list after unpickling, until the group is set again."""
        self.norm: Tensor | None = None
        self.skipped = torch.zeros((), dtype=torch.int64, device="cpu")
        self._poll, self._in_a_row = Poll(), 0

    def export(self) -> dict[str, Any]:
        """Return the attributes that a copy or a pickle has."""
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        return public | {"skipped": self.skipped.clone()}

    def set_group(self, group: NormGroup) -> None:
        self.ranks = None if group is None else Ranks(group, "grad_norm_group")

    def set_limit(self, limit: Limit, params: list[Tensor]) -> None:
        limit = clean("max_grad_norm", limit)
        if limit is None or (not isinstance(limit, Tensor) and limit == 0):
            limit = self.norm = None
        else:
            _check_limit(limit)
            self._check_view(params)
        self.limit = limit if isinstance(limit, Tensor | None) else float(limit)

    def check(self, groups: list[Group], params: list[Tensor]) -> None:
        """Raise unless these groups and parameters can be clipped as asked."""
        for key, value in (("max_grad_norm", self.limit), ("grad_norm_group", self.ranks)):
            # ZeRO copies each of its keywords into the groups, even one that is None.
            found = [group[key] for group in groups if key in group]
            if any(value is not None or clean(key, each) not in (None, 0) for each in found):
                raise ValueError(
                    f"{key} cannot be set in a parameter group, since the norm is over all "
                    f"groups. Pass it to the constructor, or set optimizer.{key}."
                )
        if self.limit is not None:
            self._check_view(params)
            if isinstance(self.limit, Tensor) and self.limit.is_cpu:
                _check_limit(self.limit)

    def checked_ranks(self, params: list[Tensor]) -> Ranks | None:
        """Return the ranks over which sums are shared, or raise if they cannot be."""
        ranks = restored(self.ranks, "grad_norm_group")
        for mesh in shards.meshes(params) if ranks else ():
            if ranks and len(shared := ranks.shared_with(mesh)) > 1:
                raise ValueError(
                    f"grad_norm_group has the ranks {shared}, over which some parameters are "
                    "sharded or replicated, so their gradients would count more than once. "
                    "Pass only the group across pipeline stages, such as mesh['pp'].get_group()."
                )
        return ranks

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

    def scale(self, suspects: Callable[[], list[str]], norm: Tensor) -> Tensor:
        """Record a step's norm. Return the gradients' factor, or NaN to skip the step.

        `suspects` names the parameters whose gradients are not finite.
        """
        assert self.limit is not None
        if isinstance(self.ranks, Ranks):
            norm = self.ranks.total(norm.to(widest_float(norm.device)).square()).sqrt().to(norm)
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
        for was_skipped in self._poll.exchange(is_broken):
            self._in_a_row = self._in_a_row + 1 if was_skipped else 0
            if self._in_a_row == _PATIENCE:
                _warn_of_skipping(suspects())
        return (limit / (norm + _GUARD)).clamp(max=1).masked_fill(is_broken, torch.nan)


def _warn_of_skipping(suspects: list[str]) -> None:
    cause = "All gradients here are finite now, so look on the other ranks, or for huge values"
    if suspects:
        others = f", nor are those of {len(suspects) - 1} more" if suspects[1:] else ""
        cause = f"The gradient of {suspects[0]} is not finite{others}"
    warnings.warn(
        f"max_grad_norm has skipped {_PATIENCE} steps in a row, so nothing is training. {cause}. "
        "torch.autograd.detect_anomaly() shows where a NaN starts.",
        stacklevel=2,
    )
