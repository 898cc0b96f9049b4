"""Loading and storing one tile of one slot, as `state.codecs` defines it. A block is a row.

COLUMN is that of the slot's address. The address of its scales, if it has any, comes next.
"""

import triton
import triton.language as tl

from surestep.backends.triton import memory
from surestep.backends.triton.halves import (
    MAGNITUDE,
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
from surestep.state import codecs

POISONED, SMALLEST_SCALE = tl.constexpr(codecs.POISONED), tl.constexpr(codecs.SMALLEST_SCALE)


@triton.jit
def _decode8(codes: tl.tensor, scale: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    if SIGNED:
        magnitude = tl.where((codes & 0x7F) < 8, 0, ((codes & 0x7F) << 20) + (scale << 23))
        values = floats(magnitude | ((codes << 24) & SIGN))
    else:
        values = floats((codes << 19) + (scale << 23))
    return tl.where(scale == POISONED, float("nan"), values)


@triton.jit
def _encode8(x: tl.tensor, noise: tl.tensor, SIGNED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    MANTISSA: tl.constexpr = 3 if SIGNED else 4
    magnitude = tl.minimum(bits(x) & MAGNITUDE, 255 << 23)
    rounded = (magnitude + (noise & ((1 << (23 - MANTISSA)) - 1))) >> (23 - MANTISSA)
    top = tl.max(rounded, axis=1) >> MANTISSA
    scale = tl.maximum(top - 15, 0)
    codes = tl.maximum(rounded - (scale << MANTISSA)[:, None], 0)
    if SIGNED:
        codes = tl.where(codes < 8, 0, codes) | ((bits(x) >> 24) & 0x80)
    return codes.to(tl.uint8), tl.where(top == 255, POISONED, scale).to(tl.uint8)


@triton.jit
def _decode4(codes: tl.tensor, scale: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    if SIGNED:
        level = ((codes ^ 8) - 8).to(tl.float32)
        values = level * tl.abs(level) * (scale * (1 / 49))
    else:
        square = ((codes + 1) * (codes + 1)).to(tl.float32)
        values = square * square * (scale * (1 / 65536))
    return values


@triton.jit
def _encode4(x: tl.tensor, hashes: tl.tensor, SIGNED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    largest = floats(tl.max(bits(x) & MAGNITUDE, axis=1))
    largest = tl.where(largest < SMALLEST_SCALE, 0.0, largest)
    largest = tl.where(largest == float("inf"), float("nan"), largest)
    top = tl.full(largest.shape, 49.0 if SIGNED else 65536.0, tl.float32)
    # A block with a non-finite value gets arbitrary codes, and its scale makes them all NaN.
    stretch = tl.where(largest > 0, tl.div_rn(top, largest), 0.0)
    if SIGNED:
        u_plus_8 = fraction_plus(hashes, 3)
        u = u_plus_8 - 8
        root = tl.sqrt(tl.maximum(tl.abs(x) * stretch[:, None] + (u * u - u), 0.0))
        codes = (floats(bits(root) | (bits(x) & SIGN)) + u_plus_8).to(tl.int32) - 8
    else:
        # A rule that has taken the inner root already shares it.
        root = tl.sqrt(tl.sqrt(x) * tl.sqrt(stretch)[:, None])
        level = (root + fraction_plus(hashes, 0)).to(tl.int32)
        codes = tl.minimum(tl.maximum(level, 2), 17) - 2
    return codes, round_stochastic(largest, for_weight(hashes), BF16)


@triton.jit
def load_slot(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMN: tl.constexpr,
    BITS: tl.constexpr,
    SIGNED: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    address, offsets = tl.load(row + COLUMN), memory.tile_offsets(ROWS, BLOCK)
    if BITS >= 16:
        CODE: tl.constexpr = BF16 if BITS == 16 else FP32 if BITS == 32 else FP64
        x = load_floats(address, start, offsets, count, CODE, FAST)
    else:
        blocks = tl.cdiv(count, BLOCK)
        SCALE: tl.constexpr = tl.uint8 if BITS == 8 else tl.int16
        scales = memory.pointer(tl.load(row + COLUMN + 1), start // BLOCK, SCALE, False)
        scale = memory.load(scales, tl.arange(0, ROWS), blocks, FAST)
        if BITS == 8:
            codes = memory.load(
                memory.pointer(address, start, tl.uint8, FAST), offsets, count, FAST
            )
            x = _decode8(codes.to(tl.int32), scale.to(tl.int32)[:, None], SIGNED)
        else:
            codes = memory.load_nibbles(address, start, blocks * BLOCK, ROWS, FAST)
            x = _decode4(codes, widen(scale, BF16)[:, None], SIGNED)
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
    FAST: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x.shape[0]
    address, offsets = tl.load(row + COLUMN), memory.tile_offsets(ROWS, BLOCK)
    if BITS >= 16:
        CODE: tl.constexpr = BF16 if BITS == 16 else FP32 if BITS == 32 else FP64
        if BITS == 16:
            x = round_stochastic(x, element_noise(hashes) & 0xFFFF, BF16)
        memory.store(float_pointer(address, start, CODE, FAST), offsets, x, count, FAST)
    else:
        blocks = tl.cdiv(count, BLOCK)
        if BITS == 8:
            codes, scale = _encode8(x, element_noise(hashes), SIGNED)
            memory.store(
                memory.pointer(address, start, tl.uint8, FAST), offsets, codes, count, FAST
            )
        else:
            codes, scale = _encode4(x, hashes, SIGNED)
            memory.store_nibbles(address, start, codes, blocks * BLOCK, FAST)
        scales = memory.pointer(tl.load(row + COLUMN + 1), start // BLOCK, scale.dtype, False)
        memory.store(scales, tl.arange(0, ROWS), scale, blocks, FAST)
