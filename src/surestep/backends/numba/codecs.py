"""Loading and storing one moment, as `state.codecs` defines it.

A rule takes a tile of blocks through two loops. In the first it opens each block, loads and stores
its vectors, named by their offset, and closes it. A quantised block's codes depend on its largest
value, so there `store` only collects. Then the rule settles the tile's scales, and in the second
loop writes each block. Stored values must be tame (see `halves.tame`).
"""

import math

import torch

from surestep.backends.numba import halves
from surestep.backends.numba.driver import Work
from surestep.backends.numba.noise import Noise
from surestep.backends.numba.simd import (
    F32,
    I8,
    I16,
    I32,
    Array,
    Value,
    concatenate,
    fma,
    maximum,
    minimum,
    select,
)
from surestep.backends.numba.tile import TILE, Kept, Tile
from surestep.state.codecs import POISONED, SMALLEST_SCALE
from surestep.state.formats import BLOCK, MOMENTS, SCALES
from surestep.state.halves import MAGNITUDE, SIGN


class Plain:
    """fp32 or fp64, and the interface of the other codecs."""

    unit: Value | float = 1.0
    """What `load` counts in. The rule folds it into its coefficients, which saves a multiply."""

    def __init__(self, work: Work, tile: Tile, column: int) -> None:
        self.work, self.tile, self.column, self.order = work, tile, column, work.order

    def codes_of(self, block: Value) -> Array:
        return self.work.block_of(MOMENTS[self.column], block)

    def open(self, block: Value) -> None:
        self.codes = self.codes_of(block)

    def load(self, offset: int) -> Value:
        return self.codes.load(offset)

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        self.codes[offset] = value

    def close(self) -> None:
        pass

    def settle(self, hashes: Value) -> None:
        pass

    def write(self, block: Value, noises: list[Noise]) -> None:
        pass


class Bfloat16(Plain):
    def load(self, offset: int) -> Value:
        return halves.widen(self.codes.load(offset), torch.bfloat16, self.order)

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        rounding = noise.for_state(16)
        self.codes[offset] = halves.round_stochastic(
            value, torch.bfloat16, rounding, is_tame=True, order=self.order
        )


def _larger(a: Value, b: Value) -> Value:
    """Compare bit patterns without a sign, so that NaN is the largest."""
    return a.intrinsic("umax", b)


class _Quantised(Plain):
    def scale_of(self, block: Value) -> Array:
        return self.work.block_of(SCALES, block) + self.column

    def open(self, block: Value) -> None:
        super().open(block)
        self.scale = self.scale_of(block)
        self.kept: list[Kept] = []

    def collect(self, value: Value, magnitude: Value) -> None:
        self.largest: Value = _larger(self.largest, magnitude) if self.kept else magnitude
        self.kept.append(self.tile.keep(value))


class _EightBit(_Quantised):
    """After rounding, a value's upper 16 bits hold it, so twice as many lanes fit in a register."""

    mantissa: int
    magnitude_bits: int

    def open(self, block: Value) -> None:
        super().open(block)
        self.exponent = self.scale[0].to(I32)
        self.unit = select(self.exponent.equals(POISONED), math.nan, self._unit())

    def _unit(self) -> Value:
        return self.exponent.view(F32).constant(1.0)

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        rounded = self.order.from_upper_halves(
            value.view(I32) + noise.for_state(23 - self.mantissa)
        )
        self.collect(rounded, rounded & self.magnitude_bits)

    def close(self) -> None:
        top = self.largest.reduce(_larger) >> 7
        scale = top.intrinsic("usub.sat", 15)
        self.scale[0] = (scale | (top >= 255).to(I16, signed=True)).to(I8)
        self.lowest = self.tile.keep(scale << 7)

    def count(self, rounded: Value) -> Value:
        """Return each magnitude's number of levels above the block's lowest."""
        above = (rounded & self.magnitude_bits).intrinsic("usub.sat", self.lowest())
        return minimum(above >> (7 - self.mantissa), 255).to(I8)


class Signed8(_EightBit):
    mantissa, magnitude_bits = 3, 0x7FFF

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

    def write(self, block: Value, noises: list[Noise]) -> None:
        rounded = concatenate([kept() for kept in self.kept])
        counts, signs = self.count(rounded), minimum(maximum(rounded, -128), 127).to(I8) & 0x80
        self.codes_of(block)[0] = select(counts > 7, counts, counts.constant(0)) | signs


class Unsigned8(_EightBit):
    # A sign bit can only be a NaN's, and then counts as a huge exponent.
    mantissa, magnitude_bits = 4, 0xFFFF

    def load(self, offset: int) -> Value:
        codes = self.codes.load(offset)
        if self.order.evens_first:
            upper = (codes.to(I16) << 3) + (self.exponent << 7).to(I16)
            return self.order.to_upper_halves(upper).view(F32)
        return ((codes.to(I32) << 19) + (self.exponent << 23)).view(F32)

    def write(self, block: Value, noises: list[Noise]) -> None:
        self.codes_of(block)[0] = self.count(concatenate([kept() for kept in self.kept]))


def pack_nibbles(levels: list[Value]) -> Value:
    """Return the whole parts of floats, two a byte, as low + 16 * high modulo 256."""
    codes = concatenate([level.to(I32) for level in levels])
    low, high = codes.shuffle(range(BLOCK // 2)), codes.shuffle(range(BLOCK // 2, BLOCK))
    return (low + (high << 4)).to(I8)


def load_nibbles(codes: Array, offset: int) -> Value:
    half, offset = divmod(offset, BLOCK // 2)
    packed = codes.load(offset).to(I32)
    return packed >> 4 if half else packed & 15


class _FourBit(_Quantised):
    """The scales of a whole tile are worked out at once, one block a lane."""

    top: float
    unit: Value

    def open(self, block: Value) -> None:
        super().open(block)
        self.unit = halves.widen(self.scale[0], torch.bfloat16) * (1 / self.top)

    def close(self) -> None:
        self.maxima = self.tile.function.scratch(I32, TILE * 8)
        self.maxima[self.tile.slot * 8] = self.largest.reduce(_larger, to=8)

    def settle(self, hashes: Value) -> None:
        bits = self.maxima.load(0, TILE * 8)
        while bits.lanes > TILE:
            bits = _larger(*(bits.shuffle(range(side, bits.lanes, 2)) for side in (0, 1)))
        largest = (bits & MAGNITUDE).view(F32)
        largest = select(largest < SMALLEST_SCALE, 0.0, largest)
        largest = select(largest.equals(math.inf), math.nan, largest)
        self.scales, self.factors = (self.tile.function.scratch(t, TILE) for t in (I16, F32))
        self.scales[0] = halves.round_stochastic(largest, torch.bfloat16, hashes >> 16, True)
        stretch = select(largest > 0.0, self.top / largest, largest.constant(0.0))
        self.factors[0] = self.factor(stretch)

    def factor(self, stretch: Value) -> Value:
        """Return what `level` needs, given what takes the largest magnitude to `top`."""
        return stretch

    def level(self, kept: Value, factor: Value, noise: Noise) -> Value:
        raise NotImplementedError

    def packed(self, block: Value, noises: list[Noise]) -> Value:
        """Write the block's scale, and return its levels, two a byte."""
        self.scale_of(block)[0], factor = self.scales[self.tile.slot], self.factors[self.tile.slot]
        levels = [self.level(kept(), factor, noise) for kept, noise in zip(self.kept, noises)]
        return self.order.to_memory(pack_nibbles(levels))


class Signed4(_FourBit):
    top = 49.0

    def load(self, offset: int) -> Value:
        half, offset = divmod(offset, BLOCK // 2)
        codes = self.codes.load(offset).to(I16, signed=True)
        level = codes.shift_signed(4) if half else (codes << 12).shift_signed(12)
        square = level * select(level < 0, -level, level)
        return self.order.to_upper_halves(square).shift_signed(16).to(F32)

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        self.collect(value, value.view(I32) & MAGNITUDE)

    def level(self, kept: Value, factor: Value, noise: Noise) -> Value:
        u = noise.fraction_plus(3) - 8.0
        square = fma(abs(kept), factor, fma(u, u, -u))
        root = square.view(I32).intrinsic("smax", 0).view(F32).sqrt()
        return (root.view(I32) | (kept.view(I32) & SIGN)).view(F32) + noise.fraction_plus(3)

    def write(self, block: Value, noises: list[Noise]) -> None:
        self.codes_of(block)[0] = self.packed(block, noises) ^ 0x88


class Unsigned4(_FourBit):
    top = 65536.0

    def load_root(self, offset: int) -> Value:
        """Return sqrt(load(offset))."""
        half, offset = divmod(offset, BLOCK // 2)
        codes = self.codes.load(offset).to(I16)
        level = (codes >> 4 if half else codes & 15) + 1
        return (self.order.to_upper_halves(level * level) >> 16).to(F32)

    def load(self, offset: int) -> Value:
        return self.load_root(offset) * self.load_root(offset)

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        # The rule has already taken this root, and kept it.
        self.collect(value.sqrt(), value.view(I32))

    def factor(self, stretch: Value) -> Value:
        return stretch.sqrt()

    def level(self, kept: Value, factor: Value, noise: Noise) -> Value:
        return maximum((kept * factor).sqrt() + noise.fraction_plus(0), 2.0)

    def write(self, block: Value, noises: list[Noise]) -> None:
        self.codes_of(block)[0] = self.packed(block, noises) - 0x22


CODECS: dict[int, tuple[type[Plain], ...]] = {
    64: (Plain, Plain, Plain),
    32: (Plain, Plain, Plain),
    16: (Bfloat16, Bfloat16, Bfloat16),
    8: (Signed8, Unsigned8, Unsigned8),
    4: (Signed4, Unsigned4, Unsigned4),
}
