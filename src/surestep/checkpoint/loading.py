"""Check a state dict, and bring its entries to this rank. Nothing here changes an optimizer."""

from collections.abc import Mapping, Set
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep.checkpoint import foreign, slot_forms
from surestep.checkpoint.saving import (
    FSDP1_SHARD,
    StateDict,
    fsdp1_shard,
    param_ids,
    stacked_lengths,
    without_guard,
)
from surestep.groups.options import Group
from surestep.groups.plain import plain
from surestep.sharding import shards, stacks
from surestep.state import compact, residual
from surestep.state.coded import CodedTensor
from surestep.state.formats import SHARD
from surestep.state.keeper import Entry, Keeper, StateError, check_readable
from surestep.state.layout import fits_storage
from surestep.state.offload import Slab
from surestep.step import live_state
from surestep.step.inputs import Request

_NAMED_ONCE = "its groups must name each parameter once, by a number or a string."


def refusal(reason: str) -> ValueError:
    return ValueError(f"This checkpoint cannot be loaded, and nothing was changed: {reason}")


def saved_groups(state_dict: StateDict) -> list[Group]:
    """Check the state dict's structure, and return its groups."""
    saved = state_dict.get("param_groups")
    if saved is None and "offloaded" in state_dict:
        raise refusal(
            "it is from torchao's CPUOffloadOptimizer, which saves a state dict for each parameter "
            "under 'offloaded'. Merge those into one, or load only the model."
        )
    if not isinstance(state_dict.get("state"), Mapping) or not isinstance(saved, list | tuple):
        raise refusal("it needs the keys 'state' and 'param_groups'. Pass optimizer.state_dict().")
    if not all(isinstance(g, dict) and isinstance(g.get("params"), list | tuple) for g in saved):
        raise refusal("each of its parameter groups must be a dict with a list of 'params'.")
    if any(not isinstance(group.get("param_names", ()), list | tuple) for group in saved):
        raise refusal("in a parameter group, 'param_names' is no list of names. Remove that key.")
    if not all(isinstance(i, int | str) for i in param_ids(state_dict)):
        raise refusal(_NAMED_ONCE)
    saved = list(map(without_guard, saved))
    ids = list(param_ids({"param_groups": saved}))
    if len(set(ids)) != len(ids):
        raise refusal(_NAMED_ONCE)
    return saved


def check_values(saved: Group, defaults: Group) -> None:
    """Raise ValueError unless the values of a saved group are safe to compare, read and copy."""
    for key, value in saved.items():
        try:
            _check_value(key, value, defaults)
        except StateError as error:
            raise ValueError(f"in a parameter group, {error}. Mend or remove that key.") from None
    # A flattened distributed checkpoint loses the key.
    version = saved.get(compact.VERSION_KEY, compact.VERSION)
    if type(version) is not int or not 1 <= version <= compact.VERSION:
        raise ValueError(
            f"its compact form has version {version!r}, and this surestep reads up to "
            f"{compact.VERSION}. Upgrade surestep."
        )


def _check_value(key: object, value: object, defaults: Group) -> None:
    _check_copyable(key, value)
    if isinstance(defaults.get(str(key)), tuple) and isinstance(value, Mapping | Set):
        needed = "a tuple of numbers"
    elif key == "adjust_lr_fn":  # A word or None, which Muon checks.
        return
    elif key in defaults and _is_scalar(defaults[str(key)]) and not _is_scalar(value):
        needed = "a single number or flag"
    else:
        return
    shape = f" of shape {tuple(value.shape)}" if isinstance(value, Tensor) else ""
    raise StateError(f"'{key}' is a {type(value).__name__}{shape}, where {needed} is needed")


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, Real | np.bool_ | None)


def _check_copyable(key: object, value: object) -> None:
    """torch makes a deep copy of the groups."""
    if isinstance(value, Tensor):
        check_readable(key, shards.local(value))
        if not value.is_leaf:
            raise StateError(f"'{key}' is part of an autograd graph, and must be detached")
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_copyable(key, item)
    else:
        try:
            deepcopy(value)
        except Exception as error:
            raise StateError(f"'{key}' cannot be copied ({error})") from None


def checked_entries(
    state_dict: StateDict,
    groups: list[Group],
    requests: list[Request],
    keeper: Keeper,
) -> tuple[list[tuple[Request, Entry]], dict[Any, Any]]:
    """Return this rank's part of each saved entry, and the state that is no parameter's.

    Unknown keys are taken for a wrapper's, and kept.
    """
    shard = fsdp1_shard(requests)
    if shard and state_dict.get(FSDP1_SHARD, shard) != shard:
        raise refusal(
            f"it holds another shard's state: [world size, rank] is {state_dict[FSDP1_SHARD]} "
            f"there and {shard} here. Load each rank's own, or use FSDP.optim_state_dict. If the "
            f"two ranks are replicas, delete the key '{FSDP1_SHARD}'."
        )
    others, entries = dict(state_dict["state"]), []
    for index, request in zip(param_ids({"param_groups": groups}), requests):
        entry = others.pop(index, {})
        try:
            if not isinstance(entry, Mapping):
                raise StateError(f"it is a {type(entry).__name__}, not a dict")
            # A flattened checkpoint gives an empty dict for each live key that was not saved.
            entry = {
                key: value
                for key, value in entry.items()
                if key not in keeper.keys or not isinstance(value, dict) or value
            }
            entry = foreign.entry_in_our_terms(entry, request, groups[request.group])
            if entry:
                entries.append((request, _checked_entry(entry, request, keeper)))
        except StateError as error:
            advice = "Check that it was saved whole, from the same model and kind of optimizer."
            if isinstance(error, foreign.UnconvertibleError):
                advice = "Load only the model, and start the optimizer afresh."
            raise refusal(f"in the state of {request.label}, {error}. {advice}") from None
    # A number or a tensor as a key would later be taken for a parameter.
    strays = [
        key
        for key, value in others.items()
        if not isinstance(key, str) or (isinstance(value, Mapping) and "step" in value)
    ]
    if strays:
        raise refusal(f"it has state for {strays[0]!r}, which is in none of its parameter groups.")
    return entries, others


def _checked_entry(entry: Entry, request: Request, keeper: Keeper) -> Entry:
    for key in entry.keys() - keeper.keys:
        plain(entry[key], lambda tensor, key=key: _check_extra(key, tensor))  # type: ignore[misc]
    if keeper.keys.isdisjoint(entry):
        return entry
    if missing := [key for key in keeper.required_keys(request.format) if key not in entry]:
        raise StateError(f"the keys {missing} are missing")
    for key in keeper.shaped_keys & entry.keys() - slot_forms.load(
        entry, request.param, request.format
    ):
        entry[key] = _local_part(request.param, key, entry[key], keeper)
    for key, (length, padded) in stacked_lengths(request, keeper).items():
        entry[key] = stacks.unstack(request.param, key, entry.get(key), padded)[:length]
    if keeper.local_keys:
        _check_shard(entry, stacks.identity(request.param))
    if "step" in entry:
        entry["step"] = shards.local(entry["step"])
    weight = shards.local(request.param)
    # This copy is made again later, so that only one parameter's exists at a time.
    normalised = keeper.normalised(entry, request.format, tuple(weight.shape))
    keeper.check(normalised, request.format, tuple(weight.shape))
    residual.warn_if_lost(normalised, weight)
    return entry


def _local_part(param: Tensor, key: str, value: Any, keeper: Keeper) -> Any:
    if shards.is_dtensor(param) and not shards.is_dtensor(value):
        # A shard may start inside a block, so a whole compact tensor is decoded first.
        value = keeper.upgraded({key: value}, tuple(param.shape))[key]
        value = value.as_bfloat16(value.device) if isinstance(value, CodedTensor) else value
    return shards.local_part(param, key, value)


def _check_extra(key: object, tensor: Tensor) -> Tensor:
    """Refuse a wrapper's tensor that cannot be copied. A subclass answers for its own memory."""
    if tensor.is_meta or (
        tensor.layout == torch.strided and not tensor.is_nested and not fits_storage(tensor)
    ):
        raise StateError(f"'{key}' holds no data")
    return tensor


def live_entry(request: Request, entry: Entry, keeper: Keeper, slab: Slab) -> Entry:
    """Return a checked entry as a live one that shares no memory with it."""
    device = shards.local(request.param).device

    def copied(tensor: Tensor) -> Tensor:
        stays = shards.is_dtensor(tensor)
        return tensor.detach().clone() if stays else tensor.detach().to(device, copy=True)

    extra = {key: plain(value, copied) for key, value in entry.items() if key not in keeper.keys}
    if len(extra) == len(entry):
        return extra
    entry = keeper.normalised(entry, request.format, tuple(shards.local(request.param).shape))
    extra = {key: value for key, value in extra.items() if key in entry}
    return live_state.make_state(request, entry | extra, keeper, keeper.keys, slab, is_loaded=True)


def _check_shard(entry: Entry, identity: list[int] | None) -> None:
    shard = entry.get(SHARD)
    if isinstance(shard, Tensor):
        check_readable(SHARD, shard)
        if identity is None or shard.shape != (len(identity),) or shard.tolist() != identity:
            raise stacks.resharded(SHARD)
    elif identity is not None:
        raise stacks.resharded(SHARD)
