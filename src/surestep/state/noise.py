"""Rounding noise: a pure function of the seed, the step, and an element's index and inputs.

Each block of 64 elements gets one 32-bit hash, and the pattern of its element i is that hash xor
i * LANE_STRIDE. That is uniform and independent from step to step, which is all that unbiased
rounding needs. The mixer is the finaliser of Austin Appleby's MurmurHash3.

But a new optimizer counts from step 1 again. An element would meet the same thresholds in every
round, and its errors would add up. So 16 bits of its weight and gradient are xored into the
pattern, and a multiplication spreads them. Both can be undone, so the noise stays uniform.

Nothing depends on which parameter it is, so copies of a weight stay equal in any optimizers.

The weight rounds on that hash, and each slot on a further one. If two slots shared their noise,
each would be unbiased but the step that they give together would not: with Adam's m rounding
upwards exactly when v does, the weights would drift.
"""

import hashlib
from functools import lru_cache

import torch
from torch import Tensor

from surestep.state.formats import BLOCK
from surestep.state.halves import bits

# As signed 32-bit integers, which every backend multiplies with wrap-around.
MIX_1 = 0x85EBCA6B - 2**32
MIX_2 = 0xC2B2AE35 - 2**32
GOLDEN = 0x9E3779B9 - 2**32
# The halves are the fractions of the golden ratio and of sqrt(2), so both spread out evenly.
LANE_STRIDE = 0x9E376A09 - 2**32


def spread(width: int) -> int:
    """Return the odd factor that spreads close numbers most evenly over `width` bits."""
    return GOLDEN % 2**32 >> (32 - width) | 1


@lru_cache(maxsize=256)
def seed_key(seed: int) -> int:
    """Return a seed's signed 32-bit key."""
    digest = hashlib.blake2s(str(seed).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


def block_hashes(key: Tensor, step: Tensor, block: Tensor) -> Tensor:
    """Return the weight's int32 hash for each block."""
    return _mix(_mix(key + step * GOLDEN) + block * GOLDEN)


def next_hashes(hashes: Tensor) -> Tensor:
    """Return the first slot's hashes from the weight's, or any slot's from the one before."""
    x = hashes * MIX_1
    return x ^ ((x >> 16) & 0xFFFF)


def content_hashes(values: Tensor, step: int) -> Tensor:
    """Return a hash of each row of fp32 values, for rounding outside a step."""
    return _mix(_mix(bits(values)).sum(-1, dtype=torch.int32) ^ step % 2**31)


def input_bits(*inputs: Tensor) -> Tensor | int:
    """Return the upper half of the sum of the bits of a gradient and a weight, both fp32.

    Not of their xor, which cancels where the two are equal. Without the lower bits, a gradient that
    was summed in another order mostly rounds alike. Without the exponent too, weights drifted.
    """
    return (sum(map(bits, inputs)) >> 16) & 0xFFFF


def patterns(hashes: Tensor) -> Tensor:
    """Return the pattern of each block's 64 elements, along a new last dimension."""
    lanes = torch.arange(BLOCK, dtype=torch.int32, device=hashes.device)
    return hashes.unsqueeze(-1) ^ (lanes * LANE_STRIDE)


def for_weight(pattern: Tensor, inputs: Tensor | int) -> Tensor | int:
    """Return 16 bits of noise, from the pattern's upper half."""
    return for_state((pattern >> 16) ^ inputs, 16)


def for_state(noise: Tensor | None, width: int) -> Tensor | int:
    """Return `width` bits from a pattern xor the inputs, or for None what rounds to nearest."""
    return 1 << (width - 1) if noise is None else (noise * spread(width)) & ((1 << width) - 1)


def for_scale(noise: Tensor | None) -> Tensor | int:
    """Return 16 bits for each block: the upper half of its hash, which no element uses."""
    return 0x8000 if noise is None else (noise[..., :1] >> 16) & 0xFFFF


def without_extremes(noise: Tensor) -> Tensor:
    """Return the noise with `for_state(16)` and `for_scale` at least 16 from their ends."""
    lower, upper = ((x & 0xFFFF).clamp(16, 0xFFEF) for x in (noise * spread(16), noise >> 16))
    return upper << 16 | (lower * pow(spread(16), -1, 2**16)) & 0xFFFF


def nearest_hash(bits: int, signed: bool) -> int:
    """Return the hash with which a slot's codes round to nearest, given no stride and no inputs."""
    return 0x80008000 - 2**32 if bits == 4 else 1 << (19 if signed else 18)
