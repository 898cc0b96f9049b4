"""Between an optimizer's live state and the "state" part of a state dict."""

from collections.abc import Iterator, Mapping, Set
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep._torch_private import is_fsdp1_shard
from surestep.optimizers.options import Group
from surestep.planning import shards, stacks
from surestep.planning.slots import Request
from surestep.state.formats import RESIDUAL, SCALES, SHARD
from surestep.state.keeper import Entry, Keeper, StateError, check_readable
from surestep.state.layout import Layout

StateDict = dict[str, Any]
_FSDP1_SHARD = "fsdp1_shard"


def refusal(reason: str) -> ValueError:
    return ValueError(f"This checkpoint cannot be loaded, and nothing was changed: {reason}")


def check_structure(state_dict: StateDict, groups: list[Group]) -> None:
    saved = state_dict.get("param_groups")
    if not isinstance(state_dict.get("state"), Mapping) or not isinstance(saved, list | tuple):
        raise refusal("it needs the keys 'state' and 'param_groups'. Pass optimizer.state_dict().")
    if not all(isinstance(g, dict) and isinstance(g.get("params"), list | tuple) for g in saved):
        raise refusal("each of its parameter groups must be a dict with a list of 'params'.")
    sizes, own_sizes = ([len(group["params"]) for group in each] for each in (saved, groups))
    if sizes != own_sizes:
        raise refusal(
            f"its parameter groups have sizes {sizes}, which doesn't match the optimizer's "
            f"{own_sizes}. Build the optimizer with the same groups as the one that was saved."
        )
    ids = list(_ids(state_dict))
    if not all(isinstance(i, int | str) for i in ids) or len(set(ids)) != len(ids):
        raise refusal("its groups must name each parameter once, by a number or a string.")


def check_values(saved: Group, defaults: Group) -> None:
    """Raise ValueError unless the values of a saved group are safe to compare, read and copy."""
    for key, value in saved.items():
        try:
            _check_value(key, value, defaults)
        except StateError as error:
            raise ValueError(f"in a parameter group, {error}. Mend or remove that key.") from None


def _check_value(key: object, value: object, defaults: Group) -> None:
    _check_copyable(key, value)
    if key == "param_names" and not isinstance(value, list | tuple):
        needed = "a list of names"
    elif key == "betas" and isinstance(value, Mapping | Set):
        needed = "a pair of numbers"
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


def _ids(state_dict: StateDict) -> Iterator[Any]:
    return (index for group in state_dict["param_groups"] for index in group["params"])


def save(state_dict: StateDict, requests: list[Request], keeper: Keeper) -> StateDict:
    """Return `state_dict`, whose entries are the live ones, with each in the saved form."""
    state = dict(state_dict["state"])
    owners = {i: request for i, request in zip(_ids(state_dict), requests) if state.get(i)}
    # Decoded state is larger than live state, so it is kept off the accelerator. That goes for
    # all tensors or none, since distributed checkpoint refuses a mix of devices.
    to_host = any(SCALES in state[i] or RESIDUAL in state[i] for i in owners) and not any(
        shards.is_dtensor(request.param) or is_fsdp1_shard(request.param) for request in requests
    )
    for index, request in owners.items():
        param = request.param
        entry = {key: shards.local(value) for key, value in state[index].items()}
        shape = tuple(shards.local(param).shape)
        device = torch.device("cpu") if to_host else None
        saved = state[index] = keeper.save(entry, request.format, shape, device)
        for key in keeper.shaped_keys & saved.keys():
            # FSDP1 needs one dtype for all the state of a flat parameter.
            widens = is_fsdp1_shard(param) and saved[key].dtype == torch.bfloat16
            saved[key] = shards.distributed_like(
                param, saved[key].float() if widens else saved[key]
            )
        for key, (_, padded) in _stacked_lengths(request, keeper).items():
            saved[key] = stacks.stack(param, saved[key], padded)
    # At the top, where FSDP1 drops it when it gathers the state, and torch's optimizers ignore it.
    shard = _fsdp1_shard(requests)
    return {**state_dict, "state": state, **({_FSDP1_SHARD: shard} if shard else {})}


def _fsdp1_shard(requests: list[Request]) -> list[int] | None:
    params = (request.param for request in requests if is_fsdp1_shard(request.param))
    return next(map(stacks.identity, params), None)


def _stacked_lengths(request: Request, keeper: Keeper) -> dict[str, tuple[int, int]]:
    """Return this rank's length and the padded one, for each key that is saved as a stack."""
    param, form = request.param, request.format
    if not (keeper.local_keys and shards.is_dtensor(param)):
        return {}
    shapes = tuple(shards.local(param).shape), stacks.largest_shard(param)
    own, largest = (form.count(Layout(shape, ())) for shape in shapes)
    size = len(stacks.identity(param) or ())
    return {SHARD: (size, size)} | {
        buffer.key: (buffer.length(own, form.block), buffer.length(largest, form.block))
        for buffer in form.buffers
        if buffer.key in keeper.local_keys
    }


def checked_entries(
    state_dict: StateDict, requests: list[Request], keeper: Keeper
) -> tuple[list[tuple[Request, Entry]], dict[Any, Any]]:
    """Return this rank's part of each saved entry, and the state that is no parameter's."""
    shard = _fsdp1_shard(requests)
    if shard and state_dict.get(_FSDP1_SHARD, shard) != shard:
        raise refusal(
            f"it holds another shard's state: [world size, rank] is {state_dict[_FSDP1_SHARD]} "
            f"there and {shard} here. Load each rank's own, or use FSDP.optim_state_dict. If the "
            f"two ranks are replicas, delete the key '{_FSDP1_SHARD}'."
        )
    others, entries = dict(state_dict["state"]), []
    for index, request in zip(_ids(state_dict), requests):
        entry = others.pop(index, {})
        try:
            if not isinstance(entry, Mapping):
                raise StateError(f"it is a {type(entry).__name__}, not a dict")
            # A flattened checkpoint gives an empty dict for each live key that was not saved.
            entry = {key: v for key, v in entry.items() if not isinstance(v, dict) or v}
            if entry:
                entries.append((request, _checked_entry(entry, request, keeper)))
        except StateError as error:
            raise refusal(
                f"in the state of {request.label}, {error}. Check that it was saved whole, "
                "from the same model and the same kind of optimizer."
            ) from None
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
    if unknown := entry.keys() - keeper.keys:
        raise StateError(f"the keys {sorted(map(str, unknown))} are unknown")
    if missing := [key for key in keeper.required_keys(request.format) if key not in entry]:
        raise StateError(f"the keys {missing} are missing")
    for key in keeper.shaped_keys & entry.keys():
        entry[key] = shards.own_part(request.param, key, entry[key])
    for key, (own, padded) in _stacked_lengths(request, keeper).items():
        entry[key] = stacks.unstack(request.param, key, entry.get(key), padded)[:own]
    if keeper.local_keys:
        _check_shard(entry, stacks.identity(request.param))
    entry["step"] = shards.local(entry["step"])
    keeper.check(entry, request.format, tuple(shards.local(request.param).shape))
    return entry


def _check_shard(entry: Entry, identity: list[int] | None) -> None:
    shard = entry.get(SHARD)
    if isinstance(shard, Tensor):
        check_readable(SHARD, shard)
        if identity is None or shard.shape != (len(identity),) or shard.tolist() != identity:
            raise stacks.resharded(SHARD)
    elif identity is not None:
        raise stacks.resharded(SHARD)
