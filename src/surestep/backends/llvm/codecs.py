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
from surestep.rules.declarations import Code
from surestep.state.codecs import FINE_CARRY, FINE_LEAST_SCALE, FINE_TOP, POISONED, SMALLEST_SCALE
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


def _larger(a: Value, b: Value) -> Value:
    """Compare bit patterns without a sign, so that NaN is the largest."""
    return a.intrinsic("umax", b)


class _Quantised(Plain):
    def scale_of(self, block: Value) -> Array:
        return self.work.block_of(scales_key(self.key), block)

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

    def store(self, offset: int, value: Value) -> None:
        noise = self.noises[offset].for_state(self.noise_bits)
        rounded = self.order.from_upper_halves(value.view(I32) + noise)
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
        top = (self.largest.reduce(_larger) + FINE_CARRY) >> 23
        scale = maximum(top - 3, FINE_LEAST_SCALE)
        self.scale[0] = (scale | (top >= 255).to(I32, signed=True)).to(I8)
        self.lowest = self.tile.keep(scale << 23)

    def write(self, block: Value) -> None:
        start, uppers = self.lowest(), []
        for kept, noise in zip(self.kept, self.noise().values()):
            magnitude = abs(value := kept())
            folded = maximum(fma(magnitude, 0.5, start.view(F32)), magnitude).view(I32)
            signed = folded | (value.view(I32) & SIGN)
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

    def open(self, block: Value) -> None:
        super().open(block)
        self.unit = halves.widen(self.scale[0], torch.bfloat16) * (1 / self.top)

    def close(self) -> None:
        self.maxima = self.tile.function.scratch(I32, TILE * 8)
        self.maxima[self.tile.row * 8] = self.largest.reduce(_larger, to=8)

    def settle(self) -> None:
        bits = self.maxima.load(0, TILE * 8).reduce_runs(_larger, to=TILE)
        largest = (bits & MAGNITUDE).view(F32)
        largest = select(largest < SMALLEST_SCALE, 0.0, largest)
        largest = select(largest.equals(math.inf), math.nan, largest)
        self.scales, self.factors = (self.tile.function.scratch(t, TILE) for t in (I16, F32))
        noise = self.hashes.load(0, TILE) >> 16
        self.scales[0] = halves.round_stochastic(largest, torch.bfloat16, noise, is_tame=False)
        stretch = select(largest > 0.0, self.top / largest, largest.constant(0.0))
        self.factors[0] = self.factor(stretch)

    def factor(self, stretch: Value) -> Value:
        """Return what `level` needs, given what takes the largest magnitude to `top`."""
        return stretch

    def level(self, kept: Value, factor: Value, noise: Noise) -> Value:
        raise NotImplementedError

    def packed(self, block: Value) -> Value:
        """Write the block's scale, and return its levels, two a byte."""
        self.scale_of(block)[0], factor = self.scales[self.tile.row], self.factors[self.tile.row]
        pairs = zip(self.kept, self.noise().values())
        levels = [self.level(kept(), factor, noise) for kept, noise in pairs]
        return self.order.to_memory(pack_nibbles(levels))


class Signed4(_FourBit):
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
        u = noise.fraction_plus(3) - 8.0
        square = fma(abs(kept), factor, fma(u, u, -u))
        root = square.view(I32).intrinsic("smax", 0).view(F32).sqrt()
        return (root.view(I32) | (kept.view(I32) & SIGN)).view(F32) + noise.fraction_plus(3)

    def write(self, block: Value) -> None:
        self.codes_of(block)[0] = self.packed(block) ^ 0x88


class Unsigned4(_FourBit):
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


CODECS: dict[tuple[int, Code], type[Plain]] = {
    **{(bits, code): Plain for bits in (64, 32) for code in Code},
    (16, Code.SIGNED): Bfloat16,
    (16, Code.UNSIGNED): Bfloat16,
    (8, Code.SIGNED): Signed8,
    (8, Code.FINE): Fine8,
    (8, Code.UNSIGNED): Unsigned8,
    (4, Code.SIGNED): Signed4,
    (4, Code.UNSIGNED): Unsigned4,
}
