"""Carry tensors of any strides through dense scratch of bounded size."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.backends import devices
from surestep.backends.contract import Span
from surestep.state.formats import BLOCK, Buffer
from surestep.step.members import Member

_CPU_CHUNK = 2**17
"""Its temporaries stay in the cache."""
_SCRATCH = 512 * 10**6
"""On a GPU, where launches are what costs. A billion parameters then take about 100 chunks."""
SMALLEST_CHUNK = 2**16

Homes = Sequence[Tensor] | Mapping[int, Tensor]
"""Tensors by their members' positions."""


class Piece(NamedTuple):
    """A run of one member's real numbers, and where it starts in some scratch."""

    member: Member
    start: int
    stop: int
    offset: int = 0

    def span(self, member: int, ends_step: bool) -> Span:
        length, group, key, first_block, _, _, _, *shape = self.member.span
        is_last, block = ends_step and self.stop == length, first_block + self.start // BLOCK
        return Span(self.stop - self.start, group, key, block, is_last, member, self.start, *shape)


def whole(members: Iterable[Member]) -> list[Piece]:
    return [Piece(member, 0, member.span.length) for member in members]


class Chunk:
    """Pieces laid one after another, each padded to whole blocks."""

    def __init__(self, block: int) -> None:
        self.block, self.size, self.is_padded = block, 0, False
        self.pieces: list[Piece] = []

    def add(self, member: Member, start: int, stop: int) -> None:
        self.pieces.append(Piece(member, start, stop, self.size))
        padding = (start - stop) % self.block
        self.size += stop - start + padding
        self.is_padded |= padding > 0

    def gather(self, homes: Homes, scratch: Tensor, buffer: Buffer | None = None) -> None:
        """Copy the pieces of weights or gradients, or of a state `buffer`, into flat `scratch`."""
        copy_all(*reversed(self._pairs(homes, scratch, buffer)))

    def scatter(self, homes: Homes, scratch: Tensor, buffer: Buffer | None = None) -> None:
        copy_all(*self._pairs(homes, scratch, buffer))

    def _pairs(
        self, homes: Homes, scratch: Tensor, buffer: Buffer | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        views, copies = [], []
        for member, start, stop, offset in self.pieces:
            tensor, layout, source = homes[member.position], member.layout, scratch
            if buffer is not None and buffer.every > 1:
                first = -(member.span.phase + start) % buffer.every
                copies.append(scratch[offset + first : offset + stop - start : buffer.every])
                views.append(tensor[(start + first) // buffer.every :][: len(copies[-1])])
                continue
            if buffer is not None:
                start, stop, offset = (buffer.length(n, self.block) for n in (start, stop, offset))
                boxes = [(layout.flat(tensor) if buffer.shaped else tensor)[start:stop]]
            elif tensor.is_complex():
                source, offset = torch.view_as_complex(scratch.view(-1, 2)), offset // 2
                boxes = layout.boxes(tensor, start // 2, stop // 2)
            else:
                boxes = layout.boxes(tensor, start, stop)
            for box in boxes:
                copy = source[offset : offset + box.numel()]
                views.append(box)
                copies.append(copy if box.dim() == 1 else copy.view(box.shape))
                offset += box.numel()
        return views, copies


def chunks(pieces: list[Piece], block: int, limit: int, may_cut: bool = True) -> list[Chunk]:
    """Pack pieces into chunks of at most `limit` real numbers.

    All but the last are full. Unless it `may_cut`, a larger piece is a chunk of its own.
    """
    found, limit = [Chunk(block)], max(limit // block, 1) * block
    for member, start, stop, _ in pieces:
        if not may_cut and found[-1].size and stop - start > limit - found[-1].size:
            found.append(Chunk(block))
        while may_cut and stop - start > (room := limit - found[-1].size):
            if room:
                found[-1].add(member, start, start := start + room)
            found.append(Chunk(block))
        found[-1].add(member, start, stop)
    return found


def chunk_limit(device: torch.device, bytes_each: float, is_steady: bool = False) -> int:
    """Return how many elements torch's ops should take at a time, if each needs this scratch.

    A steady limit is lower, and so seldom follows the free memory. Replicas then add in one order.
    """
    if device.type == "cpu":
        return _CPU_CHUNK
    room = min(_SCRATCH / 2 if is_steady else _SCRATCH, devices.free_bytes(device) / 2)
    return max(int(room / bytes_each), SMALLEST_CHUNK)
