"""From an optimizer's live state to a state dict."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import is_fsdp1_shard
from surestep.checkpoint import slot_forms
from surestep.checkpoint.copies import Copies
from surestep.groups.options import Group
from surestep.groups.plain import plain
from surestep.sharding import shards, stacks
from surestep.state import compact
from surestep.state.coded import CodedTensor
from surestep.state.formats import INDICES, ORDER, RESIDUAL, SHARD, Format, SlotFormat
from surestep.state.keeper import Entry, Keeper, Saving
from surestep.state.layout import Dims, Layout
from surestep.step.inputs import Request
from surestep.step.recoding import KernelConverter

StateDict = dict[str, Any]
FSDP1_SHARD = "fsdp1_shard"


def param_ids(state_dict: StateDict) -> Iterator[Any]:
    return (index for group in state_dict["param_groups"] for index in group["params"])


def fsdp1_shard(requests: list[Request]) -> list[int] | None:
    params = (request.param for request in requests if is_fsdp1_shard(request.param))
    return next(map(stacks.identity, params), None)


def stacked_lengths(request: Request, keeper: Keeper) -> dict[str, tuple[int, int]]:
    """Return this rank's length and the padded one, for each key that is saved as a stack."""
    param, form = request.param, request.format
    if not (keeper.local_keys and shards.is_dtensor(param)):
        return {}
    shapes = tuple(shards.local(param).shape), stacks.largest_shard(param)
    local, largest = (form.count(Layout(shape, ())) for shape in shapes)
    size = len(stacks.identity(param) or ())
    return {SHARD: (size, size)} | {
        buffer.key: (buffer.length(local, form.block), buffer.length(largest, form.block))
        for buffer in form.buffers
        if buffer.key in keeper.local_keys
    }


def add_guards(state_dict: StateDict) -> None:
    """List the last id twice in each group with compact moments, so that torch refuses to load it.

    A group's size is all that torch checks. It would take the bytes for moments, and fail or go
    wrong in the middle of a step. Distributed checkpoint ignores the repetition.
    """
    for group in state_dict["param_groups"]:
        entries = (state_dict["state"].get(index, {}) for index in group["params"])
        dtypes = (getattr(value, "dtype", None) for entry in entries for value in entry.values())
        if compact.VERSION_KEY in group and torch.uint8 in dtypes:
            group["params"] = [*group["params"], group["params"][-1]]


def without_guard(group: Group) -> Group:
    ids = group["params"]
    is_guarded = compact.VERSION_KEY in group and len(ids) > 1 and ids[-1] == ids[-2]
    return group | {"params": ids[:-1]} if is_guarded else group


def save(
    state_dict: StateDict, requests: list[Request], keeper: Keeper, handed_out: Copies
) -> StateDict:
    """Return `state_dict`, whose entries are the live ones, with each in the saved form.

    Either all its tensors are the live ones, as in torch, or none is. A mix would pair one step's
    moments with a later step's counter, if the dict were held while training goes on.
    """
    live = state_dict["state"]
    owners = {i: request for i, request in zip(param_ids(state_dict), requests) if i in live}
    # Copies are kept off the accelerator. That goes for all tensors or none, since distributed
    # checkpoint refuses a mix of devices.
    to_host = any(_needs_a_copy(live[i], keeper) for i in owners) and not any(
        shards.is_dtensor(request.param) or is_fsdp1_shard(request.param) for request in requests
    )
    device = torch.device("cpu") if to_host else None
    saved = {i: _saved_entry(live[i], request, keeper, device) for i, request in owners.items()}
    copies = not all(_is_all_live(saved[i], live[i], keeper) for i in owners)

    def for_caller(tensor: Tensor) -> Tensor:
        return _copied(tensor).to(device)

    others = {key: value for key, value in live.items() if key not in owners}
    for index, entry in saved.items():
        if copies:
            for key, value in live[index].items():
                if key not in keeper.keys:
                    entry[key] = plain(value, for_caller)
                elif _shares_memory(entry.get(key), value):
                    entry[key] = _copied(entry[key]).to("cpu" if key == "step" else None)
            handed_out.watch(entry.values())
        elif entry and _is_same(entry, live[index]):
            # Return the live dict itself, as torch does, so that it shows a replaced tensor too.
            saved[index] = live[index]
    groups = plain(state_dict["param_groups"], lambda t: _copied(t) if copies or t.grad_fn else t)
    versions = {(r.group, compact.version_for(r.format)) for r in requests if _is_compact(r)}
    for index, version in sorted(versions):
        groups[index][compact.VERSION_KEY] = version
        # torch takes this key from a checkpoint, and its fused CPU step checks no shape.
        if groups[index].get("fused"):
            groups[index]["fused"] = None
    state = {**live, **saved, **(plain(others, _copied) if copies else {})}
    result = {**state_dict, "state": state, "param_groups": groups}
    # The key is at the top level: FSDP1 drops it when it gathers, and torch's optimizers ignore it.
    shard = fsdp1_shard(requests)
    return {**result, FSDP1_SHARD: shard} if shard else result


def _copied(tensor: Tensor) -> Tensor:
    # Not with a DTensor's own op, which may return it on an older mesh that compares equal. Ranks
    # do not all copy the same tensors, so they would then wait in different process groups.
    return shards.distributed_like(tensor, shards.local(tensor).detach().clone())


def _is_compact(request: Request) -> bool:
    if request.options.compact_checkpoints and is_fsdp1_shard(request.param):
        warnings.warn(
            "compact_checkpoints has no effect under FSDP1, which can gather state only as one "
            "floating value for each element. Use FSDP2 (fully_shard), or leave the option out.",
            stacklevel=2,
        )
        return False
    return request.options.compact_checkpoints


def _coded_layout(param: Tensor, own: Layout) -> Layout | None:
    """Return the layout of a parameter's compact codes, or None if they could not be resharded."""
    if not shards.is_dtensor(param):
        return own
    shape = tuple(shards.local(param).shape)
    return Layout.row_major(shape) if shards.splits_between_blocks(param) else None


def _needs_a_copy(entry: Entry, keeper: Keeper) -> bool:
    """Say whether an entry has codes, or keys of the caller's, who may replace their values."""
    has_codes = any(isinstance(v, CodedTensor) for v in entry.values())
    return has_codes or RESIDUAL in entry or INDICES in entry or not keeper.keys.issuperset(entry)


def _shares_memory(saved: object, live: object) -> bool:
    if not (isinstance(saved, Tensor) and isinstance(live, Tensor)):
        return False
    first, second = (shards.local(tensor).untyped_storage() for tensor in (saved, live))
    return first.data_ptr() == second.data_ptr()


def _is_same(saved: Entry, live: Entry) -> bool:
    return saved.keys() == live.keys() and all(saved[key] is live[key] for key in live)


def _is_all_live(saved: Entry, live: Entry, keeper: Keeper) -> bool:
    changing = saved.keys() - {ORDER, SHARD}
    is_shared = all(_shares_memory(saved[key], live.get(key)) for key in changing)
    return is_shared and not _needs_a_copy(live, keeper)


def _saved_entry(
    live: Entry, request: Request, keeper: Keeper, device: torch.device | None
) -> Entry:
    """Return the saved form of the keeper's keys."""
    if keeper.keys.isdisjoint(live):
        return {}
    param, entry = request.param, {key: shards.local(value) for key, value in live.items()}
    is_compact, form = _is_compact(request), request.format
    converter, own = KernelConverter(request.options.backend), Layout.of(shards.local(param))
    own = Layout.row_major(own.shape) if form.is_row_major else own
    layout = _coded_layout(param, own) if is_compact else None
    how = Saving(device, is_compact, own, layout, converter)
    saved = keeper.save(entry, form, tuple(shards.local(param).shape), how)
    slot_forms.save(saved, param, form)
    for key in [key for key in keeper.shaped_keys if saved.get(key) is not None]:
        value = saved[key]
        # FSDP1 needs one dtype for all the state of a flat parameter.
        if is_fsdp1_shard(param) and value.dtype == torch.bfloat16:
            value = value.float()
        saved[key] = shards.distributed_like(param, value, _compact_shape(param, key, value, form))
    for key, (_, padded) in stacked_lengths(request, keeper).items():
        saved[key] = stacks.stack(param, saved[key], padded, is_compact)
    if INDICES in saved and saved[INDICES].dtype == torch.int16:
        # Neither gloo nor NCCL can send int16. Distributed checkpoint casts it to these exactly.
        saved[INDICES] = saved[INDICES].to(torch.float16 if is_compact else torch.int32)
    return saved


def _compact_shape(param: Tensor, key: str, part: Tensor, form: Format) -> Dims | None:
    """Return the whole shape of a saved tensor, if `part` is a shard of a compact one."""
    if part.dtype == torch.uint8 and isinstance(form, SlotFormat):
        return compact.rows_shape(tuple(param.shape), form.widths[key])
    return (*param.shape, 1) if part.dtype == torch.int8 else None
