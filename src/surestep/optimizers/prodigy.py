"""Prodigy. The update rule itself is in `rules/prodigy.py`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from surestep._torch_private import is_fsdp1_shard
from surestep.core.formula import FormulaOptimizer
from surestep.core.grouped import Params
from surestep.core.keywords import Keywords, spelled_out
from surestep.groups.config import clean, flag
from surestep.groups.names import all_params
from surestep.groups.options import Group
from surestep.rules.prodigy import prodigy
from surestep.sharding.ranks import Ranks


class Prodigy(FormulaOptimizer):
    """A fused replacement for `prodigyopt.Prodigy`: Adam that finds its own step size.

    The step size is `group["d"] * group["lr"]`. On a GPU, `group["d"]` is a tensor there.

    Args:
        params: Parameters, (name, parameter) pairs, or dicts that define groups.
        lr: A factor on the step size. Leave it at 1, or schedule it down from there.
        betas, eps: As in `Adam`. With a first beta of 0, no first moment is kept.
        beta3: The decay rate of the estimate's sums. None is the root of the second beta.
        weight_decay: With `decouple` as in `AdamW`, and otherwise an L2 penalty.
        use_bias_correction: Correct the moments for their start at zero, as Adam does.
        safeguard_warmup: Keep the lr out of the estimate's denominator, for a warm-up.
        d0, d_coef, growth_rate: The first estimate, a factor on later ones, and the most by which
            it is multiplied in one step.
        fsdp_in_use: Sum the estimate over all ranks. FSDP1 and DTensors are recognised without it.
        slice_p: Estimate from only every so manyth element, which saves memory. 11 is usual.
        state_bits, weight_rounding, seed, backend, compact_checkpoints, max_grad_norm: See `Adam`.
        grad_bits, offload_state: See `Adam`.
        grad_norm_group: See `Adam`. The estimate is summed over it too.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> optimizer = surestep.Prodigy([weight])
        >>> for _ in range(20):
        ...     optimizer.zero_grad()
        ...     (weight - 5).square().sum().backward()
        ...     optimizer.step()
        >>> optimizer.param_groups[0]["d"] > 0.1
        True
    """

    _rule_type = prodigy
    _doctor_variants = ({"slice_p": 11},)
    _finds_its_lr = True

    @spelled_out
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        beta3: float | Tensor | None = None,
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float | Tensor = 1.0,
        growth_rate: float | Tensor = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **keywords: Unpack[Keywords],
    ) -> None:
        if clean("d0", d0) == 0:
            raise ValueError("Invalid d0 value: 0. The estimate could never grow from there.")
        defaults = {
            "lr": lr,
            "betas": betas,
            "beta3": beta3,
            "eps": eps,
            "weight_decay": weight_decay,
            "decouple": decouple,
            "use_bias_correction": use_bias_correction,
            "safeguard_warmup": safeguard_warmup,
            "d0": d0,
            "d_coef": d_coef,
            "growth_rate": growth_rate,
            "fsdp_in_use": fsdp_in_use,
            "slice_p": slice_p,
        }
        super().__init__(params, defaults, **keywords)

    def _flags(self, group: Group) -> tuple[Any, ...]:
        beta1 = clean("betas", group["betas"])[0]
        # Reading a tensor on an accelerator would wait for the device.
        has_momentum = (isinstance(beta1, Tensor) and not beta1.is_cpu) or bool(beta1)
        return super()._flags(group | {"has_momentum": has_momentum})

    def _total_ranks(self) -> Callable[[Tensor], Tensor] | None:
        # Only a ratio of totals matters, so replicas may count more than once.
        is_sharded = flag("fsdp_in_use", self.param_groups[0]["fsdp_in_use"])
        is_sharded = is_sharded or any(map(is_fsdp1_shard, all_params(self.param_groups)))
        if is_sharded and self._clipper.ranks is None:
            return Ranks(torch.distributed.group.WORLD).total
        return super()._total_ranks()
