"""Rounding noise, as `state.noise` defines it."""

from surestep.backends.numba.simd import I32, LANES, Function, Value
from surestep.state.noise import GOLDEN, LANE_STRIDE, MIX_1, MIX_2


def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    return x ^ (x >> 16)


class Noise:
    """One span's noise at one step."""

    def __init__(self, function: Function, key: Value, step: Value, first_block: Value) -> None:
        self._key = _mix(key.to(I32) + step.to(I32) * GOLDEN)
        self._first_block = first_block
        self._lanes = function.constant(I32, range(LANES))

    def block_hash(self, block: Value) -> Value:
        return _mix(self._key + (self._first_block + block).to(I32) * GOLDEN)

    def lanes(self, block_hash: Value, offset: int) -> Value:
        """Return the noise of the vector that starts `offset` elements into its block."""
        return block_hash + (self._lanes + offset) * LANE_STRIDE


def for_weight(noise: Value) -> Value:
    return noise >> 16


def for_state(noise: Value) -> Value:
    return noise & 0xFFFF
