"""Rounding noise, as `state.noise` defines it."""

from typing import NamedTuple

from surestep.backends.llvm.lanes import Order
from surestep.backends.llvm.simd import F32, I16, I32, LANES, Function, Value
from surestep.state.formats import BLOCK
from surestep.state.noise import GOLDEN, MIX_1, MIX_2, spread


def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    return x ^ (x >> 16)


def next_hashes(hashes: Value) -> Value:
    x = hashes * MIX_1
    return x ^ (x >> 16)


def input_bits(function: Function, *inputs: Value) -> Value:
    return sum((x.view(I32) for x in inputs), function.constant(I32, 0).splat()) >> 16


def _spread(x: Value, width: int) -> Value:
    if width == 16:  # The upper halves are zero and stay so, with no mask.
        return (x.recut(I16) * spread(16)).recut(I32)
    return (x * spread(width)) & ((1 << width) - 1)


class Noise(NamedTuple):
    """One vector's pattern, as the two operands of its xor.

    Bits are picked out of the scalar and of the constant, which costs no vector operation.
    """

    block_hash: Value
    lanes: Value
    inputs: Value | int = 0

    def given(self, inputs: Value) -> "Noise":
        """Return the noise of elements with these `input_bits`."""
        return self._replace(inputs=inputs)

    def for_weight(self) -> Value:
        return _spread((self.block_hash >> 16) ^ (self.lanes >> 16) ^ self.inputs, 16)

    def for_state(self, width: int) -> Value:
        """Return the lower bits. The hash must be cut to them, which a tile does at once."""
        return _spread(self.block_hash ^ (self.lanes & ((1 << width) - 1)) ^ self.inputs, width)

    def fraction_plus(self, octave: int) -> Value:
        """Return 2^octave + (for_state(16) + 0.5) / 65536, straight from the bits."""
        shift, bits = 7 - octave, self._replace(block_hash=self.block_hash & 0xFFFF).for_state(16)
        return (bits << shift | ((127 + octave) << 23 | 1 << (shift - 1))).view(F32)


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

    def hashes(self, block: Value, count: int = 0) -> Value:
        """Return the hash of the span's `block`th run of 64, or a vector of `count` from there."""
        index = (self._first_block + block).to(I32)
        index = index.vector(range(count)) + index if count else index
        return _mix(self._key + index * GOLDEN)

    def vectors(self, block_hash: Value) -> dict[int, Noise]:
        """Return the noise of each vector in a run of 64, by its offset."""
        return {offset: Noise(block_hash, lanes) for offset, lanes in self._lanes.items()}
