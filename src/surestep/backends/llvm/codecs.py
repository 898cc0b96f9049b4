"""Loading and storing one slot, as `state.codecs` defines it.

A kernel takes a tile of blocks through two loops. In the first it opens each block, loads and
stores its vectors, named by their offset, and closes it. A quantised block's codes depend on its
largest value, so there `store` only collects. Then the kernel settles the tile's scales, and in the
second loop writes each block. At 16 and 8 bits, stored values must be tame (see `halves.tame`).
"""

import math
from collections.abc import Iterator

import torch

from surestep.backends.llvm import halves
from surestep.backends.llvm.driver import Work
from surestep.backends.llvm.noise import Noise
from surestep.backends.llvm.simd import (
    F32,
    I8,
    I16,
    I32,
    Array,
    Value,
    Variable,
    concatenate,
    fma,
    maximum,
    minimum,
    select,
)
from surestep.backends.llvm.tile import TILE, Kept, Tile
from surestep.state.codecs import FINE_CARRY, FINE_LEAST_SCALE, FINE_TOP, POISONED
from surestep.state.formats import BLOCK, scales_key
from surestep.state.halves import MAGNITUDE, SIGN


class Plain:
    """fp32 or fp64, and the interface of the other codecs."""

    unit: Value
    """What a quantised block's `load` counts in."""
    noise_bits = 32
    """How many of the lower bits of its hashes the codec uses."""

    def __init__(self, work: Work, tile: Tile, key: str) -> None:
        self.work, self.tile, self.key, self.order = work, tile, key, work.order
        self.hashes = tile.function.scratch(I32, TILE)
        """This slot's hash for each block of the tile."""

    def set_hashes(self, hashes: Value) -> None:
        self.hashes[0] = hashes if self.noise_bits == 32 else hashes & ((1 << self.noise_bits) - 1)

    def noise(self) -> dict[int, Noise]:
        return self.work.noise.vectors(self.hashes[self.tile.row])

    def codes_of(self, block: Value) -> Array:
        return self.work.block_of(self.key, block)

    def open(self, block: Value) -> None:
        self.codes, self.noises = self.codes_of(block), self.noise()

    def load(self, offset: int) -> Value:
        return self.codes.load(offset)

    def load_root(self, offset: int) -> Value:
        """Return sqrt(load(offset))."""
        return self.load(offset).sqrt()

    def store(self, offset: int, value: Value) -> None:
        self.codes[offset] = value

    def close(self) -> None:
        pass

    def settle(self) -> None:
        pass

    def write(self, block: Value) -> None:
        pass


class Sampled(Plain):
    """Holds every so manyth element. They pass through a block on the stack, among zeros."""

    def __init__(self, work: Work, tile: Tile, key: str) -> None:
        super().__init__(work, tile, key)
        self._kept, self._every = work.arrays[key], work.variant.format.every
        self.codes = tile.function.scratch(self._kept.element, BLOCK)

    def _places(self) -> Iterator[tuple[Value, Value]]:
        """Loop over the block's samples: each one's place in the block, and in the slot."""
        work, function = self.work, self.tile.function
        first = work.first_sample(self._block, self._every)
        index = Variable(function, (work.first + self._block * BLOCK + first) // self._every)
        for place in function.loop(first, work.block_length, self._every):
            yield place, index.value
            index.value += 1

    def open(self, block: Value) -> None:
        self._block = block
        self.tile.function.zero_bytes(
            self.codes.address, BLOCK * self.work.variant.compute_dtype.itemsize
        )
        for place, index in self._places():
            self.codes[place] = self._kept[index]

    def close(self) -> None:
        for place, index in self._places():
            self._kept[index] = self.codes[place]


class Bfloat16(Plain):
    noise_bits = 16

    def load(self, offset: int) -> Value:
        return halves.widen(self.codes.load(offset), torch.bfloat16, self.order)

    def store(self, offset: int, value: Value) -> None:
        self.codes[offset] = halves.round_stochastic(
            value, torch.bfloat16, self.noises[offset].for_state(self.noise_bits), True, self.order
        )


def with_sign(magnitude: Value, value: Value) -> Value:
    return (magnitude.view(I32) | (value.view(I32) & SIGN)).view(F32)


def larger(a: Value, b: Value) -> Value:
    """Compare bit patterns without a sign, so that NaN is the largest."""
    return a.intrinsic("umax", b)


class Quantised(Plain):
    def scale_of(self, block: Value) -> Array:
        return self.work.block_of(scales_key(self.key), block)

    def open(self, block: Value) -> None:
        super().open(block)
        self.scale = self.scale_of(block)
        self.kept: list[Kept] = []

    def collect(self, value: Value, magnitude: Value) -> None:
        self.largest: Value = larger(self.largest, magnitude) if self.kept else magnitude
        self.kept.append(self.tile.keep(value))


class _EightBit(Quantised):
    """After rounding, a value's upper 16 bits hold it, so twice as many lanes fit in a register."""

    mantissa: int
    magnitude_bits: int

    def open(self, block: Value) -> None:
        super().open(block)
        self.exponent = self.scale[0].to(I32)
        self.unit = select(self.exponent.equals(POISONED), math.nan, self._unit())

    def _unit(self) -> Value:
        return self.exponent.view(F32).constant(1.0)

    def store(self, offset: int, value: Value) -> None:
        noise = self.noises[offset].for_state(self.noise_bits)
        rounded = self.order.from_upper_halves(value.view(I32) + noise)
        self.collect(rounded, rounded & self.magnitude_bits)

    def close(self) -> None:
        top = self.largest.reduce(larger) >> 7
        scale = top.intrinsic("usub.sat", 15)
        self.scale[0] = (scale | (top >= 255).to(I16, signed=True)).to(I8)
        self.lowest = self.tile.keep(scale << 7)

    def count(self, rounded: Value) -> Value:
        """Return each magnitude's number of levels above the block's lowest."""
        above = (rounded & self.magnitude_bits).intrinsic("usub.sat", self.lowest())
        return minimum(above >> (7 - self.mantissa), 255).to(I8)


class Signed8(_EightBit):
    mantissa, magnitude_bits, noise_bits = 3, 0x7FFF, 20

    def _unit(self) -> Value:
        # 2^scale is too large for fp32, so 120 of its octaves are applied in `load`.
        return ((self.exponent + (127 - 120)) << 23).view(F32)

    def load(self, offset: int) -> Value:
        codes = self.codes.load(offset)
        if self.order.evens_first:
            bits = self.order.to_upper_halves((codes.to(I16, signed=True) << 4) & 0x87F0)
        else:
            bits = (codes.to(I32, signed=True) << 20) & (SIGN | 0x7F << 20)
        return bits.view(F32) * 2.0**120

    def write(self, block: Value) -> None:
        rounded = concatenate([kept() for kept in self.kept])
        counts, signs = self.count(rounded), minimum(maximum(rounded, -128), 127).to(I8) & 0x80
        self.codes_of(block)[0] = select(counts > 7, counts, counts.constant(0)) | signs


class Fine8(_EightBit):
    """Its small values round on a grid that the scale sets, so all wait for the second loop."""

    mantissa, magnitude_bits, noise_bits = 5, 0x7FFF, 18

    def _unit(self) -> Value:
        return (self.exponent << 23).view(F32) * 0.5

    def load(self, offset: int) -> Value:
        upper = self.order.to_upper_halves(self.codes.load(offset).to(I16, signed=True) << 2)
        folded = ((upper & 0x7F << 18) | 128 << 23).view(F32)
        return (minimum(folded, fma(folded, 2.0, -4.0)).view(I32) | (upper & SIGN)).view(F32)

    def store(self, offset: int, value: Value) -> None:
        self.collect(value, value.view(I32) & MAGNITUDE)

    def close(self) -> None:
        top = (self.largest.reduce(larger) + FINE_CARRY) >> 23
        scale = maximum(top - 3, FINE_LEAST_SCALE)
        self.scale[0] = (scale | (top >= 255).to(I32, signed=True)).to(I8)
        self.lowest = self.tile.keep(scale << 23)

    def write(self, block: Value) -> None:
        start, uppers = self.lowest(), []
        for kept, noise in zip(self.kept, self.noise().values()):
            magnitude = abs(value := kept())
            folded = maximum(fma(magnitude, 0.5, start.view(F32)), magnitude)
            signed = with_sign(folded, value).view(I32)
            uppers.append(self.order.from_upper_halves(signed + noise.for_state(self.noise_bits)))
        above = concatenate(uppers) - (start >> 16).to(I16)
        counts = minimum((above & 0x7FFF) >> 2, FINE_TOP)
        self.codes_of(block)[0] = (counts | ((above >> 8) & 0x80)).to(I8)


class Unsigned8(_EightBit):
    # A sign bit can only be a NaN's, and then counts as a huge exponent.
    mantissa, magnitude_bits, noise_bits = 4, 0xFFFF, 19

    def load(self, offset: int) -> Value:
        codes = self.codes.load(offset)
        if self.order.evens_first:
            upper = (codes.to(I16) << 3) + (self.exponent << 7).to(I16)
            return self.order.to_upper_halves(upper).view(F32)
        return ((codes.to(I32) << 19) + (self.exponent << 23)).view(F32)

    def write(self, block: Value) -> None:
        self.codes_of(block)[0] = self.count(concatenate([kept() for kept in self.kept]))
