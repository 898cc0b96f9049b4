"""Loading and storing one slot, as `state.codecs` defines it.

A kernel enters a tile of blocks, and takes it through two loops. In the first it opens each block,
loads and stores its vectors, named by their offset, and closes it. A quantised block's codes depend
on its largest value, so there `store` only collects. Then the kernel settles the tile's scales, and
in the second loop encodes each vector and writes each block. Outside those loops, a vector has one
block in each lane.

At 16 and 8 bits, stored values must be tame (see `halves.tame`).
"""

import math
from collections.abc import Callable, Iterator

import torch

from surestep.backends.llvm import halves
from surestep.backends.llvm.driver import Work
from surestep.backends.llvm.lanes import blended, saturated
from surestep.backends.llvm.noise import for_state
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
from surestep.backends.llvm.tile import Kept, Tile
from surestep.state.codecs import FINE_CARRY, FINE_LEAST_SCALE, FINE_TOP, POISONED
from surestep.state.formats import BLOCK, scales_key
from surestep.state.halves import SIGN


class Plain:
    """fp32 or fp64, and the interface of the other codecs."""

    units: Value
    """What `load` counts in, for each quantised block of the tile."""
    cut = for_state(16)

    def __init__(self, work: Work, tile: Tile, key: str) -> None:
        self.work, self.tile, self.key, self.order = work, tile, key, work.order

    def enter(self) -> None:
        pass

    def set_hashes(self, hashes: Value) -> None:
        self.hashes, self._cut_hash = hashes, self.tile.each(self.cut.pick(hashes))

    def noise(self, offset: int) -> Value:
        return self.work.noise.at(offset, self.cut, self._cut_hash())

    def codes_of(self, block: Value) -> Array:
        return self.work.block_of(self.key, block)

    def open(self, block: Value) -> None:
        self.codes = self.codes_of(block)

    def stored(self, offset: int) -> Value:
        return self.codes.load(offset, self.order.lanes)

    def load(self, offset: int) -> Value:
        return self.stored(offset)

    def load_root(self, offset: int) -> Value:
        """Return sqrt(load(offset))."""
        return self.load(offset).sqrt()

    def store(self, offset: int, value: Value) -> None:
        self.codes[offset] = value

    def close(self) -> None:
        pass

    def settle(self) -> None:
        pass

    def encode(self, offset: int) -> None:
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
    def load(self, offset: int) -> Value:
        return halves.widen(self.stored(offset), torch.bfloat16, self.order)

    def store(self, offset: int, value: Value) -> None:
        noise = self.noise(offset)
        self.codes[offset] = halves.round_stochastic(value, torch.bfloat16, noise, True, self.order)


def larger(a: Value, b: Value) -> Value:
    """Compare bit patterns without a sign, so that NaN is the largest."""
    return a.intrinsic("umax", b)


class Quantised(Plain):
    def enter(self) -> None:
        self._scales = self.work.arrays[scales_key(self.key)]
        self.units = self.units_of(self.tile.load(self._scales))

    def units_of(self, scales: Value) -> Value:
        raise NotImplementedError

    def open(self, block: Value) -> None:
        super().open(block)
        self.kept: dict[int, Kept] = {}
        self.encoded: list[Value] = []

    def collect(self, offset: int, value: Value, magnitude: Value) -> None:
        self._largest: Value = larger(self._largest, magnitude) if self.kept else magnitude
        self.kept[offset] = self.tile.keep(value)

    def close(self) -> None:
        self._maxima = self.tile.gather(self._largest, larger, 2 * self.order.lanes)

    def settle(self) -> None:
        self.tile.store(self._scales, self.scales_for(self._maxima()))

    def scales_for(self, largest: Value) -> Value:
        """Return the scales to store, given the largest magnitudes, and prepare for `level`."""
        raise NotImplementedError

    def encode(self, offset: int) -> None:
        self.encoded.append(self.level(self.kept[offset](), offset))

    def level(self, kept: Value, offset: int) -> Value:
        """Return a collected vector's rounded levels, in the form that `packed` takes."""
        return kept

    def write(self, block: Value) -> None:
        self.codes_of(block)[0] = self.packed(concatenate(self.encoded))

    def packed(self, levels: Value) -> Value:
        """Return the bytes for a block's levels."""
        raise NotImplementedError


def _each_half(tile: Tile, lanes: Value) -> Callable[[int], Value]:
    """Like `Tile.each`, for so many 16-bit lanes. Only 32 bits spread in a plain load."""
    doubled = tile.each(lanes.to(I32) * 0x10001)
    return lambda count: doubled().splat(count // 2).recut(I16)


def _sign_bytes(upper: Value) -> Value:
    return saturated(upper, signed=True) & 0x80


class _EightBit(Quantised):
    """After rounding, a value's upper 16 bits hold it, so twice as many lanes fit in a register."""

    mantissa: int
    magnitude_bits: int

    def units_of(self, scales: Value) -> Value:
        exponents = scales.to(I32)
        return select(exponents.equals(POISONED), math.nan, self._units_of(exponents))

    def _units_of(self, exponents: Value) -> Value:
        raise NotImplementedError

    def store(self, offset: int, value: Value) -> None:
        rounded = blended(value.view(I32) + self.noise(offset))
        self.collect(offset, rounded, rounded & self.magnitude_bits)

    def scales_for(self, largest: Value) -> Value:
        top = largest >> 7
        scales = top.intrinsic("usub.sat", 15)
        self._lowest = _each_half(self.tile, scales << 7)
        return (scales | (top >= 255).to(I16, signed=True)).to(I8)

    def count(self, rounded: Value) -> Value:
        """Return each magnitude's number of levels above the block's lowest."""
        above = (rounded & self.magnitude_bits) - self._lowest(BLOCK)
        return saturated(above.shift_signed(7 - self.mantissa), signed=False)

    def packed(self, levels: Value) -> Value:
        return self.order.sorted_bytes(self.coded(levels))

    def coded(self, levels: Value) -> Value:
        """Return the block's bytes, in the order that `count` gives."""
        return self.count(levels)


class Signed8(_EightBit):
    mantissa, magnitude_bits, cut = 3, 0x7FFF, for_state(20)

    def _units_of(self, exponents: Value) -> Value:
        # 2^scale is too large for fp32, so 120 of its octaves are applied in `load`.
        return ((exponents + (127 - 120)) << 23).view(F32)

    def load(self, offset: int) -> Value:
        codes = self.stored(offset)
        if self.order.evens_first:
            bits = self.order.to_upper_halves((codes.to(I16, signed=True) << 4) & 0x87F0)
        else:
            bits = (codes.to(I32, signed=True) << 20) & (SIGN | 0x7F << 20)
        return bits.view(F32) * 2.0**120

    def coded(self, levels: Value) -> Value:
        counts = self.count(levels)
        return select(counts > 7, counts, counts.constant(0)) | _sign_bytes(levels)


class Fine8(_EightBit):
    """Its small values round on a grid that the scale sets, so all wait for the second loop."""

    mantissa, magnitude_bits, cut = 5, 0xFFFF, for_state(18)

    def enter(self) -> None:
        super().enter()
        self._signs: dict[int, Kept] = {}

    def _units_of(self, exponents: Value) -> Value:
        return (exponents << 23).view(F32) * 0.5

    def load(self, offset: int) -> Value:
        upper = self.order.to_upper_halves(self.stored(offset).to(I16, signed=True) << 2)
        folded = ((upper & 0x7F << 18) | 128 << 23).view(F32)
        return (minimum(folded, fma(folded, 2.0, -4.0)).view(I32) | (upper & SIGN)).view(F32)

    def store(self, offset: int, value: Value) -> None:
        magnitude = abs(value)
        self.collect(offset, magnitude, magnitude.view(I32))
        self._signs[offset] = self.tile.keep(blended(value.view(I32)))

    def scales_for(self, largest: Value) -> Value:
        top = (largest + FINE_CARRY) >> 23
        scales = maximum(top - 3, FINE_LEAST_SCALE)
        self._start, self._lowest = self.tile.each(scales << 23), _each_half(self.tile, scales << 7)
        return (scales | (top >= 255).to(I32, signed=True)).to(I8)

    def level(self, kept: Value, offset: int) -> Value:
        folded = maximum(fma(kept, 0.5, self._start().view(F32)), kept)
        return blended(folded.view(I32) + self.noise(offset))

    def coded(self, levels: Value) -> Value:
        signs = _sign_bytes(concatenate([kept() for kept in self._signs.values()]))
        return self.count(levels).intrinsic("umin", FINE_TOP) | signs


class Unsigned8(_EightBit):
    # A sign bit can only be a NaN's, and then counts as a huge exponent.
    mantissa, magnitude_bits, cut = 4, 0xFFFF, for_state(19)

    def _units_of(self, exponents: Value) -> Value:
        self._upper = _each_half(self.tile, exponents << 7)
        self._whole = self.tile.each(exponents << 23)
        return exponents.view(F32).constant(1.0)

    def load(self, offset: int) -> Value:
        codes = self.stored(offset)
        if self.order.evens_first:
            upper = (codes.to(I16) << 3) + self._upper(codes.lanes)
            return self.order.to_upper_halves(upper).view(F32)
        return ((codes.to(I32) << 19) + self._whole()).view(F32)
