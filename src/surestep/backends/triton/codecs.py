"""Loading and storing one tile of one slot, as `state.codecs` defines it. A block is a row.

COLUMN is that of the slot's address. The address of its scales, if it has any, comes next. SIGNED
is the number of a `Code`.
"""

import triton
import triton.language as tl

from surestep.backends.triton import memory
from surestep.backends.triton.halves import (
    MAGNITUDE,
    NAN_FIXED,
    SIGN,
    bits,
    float_pointer,
    floats,
    load_floats,
    round_stochastic,
    widen,
)
from surestep.backends.triton.noise import element_noise, for_weight, fraction_plus
from surestep.backends.triton.tables import BF16, BLOCK, FP32, FP64
from surestep.rules.declarations import Code
from surestep.state import codecs

POISONED, SMALLEST_SCALE = tl.constexpr(codecs.POISONED), tl.constexpr(codecs.SMALLEST_SCALE)
FINE, FINE_TOP = tl.constexpr(Code.FINE.value), tl.constexpr(codecs.FINE_TOP)
ROOT = tl.constexpr(Code.ROOT.value)
FINE_CARRY, FINE_LEAST_SCALE = map(tl.constexpr, (codecs.FINE_CARRY, codecs.FINE_LEAST_SCALE))


@triton.jit
def _decode8(codes: tl.tensor, stored: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    scale = stored.to(tl.int32)
    is_poisoned = scale == POISONED
    if SIGNED == ROOT:
        values = codes.to(tl.float32) * tl.abs(codes.to(tl.float32)) * stored
    elif SIGNED == FINE:
        folded = floats(((codes << 18) & (0x7F << 18)) | (128 << 23))
        level = floats(bits(tl.minimum(folded, tl.fma(folded, 2.0, -4.0))) | (codes & SIGN))
        values = level * (floats(tl.where(is_poisoned, NAN_FIXED, scale << 23)) * 0.5)
    elif SIGNED:
        # As a float, so that zero stays zero. 2^scale may be too large for one factor.
        first = tl.minimum(scale, 127)
        second = tl.where(is_poisoned, NAN_FIXED, (scale - first + 127) << 23)
        values = floats((codes << 20) & (SIGN | 0x7F << 20)) * floats((first + 127) << 23)
        values *= floats(second)
    else:
        place = tl.where(is_poisoned, 0, 1 << 19)
        values = floats(codes * place + tl.where(is_poisoned, NAN_FIXED, scale << 23))
    return values


@triton.jit
def _encode8(x: tl.tensor, noise: tl.tensor, SIGNED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    SHIFT: tl.constexpr = 20 if SIGNED else 19
    # A NaN may overflow into the sign bit. Its block's codes do not matter.
    rounded = (bits(x) & MAGNITUDE) + (noise & ((1 << SHIFT) - 1))
    top = (tl.max(rounded.to(tl.uint32), axis=1) >> 23).to(tl.int32)
    scale = tl.maximum(top - 15, 0)
    if SIGNED:
        is_small = rounded < ((scale + 1) << 23)[:, None]
        codes = tl.where(is_small, 0, (rounded << 4) - (scale << 27)[:, None])
        codes = (codes | (bits(x) & SIGN)) >> 24
    else:
        codes = tl.maximum(rounded - (scale << 23)[:, None], 0) >> SHIFT
    return codes.to(tl.uint8), tl.where(top >= 255, POISONED, scale).to(tl.uint8)


@triton.jit
def _encode_fine(x: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = ((tl.max(bits(x) & MAGNITUDE, axis=1).to(tl.uint32) + FINE_CARRY) >> 23).to(tl.int32)
    scale = tl.maximum(top - 3, FINE_LEAST_SCALE)
    start = (scale << 23)[:, None]
    folded = tl.maximum(tl.abs(x), tl.fma(tl.abs(x), 0.5, floats(start)))
    above = (bits(folded) - start + (noise & ((1 << 18) - 1))).to(tl.uint32)
    codes = tl.minimum(above >> 18, FINE_TOP).to(tl.int32) | ((bits(x) >> 24) & 0x80)
    return codes.to(tl.uint8), tl.where(top >= 255, POISONED, scale).to(tl.uint8)


@triton.jit
def _decode4(codes: tl.tensor, scale: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    if SIGNED:
        level = codes.to(tl.float32)
        values = level * tl.abs(level) * (scale * (1 / 49))
    else:
        square = ((codes + 1) * (codes + 1)).to(tl.float32)
        values = square * square * (scale * (1 / 65536))
    return values


@triton.jit
def _stretch(magnitude: tl.tensor, TOP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each block's largest value, and the factor that takes it to TOP."""
    largest = floats(tl.max(magnitude, axis=1))
    largest = tl.where(largest < SMALLEST_SCALE, 0.0, largest)
    largest = tl.where(largest == float("inf"), float("nan"), largest)
    # A block with a non-finite value gets arbitrary codes, and its scale makes them all NaN.
    return largest, tl.where(largest > 0, tl.full(largest.shape, TOP, tl.float32) / largest, 0.0)


@triton.jit
def _encode_root(
    x: tl.tensor, hashes: tl.tensor, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    largest, stretch = _stretch(bits(x) & MAGNITUDE, 127.0 * 127.0)
    u = (fraction_plus(hashes, 128, STRIDE) - 128) + 2.0**-17
    root = tl.sqrt(tl.maximum(tl.fma(tl.abs(x), stretch[:, None], tl.fma(u, u, -u)), 0.0))
    level = floats(bits(tl.minimum(root + u, 127.0)) | (bits(x) & SIGN))
    return level.to(tl.int32).to(tl.uint8), bits(largest * (1 / (127.0 * 127.0)))


@triton.jit
def _encode4(
    x: tl.tensor, hashes: tl.tensor, SIGNED: tl.constexpr, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the codes, in the lowest bits of other numbers, and the scales."""
    # An unsigned value has its sign bit set only if it is NaN, and is then the largest too.
    magnitude = bits(x) & MAGNITUDE if SIGNED else x.to(tl.uint32, bitcast=True)
    largest, stretch = _stretch(magnitude, 49.0 if SIGNED else 65536.0)
    # Between 128 and 256 a float's last place is 2^-16. So the sum's rounding adds the noise's
    # missing half place, and its whole part is its third byte.
    if SIGNED:
        offset = fraction_plus(hashes, 128 + 16, STRIDE)
        u = (offset - (128 + 16)) + 2.0**-17
        root = tl.sqrt(tl.maximum(tl.fma(tl.abs(x), stretch[:, None], tl.fma(u, u, -u)), 0.0))
        level = floats(bits(root) | (bits(x) & SIGN)) + offset
    else:
        # A rule that has taken the inner root already shares it.
        offset = fraction_plus(hashes, 128 + 16 - 1, STRIDE)
        level = tl.fma(tl.sqrt(tl.sqrt(x)), tl.sqrt(tl.sqrt(stretch))[:, None], offset)
        level = tl.minimum(tl.maximum(level, 128.0 + 16), 128.0 + 16 + 15)
    return bits(level) >> 16, round_stochastic(largest, for_weight(hashes), BF16)


@triton.jit
def load_slot(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMN: tl.constexpr,
    BITS: tl.constexpr,
    SIGNED: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    address, offsets = tl.load(row + COLUMN), memory.tile_offsets(ROWS, BLOCK)
    if BITS >= 16:
        CODE: tl.constexpr = BF16 if BITS == 16 else FP32 if BITS == 32 else FP64
        x = load_floats(address, start, offsets, count, CODE, RUN)
    else:
        blocks = tl.cdiv(count, BLOCK)
        SCALE: tl.constexpr = tl.float32 if SIGNED == ROOT else tl.uint8 if BITS == 8 else tl.int16
        scales = memory.pointer(tl.load(row + COLUMN + 1), start // BLOCK, SCALE, 1)
        scale = memory.load(scales, tl.arange(0, ROWS), blocks, 1)
        if BITS == 8:
            codes = memory.load(
                memory.pointer(address, start, tl.int8 if SIGNED else tl.uint8, RUN),
                offsets,
                count,
                RUN,
            )
            x = _decode8(codes.to(tl.int32), scale[:, None], SIGNED)
        else:
            codes = memory.load_nibbles(address, start, offsets, blocks * BLOCK, SIGNED, RUN)
            x = _decode4(codes, widen(scale, BF16)[:, None], SIGNED)
    return x


@triton.jit
def load_slot_at(
    row: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    COLUMN: tl.constexpr,
    BITS: tl.constexpr,
    SIGNED: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Load any elements, each with its own scale. RUN is 0 or 1."""
    address = tl.load(row + COLUMN)
    if BITS >= 16:
        CODE: tl.constexpr = BF16 if BITS == 16 else FP32 if BITS == 32 else FP64
        x = load_floats(address, start, at, count, CODE, RUN)
    else:
        SCALE: tl.constexpr = tl.float32 if SIGNED == ROOT else tl.uint8 if BITS == 8 else tl.int16
        scales = memory.pointer(tl.load(row + COLUMN + 1), start // BLOCK, SCALE, 1)
        scale = tl.load(scales + at // BLOCK, at < count, other=0)
        if BITS == 8:
            base = memory.pointer(address, start, tl.int8 if SIGNED else tl.uint8, RUN)
            x = _decode8(memory.load(base, at, count, RUN).to(tl.int32), scale, SIGNED)
        else:
            codes = memory.load_nibbles(
                address, start, at, tl.cdiv(count, BLOCK) * BLOCK, SIGNED, 1
            )
            x = _decode4(codes.to(tl.int32), widen(scale, BF16), SIGNED)
    return x


@triton.jit
def store_slot(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    hashes: tl.tensor,
    COLUMN: tl.constexpr,
    BITS: tl.constexpr,
    SIGNED: tl.constexpr,
    RUN: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x.shape[0]
    address, offsets = tl.load(row + COLUMN), memory.tile_offsets(ROWS, BLOCK)
    if BITS >= 16:
        CODE: tl.constexpr = BF16 if BITS == 16 else FP32 if BITS == 32 else FP64
        if BITS == 16:
            x = round_stochastic(x, element_noise(hashes, STRIDE) & 0xFFFF, BF16)
        memory.store(float_pointer(address, start, CODE, RUN), offsets, x, count, RUN)
    else:
        blocks = tl.cdiv(count, BLOCK)
        if BITS == 8:
            if SIGNED == ROOT:
                codes, scale = _encode_root(x, hashes, STRIDE)
            elif SIGNED == FINE:
                codes, scale = _encode_fine(x, element_noise(hashes, STRIDE))
            else:
                codes, scale = _encode8(x, element_noise(hashes, STRIDE), SIGNED)
            memory.store(memory.pointer(address, start, tl.uint8, RUN), offsets, codes, count, RUN)
        else:
            codes, scale = _encode4(x, hashes, SIGNED, STRIDE)
            memory.store_nibbles(address, start, codes, blocks * BLOCK, RUN)
        scales = memory.pointer(tl.load(row + COLUMN + 1), start // BLOCK, scale.dtype, 1)
        memory.store_scales(scales, scale, blocks, BLOCK, 1, RUN)
