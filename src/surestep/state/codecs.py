"""The 8-bit and 4-bit codes for Adam's moments, in torch ops. Kernels must match these.

Values come as fp32 matrices with one block a row, and each row has one scale. `noise` is the
int32 output of `noise.block_noise`. Decoded values survive bf16: encoding them again with NEAREST
gives back the same codes and scale. A block with a non-finite value decodes to NaN throughout.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

from surestep.state import halves
from surestep.state.formats import BLOCK
from surestep.state.halves import MAGNITUDE, SIGN, bits, floats
from surestep.state.noise import HALF, for_state, for_weight

NEAREST = (HALF << 16 | HALF) - 2**32

POISONED = 255
"""The 8-bit scale of a block that held a non-finite value."""
LOWEST_EXPONENT = 10
"""Keeps the first moment's smallest 8-bit level, and its decay, out of the slow subnormals."""
SMALLEST_SCALE = 2.0**-108
"""4-bit blocks below this are zero, as their lowest level would be subnormal."""
RATIO_LIMIT = 3.0
"""The largest bias-corrected |m| / sqrt(v) that 4-bit state may decode to.

Beside an outlier, m can round up and v down so far that a step would be 10 times too long.
"""


class Codec(Protocol):
    def encode(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return uint8 codes, and a column of scales."""

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor: ...


def _exponent(magnitude: Tensor, noise: Tensor) -> Tensor:
    """Return each row's largest biased exponent after rounding; 255 if any is not finite."""
    rounded = bits(magnitude).clamp(max=255 << 23) + noise
    return rounded.amax(-1, keepdim=True) >> 23


class Signed8:
    """A sign, 3 exponent and 4 mantissa bits, with subnormals. The scale is the lowest exponent."""

    def encode(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        magnitude, noise = values.abs(), for_state(noise) << 3
        top = _exponent(magnitude, noise)
        scale = (top - 6).clamp(min=LOWEST_EXPONENT)
        normal = scale << 23
        codes = (bits(halves.spread(magnitude, floats(normal))) - normal + noise) >> 19
        codes = (codes & 0x7F) | ((bits(values) >> 24) & 0x80)
        return codes.to(torch.uint8), scale.masked_fill(top >= 254, POISONED).to(torch.uint8)

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        codes, normal = codes.to(torch.int32), scale.to(torch.int32) << 23
        magnitude = halves.unspread(floats(((codes & 0x7F) << 19) + normal), floats(normal))
        values = floats(bits(magnitude) | ((codes << 24) & SIGN))
        return values.masked_fill(scale == POISONED, math.nan)


class Unsigned8:
    """4 exponent and 4 mantissa bits. Values under the lowest level rise to it, never to zero."""

    def encode(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        magnitude, noise = values.abs(), for_state(noise) << 3
        top = _exponent(magnitude, noise)
        scale = (top - 15).clamp(min=0)
        codes = (((bits(magnitude) + noise) >> 19) - (scale << 4)).clamp(min=0)
        return codes.to(torch.uint8), scale.masked_fill(top >= 255, POISONED).to(torch.uint8)

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        values = floats((codes.to(torch.int32) << 19) + (scale.to(torch.int32) << 23))
        return values.masked_fill(scale == POISONED, math.nan)


def _normalise(magnitude: Tensor, top: float, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return magnitudes stretched so that each row's largest is `top`, and the bf16 scale."""
    largest = floats((bits(magnitude) & MAGNITUDE).amax(-1, keepdim=True))
    largest = largest.masked_fill(largest < SMALLEST_SCALE, 0.0)
    largest = largest.masked_fill(largest.isinf(), math.nan)
    # The codes use the true maximum and only the scale is rounded. Were the codes to use the
    # rounded scale, the top code might go unused and a saved block would not encode the same.
    stretch = torch.where(largest > 0, torch.full_like(largest, top) / largest, 0.0)
    scale = halves.round_stochastic(largest, torch.bfloat16, for_weight(noise[..., :1]))
    return (magnitude * stretch).nan_to_num(0.0), scale


def _rounds_up(excess: Tensor, gap: Tensor, noise: Tensor) -> Tensor:
    return excess > gap * ((for_state(noise).float() + 0.5) * 2.0**-16)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Put element i of each row in the low half of byte i, and the row's second half above."""
    low, high = codes.to(torch.uint8).chunk(2, dim=-1)
    return low | (high << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.cat([packed & 15, packed >> 4], dim=-1).to(torch.int32)


class Signed4:
    """A sign and the levels scale * (code / 7)^2 for codes 0 to 7."""

    def encode(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        x, scale = _normalise(values.abs(), 49.0, noise)
        low = x.sqrt().floor()
        level = low + _rounds_up(x - low * low, 2 * low + 1, noise)
        return pack_nibbles(level.to(torch.int32) | ((bits(values) >> 28) & 8)), scale

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        codes = unpack_nibbles(codes)
        magnitude = (codes & 7).float().square() * (scale.float() * (1 / 49))
        return floats(bits(magnitude) | ((codes << 28) & SIGN))


class Unsigned4:
    """The levels scale * ((code + 1) / 16)^4 for codes 0 to 15, so never zero."""

    def encode(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        x, scale = _normalise(values.abs(), 65536.0, noise)
        low = x.sqrt().sqrt().floor()
        below, above = low.square().square(), (low + 1).square().square()
        level = low + _rounds_up(x - below, above - below, noise)
        return pack_nibbles(level.clamp(min=1) - 1), scale

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        level = (unpack_nibbles(codes) + 1).float()
        return level.square().square() * (scale.float() * 2.0**-16)


CODECS: dict[int, tuple[Codec, Codec, Codec]] = {
    8: (Signed8(), Unsigned8(), Unsigned8()),
    4: (Signed4(), Unsigned4(), Unsigned4()),
}
"""For each width, the codec of each of `formats.MOMENTS`."""


def nearest_noise(device: torch.device) -> Tensor:
    return torch.full((1, BLOCK), NEAREST, dtype=torch.int32, device=device)
