"""Adam and AdamW. The update rule itself is in `rules/adam.py`."""

import inspect
from collections.abc import Hashable

import torch
from torch import Tensor
from typing_extensions import Unpack

from surestep.checkpoint import foreign
from surestep.core.elementwise import ElementwiseOptimizer
from surestep.core.grouped import Params
from surestep.core.keywords import Keywords, spelled_out
from surestep.groups.config import flag
from surestep.groups.options import DecayOptions, Group, Options
from surestep.rules import adam

_DECOUPLED = "decoupled_weight_decay"
_TORCH_HAS_DECOUPLED = _DECOUPLED in inspect.signature(torch.optim.Adam).parameters


class Adam(ElementwiseOptimizer):
    """A fused replacement for `torch.optim.Adam`, with optional 16, 8 or 4-bit state.

    Args:
        params: Parameters, (name, parameter) pairs, or dicts that define groups.
        lr: The learning rate. Like `betas`, `eps` and `weight_decay`, it may be a one-element
            tensor on any device.
        betas: The decay rates of the first and second moment.
        eps: Added to the denominator.
        weight_decay: An L2 penalty that is added to the gradient.
        amsgrad: Divide by the largest second moment so far.
        foreach, capturable, fused: Accepted and kept in the groups. They choose among torch's
            implementations, and change nothing here, where the step is always fused.
        maximize: Ascend the gradient.
        differentiable: Must be False, since autograd cannot see into the kernels.
        decoupled_weight_decay: Decay the weights directly, as `AdamW` does.
        cautious_decay: Do so only where the step moves the weight towards zero too.
        state_bits: The width of each moment: 32, 16, 8, 4, or None for the weight's own.
        weight_rounding: How bf16 and fp16 weights take updates that are too small for them.
        seed: Seeds the rounding noise.
        backend: "auto" picks the fastest for each tensor. A named backend raises if it cannot run.
        max_grad_norm: Clip the gradients to this global norm inside the step, and skip a step
            whose norm is not finite. See `grad_norm` and `skipped_steps`.
        grad_norm_group: The process group over which that norm is summed, if its ranks hold
            different parts of the model, as pipeline stages do.
        compact_checkpoints: Save 8-bit and 4-bit state as it is stored. torch cannot load that.
        grad_bits: With 8, each gradient is encoded as it arrives, and accumulated in 8 bits.
        offload_state: Keep the state of CUDA parameters in pinned host memory.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = surestep.Adam([weight], lr=0.25)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7500, 0.7500])
    """

    _rule_type = adam.Adam
    _options_type = DecayOptions
    _doctor_variants = ({"amsgrad": True},)
    _decouples = False
    """What a group without the key `decoupled_weight_decay` does."""

    @spelled_out
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        cautious_decay: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        # One key more than torch's, before 2.7, would break distributed checkpoints from torch.
        if not _TORCH_HAS_DECOUPLED and decoupled_weight_decay == self._decouples:
            del defaults[_DECOUPLED]
        super().__init__(params, defaults, cautious_decay=cautious_decay, **keywords)

    def _flags(self, group: Group) -> tuple[bool, ...]:
        decouples = flag(_DECOUPLED, group.get(_DECOUPLED, self._decouples))
        return bool(flag("amsgrad", group["amsgrad"])), bool(decouples)

    def _structure(self, group: Group, options: Options) -> Hashable:
        if vars(options)["cautious_decay"] and not self._flags(group)[1]:
            raise ValueError("cautious_decay needs decoupled decay. Use AdamW.")
        return super()._structure(group, options)

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        if "k_init" in saved:
            raise ValueError("it is MicroAdam's. Load it into surestep.MicroAdam.")
        if saved.keys().isdisjoint(["amsgrad", "bias_correction", "correct_bias"]):
            raise ValueError(
                "a group lacks 'amsgrad', so it is another optimizer's, such as RAdam's. If it is "
                "plain Adam's after all, add amsgrad=False to its groups."
            )
        kept = {_DECOUPLED: live[_DECOUPLED]} if _DECOUPLED in live else {}
        needs_key = foreign.is_timms(saved) and not live.get(_DECOUPLED, self._decouples)
        return kept | super()._loaded_group(saved, live) | ({_DECOUPLED: True} if needs_key else {})


class AdamW(Adam):
    """A fused replacement for `torch.optim.AdamW`: `Adam` with decoupled weight decay.

    The arguments are those of `Adam`, except that `weight_decay` defaults to 0.01.

    Example:
        >>> import torch, surestep
        >>> model = torch.nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
        >>> optimizer = surestep.AdamW(model.parameters(), state_bits=8)
        >>> model(torch.ones(64, dtype=torch.bfloat16)).sum().backward()
        >>> optimizer.step()
        >>> surestep.describe(optimizer).parameters[0].format
        '8-bit'
    """

    _decouples = True

    @spelled_out
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious_decay: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            cautious_decay=cautious_decay,
            **keywords,
        )

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        # As in torch, AdamW stays AdamW when it loads Adam's checkpoint.
        group = super()._loaded_group(saved, live)
        return group | {_DECOUPLED: True} if _DECOUPLED in group else group
