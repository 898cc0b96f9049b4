"""Schedule-Free AdamW. The update rule itself is in `rules/schedule_free.py`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from surestep.core.formula import FormulaOptimizer
from surestep.core.grouped import Params
from surestep.core.keywords import Keywords, spelled_out
from surestep.groups.options import Group, Options
from surestep.rules.schedule_free import adamw_schedule_free
from surestep.sharding import shards
from surestep.step import interrupts
from surestep.step.inputs import Step

_Y = "y"
"""In eval mode, the key of the weight as it was in train mode. Rounding hides it in x."""
_CHUNK = 2**22


def _moved(weight: Tensor, z: Tensor, share: float) -> Tensor:
    """Move towards z. The ops are separate, so that every device rounds alike."""
    return torch.add((z - weight) * share, weight).to(weight.dtype)


def _runs(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut tensors of one shape alike, which bounds the temporaries."""
    parts = [torch.atleast_1d(tensor) for tensor in tensors]
    rows = max(_CHUNK * len(parts[0]) // max(parts[0].numel(), 1), 1)
    return zip(*(part.split(rows) for part in parts))


class AdamWScheduleFree(FormulaOptimizer):
    """A fused replacement for `schedulefree.AdamWScheduleFree`, which needs no decay of the lr.

    Call `train()` before training, and `eval()` before evaluating or saving the model.

    Args:
        params: Parameters, (name, parameter) pairs, or dicts that define groups.
        lr: The learning rate. Like the other numbers, it may be a one-element tensor.
        betas: How near to the average the gradients are taken, and the second moment's decay rate.
        eps: Added to the denominator.
        weight_decay: Decoupled, as in `AdamW`.
        warmup_steps: The lr rises linearly over this many steps.
        r, weight_lr_power: A step counts in the average as its number to the power `r`, times the
            largest lr so far to the other power.
        foreach: Accepted and kept in the groups. It changes nothing, since the step is fused.
        state_bits: The width of the second moment. `z` stays in fp32.
        weight_rounding, seed, backend, compact_checkpoints: See `Adam`.
        max_grad_norm, grad_norm_group, grad_bits, offload_state: See `Adam`.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = surestep.AdamWScheduleFree([weight], lr=0.25)
        >>> optimizer.train()
        >>> weight.grad = torch.ones(1)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> weight.detach()
        tensor([0.6250])
    """

    _rule_type = adamw_schedule_free

    @spelled_out
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "r": r,
            "weight_lr_power": weight_lr_power,
            "foreach": foreach,
            "train_mode": False,
        }
        super().__init__(params, defaults, **keywords)

    def _check_params(self, params: list[Any], group: Group, options: Options) -> None:
        if group["betas"][0] == 0:
            raise ValueError(
                "Invalid betas: with a first beta of 0, eval() cannot find the average."
            )
        super()._check_params(params, group, options)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, which starts in the mode of the others."""
        super().add_param_group(param_group)
        self.param_groups[-1]["train_mode"] = self.param_groups[0]["train_mode"]

    def eval(self) -> None:
        """Set the weights to the average. Until `train()`, the state holds a copy of them."""
        self._switch(train_mode=False)

    def train(self) -> None:
        """Undo `eval()`, exactly. A weight that you have changed since goes on from your value."""
        self._switch(train_mode=True)

    @torch.no_grad()
    def _switch(self, train_mode: bool) -> None:
        groups = [group for group in self.param_groups if group["train_mode"] != train_mode]
        found = [
            (p, g["betas"][0]) for g in groups for p in g["params"] if "z" in self.state.get(p, ())
        ]
        copies = (
            []
            if train_mode
            else [shards.distributed_like(p, shards.local(p).clone()) for p, _ in found]
        )
        if not groups:
            return
        with interrupts.Hold():
            for (param, _), copy in zip(found, copies):
                self.state[param][_Y] = copy
            for param, beta in found:
                self._move(param, float(beta), train_mode)
            for group in groups:
                group["train_mode"] = train_mode

    def _move(self, param: Tensor, beta: float, train_mode: bool) -> None:
        entry, weights = self.state[param], shards.local(param)
        kept = shards.local_part(param, _Y, entry.pop(_Y, param)) if train_mode else weights
        others = (each.to(weights.device) for each in (shards.local(entry["z"]), kept))
        for weight, z, y in _runs(weights, *others):
            x = _moved(y := y.to(weight.dtype), z, 1 - 1 / beta)
            weight.copy_(
                torch.where(x == weight, y, _moved(weight, z, 1 - beta)) if train_mode else x
            )

    def _refresh(self, groups: list[Group]) -> None:
        # Distributed checkpoint makes a new optimizer's state by a step with an lr of 0.
        if not all(g["train_mode"] or (not self.state and g["lr"] == 0) for g in groups):
            raise RuntimeError(
                "AdamWScheduleFree is in eval mode, in which it starts. Call optimizer.train() "
                "before training, and optimizer.eval() before evaluating or saving."
            )
        super()._refresh(groups)

    def _update_groups(self, step: Step) -> None:
        super()._update_groups(step)
        if not self.param_groups[0]["train_mode"]:  # So that state has all the keys of that mode.
            for group in self.param_groups:
                group["train_mode"] = True
            self.eval()
