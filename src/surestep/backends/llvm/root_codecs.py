"""The codecs whose levels are powers of their codes, stretched to each block's largest value."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surestep.backends.llvm import halves
from surestep.backends.llvm.codecs import Quantised
from surestep.backends.llvm.compiler import has_avx2, has_avx512
from surestep.backends.llvm.lanes import Order
from surestep.backends.llvm.noise import fraction_plus
from surestep.backends.llvm.simd import (
    F32,
    I8,
    I16,
    I32,
    Value,
    concatenate,
    fma,
    minimum,
    select,
)
from surestep.state.codecs import SMALLEST_SCALE
from surestep.state.formats import BLOCK
from surestep.state.halves import MAGNITUDE, SIGN

_SIXTEEN = 0x4180
"""The upper half of that float."""


class _Stretched(Quantised):
    top: float

    def units_of(self, scales: Value) -> Value:
        return halves.widen(scales, torch.bfloat16) * (1 / self.top)

    def scales_for(self, largest: Value) -> Value:
        largest = (largest & MAGNITUDE).view(F32)
        largest = select(largest < SMALLEST_SCALE, 0.0, largest)
        largest = select(largest.equals(math.inf), math.nan, largest)
        stretch = select(largest > 0.0, self.top / largest, largest.constant(0.0))
        self.factor = self.tile.each(self._factors(stretch))
        return self._rounded(largest)

    def _rounded(self, largest: Value) -> Value:
        return halves.round_stochastic(largest, torch.bfloat16, self.hashes >> 16, is_tame=False)

    def _factors(self, stretch: Value) -> Value:
        """Return what `level` needs, given what takes the largest magnitude to `top`."""
        return stretch

    def fraction(self, offset: int) -> Value:
        """Return the noise, as a fraction on top of the whole number that `cut` has."""
        return self.noise(offset).view(F32)

    def nibbles(self, offset: int, level: Callable[[Any], Any], flip: int = 0) -> Value:
        """Return `level` of each 4-bit code xor `flip`. It must be exact in bf16."""
        half, offset = divmod(offset, BLOCK // 2)
        packed, part = self.codes.load(0, BLOCK // 2), range(offset, offset + self.order.lanes)
        table = [level(float(code ^ flip)) for code in range(16)]
        if has_avx512():
            return _permuted(table, packed.shuffle(part), 4 * half, self.order)
        codes = packed >> 4 if half else packed & 15
        if not has_avx2():
            return level(self.order.to_lanes((codes ^ flip).shuffle(part)).to(I32).to(F32))  # type: ignore[no-any-return]
        return halves.widen(_look_up(table, codes).shuffle(part), torch.bfloat16, self.order)


def _permuted(table: list[float], packed: Value, shift: int, order: Order) -> Value:
    """Look up one nibble of each byte. AVX-512 reads only the lowest four bits of an index."""
    if order.evens_first:
        pairs = packed.to(I16).recut(I32)
        indices = concatenate([pairs >> shift, pairs >> (shift + 16)])
    else:
        indices = packed.to(I32) >> shift
    entries = indices.vector(np.array(table, np.float32).view(np.int32).tolist())
    registers = indices.halves() if indices.lanes > len(table) else [indices]
    return concatenate([entries.call("x86.avx512.permvar.si.512", i) for i in registers]).view(F32)


def _look_up(table: list[float], indices: Value) -> Value:
    """Return one of 16 bf16 values for each of 32 bytes. AVX2 shuffles within halves."""
    indices = indices.shuffle([*range(8), *range(16, 24), *range(8, 16), *range(24, 32)])
    entries = np.array(table * 2, np.float32).view(np.uint8).tolist()
    low, high = (indices.vector(entries[i::4]).call("x86.avx2.pshuf.b", indices) for i in (2, 3))
    pairs = [start + i // 2 + i % 2 * 32 for start in (0, 16, 8, 24) for i in range(16)]
    return low.shuffle(pairs, high).recut(I16)


def _bytes(levels: Value) -> Value:
    """Pack a block's codes, given the upper halves of floats from 16 to 32.

    Bits 3 to 6 of those are the whole part less 16, so nothing needs converting.
    """
    low, high = levels.halves()
    return (((low >> 3) & 0x0F) | ((high << 1) & 0xF0)).to(I8)


def _with_sign(magnitude: Value, value: Value) -> Value:
    return (magnitude.view(I32) | (value.view(I32) & SIGN)).view(F32)


def _square(value: Value, factor: Value, u: Value) -> Value:
    return fma(abs(value), factor, fma(u, u, -u))


class Signed4(_Stretched):
    top, cut = 49.0, fraction_plus(24)

    def load(self, offset: int) -> Value:
        return self.nibbles(offset, lambda code: (code - 8) * abs(code - 8), flip=8)

    def store(self, offset: int, value: Value) -> None:
        self.collect(offset, value, value.view(I32) & MAGNITUDE)

    def level(self, kept: Value, offset: int) -> Value:
        # A negative number's root is NaN, whose bits 19 to 22 are those of 24: the code zero.
        noise = self.fraction(offset)
        root = _square(kept, self.factor(), noise - 24.0).sqrt()
        return self.order.from_upper_halves((_with_sign(root, kept) + noise).view(I32))

    def packed(self, levels: Value) -> Value:
        return _bytes(levels) ^ 0x88


class Root8(Signed4):
    top, cut = 127.0**2, fraction_plus(1)

    def units_of(self, scales: Value) -> Value:
        return scales

    def load(self, offset: int) -> Value:
        return halves.signed_square(self.stored(offset), self.order)

    def _rounded(self, largest: Value) -> Value:
        return largest * (1 / self.top)

    def level(self, kept: Value, offset: int) -> Value:
        u = self.fraction(offset) - 1.0
        root = _square(kept, self.factor(), u).view(I32).intrinsic("smax", 0).view(F32).sqrt()
        return _with_sign(minimum(root + u, 127.0), kept).to(I32)

    def packed(self, levels: Value) -> Value:
        return self.order.to_memory(levels.to(I8))


class Unsigned4(_Stretched):
    top, cut = 65536.0, fraction_plus(15)

    def load_root(self, offset: int) -> Value:
        return self.nibbles(offset, lambda code: (code + 1) * (code + 1))

    def load(self, offset: int) -> Value:
        return self.load_root(offset) * self.load_root(offset)

    def store(self, offset: int, value: Value) -> None:
        # A rule that has taken the inner root shares it. The second loop has enough to divide.
        self.collect(offset, value.sqrt().sqrt(), value.view(I32))

    def _factors(self, stretch: Value) -> Value:
        return stretch.sqrt().sqrt()

    def level(self, kept: Value, offset: int) -> Value:
        level = fma(kept, self.factor(), self.fraction(offset))
        return self.order.from_upper_halves(level.view(I32))

    def packed(self, levels: Value) -> Value:
        return _bytes(levels.intrinsic("usub.sat", _SIXTEEN))
