"""Find tensors that share memory, since threads that wrote to both would race."""

from collections.abc import Iterator

from torch import Tensor

from surestep.planning.parameters import Checked
from surestep.state.layout import extent, has_address, location


def _clusters(tensors: list[Tensor]) -> Iterator[list[int]]:
    """Yield the indices of each set of two or more tensors whose ranges of memory overlap."""
    starts = [(location(t), i) for i, t in enumerate(tensors) if has_address(t) and t.numel()]
    cluster: list[int] = []
    end = 0, 0
    for (memory, start), index in sorted(starts):
        if (memory, start) >= end:
            if len(cluster) > 1:
                yield sorted(cluster)
            cluster = []
        cluster.append(index)
        end = max(end, (memory, start + extent(tensors[index])))
    if len(cluster) > 1:
        yield sorted(cluster)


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
    for member in members:
        form = member.request.format
        for key in [key for key in form.keys if key not in member.renewed]:
            owners[len(tensors)], value = (member, key), member.entry[key]
            tensors.append(value.packed if key in form.coded_keys else value)
    for cluster in _clusters(tensors):
        for member, key in map(owners.__getitem__, owners.keys() & cluster):
            member.is_ready = False
            member.renewed.add(key)
    return turns
