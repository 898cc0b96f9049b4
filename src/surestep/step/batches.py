"""A batch: members with the same routes and format, whose tensors are compared with the plan.

Kernels take raw addresses, so every step fetches each weight, gradient and state tensor anew. This
is the hot path, so its loops over tensors use `map`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from operator import add, attrgetter, itemgetter, le, mul
from typing import Any

import numpy as np
from torch import Tensor, UntypedStorage

from surestep import backends
from surestep._torch_private import MetadataGuard, matches, metadata_guard
from surestep.backends.contract import GRAD, NO_GRADIENT, UNITS, Addresses, Launch, table_of
from surestep.state.formats import CODED
from surestep.state.keeper import Entry
from surestep.step.inputs import Step
from surestep.step.members import Member, address_table

_FEW = 256
_WORTH_A_SNAPSHOT = 16
"""It saves cache misses. With a warm cache it costs 4% of a tiny step here, and nothing from 32."""
_encoding_of, _bytes_of = attrgetter("encoding"), attrgetter("store.current")


def picker(indices: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a quick function that picks these items of a list."""
    run = range(indices[0], indices[0] + len(indices)) if indices else range(0)
    return itemgetter(slice(run.start, run.stop)) if indices == list(run) else itemgetter(*indices)


def _masked(values: Sequence[Any], mask: Sequence[bool] | None) -> Sequence[Any]:
    return values if mask is None else list(compress(values, mask))


class Batch:
    def __init__(self, members: list[Member]) -> None:
        self.members, self.routes, self._format = members, members[0].routes, members[0].format
        self.pick = picker([member.position for member in members])
        """Picks its items from a list that has one for each of the step's parameters."""

    def active(self, step: Step) -> list[Member]:
        return list(compress(self.members, self.pick(step.has_grad)))

    @cached_property
    def launch(self) -> Launch:
        """The kernel, bound to all the members as they lie."""
        kernel = self.routes[0].choice.kernel
        assert kernel is not None
        return kernel.bind([member.span for member in self.members])

    def remember(self) -> None:
        """Lay out what the members have remembered, for `fits`."""
        members, form = self.members, self._format
        self._getters = list(map(itemgetter, form.keys))
        self._encodings = [
            [member.encodings[i] for member in members] if key in form.coded_keys else None
            for i, key in enumerate(form.keys)
        ]
        self._guards = [member.guard for member in members]
        self._whole_guard: MetadataGuard | None = None
        self._grad_extents = [member.grad_extent for member in members]
        self._grad_itemsizes = [member.grad_itemsize for member in members]
        self._grad_pointers = b""
        self._is_addressable = self.routes[0].addressable
        if self._is_addressable:
            self._pointers = table_of([member.pointers for member in members]).T.ravel().tolist()
            self.addresses = address_table(members, form)
            self._to_units = self.addresses[:, UNITS].copy()
        is_worth_it = len(members) >= _WORTH_A_SNAPSHOT and self.routes[0].choice.kernel
        self._snapshot = (
            backends.snapshot(len(members), 2 + len(form.keys)) if is_worth_it else None
        )
        """It recognises tensors that have passed `_checked_one_by_one`, and accepts no others."""

    def fits(self, step: Step, entries: Sequence[Entry]) -> bool:
        """Say whether only gradients have moved, and enter their addresses.

        Members without a gradient are not looked at, and are marked in the table of addresses.
        """
        mask = None if step.mask is None or all(own := self.pick(step.mask)) else own
        tensors = list(_masked(self.pick(step.weights), mask))
        if not (count := len(tensors)):
            return True
        try:
            if not self._add_state(tensors, _masked(self.pick(entries), mask), mask):
                return False
        except (KeyError, AttributeError):
            return False
        grads = _masked(self.pick(step.grads), mask)
        tensors += grads
        if not self._is_addressable:
            return self._have_their_metadata(tensors, mask)
        pointers = self._snapshot.gradients(tensors, mask) if self._snapshot else None
        if pointers is None:
            pointers = self._checked_one_by_one(tensors, count, mask)
        return pointers is not None and self._follow_gradients(grads, pointers, mask)

    def _checked_one_by_one(
        self, tensors: list[Tensor], count: int, mask: Sequence[bool] | None
    ) -> Addresses | None:
        """Return the gradients' addresses if the rest is as planned."""
        if not self._have_their_metadata(tensors, mask):
            return None
        pointers = list(map(Tensor.data_ptr, tensors))
        every = None if mask is None else [*mask] * (1 + len(self._getters))
        if pointers[:-count] != _masked(self._pointers, every):
            return None
        if self._snapshot and not self._snapshot.take(tensors, mask):
            self._snapshot = None
        return np.array(pointers[-count:], np.int64)

    def _add_state(
        self, tensors: list[Tensor], entries: Sequence[Entry], mask: Sequence[bool] | None
    ) -> bool:
        """Append the tensors that hold the state, key by key. Return False if some has changed."""
        for value_of, encodings in zip(self._getters, self._encodings):
            if encodings is None:
                tensors += map(value_of, entries)
                continue
            coded = list(map(value_of, entries))
            if list(map(_encoding_of, coded)) != _masked(encodings, mask):
                return False
            # For a slot with edits this gives None, which the guard refuses.
            tensors += map(_bytes_of, coded)
        return True

    def _have_their_metadata(self, tensors: list[Tensor], mask: Sequence[bool] | None) -> bool:
        if mask is None and self._whole_guard is not None:
            return matches(self._whole_guard, *tensors)
        count = len(tensors) // (2 + len(self._getters))
        runs = [tensors[start : start + count] for start in range(0, len(tensors), count)]
        if not all(map(matches, _masked(self._guards, mask), *runs)):
            return False
        # One guard for the whole batch is a third faster. For many tensors the second step builds
        # it, since the first is slow enough already. A bucket of large gradients gets it at once:
        # lasting allocations in a later backward pass fragment the heap, by a byte a parameter.
        is_due = count <= _FEW or self._grad_pointers or not self._is_addressable
        if mask is None and is_due and not self._snapshot:
            self._whole_guard = metadata_guard(tensors)
        return True

    def _follow_gradients(
        self, grads: Sequence[Tensor], pointers: Addresses, mask: Sequence[bool] | None
    ) -> bool:
        """Enter the gradients' addresses, unless one has moved out of its storage."""
        if mask is None and pointers.tobytes() == self._grad_pointers:
            return True
        # This is `layout.fits_storage`, but quick. Freeing or shrinking a storage moves it too.
        starts = map(mul, map(Tensor.storage_offset, grads), _masked(self._grad_itemsizes, mask))
        sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, grads))
        if not all(map(le, map(add, starts, _masked(self._grad_extents, mask)), sizes)):
            return False
        if mask is None:
            self.addresses[:, GRAD], self._grad_pointers = pointers, pointers.tobytes()
        else:
            self.addresses[:, GRAD], self._grad_pointers = NO_GRADIENT, b""
            self.addresses[np.frombuffer(bytes(mask), np.bool_), GRAD] = pointers
        if self.routes[0].variant.grad_dtype == CODED:
            self.addresses[:, UNITS] = self.addresses[:, GRAD] + self._to_units
        return True


def batched(members: list[Member]) -> list[Batch]:
    """Return the members' batches, in the order of their turns."""
    alike: dict[tuple[Any, ...], list[Member]] = defaultdict(list)
    known: dict[tuple[int, int], list[Member]] = {}
    for member in members:
        # Routes are slow to hash, and most members share theirs.
        if (same := known.get(quick := (member.turn, id(member.routes)))) is None:
            same = known[quick] = alike[member.turn, member.routes, member.format]
        same.append(member)
    return [Batch(alike[key]) for key in sorted(alike, key=itemgetter(0))]
