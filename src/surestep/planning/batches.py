"""Parameters that take the same route, and the three ways to update them.

A batch holds no tensor, so it keeps no memory alive and cannot act on a tensor that has been
replaced. It is handed the current tensors at every step, and says whether it still fits them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from operator import add, itemgetter, le, mul
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from surestep._torch_private import increment_all, metadata_guard
from surestep.backends import portable
from surestep.backends.contract import FIRST_BUFFER, GRAD, STEP, WEIGHT, Hyper
from surestep.planning import staging
from surestep.planning.slots import Slot
from surestep.state import layout
from surestep.state.keeper import Entry

_STAGED_CHUNK = 2**21
# The portable rules have some twenty temporaries of a chunk's size. On the CPU they should stay
# in the cache. Elsewhere launches cost more, and only the 64 MB that a step may use limits them.
_PORTABLE_CHUNK_CPU, _PORTABLE_CHUNK = 2**17, 2**19


def _picker(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Return a quick function that picks these items of a list."""
    run = range(indices[0], indices[0] + len(indices))
    return itemgetter(slice(run.start, run.stop)) if indices == list(run) else itemgetter(*indices)


class Batch(ABC):
    def __init__(self, slots: list[Slot], indices: list[int], entry_indices: list[int]) -> None:
        self.route = slots[0].route
        self.format = self.route.variant.format
        self._own, self._own_entries = _picker(indices), _picker(entry_indices)
        self._state_of = itemgetter(*self.format.keys)
        self._count = len(slots)
        self.groups = sorted({slot.request.group for slot in slots})

        tensors = [slot.weight for slot in slots]
        tensors += chain.from_iterable(self._state_of(slot.entry) for slot in slots)
        tensors += [slot.grad for slot in slots]
        self._grad_extents = [layout.extent(slot.grad) for slot in slots]
        self._grad_itemsizes = [slot.grad.itemsize if slot.layout.numel else 0 for slot in slots]
        self._matches = metadata_guard(tensors)
        self._addresses = np.zeros((self._count, FIRST_BUFFER + len(self.format.buffers)), np.int64)
        self._pointers = self._pointers_of(tensors)
        if self._pointers:
            self._addresses[:, WEIGHT] = self._pointers[: self._count]
            self._addresses[:, GRAD] = self._pointers[-self._count :]
            state = self._pointers[self._count : -self._count]
            self._addresses[:, STEP:] = np.reshape(state, (self._count, -1))

    def _pointers_of(self, tensors: list[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors)) if self.route.addressable else []

    def collect(
        self, weights: list[Tensor], grads: list[Tensor], entries: list[Entry]
    ) -> list[Tensor] | None:
        """Return this batch's tensors for `run`, or None if anything but a gradient has moved."""
        tensors = list(self._own(weights))
        try:
            tensors += chain.from_iterable(map(self._state_of, self._own_entries(entries)))
        except KeyError:
            return None
        tensors += self._own(grads)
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

    def _column(self, tensors: list[Tensor], column: int) -> list[Tensor]:
        """Return the tensors that one column of the address table stands for."""
        count = self._count
        if column in (WEIGHT, GRAD):
            return tensors[:count] if column == WEIGHT else tensors[-count:]
        return tensors[count + column - STEP : -count : len(self.format.keys)]

    def _chunks(self, slots: list[Slot], limit: int) -> list[staging.Chunk]:
        layouts, spans = [slot.layout for slot in slots], [slot.span for slot in slots]
        return list(staging.split(layouts, spans, self.format.block, limit))

    @abstractmethod
    def run(self, tensors: list[Tensor], hyper: Hyper) -> None: ...


class DirectBatch(Batch):
    """Dense tensors, updated where they lie in one launch."""

    def __init__(self, slots: list[Slot], indices: list[int], entry_indices: list[int]) -> None:
        super().__init__(slots, indices, entry_indices)
        assert self.route.choice.kernel is not None
        self._launch = self.route.choice.kernel.bind([slot.span for slot in slots])

    def run(self, tensors: list[Tensor], hyper: Hyper) -> None:
        self._launch(self._addresses, hyper)


class StagedBatch(Batch):
    """The same kernel, with weights or gradients of other strides copied through scratch."""

    def __init__(self, slots: list[Slot], indices: list[int], entry_indices: list[int]) -> None:
        super().__init__(slots, indices, entry_indices)
        kernel = self.route.choice.kernel
        assert kernel is not None
        chunks = self._chunks(slots, _STAGED_CHUNK)
        self._size = max(chunk.size for chunk in chunks)
        self._parts = [(chunk, kernel.bind(chunk.spans), self._offsets(chunk)) for chunk in chunks]

    def _offsets(self, chunk: staging.Chunk) -> np.ndarray:
        """Return each piece's distance in bytes from the start of its tensors, or of scratch."""
        route, block = self.route, self.format.block
        rows = [
            [
                (p.place if route.stages_weight else p.start) * route.variant.weight_dtype.itemsize,
                (p.place if route.stages_grad else p.start) * route.variant.grad_dtype.itemsize,
                0,
                *(b.length(p.start, block) * b.real_dtype.itemsize for b in self.format.buffers),
            ]
            for p in chunk.pieces
        ]
        return np.array(rows, np.int64)

    def run(self, tensors: list[Tensor], hyper: Hyper) -> None:
        route, bases = self.route, self._addresses.copy()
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

    def __init__(self, slots: list[Slot], indices: list[int], entry_indices: list[int]) -> None:
        super().__init__(slots, indices, entry_indices)
        on_cpu = self.route.device.type == "cpu"
        self._parts = self._chunks(slots, _PORTABLE_CHUNK_CPU if on_cpu else _PORTABLE_CHUNK)

    def run(self, tensors: list[Tensor], hyper: Hyper) -> None:
        variant, device, block = self.route.variant, self.route.device, self.format.block
        table, steps = hyper.on_device(device), self._column(tensors, STEP)
        streams = [
            (stream, self._column(tensors, column), stream if column >= FIRST_BUFFER else None)
            for column, stream in variant.streams.items()
        ]
        for chunk in self._parts:
            arrays = {}
            for stream, homes, buffer in streams:
                shape = chunk.size // block, stream.per_block
                arrays[stream.key] = torch.zeros(shape, dtype=stream.real_dtype, device=device)
                chunk.gather(homes, arrays[stream.key].view(-1), buffer)
            counts = torch.stack([steps[piece.row] for piece in chunk.pieces])
            if chunk.size:
                portable.update(variant, chunk.spans, arrays, counts, table)
            for stream, homes, buffer in streams:
                if stream.key != "grad":
                    chunk.scatter(homes, arrays[stream.key].reshape(-1), buffer)
            ended = [steps[p.row] for p, span in zip(chunk.pieces, chunk.spans) if span.is_last]
            increment_all(ended)


def make_batch(slots: list[Slot], indices: list[int], entry_indices: list[int]) -> Batch:
    route = slots[0].route
    if route.choice.kernel is None:
        return PortableBatch(slots, indices, entry_indices)
    if route.stages_weight or route.stages_grad:
        return StagedBatch(slots, indices, entry_indices)
    return DirectBatch(slots, indices, entry_indices)
