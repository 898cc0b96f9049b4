"""Carry tensors of any strides through dense scratch of bounded size."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.backends.contract import Span
from surestep.state.formats import BLOCK, Buffer
from surestep.state.layout import Layout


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

    def add(self, row: int, layout: Layout, span: Span, start: int, stop: int) -> None:
        self.pieces.append(Piece(row, layout, start, stop, self.size))
        first_block = span.noise_block + start // BLOCK
        self.spans.append(
            span._replace(
                length=stop - start,
                noise_block=first_block,
                is_last=span.is_last and stop == span.length,
            )
        )
        self.size += -(-(stop - start) // self.block) * self.block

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


def split(
    layouts: list[Layout],
    spans: list[Span],
    block: int,
    limit: int,
    runs: list[range] | None = None,
) -> Iterator[Chunk]:
    """Cut and pack parameters, or a run of each, into chunks of at most `limit` real numbers."""
    chunk = Chunk(block)
    for row, (layout, span) in enumerate(zip(layouts, spans)):
        run = runs[row] if runs else range(span.length)
        for start in run[::limit] or [run.start]:
            stop = min(start + limit, run.stop)
            if chunk.size + stop - start > limit:
                yield chunk
                chunk = Chunk(block)
            chunk.add(row, layout, span, start, stop)
    yield chunk
