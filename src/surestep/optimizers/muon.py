"""Muon. Its rules are in `rules/muon.py`, and the iteration between them in `step/matrices`."""

from torch import Tensor
from typing_extensions import Unpack

from surestep.core.grouped import Params
from surestep.core.keywords import Keywords, NormGroup, spelled_out
from surestep.core.muon import (
    COEFFICIENTS,
    EPS,
    STEPS,
    Coefficients,
    Matrices,
    MuonFamily,
    muon_rule,
)
from surestep.groups.options import Group, Options
from surestep.rules import muon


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
        ns_coefficients: The (a, b, c) of the Newton-Schulz iteration, a triple for each of its
            steps, or "polar_express".
        eps: The least norm by which a matrix is divided before that iteration.
        ns_steps: The number of its steps.
        adjust_lr_fn: How the lr follows a matrix's shape: "original" (or None),
            "match_rms_adamw", with which AdamW's lr carries over, or "spectral_unclamped".
        matrices: What a parameter's matrices are. "flattened" is [first dimension, the rest], as
            for a convolution. "stacked" is the last two dimensions, as for experts. "transposed"
            is a matrix that is stored as [inputs, outputs], as in GPT-2.
        split_rows: Treat runs of this many rows as separate matrices, as for a fused q, k and v.
        normuon_beta: Divide each row of the update by the root of its own second moment, which
            has this decay rate. 0.95 is usual.
        cautious_decay: Decay a weight only where the update moves it towards zero too.
        replica_group: The process group of DDP. Its ranks divide the iterations among them.
        state_bits, weight_rounding, seed, backend, compact_checkpoints: See `Adam`.
        max_grad_norm, grad_norm_group, grad_bits, offload_state: See `Adam`.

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

    @spelled_out
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float | Tensor = 0.1,
        momentum: float | Tensor = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = COEFFICIENTS,
        eps: float = EPS,
        ns_steps: int = STEPS,
        adjust_lr_fn: str | None = None,
        *,
        matrices: Matrices | None = None,
        split_rows: tuple[int, ...] | None = None,
        normuon_beta: float | None = None,
        cautious_decay: bool = False,
        replica_group: NormGroup = None,
        **keywords: Unpack[Keywords],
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
        options = {
            "matrices": matrices,
            "split_rows": split_rows,
            "normuon_beta": normuon_beta,
            "cautious_decay": cautious_decay,
        }
        super().__init__(params, defaults, replica_group, **options, **keywords)

    def _rule(self, group: Group, options: Options) -> muon.Muon:
        return muon_rule(group, options, group["eps"])

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        # SGD saves the same state, under the same key.
        if "ns_steps" not in saved:
            raise ValueError("a group lacks 'ns_steps', so it is another optimizer's.")
        return super()._loaded_group(saved, live)
