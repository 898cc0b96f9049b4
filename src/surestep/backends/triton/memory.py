"""Loads and stores at raw addresses.

A tile that is whole, and whose addresses are all multiples of 16, takes the FAST path: no masks,
and 16-byte accesses. Views into a flat buffer often are not aligned, so that is tested at run time.
"""

import triton
import triton.language as tl

from surestep.backends.triton.tables import BLOCK


@triton.jit
def is_fast(
    row: tl.tensor, whole: tl.tensor, COLUMNS: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """Say whether the addresses in `row` are aligned, in the columns whose bit is set in WIDE."""
    merged = tl.load(row)
    for column in tl.static_range(1, COLUMNS):
        if (WIDE >> column) & 1:
            merged |= tl.load(row + column)
    return whole & ((merged & 15) == 0)


@triton.jit
def pointer(
    address: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    """Return a pointer to element `start`, a 64-bit index, of the array at `address`."""
    result = (address + start * (DTYPE.primitive_bitwidth // 8)).to(tl.pointer_type(DTYPE))
    if FAST:
        result = tl.multiple_of(result, 16)
    return result


@triton.jit
def tile_offsets(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def load(base: tl.tensor, offsets: tl.tensor, count: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """Load, with zeros from offset `count` on."""
    return tl.load(base + offsets) if FAST else tl.load(base + offsets, offsets < count, other=0)


@triton.jit
def store(
    base: tl.tensor, offsets: tl.tensor, values: tl.tensor, count: tl.tensor, FAST: tl.constexpr
) -> None:
    if FAST:
        tl.store(base + offsets, values)
    else:
        tl.store(base + offsets, values, offsets < count)


@triton.jit
def load_nibbles(
    address: tl.tensor, start: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    """Return the 4-bit codes of a tile. `count` is in elements, and a multiple of 64."""
    HALF: tl.constexpr = BLOCK // 2
    lane = tl.arange(0, BLOCK)[None, :]
    offsets = tl.arange(0, ROWS)[:, None] * HALF + lane % HALF
    packed = load(pointer(address, start // 2, tl.uint8, FAST), offsets, count // 2, FAST)
    return (packed.to(tl.int32) >> (lane // HALF * 4)) & 15


@triton.jit
def store_nibbles(
    address: tl.tensor, start: tl.tensor, codes: tl.tensor, count: tl.tensor, FAST: tl.constexpr
) -> None:
    ROWS: tl.constexpr = codes.shape[0]
    HALF: tl.constexpr = BLOCK // 2
    shifted = (codes & 15) << (tl.arange(0, BLOCK)[None, :] // HALF * 4)
    packed = tl.sum(tl.reshape(shifted, (ROWS, 2, HALF)), axis=1).to(tl.uint8)
    base = pointer(address, start // 2, tl.uint8, FAST)
    store(base, tile_offsets(ROWS, HALF), packed, count // 2, FAST)
