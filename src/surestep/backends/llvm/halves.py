"""Loading and rounding floats of every width, as `state.halves` defines it."""

import math

import torch

from surestep.backends.contract import Variant
from surestep.backends.llvm.compiler import converts_fp16
from surestep.backends.llvm.lanes import IN_MEMORY_ORDER, Order
from surestep.backends.llvm.simd import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    Array,
    Type,
    Value,
    maximum,
    minimum,
    select,
)
from surestep.state.formats import HALF_DTYPES
from surestep.state.halves import (
    FP16_NORMAL,
    FP16_NORMAL_BITS,
    INFINITY_FIXED,
    MAGNITUDE,
    NAN_FIXED,
    SIGN,
)

# 16-bit floats travel as integers: LLVM's own need run-time helpers on some CPUs.
ELEMENTS: dict[torch.dtype, Type] = {
    torch.float64: F64,
    torch.float32: F32,
    torch.bfloat16: I16,
    torch.float16: I16,
    torch.int16: I16,
    torch.uint8: I8,
    torch.int8: I8,
}


def tame(x: Value) -> Value:
    """Turn NaN into infinity, in one instruction. It stays non-finite when noise is added.

    Noise that is added to a NaN's bits can carry into the sign, and leave zero.
    """
    return select(x < math.inf, x, x.constant(math.inf))


def _to_fixed(x: Value, dtype: torch.dtype, is_tame: bool) -> Value:
    """`is_tame` says that the lower 16 bits of any NaN are zero, so that it needs no guard."""
    fixed = x.view(I32)
    if dtype == torch.float16:
        code = (abs(x) + maximum(abs(x), FP16_NORMAL)).view(I32) - FP16_NORMAL_BITS
        fixed = (fixed & SIGN) | (minimum(code, INFINITY_FIXED[dtype] >> 3) << 3)
    elif is_tame:
        return fixed
    return select(x.is_nan(), NAN_FIXED, fixed)


def _from_fixed(fixed: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        return fixed.view(F32)
    code = fixed & MAGNITUDE
    shifted = ((code >> 3) + FP16_NORMAL_BITS).view(F32)
    finite = minimum(shifted - FP16_NORMAL, shifted * 0.5).view(I32)
    magnitude = select(code >= INFINITY_FIXED[dtype], (code >> 3) | (255 << 23), finite)
    return (magnitude | (fixed & SIGN)).view(F32)


def widen(stored: Value, dtype: torch.dtype, order: Order = IN_MEMORY_ORDER) -> Value:
    """Return the floats that loaded elements stand for."""
    if dtype == torch.float16 and converts_fp16():
        return order.to_lanes(stored).view(F16).to(F32)
    if dtype in HALF_DTYPES:
        return _from_fixed(order.to_upper_halves(stored), dtype)
    return order.to_lanes(stored)


def signed_square(codes: Value, order: Order) -> Value:
    """Return the levels of the root code."""
    level = order.to_lanes(codes).to(I32, signed=True).to(F32)
    return level * abs(level)


def round_nearest(x: Value, dtype: torch.dtype, order: Order = IN_MEMORY_ORDER) -> Value:
    if dtype == torch.float16 and converts_fp16():
        return order.to_memory(x.to(F16).view(I16))
    fixed = _to_fixed(x, dtype, is_tame=False)
    return order.from_upper_halves(fixed + 0x7FFF + ((fixed >> 16) & 1))


def round_stochastic(
    x: Value, dtype: torch.dtype, noise: Value, is_tame: bool, order: Order = IN_MEMORY_ORDER
) -> Value:
    return order.from_upper_halves(_to_fixed(x, dtype, is_tame) + noise)


class Weights:
    """A span's weights, with their residuals if they have any."""

    def __init__(
        self, variant: Variant, order: Order, weights: Array, residuals: Array | None
    ) -> None:
        self._dtype, self._stochastic = variant.weight_dtype, variant.stochastic
        self._order, self._weights, self._residuals = order, weights, residuals

    def load(self, index: Value) -> Value:
        stored, order = self._weights.load(index, self._order.lanes), self._order
        if self._residuals is None:
            return widen(stored, self._dtype, order)
        fixed = order.to_upper_halves(stored)
        code = fixed & MAGNITUDE
        residual = (
            order.to_lanes(self._residuals.load(index, order.lanes)).to(I32, signed=True) << 8
        )
        code = select(code < INFINITY_FIXED[self._dtype], maximum(code + residual, 0), code)
        return _from_fixed(code | (fixed & SIGN), self._dtype)

    def store(self, index: Value, x: Value, noise: Value, is_tame: bool = False) -> None:
        order = self._order
        if self._residuals is not None:
            fixed = _to_fixed(x, self._dtype, is_tame=False) + (noise >> 8) + 0x8000
            self._residuals[index] = order.from_upper_halves(fixed << 8).to(I8) ^ 0x80
            self._weights[index] = order.from_upper_halves(fixed)
        elif self._stochastic:
            self._weights[index] = round_stochastic(x, self._dtype, noise, is_tame, order)
        elif self._dtype in HALF_DTYPES:
            self._weights[index] = round_nearest(x, self._dtype, order)
        else:
            self._weights[index] = order.to_memory(x)
