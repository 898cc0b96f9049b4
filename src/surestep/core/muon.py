"""What Muon and MuonAdamW share: their options, and the checks of their groups."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor

from surestep._torch_private import is_called_by_deepspeed, is_fsdp1_shard
from surestep.core.elementwise import ElementwiseOptimizer
from surestep.groups import config
from surestep.groups.guests import Row
from surestep.groups.names import all_params
from surestep.groups.options import Group, Options
from surestep.rules import muon
from surestep.rules.declarations import ElementwiseRule
from surestep.step.inputs import Request
from surestep.step.matrices.passes import in_waves

Matrices = Literal["flattened", "stacked", "transposed"]
COEFFICIENTS, EPS = (3.4445, -4.7750, 2.0315), 1e-7
_MOST_STEPS = 99
"""torch's limit."""


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and abs(value) <= torch.finfo(torch.float32).max  # type: ignore[operator]


@dataclass(frozen=True)
class MuonOptions(Options):
    matrices: str | None = None
    split_rows: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        choices = (None, *get_args(Matrices))
        if not isinstance(self.matrices, str | None) or self.matrices not in choices:
            raise ValueError(f"Invalid matrices: {self.matrices!r}. Use one of {choices}.")
        if (rows := self.split_rows) is not None:
            if not (isinstance(rows, list | tuple) and rows and all(_is_whole(n, 1) for n in rows)):
                raise ValueError(
                    f"Invalid split_rows: {rows!r}. Use each matrix's number of rows, such as "
                    "(q, k, v)."
                )
            object.__setattr__(self, "split_rows", tuple(map(int, rows)))


def muon_rule(group: Group, options: Options, eps: Any) -> muon.Muon:
    """Check and return what a group asks of Muon."""
    assert isinstance(options, MuonOptions)
    numbers, steps, adjust = group["ns_coefficients"], group["ns_steps"], group["adjust_lr_fn"]
    if not (isinstance(numbers, Sequence) and len(numbers) == 3 and all(map(_is_finite, numbers))):
        raise ValueError(f"Invalid ns_coefficients: {numbers!r}. Use three finite numbers.")
    if not _is_whole(steps, 0) or steps > _MOST_STEPS:
        raise ValueError(f"Invalid ns_steps: {steps!r}. Use an integer from 0 to {_MOST_STEPS}.")
    if not _is_finite(eps) or eps < 0:
        raise ValueError(f"Invalid epsilon value: {eps!r}. Use a plain number of at least 0.")
    if adjust is not None and not (isinstance(adjust, str) and adjust in muon.LR_FACTORS):
        raise ValueError(
            f"Invalid adjust_lr_fn: {adjust!r}. Use None or one of {tuple(muon.LR_FACTORS)}."
        )
    iteration = muon.Iteration(tuple(map(float, numbers)), int(steps), float(eps))
    shapes = options.matrices, options.split_rows
    return muon.Muon(
        bool(config.flag("nesterov", group["nesterov"])), iteration, adjust or "original", *shapes
    )


def refuse_flattening(params: Iterable[Any]) -> None:
    """Raise under a wrapper that hands the optimizer flat slices of the matrices."""
    params, wrapper = list(params), None
    if any(map(is_fsdp1_shard, params)):
        wrapper = "FSDP1"
    elif any(hasattr(param, "ds_id") for param in params) or is_called_by_deepspeed():
        wrapper = "DeepSpeed's ZeRO"
    if wrapper:
        raise ValueError(
            f"Muon cannot be used under {wrapper}, which flattens the parameters, so that the "
            "optimizer never sees a whole matrix. Use FSDP2 (fully_shard), or surestep.AdamW."
        )


class MuonFamily(ElementwiseOptimizer):
    """What the optimizers share in which some groups, or all, take Muon's steps."""

    _rule_type: ClassVar[type[ElementwiseRule]] = muon.Muon
    _options_type = MuonOptions
    _make_passes = in_waves

    def _structure(self, group: Group, options: Options) -> Hashable:
        return self._rule(group, options)

    def _why_not_in_backward(self) -> str:
        return "orthogonalises its matrices in stacks, and across ranks"

    def _check_params(self, params: list[Any], group: Group, options: Options) -> None:
        tensors = [param for param in params if isinstance(param, Tensor)]
        refuse_flattening(tensors)
        if isinstance(rule := self._rule(group, options), muon.Muon):
            for param in tensors:
                problem = "is complex. Give it to AdamW" if param.is_complex() else None
                if problem := problem or rule.problem(param.shape):
                    raise ValueError(f"A parameter {problem}.")

    def _requests(self, rows: list[Row], chosen: Iterable[bool] | None = None) -> list[Request]:
        refuse_flattening(all_params([row.group for row in rows]))
        return super()._requests(rows, chosen)
