"""Rounding noise, as `state.noise` defines it."""

from collections.abc import Callable
from typing import NamedTuple

from surestep.backends.numba.simd import F32, I32, LANES, Function, Value
from surestep.state.noise import GOLDEN, LANE_STRIDE, MIX_1, MIX_2


def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    return x ^ (x >> 16)


class Noise(NamedTuple):
    """One vector's noise, as the two operands of its xor.

    Bits are picked out of the scalar and of the constant, so each use costs one vector operation.
    """

    block_hash: Value
    lanes: Value

    def _pick(self, pick: Callable[[Value], Value], extra: int = 0) -> Value:
        return (pick(self.block_hash) | extra) ^ pick(self.lanes)

    def for_weight(self) -> Value:
        return self._pick(lambda x: x >> 16)

    def for_state(self, width: int) -> Value:
        return self._pick(lambda x: x & ((1 << width) - 1))

    def fraction_plus(self, octave: int) -> Value:
        """Return 2^octave + (for_state(16) + 0.5) / 65536, straight from the bits."""
        shift = 7 - octave
        extra = (127 + octave) << 23 | 1 << (shift - 1)
        return self._pick(lambda x: (x & 0xFFFF) << shift, extra).view(F32)


class SpanNoise:
    """One span's noise at one step."""

    def __init__(self, function: Function, key: Value, step: Value, first_block: Value) -> None:
        self._key = _mix(key.to(I32) + step.to(I32) * GOLDEN)
        self._first_block = first_block
        self._lanes = function.constant(I32, range(LANES))

    def at(self, block: Value, offset: int) -> Noise:
        """Return the noise of the vector that starts `offset` elements into a block of 64."""
        block_hash = _mix(self._key + (self._first_block + block).to(I32) * GOLDEN)
        return Noise(block_hash, (self._lanes + offset) * LANE_STRIDE)
