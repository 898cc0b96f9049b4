"""Parameters that take the same route, and the three ways to update them.

A batch holds no tensor, so it keeps no memory alive and cannot act on a tensor that has been
replaced. It is handed the current tensors at every step, and says whether it still fits them.
"""

import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import add, attrgetter, itemgetter, le, mul
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from surestep._torch_private import copy_all, metadata_guard
from surestep.backends import portable
from surestep.backends.contract import FIRST_BUFFER, GRAD, STEP, WEIGHT, Hyper
from surestep.planning import staging
from surestep.planning.parameters import Checked, Route
from surestep.state import counter, layout
from surestep.state.formats import BLOCK, Buffer
from surestep.state.keeper import Entry

_STAGED_CHUNK = 2**21
# The portable rules have some twenty temporaries of a chunk's size. On the CPU they should stay
# in the cache. Elsewhere launches cost more, and only the 64 MB that a step may use limits them.
_PORTABLE_CHUNK_CPU, _PORTABLE_CHUNK = 2**17, 2**19

_encoding_of, _bytes_of = attrgetter("encoding"), attrgetter("store.current")


def _picker(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Return a quick function that picks these items of a list."""
    run = range(indices[0], indices[0] + len(indices))
    return itemgetter(slice(run.start, run.stop)) if indices == list(run) else itemgetter(*indices)


class Window(NamedTuple):
    """A run of a parameter, for which scratch stands in for the weight or for the gradient.

    A pass that writes scratch in place of the weight does not end the step, and leaves its counter.
    """

    column: int
    start: int
    stop: int
    place: int
    """Where the run starts in the scratch."""


class Member(NamedTuple):
    checked: Checked
    position: int
    """Its index among the step's weights and gradients."""
    entry_position: int
    turn: int
    window: Window | None = None


class Batch(ABC):
    def __init__(self, given: list[Member]) -> None:
        members = [member.checked for member in given]
        windows = [member.window for member in given if member.window]
        self._replaced = windows[0].column if windows else None
        self._ranges = [range(window.start, window.stop) for window in windows]
        self._shifts = [window.place - window.start for window in windows]
        self.route = members[0].route
        self.format = self.route.variant.format
        self._pick, self._pick_entries = (
            _picker([member.position for member in given]),
            _picker([member.entry_position for member in given]),
        )
        self._count = len(members)
        self.groups = sorted({member.request.group for member in members})

        entries = [member.entry for member in members]
        self._getters = list(map(itemgetter, self.format.keys))
        self._encodings = [
            [entry[key].encoding for entry in entries] if key in self.format.coded_keys else None
            for key in self.format.keys
        ]
        tensors = [member.weight for member in members]
        self._add_state(tensors, entries)
        tensors += [member.grad for member in members]
        self._grad_extents = [layout.extent(member.grad) for member in members]
        self._grad_itemsizes = [m.grad.itemsize if m.layout.numel else 0 for m in members]
        self._matches = metadata_guard(tensors)

        # For each column of the address table: which run of `tensors` it lies in, and where.
        self._runs = {WEIGHT: 0, GRAD: 1 + len(self.format.keys), STEP: 1}
        self._offsets = np.zeros((self._count, FIRST_BUFFER + len(self.format.buffers)), np.int64)
        counts = [self.format.count(member.layout) for member in members]
        for column, buffer in enumerate(self.format.buffers, FIRST_BUFFER):
            self._runs[column] = 1 + self.format.keys.index((buffer.follows or buffer).key)
            if buffer.follows:
                self._offsets[:, column] = [buffer.follows.nbytes(n, BLOCK) for n in counts]
        self._addresses, self._pointers = self._offsets.copy(), self._pointers_of(tensors)
        for column in self._runs if self._pointers else ():
            self._addresses[:, column] += self._column(self._pointers, column)

    def _add_state(self, tensors: list[Tensor], entries: Sequence[Entry]) -> bool:
        """Append the tensors that hold the state, key by key. Return False if some has changed."""
        for value_of, encodings in zip(self._getters, self._encodings):
            if encodings is None:
                tensors += map(value_of, entries)
                continue
            coded = list(map(value_of, entries))
            if list(map(_encoding_of, coded)) != encodings:
                return False
            # For a slot with edits this gives None, which the guard refuses.
            tensors += map(_bytes_of, coded)
        return True

    def pick(self, values: list[Any]) -> Sequence[Any]:
        """Return this batch's items of a list that has one for each of the step's parameters."""
        return self._pick(values)

    def _pointers_of(self, tensors: list[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors)) if self.route.addressable else []

    def collect(
        self, weights: list[Tensor], grads: list[Tensor], entries: list[Entry]
    ) -> list[Tensor] | None:
        """Return this batch's tensors for `run`, or None if anything but a gradient has moved."""
        tensors = list(self._pick(weights))
        try:
            if not self._add_state(tensors, self._pick_entries(entries)):
                return None
        except (KeyError, AttributeError):
            return None
        tensors += self._pick(grads)
        if not self._matches(*tensors):
            return None
        pointers, count = self._pointers_of(tensors), self._count
        if pointers != self._pointers:
            if pointers[:-count] != self._pointers[:-count]:
                return None
            # Freeing or shrinking a gradient's storage moves it too.
            if not self._fit_their_storage(tensors[-count:]):
                return None
            self._addresses[:, GRAD], self._pointers = pointers[-count:], pointers
        return tensors

    def _fit_their_storage(self, grads: list[Tensor]) -> bool:
        """Do `layout.fits_storage` for gradients that match the guard, but quickly."""
        starts = map(mul, map(Tensor.storage_offset, grads), self._grad_itemsizes)
        sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, grads))
        return all(map(le, map(add, starts, self._grad_extents), sizes))

    def _column(self, collected: list[Any], column: int) -> list[Any]:
        """Return the tensors, or their addresses, in which a column of the address table lies."""
        start = self._runs[column] * self._count
        return collected[start : start + self._count]

    def _chunks(self, members: list[Member], limit: int) -> list[staging.Chunk]:
        layouts, spans = [m.checked.layout for m in members], [m.checked.span for m in members]
        if self._replaced == WEIGHT:
            spans = [span._replace(is_last=False) for span in spans]
        return list(staging.split(layouts, spans, self.format.block, limit, self._ranges))

    @abstractmethod
    def run(self, tensors: list[Tensor], hyper: Hyper, shared: Tensor | None = None) -> None:
        """Update the members. `shared` is the scratch of their windows, if they have any."""


class DirectBatch(Batch):
    """Dense tensors, updated where they lie in one launch."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        assert self.route.choice.kernel is not None
        self._launch = self.route.choice.kernel.bind([member.checked.span for member in members])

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
        on_cpu = self.route.device.type == "cpu"
        self._parts = self._chunks(members, _PORTABLE_CHUNK_CPU if on_cpu else _PORTABLE_CHUNK)

    def _homes(self, tensors: list[Tensor], column: int, stream: Buffer) -> list[Tensor]:
        homes = self._column(tensors, column)
        if stream.follows is None:
            return homes
        return [
            t[offset:].view(stream.dtype)
            for t, offset in zip(homes, self._offsets[:, column].tolist())
        ]

    def run(self, tensors: list[Tensor], hyper: Hyper, shared: Tensor | None = None) -> None:
        variant, device, block = self.route.variant, self.route.device, self.format.block
        table = hyper.on_device(device)
        steps = [step.view(()) if step.dim() else step for step in self._column(tensors, STEP)]
        streams = [
            (stream, self._homes(tensors, column, stream), stream if column > STEP else None)
            for column, stream in variant.streams.items()
            if column != self._replaced
        ]
        for chunk in self._parts:
            arrays = {}
            for stream, homes, buffer in streams:
                shape = chunk.size // block, stream.per_block
                arrays[stream.key] = torch.zeros(shape, dtype=stream.real_dtype, device=device)
                chunk.gather(homes, arrays[stream.key].view(-1), buffer)
            if shared is not None:
                key = "weight" if self._replaced == WEIGHT else "grad"
                arrays[key] = shared.new_zeros(chunk.size // block, block)
                homes, copies = chunk.window_pairs(shared, self._shifts, arrays[key].view(-1))
                copy_all(copies, homes)
            counts = torch.stack([steps[piece.row] for piece in chunk.pieces])
            if chunk.size:
                portable.update(variant, chunk.spans, arrays, counts, table)
            for stream, homes, buffer in streams:
                if stream.key != "grad":
                    chunk.scatter(homes, arrays[stream.key].reshape(-1), buffer)
            if shared is not None and self._replaced == WEIGHT:
                copy_all(*chunk.window_pairs(shared, self._shifts, arrays["weight"].reshape(-1)))
            ended = [i for i, span in enumerate(chunk.spans) if span.is_last]
            after = counter.advanced(counts).unbind()
            copy_all([steps[chunk.pieces[i].row] for i in ended], [after[i] for i in ended])


def make_batches(members: list[Member]) -> list[Batch]:
    """Return a batch for each route, in the order of the members' turns."""
    alike: dict[tuple[int, Route], list[Member]] = defaultdict(list)
    for member in members:
        alike[member.turn, member.checked.route].append(member)
    return [_make_batch(alike[key]) for key in sorted(alike, key=itemgetter(0))]


def _make_batch(members: list[Member]) -> Batch:
    route = members[0].checked.route
    if route.choice.kernel is None:
        return PortableBatch(members)
    if route.stages_weight or route.stages_grad or members[0].window:
        return StagedBatch(members)
    return DirectBatch(members)
