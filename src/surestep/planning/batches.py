"""Parameters that take the same route, and the three ways to update them.

A batch holds no tensor, so it keeps no memory alive and cannot act on a tensor that has been
replaced. It is handed the current tensors at every step, and says whether it still fits them.
"""

import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from operator import add, attrgetter, itemgetter, le, mul
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from surestep._torch_private import MetadataGuard, copy_all, matches, metadata_guard
from surestep.backends import devices, portable
from surestep.backends.contract import (
    FIRST_BUFFER,
    GRAD,
    NO_GRADIENT,
    STEP,
    WEIGHT,
    Hyper,
    table_of,
)
from surestep.planning import staging
from surestep.planning.members import Member
from surestep.planning.parameters import Route
from surestep.rules.declarations import GRAD_SCALE
from surestep.state.formats import BLOCK, Buffer, Format
from surestep.state.keeper import Entry

_FEW = 256
_STAGED_CHUNK = 2**21

_encoding_of, _bytes_of = attrgetter("encoding"), attrgetter("store.current")


def picker(indices: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a quick function that picks these items of a list."""
    run = range(indices[0], indices[0] + len(indices)) if indices else range(0)
    return itemgetter(slice(run.start, run.stop)) if indices == list(run) else itemgetter(*indices)


def _masked(values: Sequence[Any], mask: Sequence[bool] | None) -> Sequence[Any]:
    return values if mask is None else list(compress(values, mask))


class Batch(ABC):
    def __init__(self, members: list[Member]) -> None:
        traits = [member.traits for member in members]
        self.route, self.turn, self._count = traits[0].route, members[0].turn, len(members)
        self.format, keys = self.route.variant.format, traits[0].format.keys
        self.groups = sorted({member.span.group for member in members})
        self.pick = picker([member.position for member in members])
        """Picks its items from a list that has one for each of the step's parameters."""

        windows = [member.window for member in members if member.window]
        self._replaced = windows[0].column if windows else None
        self._ranges = [range(window.start, window.stop) for window in windows]
        self._shifts = [window.place - window.start for window in windows]

        self._getters = list(map(itemgetter, keys))
        self._encodings = [
            [each.encodings[i] for each in traits] if key in traits[0].format.coded_keys else None
            for i, key in enumerate(keys)
        ]
        self._guards = [each.guard for each in traits]
        self._whole_guard: MetadataGuard | None = None
        self._grad_extents = [each.grad_extent for each in traits]
        self._grad_itemsizes = [each.grad_itemsize for each in traits]

        # For each column of the address table: which run of a step's tensors it lies in, and where.
        self._runs = {WEIGHT: 0, GRAD: 1 + len(keys), STEP: 1}
        self._offsets = np.zeros((self._count, FIRST_BUFFER + len(self.format.buffers)), np.int64)
        lengths: Any = np.array([member.span.length for member in members], np.int64)
        for column, buffer in enumerate(self.format.buffers, FIRST_BUFFER):
            self._runs[column] = 1 + keys.index((buffer.follows or buffer).key)
            if buffer.follows:
                self._offsets[:, column] = buffer.follows.nbytes(lengths, BLOCK)
        pointers = table_of([member.pointers for member in members]).T
        self._addresses, self._pointers = self._offsets.copy(), pointers.ravel().tolist()
        self._grad_pointers: list[int] = []
        for column in self._runs.keys() - {GRAD} if self.route.addressable else ():
            self._addresses[:, column] += pointers[self._runs[column]]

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

    def collect(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        entries: Sequence[Entry],
        chosen: list[bool] | None,
    ) -> list[Tensor] | None:
        """Return this batch's tensors for `run`, or None if anything but a gradient has moved.

        Members that are not chosen are left out, which only a DirectBatch allows.
        """
        mask = None if chosen is None or all(own := self.pick(chosen)) else own
        tensors, grads_here = (
            list(_masked(self.pick(weights), mask)),
            _masked(self.pick(grads), mask),
        )
        if not tensors:
            return tensors
        try:
            if not self._add_state(tensors, _masked(self.pick(entries), mask), mask):
                return None
        except (KeyError, AttributeError):
            return None
        written = len(tensors)
        tensors += grads_here
        if not self._have_their_metadata(tensors, mask):
            return None
        if self.route.addressable:
            pointers = list(map(Tensor.data_ptr, tensors))
            every = None if mask is None else [*mask] * (1 + len(self._getters))
            if pointers[:written] != _masked(self._pointers, every):
                return None
            if not self._follow_gradients(grads_here, pointers[written:], mask):
                return None
        return tensors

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
        if mask is None and (count <= _FEW or self._grad_pointers or not self.route.addressable):
            self._whole_guard = metadata_guard(tensors)
        return True

    def _follow_gradients(
        self, grads: Sequence[Tensor], pointers: list[int], mask: Sequence[bool] | None
    ) -> bool:
        """Enter the gradients' addresses, unless one has moved out of its storage."""
        if mask is None and pointers == self._grad_pointers:
            return True
        # This is `layout.fits_storage`, but quick. Freeing or shrinking a storage moves it too.
        starts = map(mul, map(Tensor.storage_offset, grads), _masked(self._grad_itemsizes, mask))
        sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, grads))
        if not all(map(le, map(add, starts, _masked(self._grad_extents, mask)), sizes)):
            return False
        if mask is None:
            self._addresses[:, GRAD], self._grad_pointers = pointers, pointers
        else:
            self._addresses[:, GRAD], self._grad_pointers = NO_GRADIENT, []
            self._addresses[np.frombuffer(bytes(mask), np.bool_), GRAD] = pointers
        return True

    def _column(self, collected: list[Any], column: int) -> list[Any]:
        """Return the tensors, or their addresses, in which a column of the address table lies."""
        start = self._runs[column] * self._count
        return collected[start : start + self._count]

    def _chunks(self, members: list[Member], limit: int) -> list[staging.Chunk]:
        layouts, spans = [m.traits.layout for m in members], [m.span for m in members]
        if self._replaced == WEIGHT:
            spans = [span._replace(is_last=False) for span in spans]
        return staging.split(layouts, spans, self.format.block, limit, self._ranges)

    def is_atomic(self) -> bool:
        """Say whether `run` is one native call, which no signal handler can split."""
        return False

    @abstractmethod
    def run(self, tensors: list[Tensor], hyper: Hyper, shared: Tensor | None = None) -> None:
        """Update the members. `shared` is the scratch of their windows, if they have any."""


class DirectBatch(Batch):
    """Dense tensors, updated where they lie in one launch."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        assert self.route.choice.kernel is not None
        self._launch = self.route.choice.kernel.bind([member.span for member in members])

    def is_atomic(self) -> bool:
        return self._launch.is_atomic()

    def run(self, tensors: list[Tensor], hyper: Hyper, shared: Tensor | None = None) -> None:
        self._launch(self._addresses, hyper)


class StagedBatch(Batch):
    """The same kernel on windows, or with tensors of other strides copied through scratch."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        kernel = self.route.choice.kernel
        assert kernel is not None
        copies = self.route.stages_weight or self.route.stages_grad
        chunks = self._chunks(members, _STAGED_CHUNK if copies else sys.maxsize)
        self._size = max(chunk.size for chunk in chunks)
        self._parts = [(chunk, kernel.bind(chunk.spans), self._starts(chunk)) for chunk in chunks]

    def _starts(self, chunk: staging.Chunk) -> np.ndarray:
        """Return each piece's distance in bytes from the start of its tensors, or of scratch."""
        route, block = self.route, self.format.block
        rows = [
            [
                (p.place if route.stages_weight else p.start) * route.variant.weight_dtype.itemsize,
                (p.place if route.stages_grad else p.start) * route.variant.grad_dtype.itemsize,
                0,
                *(b.nbytes(p.start, block) for b in self.format.buffers),
            ]
            for p in chunk.pieces
        ]
        return np.array(rows, np.int64)

    def run(self, tensors: list[Tensor], hyper: Hyper, shared: Tensor | None = None) -> None:
        route, bases = self.route, self._addresses.copy()
        if shared is not None:
            bases[:, self._replaced] = shared.data_ptr() + np.array(self._shifts) * shared.itemsize
        staged = {}
        for column, dtype, is_staged in (
            (WEIGHT, route.variant.weight_dtype, route.stages_weight),
            (GRAD, route.variant.grad_dtype, route.stages_grad),
        ):
            if is_staged:
                scratch = torch.empty(self._size, dtype=dtype, device=route.device)
                staged[column] = self._column(tensors, column), scratch
                bases[:, column] = scratch.data_ptr()
        for chunk, launch, offsets in self._parts:
            for homes, scratch in staged.values():
                chunk.gather(homes, scratch)
            launch(bases[[piece.row for piece in chunk.pieces]] + offsets, hyper)
            if route.stages_weight:
                chunk.scatter(*staged[WEIGHT])


class PortableBatch(Batch):
    """Torch ops on chunks. Small tensors share a chunk, so they share each op."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        variant, device = self.route.variant, self.route.device
        chunks = self._chunks(members, staging.chunk_limit(device, portable.scratch_bytes(variant)))
        self._parts = list(map(self._with_table, chunks))
        self._ended = [p.row for c in chunks for p, span in zip(c.pieces, c.spans) if span.is_last]
        rows = [self.groups.index(member.span.group) for member in members]
        self._hyper_rows = torch.tensor(rows, device=device)

    def _with_table(self, chunk: staging.Chunk) -> tuple[staging.Chunk, portable.SpanTable]:
        rows = [piece.row for piece in chunk.pieces]
        return chunk, portable.SpanTable(self.format, chunk.spans, rows, self.route.device)

    def _homes(self, tensors: list[Tensor], column: int, stream: Buffer) -> list[Tensor]:
        homes = self._column(tensors, column)
        if stream.follows is None:
            return homes
        return [
            t[offset:].view(stream.dtype)
            for t, offset in zip(homes, self._offsets[:, column].tolist())
        ]

    def run(self, tensors: list[Tensor], hyper: Hyper, shared: Tensor | None = None) -> None:
        variant, device = self.route.variant, self.route.device
        if (stream := devices.current_stream(device)) is not None:
            self._hyper_rows.record_stream(stream)
        rows = hyper.on_device(device, self.groups).index_select(0, self._hyper_rows)
        counters = [step.view(()) if step.dim() else step for step in self._column(tensors, STEP)]
        may_skip = (self.groups[0], GRAD_SCALE) in hyper.remote
        step = portable.Step(variant, rows, torch.stack(counters), may_skip)
        homes = {
            column: self._homes(tensors, column, stream)
            for column, stream in variant.streams.items()
            if column != self._replaced
        }
        done = 0
        while done < len(self._parts):
            chunk, spans = self._parts[done]
            try:
                new = step.update(spans, self._gather(chunk, homes, shared)) if chunk.size else {}
            except Exception as error:
                if chunk.size <= staging.SMALLEST_CHUNK or not devices.shortage(error):
                    raise
                self._parts[done : done + 1] = map(self._with_table, chunk.cut(chunk.size // 2))
                continue
            self._scatter(chunk, homes, shared, new)
            done += 1
        after = step.counters().unbind()
        copy_all([counters[i] for i in self._ended], [after[i] for i in self._ended])

    def _gather(
        self, chunk: staging.Chunk, homes: dict[int, list[Tensor]], shared: Tensor | None
    ) -> dict[str, Tensor]:
        arrays, make = {}, torch.zeros if chunk.is_padded else torch.empty
        for column, stream in self.route.variant.streams.items():
            shape = chunk.size // chunk.block, stream.per_block
            arrays[stream.key] = make(shape, dtype=stream.real_dtype, device=self.route.device)
            flat = arrays[stream.key].view(-1)
            if column in homes:
                chunk.gather(homes[column], flat, stream if column > STEP else None)
            elif shared is not None:
                copy_all(*reversed(chunk.window_pairs(shared, self._shifts, flat)))
        return arrays

    def _scatter(
        self,
        chunk: staging.Chunk,
        homes: dict[int, list[Tensor]],
        shared: Tensor | None,
        new: dict[str, Tensor],
    ) -> None:
        """Write the new arrays to their homes, and empty `new`."""
        for column, stream in self.route.variant.streams.items():
            if stream.key not in new:
                continue
            flat = new.pop(stream.key).reshape(-1)
            if column in homes:
                chunk.scatter(homes[column], flat, stream if column > STEP else None)
            elif shared is not None:
                copy_all(*chunk.window_pairs(shared, self._shifts, flat))


def make_batches(members: list[Member]) -> list[Batch]:
    """Return a batch for each route, in the order of the members' turns."""
    alike: dict[tuple[int, Route, Format], list[Member]] = defaultdict(list)
    known: dict[tuple[int, int], list[Member]] = {}
    for member in members:
        # A route is slow to hash, and most members share their traits.
        if (same := known.get(quick := (member.turn, id(member.traits)))) is None:
            same = known[quick] = alike[member.turn, member.traits.route, member.traits.format]
        same.append(member)
    return [_make_batch(alike[key]) for key in sorted(alike, key=itemgetter(0))]


def is_direct(member: Member) -> bool:
    route = member.traits.route
    return not (route.stages_weight or route.stages_grad or route.then or member.window)


def _make_batch(members: list[Member]) -> Batch:
    if members[0].traits.route.choice.kernel is None:
        return PortableBatch(members)
    return DirectBatch(members) if is_direct(members[0]) else StagedBatch(members)
