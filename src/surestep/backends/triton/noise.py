"""Rounding noise, as `state.noise` defines it."""

import triton
import triton.language as tl

from surestep.backends.triton.tables import BLOCK
from surestep.state import noise

MIX_1, MIX_2 = tl.constexpr(noise.MIX_1), tl.constexpr(noise.MIX_2)
GOLDEN, LANE_STRIDE = tl.constexpr(noise.GOLDEN), tl.constexpr(noise.LANE_STRIDE)
_SPREAD_16, _SPREAD_19, _SPREAD_20 = (tl.constexpr(noise.spread(n)) for n in (16, 19, 20))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def block_hashes(key: tl.tensor, step: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    return _mix(_mix(key.to(tl.int32) + step.to(tl.int32) * GOLDEN) + blocks * GOLDEN)


@triton.jit
def next_hashes(hashes: tl.tensor) -> tl.tensor:
    x = hashes * MIX_1
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def input_bits(gradient: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """Both are the bits of fp32 values."""
    return ((gradient + weight) >> 16) & 0xFFFF


@triton.jit
def patterns(hashes: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return hashes[:, None] ^ (tl.arange(0, BLOCK) * STRIDE)[None, :]


@triton.jit
def for_state(noise: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    SPREAD: tl.constexpr = _SPREAD_16 if WIDTH == 16 else _SPREAD_19 if WIDTH == 19 else _SPREAD_20
    return (noise * SPREAD) & ((1 << WIDTH) - 1)


@triton.jit
def fraction_plus(noise: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """Return WHOLE, from 128 to 255, plus each element's 16 bits of noise over 65536."""
    whole: tl.constexpr = (134 << 23) | ((WHOLE - 128) << 16)
    return (for_state(noise, 16) | whole).to(tl.float32, bitcast=True)


@triton.jit
def for_weight(hashes: tl.tensor, lanes: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    # Each is shifted alone: the hash once for a block, and a whole tile's lanes not at all.
    return for_state((hashes >> 16) ^ ((lanes * LANE_STRIDE) >> 16) ^ inputs, 16)
