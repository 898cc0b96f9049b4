"""Loads and stores at raw addresses. A tile is a matrix with one block of 64 elements a row.

A tile that is whole, and whose addresses are all multiples of 16, takes the fast path: no masks,
and RUN elements in each access, which is 16 bytes of the widest dtype. Views into a flat buffer
often are not aligned, so that is tested at run time. On the other path RUN is 1.

Triton chooses for each access which thread holds which element, and where two choices differ it
passes the values through shared memory. So the fast path gives every access one shape, with a run
in each row, that leaves it no choice. Four neighbouring threads then share a block, and each holds
both halves of its bytes of 4-bit codes. Before Triton 3.3 the reshapes that this needs would
themselves go through shared memory. There RUN is 0: the addresses are aligned, and Triton chooses.
"""

import triton
import triton.language as tl

from surestep.backends.triton.tables import BLOCK

SHARERS = tl.constexpr(4)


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
    address: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Return a pointer to element `start`, a 64-bit index, of the array at `address`."""
    # Triton 3.1's pointer_type refuses a dtype that has come as a constant.
    result = address.to(tl.pointer_type(tl.zeros((1,), DTYPE).dtype)) + start
    if RUN != 1:
        result = tl.multiple_of(result, 16)
    return result


@triton.jit
def tile_offsets(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _run_starts(ROWS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Return where a matrix's runs start: every thread's first, then its second, and so on."""
    index = tl.arange(0, ROWS * WIDTH // RUN)
    turn, thread = index // (ROWS * SHARERS), index % (ROWS * SHARERS)
    return thread // SHARERS * WIDTH + thread % SHARERS * RUN + turn * (SHARERS * RUN)


@triton.jit
def _runs(ROWS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    return _run_starts(ROWS, WIDTH, RUN)[:, None] + tl.arange(0, RUN)[None, :]


@triton.jit
def _in_order(
    runs: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Turn what was loaded from `_runs` into the matrix. No value leaves its thread."""
    turns = tl.reshape(runs, (WIDTH // (SHARERS * RUN), ROWS, SHARERS * RUN))
    return tl.reshape(tl.permute(turns, (1, 0, 2)), (ROWS, WIDTH))


@triton.jit
def _as_runs(matrix: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = matrix.shape[0]
    WIDTH: tl.constexpr = matrix.shape[1]
    turns = tl.reshape(matrix, (ROWS, WIDTH // (SHARERS * RUN), SHARERS * RUN))
    return tl.reshape(tl.permute(turns, (1, 0, 2)), (ROWS * WIDTH // RUN, RUN))


@triton.jit
def _load_words(
    base: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Load runs of narrow values as int32. Triton's own unpacking takes twice the instructions."""
    PACKED: tl.constexpr = 32 // base.dtype.element_ty.primitive_bitwidth
    words = tl.multiple_of(base.to(tl.pointer_type(tl.int32)), 16)
    return tl.load(words + _runs(ROWS, WIDTH // PACKED, RUN // PACKED))


@triton.jit
def _field(
    x: tl.tensor, LOWEST: tl.constexpr, BITS: tl.constexpr, SIGNED: tl.constexpr
) -> tl.tensor:
    return x << (32 - BITS - LOWEST) >> (32 - BITS) if SIGNED else (x >> LOWEST) & (2**BITS - 1)


@triton.jit
def _field_of_each_byte(
    x: tl.tensor, LOWEST: tl.constexpr, BITS: tl.constexpr, SIGNED: tl.constexpr
) -> tl.tensor:
    even = tl.join(_field(x, LOWEST, BITS, SIGNED), _field(x, LOWEST + 16, BITS, SIGNED))
    odd = tl.join(_field(x, LOWEST + 8, BITS, SIGNED), _field(x, LOWEST + 24, BITS, SIGNED))
    return tl.join(even, odd)


@triton.jit
def _load_tile(base: tl.tensor, ROWS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    if BITS >= 32:
        runs = tl.load(base + _runs(ROWS, BLOCK, RUN))
    elif BITS == 16:
        words = _load_words(base, ROWS, BLOCK, RUN)
        runs = tl.join(_field(words, 0, 16, True), words >> 16)
    else:
        SIGNED: tl.constexpr = base.dtype.element_ty.is_int_signed()
        runs = _field_of_each_byte(_load_words(base, ROWS, BLOCK, RUN), 0, 8, SIGNED)
    return _in_order(runs, ROWS, BLOCK, RUN)


@triton.jit
def load(base: tl.tensor, offsets: tl.tensor, count: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Load, with zeros from offset `count` on. Narrow integers may come as int32.

    On the fast path, `offsets` must be those of a whole tile.
    """
    if RUN > 1:
        values = _load_tile(base, offsets.shape[0], RUN)
    else:
        values = tl.load(base + offsets, offsets < count, other=0)
    return values


@triton.jit
def store(
    base: tl.tensor, offsets: tl.tensor, values: tl.tensor, count: tl.tensor, RUN: tl.constexpr
) -> None:
    if RUN > 1:
        ROWS: tl.constexpr = values.shape[0]
        WIDTH: tl.constexpr = values.shape[1]
        tl.store(base + _runs(ROWS, WIDTH, RUN), _as_runs(values, RUN))
    else:
        tl.store(base + offsets, values, offsets < count)


@triton.jit
def store_scales(
    base: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    PITCH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Store `count` values, PITCH apart, each of which belongs to SIZE elements of the tile."""
    NUMBER: tl.constexpr = scales.shape[0]
    if RUN > 1:
        # The thread that holds the first of those elements stores it.
        ROWS: tl.constexpr = NUMBER * SIZE // BLOCK
        copies = tl.reshape(tl.broadcast_to(scales[:, None], (NUMBER, SIZE)), (ROWS, BLOCK))
        starts = _run_starts(ROWS, BLOCK, RUN)
        held = tl.max(_as_runs(copies, RUN), axis=1).to(scales.dtype)
        tl.store(base + starts // SIZE * PITCH, held, starts % SIZE == 0)
    else:
        store(base, tl.arange(0, NUMBER) * PITCH, scales, count * PITCH, 1)


@triton.jit
def load_nibbles(
    address: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    SIGNED: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Return 4-bit codes. `count` is in elements, and a multiple of 64."""
    HALF: tl.constexpr = BLOCK // 2
    base = pointer(address, start // 2, tl.uint8, RUN)
    if RUN > 1:
        ROWS: tl.constexpr = offsets.shape[0]
        words = _load_words(base, ROWS, HALF, RUN)
        low = _in_order(_field_of_each_byte(words, 0, 4, SIGNED), ROWS, HALF, RUN)
        high = _in_order(_field_of_each_byte(words, 4, 4, SIGNED), ROWS, HALF, RUN)
        codes = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (ROWS, BLOCK))
    else:
        packed = load(base, offsets // BLOCK * HALF + offsets % HALF, count // 2, 1).to(tl.int32)
        codes = _field(packed >> (offsets // HALF % 2 * 4).to(tl.int32), 0, 4, SIGNED)
    return codes


@triton.jit
def store_nibbles(
    address: tl.tensor, start: tl.tensor, codes: tl.tensor, count: tl.tensor, RUN: tl.constexpr
) -> None:
    ROWS: tl.constexpr = codes.shape[0]
    HALF: tl.constexpr = BLOCK // 2
    shifted = (codes & 15) << (tl.arange(0, BLOCK)[None, :] // HALF * 4)
    packed = tl.sum(tl.reshape(shifted, (ROWS, 2, HALF)), axis=1).to(tl.uint8)
    base = pointer(address, start // 2, tl.uint8, RUN)
    store(base, tile_offsets(ROWS, HALF), packed, count // 2, RUN)
