"""Lion. The update rule itself is in `rules/lion.py`."""

from torch import Tensor
from typing_extensions import Unpack

from surestep.core.elementwise import ElementwiseOptimizer
from surestep.core.grouped import Params
from surestep.core.keywords import Keywords, spelled_out
from surestep.groups.options import DecayOptions, Group
from surestep.rules import lion


class Lion(ElementwiseOptimizer):
    """Lion (Chen et al., arXiv 2302.06675): each weight moves by lr, in its momentum's direction.

    It keeps one moment, so its state is half of Adam's. Its checkpoints move to and from the
    lion-pytorch package's.

    Args:
        params: Parameters, (name, parameter) pairs, or dicts that define groups.
        lr: The learning rate. Start with a third to a tenth of AdamW's. Like `betas` and
            `weight_decay`, it may be a one-element tensor on any device.
        betas: The momentum's share in each step's direction, and its decay rate.
        weight_decay: Decoupled, as in `AdamW`: each step shrinks the weights by lr * weight_decay.
        maximize: Ascend the gradient.
        cautious_decay: Decay a weight only where the step moves it towards zero too.
        state_bits, weight_rounding, seed, backend, compact_checkpoints: See `Adam`.
        max_grad_norm, grad_norm_group, grad_bits, offload_state: See `Adam`.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = surestep.Lion([weight], lr=0.25)
        >>> weight.grad = torch.tensor([100.0, -0.01])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7500, 1.2500])
    """

    _rule_type = lion.Lion
    _options_type = DecayOptions

    @spelled_out
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.0,
        *,
        maximize: bool = False,
        cautious_decay: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, cautious_decay=cautious_decay, **keywords)

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        # Adam and its relatives save all that Lion does, and more.
        if "eps" in saved and "eps" not in live:
            raise ValueError("a group has 'eps', so it is another optimizer's.")
        return super()._loaded_group(saved, live)
