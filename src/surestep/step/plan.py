"""A plan: the parameters that have had gradients, and the passes for any choice of them."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from surestep.state.keeper import Entry
from surestep.step import batches, members
from surestep.step.inputs import Request, Step
from surestep.step.members import Member
from surestep.step.norm import Norm
from surestep.step.passes import Pass, PassMaker

_CHOICES_KEPT = 4
"""A model with several heads or phases takes turns among a few sets of gradients."""
_NO_ENTRY: Entry = {}


class Plan:
    """Once it has been adopted it holds no weight, gradient or state, so it keeps none alive."""

    def __init__(
        self, key: object, step: Step, planned: list[Member], newcomers: dict[Member, Request]
    ) -> None:
        planned.sort(key=attrgetter("position"))
        self.key, self.members = key, {member.position: member for member in planned}
        self.newcomers = newcomers
        """The members that have been checked, but whose state may not be ready."""
        self.batches = batches.batched(planned)
        self.uses_cpu = any(batch.routes[0].device.type == "cpu" for batch in self.batches)
        self._absent = [i for i in range(len(step.params)) if i not in self.members]
        self._passes: dict[bytes | None, tuple[list[Pass], list[Pass]]] = {}
        self._state_ids: list[int] | None = None
        self._pick_entries: Callable[[list[Any]], Sequence[Any]] = list

    def remember(self, step: Step) -> None:
        """Note where the newcomers' tensors are, now that their state is ready."""
        entries = self._entries(step)
        members.remember(self.newcomers, step, entries)
        self.newcomers = {}
        for batch in self.batches:
            batch.remember()
        if not self.fits(step):
            raise RuntimeError("A weight, a gradient or their state was replaced during the step.")

    def fits(self, step: Step) -> bool:
        """Say whether its members that have gradients are as they were, bar those gradients."""
        entries = self._entries(step)
        for batch in self.batches:  # noqa: SIM110
            if not batch.fits(step, entries):
                return False
        return True

    def lacks_some(self, step: Step) -> bool:
        """Say whether a parameter has its first gradient."""
        return any(map(step.has_grad.__getitem__, self._absent))

    def passes(self, step: Step, make: PassMaker) -> tuple[list[Pass], list[Pass]]:
        """Return the passes that only read and may skip the step, and then those that write."""
        choice = None if step.mask is None else bytes(step.mask)
        if (found := self._passes.get(choice)) is None:
            active = [batch for batch in self.batches if any(batch.pick(step.has_grad))]
            found = [Norm(active, step)] if step.clip else [], make(active, step)
            self._passes = dict([*self._passes.items(), (choice, found)][-_CHOICES_KEPT:])
        return found

    def _entries(self, step: Step) -> Sequence[Entry]:
        """Return each parameter's state. Looking it up by the tensor would be slower."""
        if (ids := list(map(id, step.state))) != self._state_ids:
            places = dict(zip(ids, range(len(ids))))
            self._pick_entries = batches.picker([places.get(id(p), len(ids)) for p in step.params])
            self._state_ids = ids
        return self._pick_entries([*step.state.values(), _NO_ENTRY])
