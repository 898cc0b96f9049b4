"""Rounding noise: a pure function of the seed, the step, and a block's index and inputs.

Each block of 64 elements gets one 32-bit hash, and the noise of its element i is that hash xor
i * LANE_STRIDE. So every element's noise is uniform and independent from step to step, which is
all that unbiased rounding needs, and it costs one instruction. The mixer is the finaliser of Austin
Appleby's MurmurHash3.

A new optimizer counts from step 1 again, so each element would meet the same thresholds in every
round, and its errors would add up. So the hash has a salt, from the block's weights and gradients.
An element's own would not do: with a zero gradient, a weight that has not moved never would.
Nothing depends on which parameter it is, so copies of a weight stay equal in any optimizers.

The weight rounds on that hash, and each slot on a further one. If two slots shared their noise,
each would be unbiased but the step that they give together would not: with Adam's m rounding
upwards exactly when v does, the weights would drift.
"""

import hashlib
from functools import lru_cache

import torch
from torch import Tensor

from surestep.rules.declarations import Code
from surestep.state.formats import BLOCK, MANTISSAS
from surestep.state.halves import bits

# As signed 32-bit integers, which every backend multiplies with wrap-around.
MIX_1 = 0x85EBCA6B - 2**32
MIX_2 = 0xC2B2AE35 - 2**32
GOLDEN = 0x9E3779B9 - 2**32
# The halves are the fractions of the golden ratio and of sqrt(2), so both spread out evenly.
LANE_STRIDE = 0x9E376A09 - 2**32


@lru_cache(maxsize=256)
def seed_key(seed: int) -> int:
    """Return a seed's signed 32-bit key."""
    digest = hashlib.blake2s(str(seed).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


def salts(*inputs: Tensor) -> Tensor | int:
    """Return the upper half of the sum of these fp32 values' bits, along their last dimension.

    Without the lower half, gradients that were summed in another order mostly round alike.
    """
    return (sum(bits(x).sum(-1, dtype=torch.int32) for x in inputs) >> 16) & 0xFFFF


def block_hashes(
    key: Tensor | int, step: Tensor, block: Tensor | int, salt: Tensor | int
) -> Tensor:
    """Return the weight's int32 hash for each block."""
    return _mix(_mix(key + step * GOLDEN) + block * GOLDEN + salt)


def for_edits(values: Tensor, step: int) -> Tensor:
    """Return noise for blocks of fp32 values. It depends on neither their place nor sharding."""
    count = torch.full((), step % 2**31, dtype=torch.int32, device=values.device)
    return element_noise(block_hashes(0, count, 0, _mix(bits(values)).sum(-1, dtype=torch.int32)))


def next_hashes(hashes: Tensor) -> Tensor:
    """Return the first slot's hashes from the weight's, or any slot's from the one before."""
    x = hashes * MIX_1
    return x ^ ((x >> 16) & 0xFFFF)


def element_noise(hashes: Tensor) -> Tensor:
    """Return the noise of each block's 64 elements, along a new last dimension."""
    lanes = torch.arange(BLOCK, dtype=torch.int32, device=hashes.device)
    return hashes.unsqueeze(-1) ^ (lanes * LANE_STRIDE)


def for_weight(noise: Tensor | None) -> Tensor | int:
    """Return the upper 16 bits, or for None the constant that rounds to nearest."""
    return 0x8000 if noise is None else (noise >> 16) & 0xFFFF


def for_state(noise: Tensor | None, width: int) -> Tensor | int:
    """Return the lower `width` bits, or for None the constant that rounds to nearest."""
    return 1 << (width - 1) if noise is None else noise & ((1 << width) - 1)


def nearest_hash(bits: int, code: Code) -> int:
    """Return the hash with which a slot's codes round to nearest, given a lane stride of zero."""
    return 0x80008000 - 2**32 if bits == 4 or code == Code.ROOT else 1 << (22 - MANTISSAS[code])
