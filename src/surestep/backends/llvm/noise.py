"""Rounding noise, as `state.noise` defines it."""

from collections.abc import Callable
from typing import NamedTuple

from surestep.backends.llvm.lanes import Order
from surestep.backends.llvm.simd import F32, I32, LANES, Value
from surestep.state.formats import BLOCK
from surestep.state.noise import GOLDEN, MIX_1, MIX_2


def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    return x ^ (x >> 16)


def next_hashes(hashes: Value) -> Value:
    x = hashes * MIX_1
    return x ^ (x >> 16)


class Noise(NamedTuple):
    """One vector's noise, as the two operands of its xor.

    Bits are picked out of the scalar and of the constant, so each use costs one vector operation.
    """

    block_hash: Value
    lanes: Value

    def _pick(self, pick: Callable[[Value], Value], extra: int = 0) -> Value:
        return pick(self.block_hash) ^ (pick(self.lanes) | extra)

    def for_weight(self) -> Value:
        return self._pick(lambda x: x >> 16)

    def for_state(self, width: int) -> Value:
        """Return the lower bits. The hash must be cut to them, which a tile does at once."""
        return self.block_hash ^ (self.lanes & ((1 << width) - 1))

    def fraction_plus(self, octave: int) -> Value:
        """Return 2^octave + (for_state(16) + 0.5) / 65536, straight from the bits."""
        shift = 7 - octave
        extra = (127 + octave) << 23 | 1 << (shift - 1)
        return self._pick(lambda x: (x & 0xFFFF) << shift, extra).view(F32)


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
            for offset in range(0, BLOCK, LANES)
        }

    def hashes(self, block: Value, sums: Value, count: int = 0) -> Value:
        """Return the hash of the span's `block`th run of 64, or a vector of `count` from there.

        `sums` are those of the inputs' bits, which give the salts.
        """
        index = (self._first_block + block).to(I32)
        index = index.vector(range(count)) + index if count else index
        return _mix(self._key + index * GOLDEN + (sums >> 16))

    def vectors(self, block_hash: Value) -> dict[int, Noise]:
        """Return the noise of each vector in a run of 64, by its offset."""
        return {offset: Noise(block_hash, lanes) for offset, lanes in self._lanes.items()}
