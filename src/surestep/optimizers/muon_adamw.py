"""MuonAdamW: Muon for a model's hidden matrices, and AdamW for the rest."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from typing_extensions import Unpack

from surestep.core.grouped import Params
from surestep.core.keywords import Keywords, NormGroup, spelled_out
from surestep.core.muon import (
    COEFFICIENTS,
    EPS,
    STEPS,
    Coefficients,
    MuonFamily,
    MuonOptions,
    muon_rule,
    refuse_flattening,
)
from surestep.groups import config, guests, hyperparameters
from surestep.groups.options import Group, Options, checked_bits
from surestep.models import routing
from surestep.rules import muon
from surestep.rules.declarations import ElementwiseRule, Hyperparameter


class MuonAdamW(MuonFamily):
    """One optimizer for a whole model, with one learning rate on AdamW's scale.

    Muon updates hidden matrices, convolutions and experts. AdamW updates embeddings, the output
    head, routers, norms and biases. `describe` shows which got which. Each group's key "algorithm"
    is "muon" or "adamw".

    Args:
        params: Best a model, also one that is wrapped, compiled or sharded by FSDP2. Parameters,
            named parameters and groups are routed by their shapes and names, with a warning,
            unless each group says `use_muon` or `model` is given too.
        lr: The learning rate of both, unless `adamw_lr` is given.
        weight_decay: Decoupled, for all but biases, norms and the like.
        betas, eps: AdamW's.
        momentum, nesterov, ns_coefficients, ns_steps, adjust_lr_fn: Muon's.
        normuon_beta, replica_group: Muon's too.
        cautious_decay: For both. See `Muon`.
        adamw_lr: The learning rate of each of AdamW's groups that has none of its own.
        model: The model that `params` belong to. Without `params`, all of it is trained.
        embedding_bits: The `state_bits` of the model's embeddings.
        overrides: For names of parameters or modules, "muon", "adamw", or a dict of group options
            such as {"split_rows": (q, k, v)}. A name may be a part of the full one, and hold `*`.
        state_bits, weight_rounding, seed, backend, compact_checkpoints: See `Adam`.
        max_grad_norm, grad_norm_group, grad_bits, offload_state: See `Adam`.

    Example:
        >>> import torch, surestep
        >>> layers = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 9, False)
        >>> optimizer = surestep.MuonAdamW(torch.nn.Sequential(*layers), lr=3e-3)
        >>> {row.name: row.algorithm for row in surestep.describe(optimizer).parameters}
        {'1.weight': 'muon', '0.weight': 'adamw', '2.weight': 'adamw', '1.bias': 'adamw'}
    """

    _rule_type = muon.AdamBesideMuon
    _takes_model = True

    @spelled_out
    def __init__(
        self,
        params: nn.Module | Params | None = None,
        lr: float | Tensor = 1e-3,
        weight_decay: float | Tensor = 0.1,
        *,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        momentum: float | Tensor = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = COEFFICIENTS,
        ns_steps: int = STEPS,
        adjust_lr_fn: str | None = "match_rms_adamw",
        adamw_lr: float | Tensor | None = None,
        model: nn.Module | None = None,
        embedding_bits: int | None = None,
        overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
        normuon_beta: float | None = None,
        cautious_decay: bool = False,
        replica_group: NormGroup = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "algorithm": "adamw",
            "lr": lr,
            "weight_decay": weight_decay,
            "betas": betas,
            "eps": eps,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        if isinstance(params, nn.Module):
            params, model = None, params
        if params is None and model is None:
            raise TypeError("MuonAdamW needs a model, or its parameters.")
        if isinstance(model, nn.Module):
            refuse_flattening(model.parameters())
        keys, bits = (
            defaults.keys() | MuonOptions.names() - {"guests"},
            checked_bits(embedding_bits),
        )
        self._adamw_lr = config.clean("lr", adamw_lr)
        if self._adamw_lr is not None:
            hyperparameters.check([Hyperparameter("adamw_lr")], [self._adamw_lr])
        groups = list(
            map(self._with_lr, routing.groups(params, model, overrides or {}, keys, bits))
        )
        groups = guests.lodged(groups) if params is None else groups
        options = {"normuon_beta": normuon_beta, "cautious_decay": cautious_decay}
        super().__init__(groups, defaults, replica_group, **options, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_adamw_lr": getattr(self, "_adamw_lr", None)}

    def _with_lr(self, group: Group) -> Group:
        lr = getattr(self, "_adamw_lr", None)
        if lr is not None and config.clean("algorithm", group.get("algorithm")) != "muon":
            group.setdefault("lr", lr)
        return group

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. It is AdamW's, unless its `algorithm` or `use_muon` says otherwise."""
        if isinstance(param_group, dict):
            param_group = self._with_lr(routing.with_algorithm(param_group))
        super().add_param_group(param_group)

    def _refresh(self, groups: list[Group]) -> None:
        super()._refresh(groups)
        # OneCycleLR and CyclicLR leave this key, and cycle beta1 wherever there are betas.
        for group in groups:
            if "max_momentum" in group:
                group["momentum"] = group["betas"][0]

    def _rule(self, group: Group, options: Options) -> ElementwiseRule:
        rule, algorithm = muon_rule(group, options, EPS), group["algorithm"]
        if not isinstance(algorithm, str) or algorithm not in routing.ALGORITHMS:
            raise ValueError(f"Invalid algorithm: {algorithm!r}. Use one of {routing.ALGORITHMS}.")
        adamw = muon.AdamBesideMuon(False, True, rule.cautious_decay)
        return rule if algorithm == "muon" else adamw

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        if not isinstance(algorithm := saved.get("algorithm"), str):
            raise ValueError("a group lacks 'algorithm', so it is another optimizer's.")
        if algorithm != live["algorithm"]:
            raise ValueError(
                f"a group was saved for {algorithm}, and is {live['algorithm']}'s here. Pass the "
                "overrides that the saved run had."
            )
        return super()._loaded_group(saved, live)
