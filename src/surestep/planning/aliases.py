"""Find tensors that share memory, since threads that wrote to both would race."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from surestep.backends.contract import table_of
from surestep.planning.parameters import Checked
from surestep.state.layout import extent, has_address, location


def _clusters(tensors: list[Tensor]) -> Iterator[list[int]]:
    """Yield the indices of each set of two or more tensors whose ranges of memory overlap."""
    indices = [i for i, tensor in enumerate(tensors) if has_address(tensor) and tensor.numel()]
    if not indices:
        return
    found = list(map(tensors.__getitem__, indices))
    memories, starts = table_of(list(map(location, found))).T
    ends = starts + np.fromiter(map(extent, found), np.int64)
    for memory in set(memories.tolist()):
        [here] = np.nonzero(memories == memory)
        order = here[starts[here].argsort()]
        overlaps = starts[order[1:]] < np.maximum.accumulate(ends[order])[:-1]
        for cluster in np.split(order, np.flatnonzero(~overlaps) + 1) if overlaps.any() else ():
            if len(cluster) > 1:
                yield sorted(indices[i] for i in cluster)


def _kept_state(member: Checked) -> dict[str, Tensor]:
    form = member.request.format
    return {
        key: member.entry[key].packed if key in form.coded_keys else member.entry[key]
        for key in form.keys
        if key not in member.renewed
    }


def reach(tensors: list[Tensor], members: list[Checked]) -> bool:
    """Say whether any of these tensors shares memory with a weight, gradient or state of these."""
    others = [t for each in members for t in (each.weight, each.grad, *_kept_state(each).values())]
    return any(cluster[0] < len(tensors) <= cluster[-1] for cluster in _clusters(tensors + others))


def separate(members: list[Checked]) -> list[int]:
    """Mark state that shares memory for copying, and return each member's turn.

    Weights that may share memory get different turns, so that they are updated one after
    another, in the optimizer's order, as torch's loop would.
    """
    turns = [0] * len(members)
    tensors = [member.weight for member in members]
    for cluster in _clusters(tensors):
        for turn, index in enumerate(cluster):
            turns[index] = turn

    tensors += [member.grad for member in members]
    owners: dict[int, tuple[Checked, str]] = {}
    for member in [member for member in members if member.entry]:
        for key, tensor in _kept_state(member).items():
            owners[len(tensors)] = member, key
            tensors.append(tensor)
    for cluster in _clusters(tensors) if owners else ():
        for member, key in map(owners.__getitem__, owners.keys() & cluster):
            member.is_ready = False
            member.renewed.add(key)
    return turns
