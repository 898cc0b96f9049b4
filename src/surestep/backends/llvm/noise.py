"""Rounding noise, as `state.noise` defines it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surestep.backends.llvm.lanes import Order
from surestep.backends.llvm.simd import I32, Value
from surestep.state.noise import GOLDEN, MIX_1, MIX_2


def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    return x ^ (x >> 16)


def next_hashes(hashes: Value) -> Value:
    x = hashes * MIX_1
    return x ^ (x >> 16)


class Cut(NamedTuple):
    """Which bits of the noise a rounding needs, and where.

    Hashes and lanes are cut before their xor, so that each use costs one vector operation.
    """

    pick: Callable[[Value], Value]
    extra: int = 0


FOR_WEIGHT = Cut(lambda x: x >> 16)


def for_state(width: int) -> Cut:
    return Cut(lambda x: x & ((1 << width) - 1))


def fraction_plus(whole: int) -> Cut:
    """Give the bits of the float whole + (for_state(16) + 0.5) / 65536, for 1 to 127."""
    shift = 8 - whole.bit_length()
    return Cut(lambda x: (x & 0xFFFF) << shift, int(np.float32(whole + 2**-17).view(np.int32)))


class SpanNoise:
    """One span's noise at one step."""

    def __init__(
        self, key: Value, step: Value, first_block: Value, order: Order, lane_stride: int
    ) -> None:
        self._key = _mix(key.to(I32) + step.to(I32) * GOLDEN)
        self._first_block = first_block
        # The added zero is known only at run time. So the products lie on the stack, where an
        # instruction can reach them, and not among the constants, where it takes two.
        stride = (first_block >> 63).to(I32) + lane_stride
        self._lanes = {
            offset: stride.vector([offset + i for i in order.positions]) * stride
            for offset in order.offsets
        }

    def hashes(self, block: Value, salts: Value, count: int = 0) -> Value:
        """Return the hash of the span's `block`th run of 64, or `count` hashes from there."""
        index = (self._first_block + block).to(I32)
        index = index.vector(range(count)) + index if count else index
        return _mix(self._key + index * GOLDEN + salts)

    def at(self, offset: int, cut: Cut, cut_hash: Value) -> Value:
        """Return the noise of one vector in a run of 64."""
        return cut_hash ^ (cut.pick(self._lanes[offset]) | cut.extra)
