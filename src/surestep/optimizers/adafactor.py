"""Adafactor. The update rule itself is in `rules/adafactor.py`."""

from typing import Any, ClassVar

from torch import Tensor
from typing_extensions import Unpack

from surestep.core.formula import FormulaOptimizer
from surestep.core.grouped import Params
from surestep.core.keywords import Keywords, spelled_out
from surestep.groups.config import clean, flag
from surestep.groups.options import Group, Options
from surestep.rules.adafactor import adafactor


class Adafactor(FormulaOptimizer):
    """A fused replacement for transformers' `Adafactor`, which keeps state for rows and columns.

    Args:
        params: Parameters, (name, parameter) pairs, or dicts that define groups.
        lr: The learning rate, if `relative_step` is False. It may be a one-element tensor.
        eps: What is added to the squared gradient, and the least scale of a parameter.
        clip_threshold: The largest root mean square of a tensor's update, before the lr.
        decay_rate: The new square's share in the second moment is the step to this power.
        beta1: The decay rate of a momentum on the update. With None, none is kept.
        weight_decay: Decoupled, as in `AdamW`.
        scale_parameter: Multiply the lr by each parameter's root mean square.
        relative_step: In place of `lr`, use the smaller of 0.01 and 1 / sqrt(step).
        warmup_init: Replace that 0.01 by 1e-6 times the step.
        state_bits: The width of the momentum. All other state is small, and stays in fp32.
        weight_rounding, seed, backend, compact_checkpoints: See `Adam`.
        max_grad_norm, grad_norm_group, grad_bits, offload_state: See `Adam`.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(2, 3))
        >>> optimizer = surestep.Adafactor([weight], 0.25, relative_step=False)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.mean().item(), optimizer.state[weight]["exp_avg_sq_row"].shape
        (0.75, torch.Size([2]))
    """

    _rule_type = adafactor
    _trainer_defaults: ClassVar[Group] = {"scale_parameter": False, "relative_step": False}

    @spelled_out
    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float | Tensor = 1.0,
        decay_rate: float | Tensor = -0.8,
        beta1: float | Tensor | None = None,
        weight_decay: float | Tensor = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        if clean("lr", lr) is not None and flag("relative_step", relative_step):
            raise ValueError(
                "An lr has no effect with relative_step=True. Pass relative_step=False, and "
                "usually scale_parameter=False, or leave the lr out."
            )
        if flag("warmup_init", warmup_init) and not flag("relative_step", relative_step):
            raise ValueError("warmup_init=True needs relative_step=True. Or schedule the lr.")
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        super().__init__(params, defaults, **keywords)

    def _rule(self, group: Group, options: Options) -> Any:
        if group["lr"] is None and not flag("relative_step", group["relative_step"]):
            raise ValueError("With relative_step=False, Adafactor needs an lr.")
        return super()._rule(group, options)

    @staticmethod
    def _get_lr(group: Group, state: dict[str, Any]) -> float:
        """Return a parameter's last step size. transformers' `AdafactorSchedule` calls this."""
        step, lr = float(state["step"]), group["lr"]
        if group["relative_step"]:
            lr = min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
        return float(lr * (max(group["eps"][1], state["RMS"]) if group["scale_parameter"] else 1))
