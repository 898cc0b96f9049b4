"""Bring a parameter's entry of `optimizer.state` into the form that kernels need."""

import warnings
from collections import Counter
from collections.abc import Iterable, Set

import torch
from torch import Tensor

from surestep.sharding import shards, stacks
from surestep.state import offload, residual
from surestep.state.formats import SHARD
from surestep.state.keeper import Entry, Keeper, Target, step_of
from surestep.state.layout import Layout
from surestep.step.inputs import Request, Step
from surestep.step.members import Member
from surestep.step.recoding import KernelConverter


def _local_form(request: Request, entry: Entry, keeper: Keeper, layout: Layout) -> Entry:
    """Return this rank's part of an entry that may be in a saved form."""
    sharded = [key for key in keeper.keys & entry.keys() if shards.is_dtensor(entry[key])]
    parts = {key: shards.local_part(request.param, key, entry[key]) for key in sharded}
    return keeper.normalised(entry | parts, request.format, layout.shape)


def _offloaded(request: Request, keys: Iterable[str]) -> dict[str, int]:
    """Return the bytes of each of these keys that belongs in host memory. Small slots do not."""
    weight, form, sizes = shards.local(request.param), request.format, Counter[str]()
    for buffer in form.buffers if request.options.offload_state and weight.is_cuda else ():
        if (key := (buffer.follows or buffer).key) in keys:
            sizes[key] += buffer.nbytes(form.count(Layout.of(weight)), form.block)
    return sizes


def slab_for(wanted: Iterable[tuple[Request, Iterable[str]]]) -> offload.Slab:
    """Return host memory for the keys that each of these will get anew. Most need none."""
    pairs = [(request, keys) for request, keys in wanted if request.options.offload_state]
    for request, _ in pairs:
        offload.require(True, shards.local(request.param).device)
    return offload.Slab(size for pair in pairs for size in _offloaded(*pair).values())


def stale_keys(
    request: Request, entry: Entry, keeper: Keeper, layout: Layout, device: torch.device
) -> frozenset[str] | None:
    """Return a member's `stale`, or raise StateError. This changes nothing."""
    form = request.format
    stale = keeper.unusable(entry, target := Target(form, layout, device))
    for key in form.homes.keys() & entry.keys() if device.type == "cuda" and layout.numel else ():
        is_wanted = key in _offloaded(request, form.keys)
        stale |= {key} if is_wanted != offload.is_offloaded(shards.local(entry[key])) else set()
    if not (stale or keeper.has_edits(entry, form)):
        return None
    if not keeper.keys.isdisjoint(entry):
        keeper.check(local := _local_form(request, entry, keeper, layout), form, layout.shape)
        stale |= keeper.unusable(local, target)
    return frozenset(stale)


def make_state(
    request: Request,
    entry: Entry,
    keeper: Keeper,
    keys: Set[str],
    slab: offload.Slab,
    is_loaded: bool = False,
) -> Entry:
    """Return a checked entry in the form that its kernel needs. Only `keys` get new memory."""
    weight, edited_at = shards.local(request.param), None if is_loaded else step_of(entry)
    converter = KernelConverter(request.options.backend, edited_at=edited_at)
    layout = keeper.layout(entry, weight, request.format)
    live = keeper.convert(entry, Target(request.format, layout, weight.device), keys, converter)
    live |= {key: slab.copy_of(live[key]) for key in _offloaded(request, keys)}
    residual.mark(live, weight)
    # This key is in the live state too, since a flattened checkpoint restores only such keys.
    if keeper.local_keys and (identity := stacks.identity(request.param)):
        live[SHARD] = torch.tensor(identity, device="cpu")
    return live


def _start_from_weight(live: Entry, member: Member, weight: Tensor, is_new: bool) -> None:
    for slot in getattr(member.format, "slots", ()) if is_new else ():
        if slot.start == "weight" and slot.is_sampled:
            values = weight.reshape(-1)[-member.span.phase % slot.every :: slot.every]
            live[slot.key][: len(values)] = values
        elif slot.start == "weight":
            live[slot.key].copy_(weight)


def is_converted(member: Member, step: Step) -> bool:
    return member.stale is not None and bool(step.state.get(step.params[member.position]))


def prepare(newcomers: dict[Member, Request], step: Step, keeper: Keeper) -> None:
    """Create or convert the state that needs it."""
    fresh: dict[int, Entry] = {}
    slab = slab_for((request, member.stale or ()) for member, request in newcomers.items())
    with torch.inference_mode(False), torch.no_grad():
        for member, request in newcomers.items():
            weight, entry = step.weights[member.position], step.state.get(request.param, {})
            if member.stale is not None:
                if not slab.nbytes and (like := fresh.get(id(member.routes))):
                    live = keeper.fresh_like(like, member.format)
                else:
                    local = _local_form(request, entry, keeper, member.layout)
                    live = make_state(request, local, keeper, member.stale, slab)
                    fresh[id(member.routes)] = live
                    residual.hand_over(weight, local)
                _start_from_weight(live, member, weight, is_new=keeper.keys.isdisjoint(entry))
                entry = step.state.setdefault(request.param, {})
                entry.clear()
                entry.update(live)
            residual.mark(entry, weight)


def warn_of_lost_sharing(label: str, entry: Entry, keys: Set[str]) -> None:
    """Warn if any of these values, which are about to be replaced, is in shared memory."""
    values = {key: shards.local(entry[key]) for key in sorted(keys & entry.keys())}
    if shared := [
        k for k, v in values.items() if isinstance(v, Tensor) and v.is_cpu and v.is_shared()
    ]:
        warnings.warn(
            f"The optimizer state {shared} of {label} is in shared memory, but is being replaced "
            "by a private copy, so other processes will not see its updates. Call share_memory_() "
            "on the tensors that optimizer.state holds after a step or a load.",
            stacklevel=2,
        )
