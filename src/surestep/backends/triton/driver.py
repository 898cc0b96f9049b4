"""What every rule shares: reading hyperparameters, counting steps, and finding a program's tile.

A launch is two kernels. A tiny prologue, with one program for each span, advances the step
counter and works out the coefficients. Doing that in the main kernel would race on the counter.
"""

import triton
import triton.language as tl

from surestep.backends.contract import NO_GRADIENT
from surestep.backends.triton.halves import bits, floats, widen
from surestep.backends.triton.memory import is_fast
from surestep.backends.triton.tables import (
    BF16,
    CLIP,
    FIRST_TILE,
    FP16,
    FP32,
    FP64,
    GRAD,
    GRAD_SCALE,
    GROUP,
    IMMEDIATE,
    IS_LAST,
    LENGTH,
    SPAN_FIELDS,
    STEP,
    STEP_NUMBER,
)
from surestep.state import counter

EXACT, EXACT_BITS = tl.constexpr(counter.EXACT), tl.constexpr(counter.EXACT_BITS)
ABSENT = tl.constexpr(NO_GRADIENT)
LARGEST_COUNT = tl.constexpr(float(counter.LARGEST))


@triton.jit
def hyperparameter(cells: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """Return one of a group's hyperparameters as fp64, from its row of cells or from its tensor."""
    kind, payload = tl.load(cells + 2 * COLUMN), tl.load(cells + 2 * COLUMN + 1)
    # Masks, not branches. In a branch, Triton 3.8 gives an fp64 load its address's own register,
    # and zeroes that register first.
    double = tl.load(payload.to(tl.pointer_type(tl.float64)), kind == FP64, other=0)
    single = tl.load(payload.to(tl.pointer_type(tl.float32)), kind == FP32, other=0)
    half = tl.load(payload.to(tl.pointer_type(tl.int16)), (kind == BF16) | (kind == FP16), other=0)
    single = tl.where(kind == FP16, widen(half, FP16), single)
    single = tl.where(kind == BF16, widen(half, BF16), single)
    value = tl.where(kind == FP64, double, single.to(tl.float64))
    return tl.where(kind == IMMEDIATE, payload.to(tl.float64, bitcast=True), value)


@triton.jit
def _count_step(home: tl.tensor, exists: tl.tensor, advances: tl.tensor) -> tl.tensor:
    """Return this step's number, and advance the counter, as `state.counter` defines them."""
    before = tl.load(home, exists, other=0)
    tl.debug_barrier()
    beyond = tl.where(before >= LARGEST_COUNT, EXACT * 1.0, floats(bits(before) + 1))
    tl.store(home, tl.where(before < EXACT, before + 1, beyond), advances)
    return tl.where(before < EXACT, before.to(tl.int32), bits(before) + (EXACT - EXACT_BITS)) + 1


@triton.jit
def prologue(
    spans: tl.tensor,
    addresses: tl.tensor,
    hyper: tl.tensor,
    table: tl.tensor,
    COLUMNS: tl.constexpr,
    HYPER_COLUMNS: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    STORE_COEFFICIENTS: tl.constexpr,
) -> None:
    """Advance one span's counter, and write its row of the table of coefficients."""
    index = tl.program_id(0)
    span, out = spans + index * SPAN_FIELDS, table + index * COEFFICIENTS
    cells = hyper + tl.load(span + GROUP) * (2 * HYPER_COLUMNS)
    clip = hyperparameter(cells, GRAD_SCALE)
    row = addresses + index * COLUMNS
    # Without a gradient the span is skipped as after an overflow. Its counter may have been freed.
    is_present = tl.load(row + GRAD) != ABSENT
    clip = tl.where(is_present, clip, float("nan"))
    home = tl.load(row + STEP).to(tl.pointer_type(tl.float32))
    advances = (tl.load(span + IS_LAST) != 0) & (clip == clip)
    step = _count_step(home, is_present, advances).to(tl.float64)
    tl.store(out + CLIP, clip)
    tl.store(out + STEP_NUMBER, step)
    STORE_COEFFICIENTS(out, cells, step, row)


@triton.jit
def locate(tiles: tl.tensor, spans: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's span, the 64-bit index of its first element there, and its count."""
    index = tl.load(tiles + tl.program_id(0))
    span = spans + index * SPAN_FIELDS
    start = (tl.program_id(0).to(tl.int64) - tl.load(span + FIRST_TILE)) * TILE
    return index, start, tl.minimum(tl.load(span + LENGTH) - start, TILE).to(tl.int32)


@triton.jit
def enter(
    tiles: tl.tensor,
    spans: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDE_COLUMNS: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return this program's rows of the three tables, its start and count, and its path.

    The path is 1 for a whole and aligned tile, 0 for any other, and -1 in a skipped step.
    """
    index, start, count = locate(tiles, spans, TILE)
    row, coefficients = addresses + index * COLUMNS, table + index * COEFFICIENTS
    clip, fast = tl.load(coefficients + CLIP), is_fast(row, count == TILE, COLUMNS, WIDE_COLUMNS)
    path = tl.where(clip == clip, fast.to(tl.int32), -1)
    return spans + index * SPAN_FIELDS, row, coefficients, start, count, path
