"""The 8-bit and 4-bit codes for a rule's slots, in torch ops. Kernels must match these.

Values come as fp32 matrices with one block a row, and each row has one scale. `noise` is the
slot's, from `state.noise`, or None to round to nearest. Decoded values survive bf16: encoding
them again gives back the same codes and scale. A block with a non-finite value decodes to NaN.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

from surestep.rules.declarations import Code
from surestep.state import halves
from surestep.state.halves import MAGNITUDE, SIGN, bits, floats
from surestep.state.noise import for_state, for_weight

POISONED = 255
"""The 8-bit scale of a block that held a non-finite value."""
FINE_TOP = 119
"""The fine code's largest magnitude. The signed code's largest in a block is always more."""
FINE_CARRY = ((128 - FINE_TOP) << 18) - 1
"""Added to a float's bits, it raises the exponent if the mantissa is above that of FINE_TOP."""
FINE_LEAST_SCALE = 8
"""With this, no level is subnormal."""
SMALLEST_SCALE = 2.0**-108
"""4-bit blocks below this are zero, as their lowest level would be subnormal."""


class Codec(Protocol):
    def encode(self, values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return uint8 codes, and a column of scales."""

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor: ...


def _float_grid(values: Tensor, mantissa: int, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """Round magnitudes to `mantissa` bits, and count from 15 octaves below each row's top one.

    The scale is the biased exponent at which the count starts.
    """
    magnitude = (bits(values) & MAGNITUDE).clamp(max=255 << 23)
    rounded = (magnitude + for_state(noise, 23 - mantissa)) >> (23 - mantissa)
    top = rounded.amax(-1, keepdim=True) >> mantissa
    scale = (top - 15).clamp(min=0)
    return rounded - (scale << mantissa), scale.masked_fill(top == 255, POISONED).to(torch.uint8)


def _from_float_grid(codes: Tensor, mantissa: int, scale: Tensor) -> Tensor:
    return floats((codes << (23 - mantissa)) + (scale.to(torch.int32) << 23))


class Signed8:
    """A sign, 4 exponent and 3 mantissa bits. Values in or under the lowest octave become zero."""

    def encode(self, values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        codes, scale = _float_grid(values, 3, noise)
        codes = codes.masked_fill(codes < 8, 0) | ((bits(values) >> 24) & 0x80)
        return codes.to(torch.uint8), scale

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        codes = codes.to(torch.int32)
        magnitude = _from_float_grid(codes & 0x7F, 3, scale).masked_fill((codes & 0x7F) < 8, 0.0)
        values = floats(bits(magnitude) | ((codes << 24) & SIGN))
        return values.masked_fill(scale == POISONED, math.nan)


class Fine8:
    """A sign, 2 exponent and 5 mantissa bits, with subnormals: 64 even steps, and then wider ones.

    On real gradients it is a little more exact than the signed root in as many bytes. Encoding its
    decoded values gives the same values, though a block may then have the next lower scale.
    """

    def encode(self, values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        magnitude = (bits(values) & MAGNITUDE).clamp(max=255 << 23)
        top = (magnitude.amax(-1, keepdim=True) + FINE_CARRY) >> 23
        scale = (top - 3).clamp(min=FINE_LEAST_SCALE)
        # The subnormal range is squeezed into the octave that starts at the scale.
        folded = torch.maximum(floats(magnitude), floats(magnitude) * 0.5 + floats(scale << 23))
        codes = (bits(folded) - (scale << 23) + for_state(noise, 18)) >> 18
        codes = codes.clamp(0, FINE_TOP) | ((bits(values) >> 24) & 0x80)
        return codes.to(torch.uint8), scale.masked_fill(top == 255, POISONED).to(torch.uint8)

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        codes = codes.to(torch.int32)
        folded = floats(((codes & 0x7F) << 18) | (128 << 23))
        level = floats(bits(torch.minimum(folded, 2 * folded - 4)) | ((codes << 24) & SIGN))
        unit = floats(scale.to(torch.int32) << 23) * 0.5
        return level * unit.masked_fill(scale == POISONED, math.nan)


class Unsigned8:
    """4 exponent and 4 mantissa bits. Values under the lowest level rise to it, never to zero."""

    def encode(self, values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        codes, scale = _float_grid(values, 4, noise)
        return codes.clamp(min=0).to(torch.uint8), scale

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        values = _from_float_grid(codes.to(torch.int32), 4, scale)
        return values.masked_fill(scale == POISONED, math.nan)


def _stretched(values: Tensor, top: float) -> tuple[Tensor, Tensor]:
    """Return magnitudes stretched so that each row's largest is `top`, and that largest."""
    largest = floats((bits(values) & MAGNITUDE).amax(-1, keepdim=True))
    largest = largest.masked_fill(largest < SMALLEST_SCALE, 0.0)
    largest = largest.masked_fill(largest.isinf(), math.nan)
    stretch = torch.where(largest > 0, torch.full_like(largest, top) / largest, 0.0)
    return (values.abs() * stretch).nan_to_num(0.0), largest


def _normalise(values: Tensor, top: float, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the stretched magnitudes, and the bf16 scale."""
    # The codes use the true maximum and only the scale is rounded. Were the codes to use the
    # rounded scale, the top code might go unused and a saved block would not encode the same.
    (x, largest), first = _stretched(values, top), None if noise is None else noise[..., :1]
    return x, halves.round_stochastic(largest, torch.bfloat16, for_weight(first))


def _uniform(noise: Tensor | None) -> Tensor | float:
    """Return noise strictly between 0 and 1."""
    whole = for_state(noise, 16)
    return ((whole.float() if isinstance(whole, Tensor) else whole) + 0.5) * 2.0**-16


def pack_nibbles(codes: Tensor) -> Tensor:
    """Put element i of each row in the low half of byte i, and the row's second half above."""
    low, high = (codes & 15).chunk(2, dim=-1)
    return (low + high * 16).to(torch.uint8)


def unpack_nibbles(packed: Tensor) -> Tensor:
    # As int32, since some versions of torch shift uint8 wrongly on Apple's GPUs.
    wide = packed.to(torch.int32)
    return torch.cat([wide & 15, wide >> 4], dim=-1)


class Signed4:
    """The levels scale * code * |code| / 49, for codes -7 to 7 in two's complement."""

    def encode(self, values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        x, scale = _normalise(values, 49.0, noise)
        # Rounding the plain root would inflate small values. Less u(1 - u), the root reaches the
        # next code with exactly the probability that makes the mean of the squares x.
        u = _uniform(noise)
        level = (x - u * (1 - u)).clamp(min=0).sqrt().copysign(values)
        return pack_nibbles((level + u).floor().to(torch.int32)), scale

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        level = ((unpack_nibbles(codes) ^ 8) - 8).float()
        return level * level.abs() * (scale.float() * (1 / 49))


class Unsigned4:
    """The levels scale * ((code + 1) / 16)^4, for codes 0 to 15, so never zero."""

    def encode(self, values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        x, scale = _normalise(values, 65536.0, noise)
        # Rounding the root lifts the mean of v a little. That offsets the lift that noise in v
        # gives to 1 / sqrt(v): steps were 1% too long this way, and 8% with an unbiased v.
        level = (x.sqrt().sqrt() + _uniform(noise)).floor().to(torch.int32)
        return pack_nibbles(level.clamp(min=1) - 1), scale

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        level = (unpack_nibbles(codes) + 1).float()
        return level.square().square() * (scale.float() * 2.0**-16)


class Root8:
    """For gradients: scale * code * |code|, for codes -127 to 127. It rounds as `Signed4` does.

    The scale is fp32, so a factor on the gradient is an exact factor on the scales.
    """

    def encode(self, values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        (x, largest), u = _stretched(values, 127.0**2), _uniform(noise)
        level = ((x - u * (1 - u)).clamp(min=0).sqrt() + u).clamp(max=127).copysign(values)
        return level.to(torch.int8).view(torch.uint8), largest * 127.0**-2

    def decode(self, codes: Tensor, scale: Tensor) -> Tensor:
        level = codes.view(torch.int8).float()
        return level * level.abs() * scale


CODECS: dict[tuple[int, Code], Codec] = {
    (8, Code.SIGNED): Signed8(),
    (8, Code.FINE): Fine8(),
    (8, Code.ROOT): Root8(),
    (8, Code.UNSIGNED): Unsigned8(),
    (4, Code.SIGNED): Signed4(),
    (4, Code.UNSIGNED): Unsigned4(),
}
