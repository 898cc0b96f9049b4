"""Loading and storing one block of one moment, as `state.codecs` defines it.

A block is read and written in vectors, named by their offset in the block. A quantised block's
codes depend on its largest value, so `store` only collects and `finish` writes.
"""

import math
from functools import reduce

import torch

from surestep.backends.numba import halves
from surestep.backends.numba.noise import for_state, for_weight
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
from surestep.state.codecs import LOWEST_EXPONENT, POISONED, SMALLEST_SCALE
from surestep.state.formats import BLOCK
from surestep.state.halves import MAGNITUDE, SIGN

_NAN_BITS = 0x7FC00000


class Plain:
    """fp32 or fp64, and the interface of the other codecs."""

    def __init__(self, codes: Array, scale: Array | None) -> None:
        self.codes = codes

    def load(self, offset: int) -> Value:
        return self.codes.load(offset)

    def store(self, offset: int, value: Value, noise: Value) -> None:
        self.codes[offset] = value

    def finish(self, block_hash: Value) -> None:
        """Write what `store` has held back."""


class Bfloat16(Plain):
    def load(self, offset: int) -> Value:
        return halves.widen(self.codes.load(offset), torch.bfloat16)

    def store(self, offset: int, value: Value, noise: Value) -> None:
        self.codes[offset] = halves.round_stochastic(value, torch.bfloat16, for_state(noise))


class _Quantised(Plain):
    def __init__(self, codes: Array, scale: Array | None) -> None:
        assert scale is not None
        self.codes, self.scale = codes, scale
        self.pending: list[tuple[Value, Value]] = []

    def store(self, offset: int, value: Value, noise: Value) -> None:
        self.pending.append((value, for_state(noise)))


def _magnitude_bits(value: Value) -> Value:
    return value.view(I32) & MAGNITUDE


def _largest(vectors: list[Value]) -> Value:
    return reduce(maximum, vectors).reduce(maximum)


def _unsigned_maximum(a: Value, b: Value) -> Value:
    return a.intrinsic("umax", b)


class Signed8(_Quantised):
    def load(self, offset: int) -> Value:
        scale = self.scale[0].to(I32)
        normal = scale << 23
        half = select(scale.equals(POISONED), math.nan, normal.view(F32).constant(0.5))
        codes = self.codes.load(offset).to(I32, signed=True)
        shifted = (((codes & 0x7F) << 19) + normal).view(F32)
        magnitude = minimum(shifted * half, shifted - normal.view(F32))
        return (magnitude.view(I32) | (codes & SIGN)).view(F32)

    def finish(self, block_hash: Value) -> None:
        rounded = [_magnitude_bits(value) + (noise << 3) for value, noise in self.pending]
        top = reduce(_unsigned_maximum, rounded).reduce(_unsigned_maximum) >> 23
        scale = maximum(top - 6, LOWEST_EXPONENT)
        normal = scale << 23
        codes = []
        for value, noise in self.pending:
            shifted = halves.spread(_magnitude_bits(value).view(F32), normal.view(F32))
            code = (shifted.view(I32) + (noise << 3) - normal) >> 19
            codes.append((code & 0x7F) | ((value.view(I32) >> 31) << 7))
        self.codes[0] = concatenate(*codes[:2]).to(I8)
        self.codes[BLOCK // 2] = concatenate(*codes[2:]).to(I8)
        self.scale[0] = select(top >= 254, POISONED, scale).to(I8)


class Unsigned8(_Quantised):
    def load(self, offset: int) -> Value:
        scale = self.scale[0].to(I32)
        poison = select(scale.equals(POISONED), _NAN_BITS, scale.constant(0))
        return (((self.codes.load(offset).to(I32) << 19) + (scale << 23)) | poison).view(F32)

    def finish(self, block_hash: Value) -> None:
        # From here on 13 bits are left, so twice as many lanes fit in a register.
        rounded = [((_magnitude_bits(v) + (noise << 3)) >> 19).to(I16) for v, noise in self.pending]
        top = _largest(rounded) >> 4
        scale = maximum(top - 15, 0)
        codes = [minimum(maximum(code - (scale << 4), 0), 255) for code in rounded]
        self.codes[0] = concatenate(*codes[:2]).to(I8)
        self.codes[BLOCK // 2] = concatenate(*codes[2:]).to(I8)
        self.scale[0] = select(top >= 255, POISONED, scale).to(I8)


class _FourBit(_Quantised):
    def _nibbles(self, offset: int) -> Value:
        """Return a vector's codes, each in the low four bits of its lane, under other bits."""
        half, offset = divmod(offset, BLOCK // 2)
        return self.codes.load(offset).to(I32) >> 4 * half

    def _scale(self) -> Value:
        return halves.widen(self.scale[0], torch.bfloat16)

    def _write_scale(self, top: float, block_hash: Value) -> Value:
        """Store the scale, and return the factor that takes the largest magnitude to `top`."""
        largest = _largest([_magnitude_bits(value) for value, _ in self.pending]).view(F32)
        largest = select(largest < SMALLEST_SCALE, 0.0, largest)
        largest = select(largest.equals(math.inf), math.nan, largest)
        self.scale[0] = halves.round_stochastic(largest, torch.bfloat16, for_weight(block_hash))
        return select(largest > 0.0, top / largest, largest.constant(0.0))

    def _write_codes(self, codes: list[Value]) -> None:
        low, high = concatenate(*codes[:2]), concatenate(*codes[2:])
        self.codes[0] = (low | (high << 4)).to(I8)


def _round_level(low: Value, excess: Value, gap: Value, noise: Value) -> Value:
    """Return the whole float `low`, or one more with probability excess / gap, as an integer."""
    threshold = gap * fma(noise.to(F32), 2.0**-16, 2.0**-17)
    # Adding 2^23 leaves the integer in the low bits. Unlike a conversion, it is defined for NaN.
    return (low + 2.0**23).view(I32) + (excess > threshold).to(I32)


class Signed4(_FourBit):
    def load(self, offset: int) -> Value:
        codes = self._nibbles(offset)
        level = (codes & 7).to(F32)
        magnitude = level * level * (self._scale() * (1 / 49))
        return (magnitude.view(I32) | ((codes << 28) & SIGN)).view(F32)

    def finish(self, block_hash: Value) -> None:
        stretch = self._write_scale(49.0, block_hash)
        codes = []
        for value, noise in self.pending:
            x = abs(value) * stretch
            low = x.sqrt().intrinsic("floor")
            level = _round_level(low, fma(low, low * -1.0, x), fma(low, 2.0, 1.0), noise)
            codes.append((level & 7) | ((value.view(I32) >> 31) << 3))
        self._write_codes(codes)


class Unsigned4(_FourBit):
    def _squared_level(self, offset: int) -> Value:
        level = (self._nibbles(offset) & 15).to(F32) + 1.0
        return level * level

    def load(self, offset: int) -> Value:
        square = self._squared_level(offset)
        return square * square * (self._scale() * 2.0**-16)

    def load_root(self, offset: int, factor: Value) -> Value:
        """Return factor * sqrt(load(offset)), with one square root for the whole block."""
        return self._squared_level(offset) * (self._scale().sqrt() * 2.0**-8 * factor)

    def finish(self, block_hash: Value) -> None:
        stretch = self._write_scale(65536.0, block_hash)
        codes = []
        for value, noise in self.pending:
            # The rule has already taken value.sqrt(), and LLVM reuses it.
            low = maximum((value.sqrt() * stretch.sqrt()).sqrt().intrinsic("floor"), 1.0)
            below, above = low * low, (low + 1.0) * (low + 1.0)
            below = below * below * -1.0
            excess, gap = fma(value, stretch, below), fma(above, above, below)
            codes.append(_round_level(low - 1.0, excess, gap, noise) & 15)
        self._write_codes(codes)


CODECS: dict[int, tuple[type[Plain], ...]] = {
    64: (Plain, Plain, Plain),
    32: (Plain, Plain, Plain),
    16: (Bfloat16, Bfloat16, Bfloat16),
    8: (Signed8, Unsigned8, Unsigned8),
    4: (Signed4, Unsigned4, Unsigned4),
}
