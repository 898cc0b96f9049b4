"""Rounding noise, as `state.noise` defines it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from surestep.backends.numba.simd import F32, I32, LANES, Value
from surestep.state.formats import BLOCK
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


def block_noise(block_hash: Value) -> list[Noise]:
    """Return the noise of each vector in a block of 64."""
    return [
        Noise(block_hash, block_hash.vector(range(start, start + LANES)) * LANE_STRIDE)
        for start in range(0, BLOCK, LANES)
    ]


class SpanNoise:
    """One span's noise at one step."""

    def __init__(self, key: Value, step: Value, first_block: Value) -> None:
        self._key = _mix(key.to(I32) + step.to(I32) * GOLDEN)
        self._first_block = first_block

    def vectors(self, block: Value) -> Iterator[tuple[int, Noise]]:
        """Yield the offset and the noise of each vector in the span's `block`th run of 64."""
        block_hash = _mix(self._key + (self._first_block + block).to(I32) * GOLDEN)
        return zip(range(0, BLOCK, LANES), block_noise(block_hash))
