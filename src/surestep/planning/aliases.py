"""Find tensors that share memory, since threads that wrote to both would race."""

from collections.abc import Iterator

from torch import Tensor

from surestep.planning.slots import Slot
from surestep.state.layout import extent, has_address


def _clusters(tensors: list[Tensor]) -> Iterator[list[int]]:
    """Yield the indices of each set of two or more tensors whose address ranges overlap."""
    # Devices share one address space, or at worst tensors are taken for aliases needlessly.
    starts = [(t.data_ptr(), i) for i, t in enumerate(tensors) if has_address(t) and t.numel()]
    cluster: list[int] = []
    end = 0
    for start, index in sorted(starts):
        if start >= end:
            if len(cluster) > 1:
                yield sorted(cluster)
            cluster = []
        cluster.append(index)
        end = max(end, start + extent(tensors[index]))
    if len(cluster) > 1:
        yield sorted(cluster)


def separate(slots: list[Slot]) -> list[int]:
    """Mark state that shares memory for copying, and return each slot's turn.

    Weights that may share memory get different turns, so that they are updated one after
    another, in the optimizer's order, as torch's loop would.
    """
    turns = [0] * len(slots)
    tensors = [slot.weight for slot in slots]
    for cluster in _clusters(tensors):
        for turn, index in enumerate(cluster):
            turns[index] = turn

    tensors += [slot.grad for slot in slots]
    owners: dict[int, Slot] = {}
    for slot in slots:
        for key in () if slot.needs_state else slot.request.format.keys:
            owners[len(tensors)] = slot
            tensors.append(slot.entry[key])
    for cluster in _clusters(tensors):
        for index in owners.keys() & cluster:
            owners[index].needs_state = True
    return turns
