"""MicroAdam. The update rule itself is in `backends/portable/micro_adam.py`."""

from numbers import Integral, Real

from torch import Tensor
from typing_extensions import Unpack

from surestep.core.grouped import Params
from surestep.core.keywords import CommonKeywords, spelled_out
from surestep.core.optimizer import FusedOptimizer
from surestep.groups.options import Group, Options
from surestep.rules import micro_adam
from surestep.rules.declarations import Rule
from surestep.state.formats import SMALLEST_QUANT_BLOCK, Format, micro_format
from surestep.state.window import FORMAT_VERSION, MicroKeeper

_STRUCTURE = ("m", "k_init", "quant_block_size")


def _whole_number(group: Group, key: str, least: int) -> int:
    value = group[key]
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"Invalid {key}: {value!r}. Use an integer of at least {least}.")
    return int(value)


class MicroAdam(FusedOptimizer):
    """Adam with under one byte of state a parameter (Modoranu et al., arXiv 2405.15593).

    It keeps the largest entries of the last `m` gradients, and carries the rest forward as a
    4-bit error. It is meant for fine-tuning.

    Args:
        params: Parameters, (name, parameter) pairs, or dicts that define groups.
        m: How many steps' sparse gradients are kept.
        lr: The learning rate. Like `alpha`, `betas`, `weight_decay` and `eps`, it may be a
            one-element tensor on any device.
        quant_block_size: At most this many elements of the error share a minimum and a maximum.
            It is rounded down to a power of two from 16 to 1,024.
        k_init: The share of each gradient that is kept.
        alpha: The share of the error that is added to each update, from 0 to under 1.
        betas: The decay rates of the first and second moment.
        weight_decay: Decoupled, as in `AdamW`.
        eps: Added to the denominator.
        weight_rounding, seed, backend, max_grad_norm, grad_norm_group: See `Adam`.
        compact_checkpoints: Save a residual, and sharded indices, at their live width.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(4))
        >>> optimizer = surestep.MicroAdam([weight], lr=0.25, k_init=0.25)
        >>> weight.grad = torch.tensor([1.0, -4.0, 2.0, 3.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([1.0000, 1.2500, 1.0000, 1.0000])
    """

    _keeper = MicroKeeper()
    _rule_type = micro_adam.MicroAdam

    @spelled_out
    def __init__(
        self,
        params: Params,
        m: int = 10,
        lr: float | Tensor = 1e-3,
        quant_block_size: int = 256,
        k_init: float = 0.01,
        alpha: float | Tensor = 0,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        weight_decay: float | Tensor = 0,
        eps: float | Tensor = 1e-8,
        **keywords: Unpack[CommonKeywords],
    ) -> None:
        defaults = {
            "m": m,
            "lr": lr,
            "quant_block_size": quant_block_size,
            "k_init": k_init,
            "alpha": alpha,
            "betas": betas,
            "weight_decay": weight_decay,
            "eps": eps,
            # In each group, since distributed checkpoint drops top-level keys of the state dict.
            "format_version": FORMAT_VERSION,
        }
        super().__init__(params, defaults, **keywords)

    def _structure(self, group: Group, options: Options) -> tuple[int, float, int]:
        if options.grad_bits:
            raise ValueError("MicroAdam's kernels cannot read 8-bit gradients. Remove grad_bits.")
        if options.state_bits is not None:
            raise ValueError("MicroAdam has one format. Remove state_bits from the group.")
        density = group["k_init"]
        if not isinstance(density, Real) or not 0 < float(density) <= 1:
            raise ValueError(f"Invalid k_init: {density!r}. Use a share above 0 and at most 1.")
        quant_block_size = _whole_number(group, "quant_block_size", SMALLEST_QUANT_BLOCK)
        return _whole_number(group, "m", 1), float(density), quant_block_size

    def _format(self, param: Tensor, rule: Rule, group: Group, options: Options) -> Format:
        return micro_format(param.dtype, options.weight_rounding, *self._structure(group, options))

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        if not saved.keys() >= {"format_version", "alpha", *_STRUCTURE}:
            raise ValueError("it was not saved by surestep.MicroAdam, but by another optimizer.")
        if saved["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {saved['format_version']!r}, and this surestep reads "
                f"version {FORMAT_VERSION}. Upgrade surestep."
            )
        for key in _STRUCTURE:
            if saved[key] != live[key]:
                raise ValueError(
                    f"it was saved with {key}={saved[key]!r}, and this optimizer has "
                    f"{key}={live[key]!r}. Construct MicroAdam with the saved value."
                )
        return dict(saved)
