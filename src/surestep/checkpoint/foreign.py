"""Tell other libraries' checkpoints apart, and read those of bitsandbytes and torchao.

The formats are those of bitsandbytes 0.50 (`optim/optimizer.py`) and torchao 0.18 (`optim/`).
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surestep.groups.options import Group
from surestep.rules.adam import Adam
from surestep.rules.declarations import ElementwiseRule, Rule, Slot
from surestep.rules.lion import Lion
from surestep.rules.sgd import SGD
from surestep.sharding import shards
from surestep.state.keeper import Entry, StateError, check_shape
from surestep.state.layout import Layout, has_address
from surestep.state.lookup import Lookup, Values, blockwise, readable
from surestep.step.inputs import Request

_NEST = "__bnb_optimizer_quant_state__"
"""From bitsandbytes 0.49.2, all but the step count is in a dict under this key."""
_ADEMAMIX_KEYS = ("alpha", "t_alpha", "t_beta3")
"""In the groups of every two-moment optimizer there."""
_BLOCK, _OLD_BLOCK = 256, 2048
"""From bitsandbytes 0.44, and before. Only the number of scales tells which."""
_UNSUPPORTED = {
    "unorm_vec": "limits each update's norm (LAMB, LARS or max_unorm)",
    "gnorm_vec": "uses percentile_clipping",
    "max1": "uses block_wise=False",
}

_OTHER_RULES: dict[str, Any] = {
    "caution": False,
    "corrected_weight_decay": False,
    "clipping_threshold": None,
    "bias_correction": True,
    "correct_bias": True,
    **dict.fromkeys(("trust_coeff", "trust_coefficient", "wd_ratio", "clip_exp"), ...),
}
"""Group keys of timm, DeepSpeed and others that change a rule, with any value that does not."""


def refuse_other_rules(saved: Group, live: Group) -> None:
    """Raise ValueError if a saved group has such a key, unless the live one has it too."""
    for key in _OTHER_RULES.keys() & saved.keys() - live.keys():
        value, harmless = saved[key], _OTHER_RULES[key]
        if not (isinstance(value, bool | int | None) and value == harmless):
            raise ValueError(
                f"a group has {key}={value!r}, so it is from a rule that surestep lacks. To go on "
                "with this optimizer's rule all the same, delete that key from its groups."
            )


def is_timms(saved: Group) -> bool:
    """Say whether a group is from timm's own AdamW, SGDW or Lion, which all decouple the decay."""
    return "corrected_weight_decay" in saved


class UnconvertibleError(StateError):
    """A sound checkpoint of a rule that surestep does not have."""


def _has_their_keys(entry: object) -> bool:
    return isinstance(entry, Mapping) and ("state1" in entry or _NEST in entry)


def _looks_like_theirs(group: Group) -> bool:
    has_zero_eps = isinstance(eps := group.get("eps"), int | float) and eps == 0
    is_adams = not group.keys().isdisjoint(["amsgrad", "k_init"])
    return "t_beta3" in group or ("betas" in group and has_zero_eps and not is_adams)


def is_bitsandbytes(state: Mapping[Any, Any], groups: list[Group]) -> bool:
    """Go by the state, or before the first step by the groups."""
    return any(map(_has_their_keys, state.values()) if state else map(_looks_like_theirs, groups))


def bitsandbytes_group(saved: Group, rule: type[Rule]) -> Group:
    """Return their group in our terms, or raise ValueError.

    They do not save which optimizer it was, and all of them call their hyperparameters betas and
    eps. Lion and SGD alone leave eps at 0, and SGD's second beta is a dampening that it ignores.
    """
    betas, eps = saved.get("betas"), saved.get("eps")
    if rule not in (Adam, Lion, SGD):
        raise ValueError("it is bitsandbytes', and only Adam, AdamW, Lion and SGD can load those.")
    if not (isinstance(betas, list | tuple) and len(betas) == 2):
        raise ValueError(
            f"it is bitsandbytes' with betas={betas!r}, where two are needed. AdEMAMix, which has "
            "three, cannot be converted."
        )
    if rule is Adam:
        # Their Adam decays as their AdamW does.
        kept = {key: value for key, value in saved.items() if key not in _ADEMAMIX_KEYS}
        return kept | {"decoupled_weight_decay": True, "amsgrad": False}
    if not (isinstance(eps, int | float) and eps == 0):
        raise ValueError(
            f"it is bitsandbytes' with eps={eps!r}, so it is not Lion's or SGD's. Load Adam's into "
            "surestep.AdamW. RMSprop's and Adagrad's cannot be converted."
        )
    kept = {key: value for key, value in saved.items() if key not in ("betas", "eps")}
    is_sgd = isinstance(betas[1], int | float) and betas[1] == 0
    if is_sgd != (rule is SGD):
        raise ValueError(
            f"it is bitsandbytes' with betas={betas!r}, so it is taken for "
            f"{'SGD' if is_sgd else 'Lion'}'s. If it is SGD's with a dampening, which had no "
            "effect there, set the second beta to 0. Otherwise load it into that optimizer."
        )
    # Their SGD accepts dampening and nesterov, and applies neither.
    plain_momentum = {"momentum": betas[0], "dampening": 0, "nesterov": False}
    return kept | (plain_momentum if is_sgd else {"betas": betas})


def entry_in_our_terms(entry: Entry, request: Request, group: Group) -> Entry:
    """Return any entry with our keys, and with a Lookup for each tensor that they quantised."""
    if not isinstance(rule := request.rule, ElementwiseRule):
        return entry
    if _has_their_keys(entry):
        entry = _from_bitsandbytes(entry, request, [s for s in rule.state if s.flag != "amsgrad"])
    found = {
        slot.key: _from_torchao(slot, entry[slot.key], request.param)
        for slot in rule.state
        if _is_torchaos(entry.get(slot.key))
    }
    entry = entry | found
    if isinstance(rule, Adam) and isinstance(entry.get("exp_avg_sq"), Lookup):
        entry["exp_avg_sq"] = _second_moment_never_zero(entry, group)
    return entry


def _lookup(key: str, saved: Tensor, values: Values, param: Tensor) -> Lookup:
    """Return this rank's part of a tensor that is as large as the whole parameter."""
    check_shape(key, saved, tuple(param.shape))
    return Lookup(values, saved.device, tuple(saved.shape), shards.offsets(param))


def _from_bitsandbytes(entry: Entry, request: Request, slots: list[Slot]) -> Entry:
    if not isinstance(nest := entry.get(_NEST, {}), Mapping):
        raise StateError(f"'{_NEST}' is a {type(nest).__name__}, not a dict")
    rest = {key: value for key, value in {**entry, **nest}.items() if key != _NEST}
    for key, feature in _UNSUPPORTED.items():
        if key in rest:
            raise UnconvertibleError(f"'{key}' shows that the run {feature}, which surestep lacks")
    if ("state2" in rest) != (len(slots) == 2):
        kind = "two moments, as Adam does" if "state2" in rest else "one, as Lion and SGD do"
        raise StateError(f"bitsandbytes has saved the wrong number of moments: {kind}")
    moments = {}
    for n, slot in enumerate(slots, 1):
        key, levels, scales = f"state{n}", f"qmap{n}", f"absmax{n}"
        saved = _as_their_kernel_saw_it(readable(key, rest.pop(key, None)), request.param)
        moments[slot.key] = saved
        if saved.dtype == torch.uint8:
            parts = [readable(name, rest.pop(name, None)) for name in (levels, scales)]
            count = saved.numel()
            block = _BLOCK if parts[1].numel() == math.ceil(count / _BLOCK) else _OLD_BLOCK
            values = blockwise(key, saved, parts[0], parts[1], count, block, slot.signed)
            moments[slot.key] = _lookup(key, saved, values, request.param)
    return rest | moments


def _as_their_kernel_saw_it(saved: Tensor, param: Tensor) -> Any:
    """Their state keeps a weight's first strides, but they then make the weight contiguous.

    Their GPU kernels ignore those strides, and their CPU code does not. No key tells which ran.
    """
    if saved.is_contiguous() or not (layout := Layout.of(saved)).is_dense(saved):
        return saved
    on_cpu = shards.local(param).is_cpu
    warnings.warn(
        "This bitsandbytes checkpoint has state that is not contiguous, as for channels_last "
        "weights, and does not say in which order its elements lie. It is read as bitsandbytes "
        f"0.44 and later write it on {'a CPU' if on_cpu else 'a GPU'}, where the parameters are "
        "now. If it was written elsewhere, load only the model.",
        stacklevel=2,
    )
    return saved if on_cpu else saved.as_strided((layout.numel,), (1,)).view(saved.shape)


def _is_torchaos(value: Any) -> bool:
    part = shards.local(value)
    is_wrapper = isinstance(part, Tensor) and not has_address(part)
    return is_wrapper and hasattr(part, "codes") and hasattr(part, "scale")


def _from_torchao(slot: Slot, saved: Any, param: Tensor) -> Lookup:
    key = slot.key
    if shards.is_dtensor(saved):  # Its blocks are cut within each shard.
        saved, param = shards.local_part(param, key, saved), shards.local(param)
    if isinstance(codes := saved.codes, Tensor) and str(codes.dtype).startswith("torch.float8"):
        levels = torch.arange(256, dtype=torch.uint8, device="cpu").view(codes.dtype).float()
        codes = codes.view(torch.uint8)
    else:
        levels = readable(f"{key}.qmap", getattr(saved, "qmap", None))
    codes, scales = readable(f"{key}.codes", codes), readable(f"{key}.scale", saved.scale)
    block = max(saved.numel() // max(scales.numel(), 1), 1)
    if block != getattr(saved, "block_size", block):
        raise StateError(f"'{key}' has {scales.numel()} scales for blocks of {saved.block_size}")
    values = blockwise(key, codes, levels, scales, saved.numel(), block, slot.signed)
    return replace(_lookup(key, saved, values, param), device=codes.device)


def _second_moment_never_zero(entry: Entry, group: Group) -> Lookup:
    """Where they rounded v to zero, give it the value with which m makes a step of lr.

    Their lowest level for m is far below the root of that for v, so the step would be m / eps.
    """
    m: object = entry.get("exp_avg")
    v: Lookup = entry["exp_avg_sq"]
    if not isinstance(m, Lookup) or (m.whole, m.device) != (v.whole, v.device):
        raise StateError("'exp_avg' is not stored as 'exp_avg_sq' is")

    def values(positions: Tensor) -> Tensor:
        # The step count has been checked by the time that this runs.
        step = max(float(shards.local(entry["step"])), 1)
        correction1, correction2 = (1 - float(beta) ** step for beta in group["betas"])
        found = v.values(positions)
        if not (is_zero := found == 0).any():
            return found
        floor = (m.values(positions) / correction1).square() * correction2
        return torch.where(is_zero, floor, found)

    return Lookup(values, v.device, v.whole, v.corner)
