"""Loading and storing one block of one moment, as `state.codecs` defines it.

A block is read and written in vectors, named by their offset in the block. A quantised block's
codes depend on its largest value, so `store` only collects. Then `finish` writes the scale, and
returns what `write` needs to write the codes. Stored values must be tame (see `halves.tame`).
"""

import math
from functools import reduce

import torch

from surestep.backends.numba import halves
from surestep.backends.numba.noise import Noise, block_noise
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
from surestep.state.codecs import POISONED, SMALLEST_SCALE
from surestep.state.formats import BLOCK
from surestep.state.halves import MAGNITUDE, SIGN


class Plain:
    """fp32 or fp64, and the interface of the other codecs."""

    unit: Value | float = 1.0
    """What `load` counts in. The rule folds it into its coefficients, which saves a multiply."""

    def __init__(self, codes: Array, scale: Array | None) -> None:
        self.codes = codes

    def load(self, offset: int) -> Value:
        return self.codes.load(offset)

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        self.codes[offset] = value

    def finish(self) -> list[Value]:
        return []

    @staticmethod
    def write(codes: Array, *finished: Value) -> None:
        pass


class Bfloat16(Plain):
    def load(self, offset: int) -> Value:
        return halves.widen(self.codes.load(offset), torch.bfloat16)

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        rounding = noise.for_state(16)
        self.codes[offset] = halves.round_stochastic(value, torch.bfloat16, rounding, is_tame=True)


def _largest(vectors: list[Value]) -> Value:
    return reduce(maximum, vectors).reduce(maximum)


class _EightBit(Plain):
    """After rounding, 16 bits hold a value, so twice as many lanes fit in a register."""

    mantissa: int

    def __init__(self, codes: Array, scale: Array | None) -> None:
        assert scale is not None
        self.codes, self.scale, self.exponent = codes, scale, scale[0].to(I32)
        self.unit = select(self.exponent.equals(POISONED), math.nan, self._unit())
        self.rounded: list[Value] = []

    def _unit(self) -> Value:
        return self.exponent.view(F32).constant(1.0)

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        dropped = 23 - self.mantissa
        self.rounded.append(((value.view(I32) + noise.for_state(dropped)) >> dropped).to(I16))

    def _finish(self, magnitudes: list[Value]) -> list[Value]:
        top = _largest(magnitudes) >> self.mantissa
        scale = top.intrinsic("usub.sat", 15)
        self.scale[0] = (scale | (top >= 255).to(I16, signed=True)).to(I8)
        return [scale << self.mantissa, *self.rounded]


def _count_from(lowest: Value, magnitudes: Value) -> Value:
    return minimum(magnitudes.intrinsic("usub.sat", lowest), 255).to(I8)


class Signed8(_EightBit):
    mantissa = 3

    def _unit(self) -> Value:
        # 2^scale is too large for fp32, so 120 of its octaves are applied in `load`.
        return ((self.exponent + (127 - 120)) << 23).view(F32)

    def load(self, offset: int) -> Value:
        codes = self.codes.load(offset).to(I32, signed=True)
        return ((codes << 20) & (SIGN | 0x7F << 20)).view(F32) * 2.0**120

    def finish(self) -> list[Value]:
        return self._finish([x & 0x7FF for x in self.rounded])

    @staticmethod
    def write(codes: Array, *finished: Value) -> None:
        rounded = concatenate(finished[1:])
        counts, signs = _count_from(finished[0], rounded & 0x7FF), (rounded >> 4).to(I8) & 0x80
        codes[0] = select(counts > 7, counts, counts.constant(0)) | signs


class Unsigned8(_EightBit):
    mantissa = 4

    def load(self, offset: int) -> Value:
        return ((self.codes.load(offset).to(I32) << 19) + (self.exponent << 23)).view(F32)

    def finish(self) -> list[Value]:
        # A sign bit can only be a NaN's, and then counts as a huge exponent.
        return self._finish(self.rounded)

    @staticmethod
    def write(codes: Array, *finished: Value) -> None:
        codes[0] = _count_from(finished[0], concatenate(finished[1:]))


class _FourBit(Plain):
    top: float
    unit: Value

    def __init__(self, codes: Array, scale: Array | None) -> None:
        assert scale is not None
        self.codes, self.scale = codes, scale
        self.unit = halves.widen(scale[0], torch.bfloat16) * (1 / self.top)
        self.values: list[Value] = []

    def store(self, offset: int, value: Value, noise: Noise) -> None:
        self.values.append(value)
        self.block_hash = noise.block_hash

    def _write_scale(self) -> Value:
        """Store the scale, and return the factor that takes the largest magnitude to `top`."""
        largest = _largest([value.view(I32) & MAGNITUDE for value in self.values]).view(F32)
        largest = select(largest < SMALLEST_SCALE, 0.0, largest)
        largest = select(largest.equals(math.inf), math.nan, largest)
        noise = self.block_hash >> 16
        self.scale[0] = halves.round_stochastic(largest, torch.bfloat16, noise, is_tame=True)
        return select(largest > 0.0, self.top / largest, largest.constant(0.0))


def pack_nibbles(levels: list[Value]) -> Value:
    """Return the whole parts of floats, two a byte, as low + 16 * high modulo 256."""
    codes = concatenate([level.to(I32) for level in levels])
    low, high = codes.shuffle(range(BLOCK // 2)), codes.shuffle(range(BLOCK // 2, BLOCK))
    return (low + (high << 4)).to(I8)


def load_nibbles(codes: Array, offset: int) -> Value:
    half, offset = divmod(offset, BLOCK // 2)
    packed = codes.load(offset).to(I32)
    return packed >> 4 if half else packed & 15


class Signed4(_FourBit):
    top = 49.0

    def load(self, offset: int) -> Value:
        half, offset = divmod(offset, BLOCK // 2)
        codes = self.codes.load(offset).to(I32, signed=True)
        level = (codes.shift_signed(4) if half else (codes << 28).shift_signed(28)).to(F32)
        return level * abs(level)

    def finish(self) -> list[Value]:
        return [self._write_scale(), self.block_hash, *self.values]

    @staticmethod
    def write(codes: Array, *finished: Value) -> None:
        stretch, block_hash, *values = finished
        levels = []
        for value, noise in zip(values, block_noise(block_hash)):
            u = noise.fraction_plus(3) - 8.0
            root = maximum(fma(abs(value), stretch, fma(u, u, -u)), 0.0).sqrt()
            level = (root.view(I32) | (value.view(I32) & SIGN)).view(F32)
            levels.append(level + noise.fraction_plus(3))
        codes[0] = pack_nibbles(levels) ^ 0x88


class Unsigned4(_FourBit):
    top = 65536.0

    def load_root(self, offset: int) -> Value:
        """Return sqrt(load(offset))."""
        level = load_nibbles(self.codes, offset).to(F32) + 1.0
        return level * level

    def load(self, offset: int) -> Value:
        return self.load_root(offset) * self.load_root(offset)

    def finish(self) -> list[Value]:
        # The rule has already taken these roots, and LLVM reuses them.
        roots = [value.sqrt() for value in self.values]
        return [self._write_scale().sqrt(), self.block_hash, *roots]

    @staticmethod
    def write(codes: Array, *finished: Value) -> None:
        stretch, block_hash, *roots = finished
        levels = [
            maximum((root * stretch).sqrt() + noise.fraction_plus(0), 2.0)
            for root, noise in zip(roots, block_noise(block_hash))
        ]
        codes[0] = pack_nibbles(levels) - 0x22


CODECS: dict[int, tuple[type[Plain], ...]] = {
    64: (Plain, Plain, Plain),
    32: (Plain, Plain, Plain),
    16: (Bfloat16, Bfloat16, Bfloat16),
    8: (Signed8, Unsigned8, Unsigned8),
    4: (Signed4, Unsigned4, Unsigned4),
}
