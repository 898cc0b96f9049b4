"""Rounding fp32 to bf16 and fp16, in torch ops.

Both go through one fixed-point form: an int32 with the 16-bit pattern in its upper half and the
fraction of a last place in its lower half. Adding to it moves away from zero.
"""

import torch
from torch import Tensor

SIGN = -(2**31)
MAGNITUDE = 0x7FFFFFFF
NAN_FIXED = 0x7FFF0000
"""NaN in both dtypes, and it stays NaN when 16 bits of noise are added."""
INFINITY_FIXED = {torch.bfloat16: 0x7F800000, torch.float16: 0x7C000000}
FP16_NORMAL = 2.0**-14
FP16_NORMAL_BITS = 113 << 23


def bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def floats(x: Tensor) -> Tensor:
    return x.view(torch.float32)


def _to_fixed(x: Tensor, dtype: torch.dtype) -> Tensor:
    fixed = bits(x)
    if dtype == torch.float16:
        # Normal values move up an octave, and subnormal ones spread evenly over the gap. So the
        # bits count as fp16's do, and no fp32 subnormal is involved.
        code = bits(x.abs() + x.abs().clamp(min=FP16_NORMAL)) - FP16_NORMAL_BITS
        fixed = (fixed & SIGN) | (code.clamp(max=INFINITY_FIXED[dtype] >> 3) << 3)
    return fixed.masked_fill(x.isnan(), NAN_FIXED)


def _upper_half(fixed: Tensor, dtype: torch.dtype) -> Tensor:
    return (fixed >> 16).to(torch.int16).view(dtype)


def round_nearest(x: Tensor, dtype: torch.dtype) -> Tensor:
    fixed = _to_fixed(x, dtype)
    return _upper_half(fixed + (0x7FFF + ((fixed >> 16) & 1)), dtype)


def round_stochastic(x: Tensor, dtype: torch.dtype, noise: Tensor | int) -> Tensor:
    """Round so that the mean over uniform 16-bit `noise` is `x`."""
    return _upper_half(_to_fixed(x, dtype) + noise, dtype)


def split(x: Tensor, dtype: torch.dtype, noise: Tensor | int) -> tuple[Tensor, Tensor]:
    """Return the nearest 16-bit value, and the rest in 256ths of its last place, as int8."""
    fixed = _to_fixed(x, dtype) + (noise >> 8) + 0x8000
    return _upper_half(fixed, dtype), (((fixed >> 8) & 0xFF) - 128).to(torch.int8)


def join(weight: Tensor, residual: Tensor) -> Tensor:
    """Undo `split`. The residual is within half a last place, so an edited weight stands."""
    fixed = weight.view(torch.int16).to(torch.int32) << 16
    code = ((fixed & MAGNITUDE) + (residual.to(torch.int32) << 8)).clamp(min=0)
    if weight.dtype == torch.float16:
        shifted = floats((code >> 3) + FP16_NORMAL_BITS)
        code = bits(torch.minimum(shifted - FP16_NORMAL, shifted * 0.5))
    return torch.where(weight.isfinite(), floats(code | (fixed & SIGN)), weight.float())
