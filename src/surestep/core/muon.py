"""What Muon and MuonAdamW share: their options, and the checks of their groups."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor

from surestep._torch_private import is_called_by_deepspeed, is_fsdp1_shard
from surestep.core.elementwise import ElementwiseOptimizer
from surestep.core.keywords import NormGroup
from surestep.groups import config
from surestep.groups.guests import Row
from surestep.groups.names import all_params
from surestep.groups.options import DecayOptions, Group, Options
from surestep.rules import muon
from surestep.rules.declarations import ElementwiseRule
from surestep.sharding.ranks import Ranks, restored
from surestep.step.inputs import Request, Step
from surestep.step.matrices.passes import in_waves

Matrices = Literal["flattened", "stacked", "transposed"]
Coefficients = Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"]
COEFFICIENTS, STEPS, EPS = (3.4445, -4.7750, 2.0315), 5, 1e-7
_MOST_STEPS = 99
"""torch's limit."""


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and abs(value) <= torch.finfo(torch.float32).max  # type: ignore[operator]


@dataclass(frozen=True)
class MuonOptions(DecayOptions):
    matrices: str | None = None
    split_rows: tuple[int, ...] | None = None
    normuon_beta: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        choices = (None, *get_args(Matrices))
        if not isinstance(self.matrices, str | None) or self.matrices not in choices:
            raise ValueError(f"Invalid matrices: {self.matrices!r}. Use one of {choices}.")
        if (beta := self.normuon_beta) is not None:
            if isinstance(beta, bool) or not (_is_finite(beta) and 0 <= beta < 1):
                raise ValueError(
                    f"Invalid normuon_beta: {beta!r}. Use None, or a plain number from 0 to under "
                    "1, such as 0.95."
                )
            object.__setattr__(self, "normuon_beta", float(beta))
        if (rows := self.split_rows) is not None:
            if not (isinstance(rows, list | tuple) and rows and all(_is_whole(n, 1) for n in rows)):
                raise ValueError(
                    f"Invalid split_rows: {rows!r}. Use each matrix's number of rows, such as "
                    "(q, k, v)."
                )
            object.__setattr__(self, "split_rows", tuple(map(int, rows)))


def _is_triple(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) == 3 and all(map(_is_finite, value))


def _iteration(numbers: Any, steps: Any, eps: Any) -> muon.Iteration:
    if not _is_whole(steps, 0) or steps > _MOST_STEPS:
        raise ValueError(f"Invalid ns_steps: {steps!r}. Use an integer from 0 to {_MOST_STEPS}.")
    if not _is_finite(eps) or eps < 0:
        raise ValueError(f"Invalid epsilon value: {eps!r}. Use a plain number of at least 0.")
    if isinstance(numbers, str) and numbers == "polar_express":
        table = muon.POLAR_EXPRESS
        return muon.Iteration((table + table[-1:] * steps)[:steps], float(eps), muon.POLAR_MARGIN)
    if _is_triple(numbers):
        return muon.Iteration((tuple(map(float, numbers)),) * steps, float(eps))
    if not (isinstance(numbers, Sequence) and numbers and all(map(_is_triple, numbers))):
        raise ValueError(
            f"Invalid ns_coefficients: {numbers!r}. Use three finite numbers, three for each "
            "iteration, or 'polar_express'."
        )
    if steps not in (STEPS, len(numbers)):
        raise ValueError(
            f"ns_steps is {steps}, but ns_coefficients has {len(numbers)} triples, one for each "
            "iteration. Leave ns_steps out."
        )
    return muon.Iteration(tuple(tuple(map(float, each)) for each in numbers), float(eps))


def muon_rule(group: Group, options: Options, eps: Any) -> muon.Muon:
    """Check and return what a group asks of Muon."""
    assert isinstance(options, MuonOptions)
    iteration = _iteration(group["ns_coefficients"], group["ns_steps"], eps)
    adjust = group["adjust_lr_fn"]
    if adjust is not None and not (isinstance(adjust, str) and adjust in muon.LR_FACTORS):
        raise ValueError(
            f"Invalid adjust_lr_fn: {adjust!r}. Use None or one of {tuple(muon.LR_FACTORS)}."
        )
    return muon.Muon(
        bool(config.flag("nesterov", group["nesterov"])),
        iteration,
        adjust or "original",
        options.matrices,
        options.split_rows,
        bool(options.cautious_decay),
        options.normuon_beta,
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

    def __init__(self, params: Any, defaults: Group, replica_group: NormGroup, **more: Any) -> None:
        super().__init__(params, defaults, **more)
        self.replica_group = replica_group

    def _start(self, default: Options, under_zero: bool) -> None:
        super()._start(default, under_zero)
        self._replicas: Ranks | list[int] | None = vars(self).get("_replicas")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replicas": self._replicas}

    @property
    def replica_group(self) -> NormGroup:
        """The process group among whose ranks the iterations are divided. It may be set."""
        return getattr(self._replicas, "group", None)

    @replica_group.setter
    def replica_group(self, group: NormGroup) -> None:
        if (group := config.clean("replica_group", group)) is not None and self._clipper.under_zero:
            raise ValueError(
                "replica_group cannot be used under ZeroRedundancyOptimizer, which divides the "
                "parameters among the ranks already. Leave it out."
            )
        self._replicas = None if group is None else Ranks(group, "replica_group")

    def _prepare(self, step: Step, rows: list[Row]) -> None:
        super()._prepare(step, rows)
        step.replicas = restored(self._replicas, "replica_group")

    def _structure(self, group: Group, options: Options) -> Hashable:
        return self._rule(group, options)

    def _why_not_in_backward(self) -> str:
        return "orthogonalises its matrices in stacks, and across ranks"

    def _check_params(self, params: list[Any], group: Group, options: Options) -> None:
        tensors = [param for param in params if isinstance(param, Tensor)]
        refuse_flattening(tensors)
        if group.get("replica_group") is not None and not self._clipper.under_zero:
            raise ValueError("replica_group cannot be set in a group. Pass it to the constructor.")
        if isinstance(rule := self._rule(group, options), muon.Muon):
            for param in tensors:
                problem = "is complex. Give it to AdamW" if param.is_complex() else None
                if problem := problem or rule.problem(param.shape):
                    raise ValueError(f"A parameter {problem}.")

    def _requests(self, rows: list[Row], chosen: Iterable[bool] | None = None) -> list[Request]:
        refuse_flattening(all_params([row.group for row in rows]))
        return super()._requests(rows, chosen)
