"""Muon. Its rules are in `rules/muon.py`, and the stage between them in `planning/matrices`."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor

from surestep._torch_private import is_called_by_deepspeed, is_fsdp1_shard
from surestep.optimizers import config
from surestep.optimizers.base import Params, all_params
from surestep.optimizers.clipping import NormGroup
from surestep.optimizers.elementwise import ElementwiseOptimizer
from surestep.optimizers.guests import Row
from surestep.optimizers.options import Backend, Group, Options, WeightRounding
from surestep.planning.parameters import Request
from surestep.rules import muon
from surestep.rules.declarations import ElementwiseRule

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
    _has_matrices = True

    def _structure(self, group: Group, options: Options) -> Hashable:
        return self._rule(group, options)

    def _check_members(self, params: list[Any], group: Group, options: Options) -> None:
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


class Muon(MuonFamily):
    """A replacement for `torch.optim.Muon`, with small state, accurate bf16 and sharding.

    It updates matrices alone. `MuonAdamW` takes a whole model.

    Args:
        params: Parameters, (name, parameter) pairs, or dicts that define groups.
        lr: The learning rate. Like `weight_decay` and `momentum`, it may be a one-element tensor
            on any device.
        weight_decay: Decoupled, as in `AdamW`, with the lr before its adjustment.
        momentum: The decay rate of the gradients' moving average.
        nesterov: Use Nesterov momentum.
        ns_coefficients: The (a, b, c) of the Newton-Schulz iteration.
        eps: The least norm by which a matrix is divided before that iteration.
        ns_steps: The number of its steps.
        adjust_lr_fn: How the lr follows a matrix's shape: "original" (or None),
            "match_rms_adamw", with which AdamW's lr carries over, or "spectral_unclamped".
        matrices: What a parameter's matrices are. "flattened" is [first dimension, the rest], as
            for a convolution. "stacked" is the last two dimensions, as for experts. "transposed"
            is a matrix that is stored as [inputs, outputs], as in GPT-2.
        split_rows: Treat runs of this many rows as separate matrices, as for a fused q, k and v.
        state_bits, weight_rounding, seed, backend, compact_checkpoints: See `Adam`.
        max_grad_norm, grad_norm_group: See `Adam`.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
        >>> optimizer = surestep.Muon([weight], lr=1.0)
        >>> weight.grad = torch.tensor([[100.0, 0.0], [0.0, -3.0]])
        >>> optimizer.step()
        >>> weight.detach().diagonal()
        tensor([-0.6969,  1.1222])
    """

    _doctor_variants = ({"nesterov": False},)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float | Tensor = 0.1,
        momentum: float | Tensor = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        eps: float = EPS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        matrices: Matrices | None = None,
        split_rows: tuple[int, ...] | None = None,
        state_bits: int | None = None,
        weight_rounding: WeightRounding = "stochastic",
        seed: int = 0,
        backend: Backend = "auto",
        max_grad_norm: float | Tensor | None = None,
        grad_norm_group: NormGroup = None,
        compact_checkpoints: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        options = MuonOptions(
            backend, state_bits, weight_rounding, seed, compact_checkpoints, matrices, split_rows
        )
        super().__init__(params, defaults, options, max_grad_norm, grad_norm_group)

    def _rule(self, group: Group, options: Options) -> muon.Muon:
        return muon_rule(group, options, group["eps"])

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        # SGD saves the same state, under the same key.
        if "ns_steps" not in saved:
            raise ValueError("a group lacks 'ns_steps', so it is another optimizer's.")
        return super()._loaded_group(saved, live)
