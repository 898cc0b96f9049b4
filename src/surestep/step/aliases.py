"""Find tensors that share memory, since threads that wrote to both would race."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from surestep.backends.contract import table_of
from surestep.sharding import shards
from surestep.state.layout import extent, has_address, location
from surestep.step.inputs import Step
from surestep.step.members import Member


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


def _tensors_of(new: list[Member], step: Step) -> tuple[list[Tensor], list[tuple[Member, str]]]:
    """Return the weights, the gradients and the state that would stay, and that state's owners."""
    tensors = [each[member.position] for each in (step.weights, step.grads) for member in new]
    owners = []
    for member in new if step.state else ():
        entry = step.state.get(step.params[member.position])
        for key in {*member.format.keys} - (member.stale or set()) if entry else ():
            tensors.append(member.state_tensor(entry or {}, key))
            owners.append((member, key))
    return tensors, owners


def stay_apart(kept: list[Member], new: list[Member], step: Step) -> bool:
    """Say whether a plan's members are where they were, and share no memory with the new ones."""
    own = []
    for member in kept:
        param = step.params[member.position]
        try:
            written = member.written(shards.local(param), step.state.get(param, {}))
            if member.pointers_of(written) != member.pointers:
                return False
        except (KeyError, AttributeError, TypeError, RuntimeError):
            return False
        own += written
    return not any(c[0] < len(own) <= c[-1] for c in _clusters(own + _tensors_of(new, step)[0]))


def separate(new: list[Member], step: Step) -> None:
    """Mark state that shares memory for copying, and give weights that do so different turns.

    They are then updated one after another, in the optimizer's order, as torch's loop would.
    """
    tensors, owners = _tensors_of(new, step)
    for cluster in _clusters(tensors[: len(new)]):
        for turn, index in enumerate(cluster):
            new[index].turn = turn
    for cluster in _clusters(tensors) if owners else ():
        for member, key in (owners[i - 2 * len(new)] for i in cluster if i >= 2 * len(new)):
            member.stale = (member.stale or frozenset()) | {key}
