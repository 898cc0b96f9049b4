"""Loading and storing one tile of one moment, as `state.codecs` defines it. A block is a row.

MOMENT is the index in `formats.MOMENTS`, so 0 is the signed one, and MOMENTS is how many there are.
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
)
from surestep.backends.triton.noise import element_noise, for_weight
from surestep.backends.triton.tables import BF16, BLOCK, FIRST_BUFFER, FP32, FP64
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
    stretched = tl.abs(x) * tl.where(largest > 0, tl.div_rn(top, largest), 0.0)[:, None]
    stretched = tl.where(stretched > 0, stretched, 0.0)
    u = ((element_noise(hashes) & 0xFFFF).to(tl.float32) + 0.5) * (1 / 65536)
    if SIGNED:
        root = tl.sqrt(tl.maximum(stretched - u * (1 - u), 0.0))
        codes = (floats(bits(root) | (bits(x) & SIGN)) + (u + 8)).to(tl.int32) - 8
    else:
        codes = tl.minimum(tl.maximum((tl.sqrt(tl.sqrt(stretched)) + u).to(tl.int32), 1), 16) - 1
    return codes, round_stochastic(largest, for_weight(hashes), BF16)


@triton.jit
def load_moment(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    MOMENT: tl.constexpr,
    MOMENTS: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    address, offsets = tl.load(row + FIRST_BUFFER + MOMENT), memory.tile_offsets(ROWS, BLOCK)
    if BITS >= 16:
        CODE: tl.constexpr = BF16 if BITS == 16 else FP32 if BITS == 32 else FP64
        x = load_floats(address, start, offsets, count, CODE, FAST)
    else:
        scales, first = tl.load(row + FIRST_BUFFER + MOMENTS), start // BLOCK * MOMENTS + MOMENT
        places, blocks = tl.arange(0, ROWS) * MOMENTS, tl.cdiv(count, BLOCK)
        if BITS == 8:
            base = memory.pointer(scales, first, tl.uint8, False)
            scale = memory.load(base, places, blocks * MOMENTS, FAST).to(tl.int32)
            codes = memory.load(
                memory.pointer(address, start, tl.uint8, FAST), offsets, count, FAST
            )
            x = _decode8(codes.to(tl.int32), scale[:, None], MOMENT == 0)
        else:
            scale = load_floats(scales, first, places, blocks * MOMENTS, BF16, False)
            codes = memory.load_nibbles(address, start, blocks * BLOCK, ROWS, FAST)
            x = _decode4(codes, scale[:, None], MOMENT == 0)
    return x


@triton.jit
def store_moment(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    hashes: tl.tensor,
    MOMENT: tl.constexpr,
    MOMENTS: tl.constexpr,
    BITS: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = x.shape[0]
    address, offsets = tl.load(row + FIRST_BUFFER + MOMENT), memory.tile_offsets(ROWS, BLOCK)
    if BITS >= 16:
        CODE: tl.constexpr = BF16 if BITS == 16 else FP32 if BITS == 32 else FP64
        if BITS == 16:
            x = round_stochastic(x, element_noise(hashes) & 0xFFFF, BF16)
        memory.store(float_pointer(address, start, CODE, FAST), offsets, x, count, FAST)
    else:
        blocks = tl.cdiv(count, BLOCK)
        if BITS == 8:
            codes, scale = _encode8(x, element_noise(hashes), MOMENT == 0)
            memory.store(
                memory.pointer(address, start, tl.uint8, FAST), offsets, codes, count, FAST
            )
        else:
            codes, scale = _encode4(x, hashes, MOMENT == 0)
            memory.store_nibbles(address, start, codes, blocks * BLOCK, FAST)
        scales, first = tl.load(row + FIRST_BUFFER + MOMENTS), start // BLOCK * MOMENTS + MOMENT
        base = memory.pointer(scales, first, scale.dtype, False)
        memory.store(base, tl.arange(0, ROWS) * MOMENTS, scale, blocks * MOMENTS, FAST)
