"""SGD. The update rule itself is in `rules/sgd.py`."""

from torch import Tensor
from typing_extensions import Unpack

from surestep.checkpoint import foreign
from surestep.core.elementwise import ElementwiseOptimizer
from surestep.core.grouped import Params
from surestep.core.keywords import Keywords, spelled_out
from surestep.groups.config import clean, flag
from surestep.groups.options import Group
from surestep.rules import sgd


class SGD(ElementwiseOptimizer):
    """A fused replacement for `torch.optim.SGD`, with optional 16, 8 or 4-bit momentum.

    Args:
        params: Parameters, (name, parameter) pairs, or dicts that define groups.
        lr: The learning rate. Like `momentum`, `dampening` and `weight_decay`, it may be a
            one-element tensor on any device.
        momentum: The buffer's decay rate. With 0 no buffer is kept.
        dampening: After the first step, the gradient joins the buffer times 1 - dampening.
        weight_decay: An L2 penalty that is added to the gradient.
        nesterov: Use Nesterov momentum.
        maximize: Ascend the gradient.
        foreach, fused: Accepted and kept in the groups. They choose among torch's
            implementations, and change nothing here, where the step is always fused.
        differentiable: Must be False, since autograd cannot see into the kernels.
        state_bits, weight_rounding, seed, backend, compact_checkpoints: See `Adam`.
        max_grad_norm, grad_norm_group, grad_bits, offload_state: See `Adam`.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = surestep.SGD([weight], lr=0.25, momentum=0.5)
        >>> weight.grad = torch.tensor([1.0, -2.0])
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> weight.detach()
        tensor([0.3750, 2.2500])
    """

    _rule_type = sgd.SGD
    _doctor_variants = ({"nesterov": True}, {"momentum": 0})

    @spelled_out
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float | Tensor = 0,
        dampening: float | Tensor = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, **keywords)
        given = self.defaults
        if given["nesterov"] and (given["momentum"] == 0 or given["dampening"] != 0):
            raise ValueError(
                "Nesterov momentum requires a momentum and zero dampening. Pass momentum=0.9, for "
                "example, and leave dampening out."
            )

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        if foreign.is_timms(saved):
            raise ValueError("it is timm's SGDW's, whose weight decay is decoupled, unlike SGD's.")
        return super()._loaded_group(saved, live)

    def _flags(self, group: Group) -> tuple[bool, ...]:
        # Reading a tensor on an accelerator would wait for the device.
        momentum = group["momentum"]
        momentum = clean("momentum", momentum) if isinstance(momentum, str) else momentum
        has_momentum = (isinstance(momentum, Tensor) and not momentum.is_cpu) or bool(momentum)
        return has_momentum, has_momentum and bool(flag("nesterov", group["nesterov"]))
