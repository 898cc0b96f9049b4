"""Carry tensors of any strides through dense scratch of bounded size."""

from typing import NamedTuple

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.backends import devices
from surestep.backends.contract import Span
from surestep.state.formats import BLOCK, Buffer
from surestep.state.layout import Layout

_CPU_CHUNK = 2**17
"""Its temporaries stay in the cache."""
_SCRATCH = 512 * 10**6
"""On a GPU, where launches are what costs. A billion parameters then take about 100 chunks."""
SMALLEST_CHUNK = 2**16


class Piece(NamedTuple):
    """A run of one parameter's real numbers, and its place in a chunk."""

    row: int
    """The parameter's index in its batch."""
    layout: Layout
    start: int
    stop: int
    place: int


class Chunk:
    """Pieces laid one after another, each padded to whole blocks."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.pieces: list[Piece] = []
        self.spans: list[Span] = []
        self.size = 0

    def add(self, row: int, layout: Layout, span: Span, start: int) -> None:
        self.pieces.append(Piece(row, layout, start, start + span.length, self.size))
        self.spans.append(span)
        self.size += -(-span.length // self.block) * self.block

    @property
    def is_padded(self) -> bool:
        return any(span.length % self.block for span in self.spans)

    def cut(self, limit: int) -> list["Chunk"]:
        """Return the same in chunks of at most `limit` real numbers. All but the last are full."""
        chunks, limit = [Chunk(self.block)], max(limit // self.block, 1) * self.block
        for piece, span in zip(self.pieces, self.spans):
            done = 0
            while True:
                if chunks[-1].size == limit and span.length:
                    chunks.append(Chunk(self.block))
                stop = min(done + limit - chunks[-1].size, span.length)
                chunks[-1].add(piece.row, piece.layout, _part(span, done, stop), piece.start + done)
                if (done := stop) == span.length:
                    break
        return chunks

    def gather(self, tensors: list[Tensor], scratch: Tensor, buffer: Buffer | None = None) -> None:
        """Copy the pieces of weights or gradients, or of a state `buffer`, into flat `scratch`."""
        homes, copies = self._pairs(tensors, scratch, buffer)
        copy_all(copies, homes)

    def scatter(self, tensors: list[Tensor], scratch: Tensor, buffer: Buffer | None = None) -> None:
        copy_all(*self._pairs(tensors, scratch, buffer))

    def window_pairs(
        self, shared: Tensor, shifts: list[int], scratch: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the pieces' views in `shared`, where each row has its shift, and in `scratch`."""
        homes = [shared[p.start + shifts[p.row] : p.stop + shifts[p.row]] for p in self.pieces]
        return homes, [scratch[p.place : p.place + p.stop - p.start] for p in self.pieces]

    def _pairs(
        self, tensors: list[Tensor], scratch: Tensor, buffer: Buffer | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        homes, copies = [], []
        for row, layout, start, stop, place in self.pieces:
            tensor, source = tensors[row], scratch
            if buffer is not None:
                start, stop, place = (buffer.length(n, self.block) for n in (start, stop, place))
                boxes = [(layout.flat(tensor) if buffer.shaped else tensor)[start:stop]]
            elif tensor.is_complex():
                source, place = torch.view_as_complex(scratch.view(-1, 2)), place // 2
                boxes = layout.boxes(tensor, start // 2, stop // 2)
            else:
                boxes = layout.boxes(tensor, start, stop)
            for box in boxes:
                copy = source[place : place + box.numel()]
                homes.append(box)
                copies.append(copy if box.dim() == 1 else copy.view(box.shape))
                place += box.numel()
        return homes, copies


def _part(span: Span, start: int, stop: int) -> Span:
    is_last = span.is_last and stop == span.length
    first_block = span.noise_block + start // BLOCK
    return Span(stop - start, span.group, span.noise_key, first_block, is_last)


def split(
    layouts: list[Layout],
    spans: list[Span],
    block: int,
    limit: int,
    runs: list[range] | None = None,
) -> list[Chunk]:
    """Cut and pack parameters, or a run of each, into chunks of at most `limit` real numbers."""
    whole = Chunk(block)
    for row, (layout, span) in enumerate(zip(layouts, spans)):
        run = runs[row] if runs else range(span.length)
        whole.add(row, layout, _part(span, run.start, run.stop), run.start)
    return whole.cut(limit)


def chunk_limit(device: torch.device, bytes_each: float) -> int:
    """Return how many elements torch's ops should take at a time, if each needs this scratch."""
    if device.type == "cpu":
        return _CPU_CHUNK
    return max(int(min(_SCRATCH, devices.free_bytes(device) / 2) / bytes_each), SMALLEST_CHUNK)
