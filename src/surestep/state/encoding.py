"""One slot at 8 or 4 bits, as one tensor of bytes: all its codes, and then each block's scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from surestep.rules.declarations import Code
from surestep.state import halves, noise
from surestep.state.codecs import CODECS
from surestep.state.formats import BLOCK, Buffer, coded_buffers
from surestep.state.layout import Layout, read_run

CHUNK = 2**18
"""Elements converted at a time, which bounds the temporaries of reading, saving and loading."""


def chunks(start: int, stop: int, size: int = CHUNK) -> Iterator[tuple[int, int]]:
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def _rows(flat: Tensor, count: int, width: int) -> Tensor:
    return pad(flat, (0, count * width - flat.numel())).reshape(count, width)


@dataclass(frozen=True)
class Encoding:
    """All that is needed to read the bytes. Elements are counted in the layout's order."""

    bits: int
    code: Code
    layout: Layout

    @cached_property
    def _buffers(self) -> tuple[Buffer, Buffer]:
        return coded_buffers("", self.bits, self.code)

    @cached_property
    def nbytes(self) -> int:
        return sum(buffer.nbytes(self.layout.numel, BLOCK) for buffer in self._buffers)

    def split(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the codes and of the scales."""
        codes, scales = self._buffers
        end = codes.nbytes(self.layout.numel, BLOCK)
        return packed[:end], packed[end:].view(scales.dtype)

    def run(self, packed: Tensor, start: int, stop: int) -> list[Tensor]:
        """Return views of the codes and of the scales of these elements. Start on a block."""
        return [
            part[buffer.length(start, BLOCK) : buffer.length(stop, BLOCK)]
            for buffer, part in zip(self._buffers, self.split(packed))
        ]

    def decode(self, packed: Tensor, start: int, stop: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's place, counted from `start`, and its values. Start on a block."""
        codec = CODECS[self.bits, self.code]
        for first, last in chunks(start, stop):
            codes, scales = self.run(packed, first, last)
            rows = _rows(codes, len(scales), self._buffers[0].per_block)
            values = codec.decode(rows, scales.unsqueeze(1)).view(-1)
            yield slice(first - start, last - start), values[: last - first]

    def encode(
        self, packed: Tensor, read: Callable[[int, int], Tensor], edited_at: int | None = None
    ) -> None:
        """Overwrite `packed`. `read` returns a run of the values as fp32.

        They round to nearest, unless they were edited at some step. Edits round stochastically, or
        a small one that is made at every step would be lost every time.
        """
        codec = CODECS[self.bits, self.code]
        for first, last in chunks(0, self.layout.numel):
            codes, scales = self.run(packed, first, last)
            rows = _rows(read(first, last), len(scales), BLOCK)
            rounding = None if edited_at is None else self._noise(rows, edited_at)
            new_codes, new_scales = codec.encode(rows, rounding)
            codes.copy_(new_codes.view(-1)[: len(codes)])
            scales.copy_(new_scales.view(-1))

    def _noise(self, rows: Tensor, step: int) -> Tensor:
        found = noise.for_edits(rows, step)
        if self.bits == 8:
            return found
        # These levels are not exact floats, and their saved form is less so. Neither may move.
        is_saved_form = ((halves.bits(rows) & 0xFFFF) == 0).all(-1, keepdim=True)
        lower, upper = ((x & 0xFFFF).clamp(16, 0xFFEF) for x in (found, found >> 16))
        return (upper << 16 | lower).masked_fill(is_saved_form, noise.nearest_hash(4, self.code))

    def zeros(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros(self.nbytes, dtype=torch.uint8, device=device)


@dataclass(frozen=True, kw_only=True)
class Converter:
    """Converts a whole slot to and from its saved form, with torch ops. A subclass has kernels."""

    edited_at: int | None = None
    """The step count, if values that are wider than the saved form are to be taken for edits."""

    def is_edit(self, values: Tensor) -> bool:
        return self.edited_at is not None and values.dtype != torch.bfloat16

    def decode(self, encoding: Encoding, packed: Tensor, flat: Tensor) -> None:
        """Write the values into `flat`, which is on any device."""
        for place, values in encoding.decode(packed, 0, len(flat)):
            flat[place] = halves.round_nearest(values, flat.dtype) if flat.itemsize == 2 else values

    def encode(self, encoding: Encoding, packed: Tensor, values: Tensor) -> None:
        """Overwrite `packed` with `values`, which have any dtype, strides and device."""
        read = partial(read_run, values, encoding.layout, device=packed.device)
        encoding.encode(packed, read, self.edited_at if self.is_edit(values) else None)


TORCH_OPS = Converter()
