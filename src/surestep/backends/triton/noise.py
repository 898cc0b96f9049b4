"""Rounding noise, as `state.noise` defines it."""

import triton
import triton.language as tl

from surestep.backends.triton.tables import BLOCK
from surestep.state import noise

MIX_1, MIX_2 = tl.constexpr(noise.MIX_1), tl.constexpr(noise.MIX_2)
GOLDEN, LANE_STRIDE = tl.constexpr(noise.GOLDEN), tl.constexpr(noise.LANE_STRIDE)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def block_hashes(key: tl.tensor, step: tl.tensor, blocks: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`sums` are those of the inputs' bits, which give the salts."""
    first = _mix(key.to(tl.int32) + step.to(tl.int32) * GOLDEN)
    return _mix(first + blocks * GOLDEN + ((sums >> 16) & 0xFFFF))


@triton.jit
def next_hashes(hashes: tl.tensor) -> tl.tensor:
    x = hashes * MIX_1
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def element_noise(hashes: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return hashes[:, None] ^ (tl.arange(0, BLOCK) * STRIDE)[None, :]


@triton.jit
def fraction_plus(hashes: tl.tensor, WHOLE: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Return WHOLE, from 128 to 255, plus each element's lower 16 bits over 65536."""
    lanes = (tl.arange(0, BLOCK) * STRIDE) & 0xFFFF
    blocks = (hashes & 0xFFFF) | ((134 << 23) | ((WHOLE - 128) << 16))
    return (blocks[:, None] ^ lanes[None, :]).to(tl.float32, bitcast=True)


@triton.jit
def for_weight(noise: tl.tensor) -> tl.tensor:
    return (noise >> 16) & 0xFFFF
