"""The codecs whose levels are powers of their codes, stretched to each block's largest value."""

import math

import torch

from surestep.backends.llvm import halves
from surestep.backends.llvm.codecs import Quantised, larger, with_sign
from surestep.backends.llvm.noise import Noise
from surestep.backends.llvm.simd import (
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
from surestep.backends.llvm.tile import TILE
from surestep.state.codecs import SMALLEST_SCALE
from surestep.state.formats import BLOCK
from surestep.state.halves import MAGNITUDE


def pack_nibbles(levels: list[Value]) -> Value:
    """Return the whole parts of floats, two a byte, as low + 16 * high modulo 256."""
    codes = concatenate([level.to(I32) for level in levels])
    low, high = codes.shuffle(range(BLOCK // 2)), codes.shuffle(range(BLOCK // 2, BLOCK))
    return (low + (high << 4)).to(I8)


def load_nibbles(codes: Array, offset: int) -> Value:
    half, offset = divmod(offset, BLOCK // 2)
    packed = codes.load(offset).to(I32)
    return packed >> 4 if half else packed & 15


class _Stretched(Quantised):
    """The scales of a whole tile are worked out at once, one block a lane."""

    top: float

    def open(self, block: Value) -> None:
        super().open(block)
        self.unit = self._unit()

    def _unit(self) -> Value:
        return halves.widen(self.scale[0], torch.bfloat16) * (1 / self.top)

    def close(self) -> None:
        self.maxima = self.tile.function.scratch(I32, TILE * 8)
        self.maxima[self.tile.row * 8] = self.largest.reduce(larger, to=8)

    def settle(self) -> None:
        bits = self.maxima.load(0, TILE * 8).reduce_runs(larger, to=TILE)
        largest = (bits & MAGNITUDE).view(F32)
        largest = select(largest < SMALLEST_SCALE, 0.0, largest)
        largest = select(largest.equals(math.inf), math.nan, largest)
        scales = self.stored_scales(largest)
        self.scales, self.factors = (
            self.tile.function.scratch(t, TILE) for t in (scales.element, F32)
        )
        self.scales[0] = scales
        stretch = select(largest > 0.0, self.top / largest, largest.constant(0.0))
        self.factors[0] = self.factor(stretch)

    def stored_scales(self, largest: Value) -> Value:
        noise = self.hashes.load(0, TILE) >> 16
        return halves.round_stochastic(largest, torch.bfloat16, noise, is_tame=False)

    def factor(self, stretch: Value) -> Value:
        """Return what `level` needs, given what takes the largest magnitude to `top`."""
        return stretch

    def level(self, kept: Value, factor: Value, noise: Noise) -> Value:
        raise NotImplementedError

    def levels(self, block: Value) -> list[Value]:
        """Write the block's scale, and return its levels."""
        self.scale_of(block)[0], factor = self.scales[self.tile.row], self.factors[self.tile.row]
        pairs = zip(self.kept, self.noise().values())
        return [self.level(kept(), factor, noise) for kept, noise in pairs]

    def packed(self, block: Value) -> Value:
        return self.order.to_memory(pack_nibbles(self.levels(block)))


def _root(value: Value, factor: Value, u: Value) -> Value:
    square = fma(abs(value), factor, fma(u, u, -u))
    return square.view(I32).intrinsic("smax", 0).view(F32).sqrt()


class Signed4(_Stretched):
    top = 49.0

    def load(self, offset: int) -> Value:
        half, offset = divmod(offset, BLOCK // 2)
        codes = self.codes.load(offset).to(I16, signed=True)
        level = codes.shift_signed(4) if half else (codes << 12).shift_signed(12)
        square = level * select(level < 0, -level, level)
        return self.order.to_upper_halves(square).shift_signed(16).to(F32)

    def store(self, offset: int, value: Value) -> None:
        self.collect(value, value.view(I32) & MAGNITUDE)

    def level(self, kept: Value, factor: Value, noise: Noise) -> Value:
        root = _root(kept, factor, noise.fraction_plus(3) - 8.0)
        return with_sign(root, kept) + noise.fraction_plus(3)

    def write(self, block: Value) -> None:
        self.codes_of(block)[0] = self.packed(block) ^ 0x88


class Root8(Signed4):
    top = 127.0**2

    def _unit(self) -> Value:
        return self.scale[0]

    def load(self, offset: int) -> Value:
        return halves.signed_square(self.codes.load(offset), self.order)

    def stored_scales(self, largest: Value) -> Value:
        return largest * (1 / self.top)

    def level(self, kept: Value, factor: Value, noise: Noise) -> Value:
        u = noise.fraction_plus(0) - 1.0
        return with_sign(minimum(_root(kept, factor, u) + u, 127.0), kept).to(I32)

    def write(self, block: Value) -> None:
        self.codes_of(block)[0] = self.order.to_memory(concatenate(self.levels(block)).to(I8))


class Unsigned4(_Stretched):
    top = 65536.0

    def load_root(self, offset: int) -> Value:
        half, offset = divmod(offset, BLOCK // 2)
        codes = self.codes.load(offset).to(I16)
        level = (codes >> 4 if half else codes & 15) + 1
        return (self.order.to_upper_halves(level * level) >> 16).to(F32)

    def load(self, offset: int) -> Value:
        return self.load_root(offset) * self.load_root(offset)

    def store(self, offset: int, value: Value) -> None:
        # A rule that has taken this root already shares it.
        self.collect(value.sqrt(), value.view(I32))

    def factor(self, stretch: Value) -> Value:
        return stretch.sqrt()

    def level(self, kept: Value, factor: Value, noise: Noise) -> Value:
        return maximum((kept * factor).sqrt() + noise.fraction_plus(0), 2.0)

    def write(self, block: Value) -> None:
        self.codes_of(block)[0] = self.packed(block) - 0x22
