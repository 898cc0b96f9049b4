"""A plan: the parameters that have had gradients, and how to update any choice of them."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from surestep.planning import aliases, members, shards
from surestep.planning.batches import Batch, is_direct, make_batches, picker
from surestep.planning.matrices import stage
from surestep.planning.members import Member
from surestep.planning.norm import Measured, Meter
from surestep.planning.parameters import Checked, Request
from surestep.state.keeper import Entry

_SELECTIONS_KEPT = 4
"""A model with several heads or phases takes turns among a few sets of gradients."""
_NO_ENTRY: Entry = {}

Work = dict[Batch, list[Tensor]]
"""The batches that have something to do, in order, each with its tensors."""


class Selection(NamedTuple):
    """What depends on which parameters have gradients."""

    batches: list[Batch]
    """All of them, also those that a wave runs."""
    waves: list[stage.Wave]
    meter: Meter | None


class Plan:
    """Dense tensors stay in their batches, and kernels skip those that have no gradient.

    Only the rarer kinds are sorted anew for another set of gradients, and nothing is checked anew.
    """

    def __init__(self, key: object, size: int, planned: list[Member]) -> None:
        self.key, self.members = key, {member.position: member for member in planned}
        self.absent = [position for position in range(size) if position not in self.members]
        direct = [is_direct(member) for member in planned]
        self._direct = make_batches([m for m, is_so in zip(planned, direct) if is_so])
        self._others = [m for m, is_so in zip(planned, direct) if not is_so]
        self._selections: dict[bytes | None, Selection] = {}
        self._state_ids: list[int] = []
        self._pick_entries: Callable[[list[Any]], Sequence[Any]] = lambda entries: entries * size

    def entries(self, params: list[Tensor], state: dict[Tensor, Entry]) -> Sequence[Entry]:
        """Return each parameter's state. Looking it up by the tensor would be slower."""
        if (ids := list(map(id, state))) != self._state_ids:
            places = dict(zip(ids, range(len(ids))))
            self._pick_entries = picker([places.get(id(param), len(ids)) for param in params])
            self._state_ids = ids
        return self._pick_entries([*state.values(), _NO_ENTRY])

    def selection(
        self,
        chosen: list[bool],
        matrices: Callable[[], dict[int, Request]] | None,
        make_meter: Callable[[list[Measured | None]], Meter] | None,
    ) -> Selection:
        """`matrices` gives Muon's parameters, by position. `make_meter` is given only to clip."""
        key = bytes(chosen) if self._others or matrices or make_meter else None
        if (found := self._selections.get(key)) is not None:
            return found
        others = [member for member in self._others if chosen[member.position]]
        waves, meter = [], None
        if matrices is not None:
            taking = matrices()
            updated = [self.members[position] if chosen[position] else None for position in taking]
            waves = stage.make_waves(list(taking.values()), updated)
        if make_meter:
            meter = make_meter(
                [self.members[i].measured for i, is_so in enumerate(chosen) if is_so]
            )
        batches = self._direct + make_batches([m for m in others if m.traits.route.then is None])
        batches.sort(key=attrgetter("turn"))
        found = Selection(batches + [b for wave in waves for b in wave.batches], waves, meter)
        self._selections = dict([*self._selections.items(), (key, found)][-_SELECTIONS_KEPT:])
        return found

    def forget_selections(self) -> None:
        """Call this when `collect` fails: a selection may have been made from changed weights."""
        self._selections = {}

    def can_take(
        self, newcomers: list[Checked], params: list[Tensor], entries: Sequence[Entry]
    ) -> bool:
        """Say whether its members are where they were, and share no memory with these."""
        own = []
        for position, member in self.members.items():
            traits, weight = member.traits, shards.local(params[position])
            try:
                tensors = members.written_tensors(traits.format, weight, entries[position])
                if members.pointers_of(tensors, traits.route) != member.pointers:
                    return False
            except (KeyError, AttributeError, TypeError, RuntimeError):
                return False
            own += tensors
        return not aliases.reach(own, newcomers)


def collect(
    batches: list[Batch],
    weights: list[Tensor],
    grads: list[Tensor],
    entries: Sequence[Entry],
    chosen: list[bool] | None,
) -> Work | None:
    """Return the work, or None if any batch no longer fits. `chosen` is None for all."""
    work = {}
    for batch in batches:
        tensors = batch.collect(weights, grads, entries, chosen)
        if tensors is None:
            return None
        if tensors:
            work[batch] = tensors
    return work
