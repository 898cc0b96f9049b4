"""Loading and rounding floats of every width, as `state.halves` defines it.

16-bit floats travel as integers, since Triton's interpreter does not round them as a GPU does.
"""

import triton
import triton.language as tl

from surestep.backends.triton import memory
from surestep.backends.triton.noise import for_weight
from surestep.backends.triton.tables import BF16, COMPENSATED, FP16, FP32, FP64, STOCHASTIC
from surestep.state import halves

SIGN, MAGNITUDE = tl.constexpr(halves.SIGN), tl.constexpr(halves.MAGNITUDE)
NAN_FIXED = tl.constexpr(halves.NAN_FIXED)
FP16_NORMAL = tl.constexpr(halves.FP16_NORMAL)
FP16_NORMAL_BITS = tl.constexpr(halves.FP16_NORMAL_BITS)


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def floats(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def float_pointer(
    address: tl.tensor, start: tl.tensor, CODE: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    DTYPE: tl.constexpr = tl.float32 if CODE == FP32 else tl.float64 if CODE == FP64 else tl.int16
    return memory.pointer(address, start, DTYPE, RUN)


@triton.jit
def widen(stored: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    if CODE == BF16:
        stored = floats(stored.to(tl.int32) << 16)
    elif CODE == FP16:
        stored = stored.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return stored


@triton.jit
def _to_fixed(x: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    fixed = bits(x)
    if CODE == FP16:
        code = bits(tl.abs(x) + tl.maximum(tl.abs(x), FP16_NORMAL)) - FP16_NORMAL_BITS
        fixed = (fixed & SIGN) | (tl.minimum(code, 0x7C00 << 13) << 3)
    return tl.where(x != x, NAN_FIXED, fixed)


@triton.jit
def round_nearest(x: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    fixed = _to_fixed(x, CODE)
    return ((fixed + 0x7FFF + ((fixed >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def round_stochastic(x: tl.tensor, noise: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    return ((_to_fixed(x, CODE) + noise) >> 16).to(tl.int16)


@triton.jit
def _join(stored: tl.tensor, residual: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    fixed = stored.to(tl.int32) << 16
    code = tl.maximum((fixed & MAGNITUDE) + (residual.to(tl.int32) << 8), 0)
    if CODE == FP16:
        shifted = floats((code >> 3) + FP16_NORMAL_BITS)
        code = bits(tl.minimum(shifted - FP16_NORMAL, shifted * 0.5))
    plain = widen(stored, CODE)
    return tl.where(tl.abs(plain) < float("inf"), floats(code | (fixed & SIGN)), plain)


@triton.jit
def load_floats(
    address: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    CODE: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    return widen(memory.load(float_pointer(address, start, CODE, RUN), offsets, count, RUN), CODE)


@triton.jit
def load_weights(
    address: tl.tensor,
    residuals: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    stored = memory.load(float_pointer(address, start, CODE, RUN), offsets, count, RUN)
    if ROUNDING == COMPENSATED:
        residual = memory.load(memory.pointer(residuals, start, tl.int8, RUN), offsets, count, RUN)
        w = _join(stored, residual, CODE)
    else:
        w = widen(stored, CODE)
    return w


@triton.jit
def store_weights(
    address: tl.tensor,
    residuals: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    w: tl.tensor,
    noise: tl.tensor,
    CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    if ROUNDING == COMPENSATED:
        fixed = _to_fixed(w, CODE) + (for_weight(noise) >> 8) + 0x8000
        residual = (((fixed >> 8) & 0xFF) - 128).to(tl.int8)
        memory.store(memory.pointer(residuals, start, tl.int8, RUN), offsets, residual, count, RUN)
        w = (fixed >> 16).to(tl.int16)
    elif ROUNDING == STOCHASTIC:
        w = round_stochastic(w, for_weight(noise), CODE)
    elif CODE != FP32 and CODE != FP64:
        w = round_nearest(w, CODE)
    memory.store(float_pointer(address, start, CODE, RUN), offsets, w, count, RUN)
