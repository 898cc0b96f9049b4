"""MicroAdam's update rule for GPUs. One program updates one block, which stays in registers.

Triton has no scatter, so an element finds its moments by comparing its position with each entry of
the ring. If the ring is short, only the elements that it names do so. All are first updated as if
their moments were zero, and those few are then written again.
"""

from typing import Any

import triton
import triton.language as tl

from surestep.backends.contract import Variant
from surestep.backends.triton import driver, halves, memory, ops, tables
from surestep.backends.triton.halves import MAGNITUDE
from surestep.backends.triton.noise import LANE_STRIDE, block_hashes
from surestep.backends.triton.tables import BF16, BLOCK, FIRST_BUFFER, GRAD
from surestep.rules.declarations import GRAD_SIGN
from surestep.rules.micro_adam import MicroAdam
from surestep.state import formats

SMALLEST_RANGE, TIE_BREAK = tl.constexpr(formats.SMALLEST_RANGE), tl.constexpr(formats.TIE_BREAK)
INDICES, VALUES, ERROR, BOUNDS = (tl.constexpr(FIRST_BUFFER.value + i) for i in range(4))

# The columns of the hyperparameters, and the places of the coefficients.
SIGN_COLUMN = tl.constexpr(GRAD_SIGN)
LR, BETA1, BETA2, EPS, WEIGHT_DECAY, ALPHA = map(tl.constexpr, MicroAdam.columns().values())
_COEFFICIENTS = 9
SCALE, STEP_SIZE, DECAY, RATE1, SHARE1, RATE2, SHARE2, GUARD, ERROR_SHARE = (
    tl.constexpr(tables.FIRST_COEFFICIENT.value + i) for i in range(_COEFFICIENTS)
)

TILE = formats.MicroFormat.block
_TILE = tl.constexpr(TILE)
WARPS, REGISTERS = 2, 96
"""Left alone, ptxas takes a third more registers, to start loads early."""
_SHORT_RING = 256
"""A ring of up to this many entries fits in registers, beside the block."""


def constants(variant: Variant) -> dict[str, Any]:
    form = variant.format
    assert isinstance(form, formats.MicroFormat)
    sizes = {"WINDOW": form.window, "KEEP": form.keep, "QUANT_BLOCK": form.quant_block}
    entries = triton.next_power_of_2(form.window * form.keep)
    return {
        **sizes,
        "DENSITY": form.density,
        "RANKS": triton.next_power_of_2(form.keep),
        "RING": entries if entries <= _SHORT_RING else 0,
    }


def options(variant: Variant) -> dict[str, Any]:
    # It calls no `fma`: one different bit in the error could select different entries.
    chosen = {"num_warps": WARPS}
    # The others need more registers, and would spill.
    is_plain = variant.compute_dtype.itemsize == 4 and not variant.format.compensated
    is_small = is_plain and 0 < constants(variant)["RING"] <= 128
    return chosen | {"maxnreg": REGISTERS} if is_small else chosen


def coefficients(variant: Variant) -> tuple[Any, int]:
    return _store_coefficients, _COEFFICIENTS


@triton.jit
def _store_coefficients(out: tl.tensor, cells: tl.tensor, step: tl.tensor, row: tl.tensor) -> None:
    lr, clip = driver.hyperparameter(cells, LR), driver.hyperparameter(cells, tables.GRAD_SCALE)
    beta1, beta2 = driver.hyperparameter(cells, BETA1), driver.hyperparameter(cells, BETA2)
    tl.store(out + SCALE, clip * driver.hyperparameter(cells, SIGN_COLUMN))
    tl.store(out + STEP_SIZE, lr)
    tl.store(out + DECAY, 1 - lr * driver.hyperparameter(cells, WEIGHT_DECAY))
    tl.store(out + RATE1, beta1)
    tl.store(out + SHARE1, (1 - beta1) / (1 - ops.power(beta1, step)))
    tl.store(out + RATE2, beta2)
    tl.store(out + SHARE2, (1 - beta2) / (1 - ops.power(beta2, step)))
    tl.store(out + GUARD, driver.hyperparameter(cells, EPS))
    tl.store(out + ERROR_SHARE, driver.hyperparameter(cells, ALPHA))


@triton.jit
def _load_sum(
    row: tl.tensor,
    coefficients: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    GRAD_CODE: tl.constexpr,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Return the gradient plus the error, for the whole block or for a vector of positions."""
    g = halves.load_floats(tl.load(row + GRAD), start, at, count, GRAD_CODE, RUN).to(tl.float32)
    codes = memory.load_nibbles(tl.load(row + ERROR), start, at, _TILE, False, RUN).to(tl.float32)
    bounds = halves.float_pointer(tl.load(row + BOUNDS), start // SIZE * 2, BF16, 1)
    if len(at.shape) == 2:
        codes = tl.reshape(codes, (_TILE // SIZE, SIZE))
        bounds += tl.arange(0, _TILE // SIZE)[:, None] * 2
    else:
        bounds += at // SIZE * 2
    low, high = halves.widen(tl.load(bounds), BF16), halves.widen(tl.load(bounds + 1), BF16)
    error = tl.reshape(low + codes * ((high - low) * (1 / 15)), at.shape)
    a = g * tl.load(coefficients + SCALE).to(tl.float32) + error
    return tl.where(at < count, a, 0.0) if RUN == 1 else a


@triton.jit
def _store_error(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    error: tl.tensor,
    step: tl.tensor,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    error, at = tl.reshape(error, (_TILE // SIZE, SIZE)), memory.tile_offsets(_TILE // SIZE, SIZE)
    if RUN == 1:
        # Padding repeats the last real element, so it moves neither bound.
        last = tl.sum(tl.where(at == count - 1, halves.bits(error), 0))
        error = tl.where(at < count, error, halves.floats(last))
    nan_unless_finite = tl.sum(error - error, axis=1)
    low = halves.round_nearest(tl.min(error, axis=1) + nan_unless_finite, BF16)
    high = halves.round_nearest(tl.max(error, axis=1) + nan_unless_finite, BF16)
    bounds = halves.float_pointer(tl.load(row + BOUNDS), start // SIZE * 2, BF16, 1)
    memory.store_scales(bounds, low, _TILE // SIZE, SIZE, 2, RUN)
    memory.store_scales(bounds + 1, high, _TILE // SIZE, SIZE, 2, RUN)

    low = halves.widen(low, BF16)
    span = halves.widen(high, BF16) - low
    stretch = tl.where(
        span > SMALLEST_RANGE, tl.div_rn(tl.full(span.shape, 15, tl.float32), span), 0.0
    )
    half = (step.to(tl.int32) & 1).to(tl.float32) * (2 * TIE_BREAK) + (0.5 - TIE_BREAK)
    level = (error - low[:, None]) * stretch[:, None] + half
    codes = tl.minimum(tl.where(level > 0, level, 0.0), 15.0).to(tl.int32)
    codes = tl.reshape(codes, (_TILE // BLOCK, BLOCK))
    memory.store_nibbles(tl.load(row + ERROR), start, codes, _TILE, RUN)


@triton.jit
def _find_largest(
    a: tl.tensor, at: tl.tensor, indices: tl.tensor, keep: tl.tensor, KEEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Store where the `keep` largest of `a` are. Return the last one's magnitude and position."""
    # Take the largest magnitude that is left, KEEP times. A taken entry's key is -1.
    keys, least, last = halves.bits(a) & MAGNITUDE, 0, 0
    for rank in range(KEEP):
        largest = tl.max(keys)
        place = tl.min(tl.where(keys == largest, at, _TILE))
        tl.store(indices + rank, tl.where(rank < keep, place, 0).to(tl.int16))
        keys = tl.where(at == place, -1, keys)
        least, last = tl.where(rank < keep, largest, least), tl.where(rank < keep, place, last)
    return least, last


@triton.jit
def _load_rest(
    row: tl.tensor,
    coefficients: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    least: tl.tensor,
    last: tl.tensor,
    GRAD_CODE: tl.constexpr,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Return the new error: the sum, less the entries that have entered the ring."""
    a = _load_sum(row, coefficients, start, at, count, GRAD_CODE, SIZE, RUN)
    keys = halves.bits(a) & MAGNITUDE
    return tl.where(keys > least - (at <= last).to(tl.int32), 0.0, a)


@triton.jit
def _direction(
    at: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    newest: tl.tensor,
    coefficients: tl.tensor,
    WINDOW: tl.constexpr,
    KEEP: tl.constexpr,
) -> tl.tensor:
    """Return M / (sqrt(V) + eps) at these positions of the block."""
    m, v = tl.zeros(at.shape, tl.float32), tl.zeros(at.shape, tl.float32)
    share1, share2 = tl.load(coefficients + SHARE1), tl.load(coefficients + SHARE2)
    for age in range(WINDOW):
        first, entry = (newest + WINDOW - age) % WINDOW * KEEP, tl.zeros_like(m)
        for rank in range(KEEP):
            is_here = at == tl.load(indices + first + rank)
            value = halves.widen(tl.load(values + first + rank), BF16)
            entry = tl.where(is_here, entry + value, entry)
        m += share1.to(tl.float32) * entry
        v += share2.to(tl.float32) * entry * entry
        share1 *= tl.load(coefficients + RATE1)
        share2 *= tl.load(coefficients + RATE2)
    denominator = tl.sqrt_rn(v) + tl.load(coefficients + GUARD).to(tl.float32)
    return tl.where(denominator == 0, 0.0, tl.div_rn(m, denominator))


@triton.jit
def _new_weights(
    row: tl.tensor,
    coefficients: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    direction: tl.tensor,
    error: tl.tensor,
    COLUMNS: tl.constexpr,
    CODE: tl.constexpr,
    GRAD_CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the new weights, and the sums of the inputs' bits for their rounding noise."""
    direction += tl.load(coefficients + ERROR_SHARE).to(tl.float32) * error
    weights, residuals = tl.load(row + tables.WEIGHT), tl.load(row + COLUMNS - 1)
    w = halves.load_weights(weights, residuals, start, at, count, CODE, ROUNDING, RUN)
    decay, step_size = tl.load(coefficients + DECAY), tl.load(coefficients + STEP_SIZE)
    g = halves.load_floats(tl.load(row + GRAD), start, at, count, GRAD_CODE, RUN)
    sums = halves.bits(w.to(tl.float32)) + halves.bits(g.to(tl.float32))
    return decay.to(w.dtype) * w - step_size.to(w.dtype) * direction, sums


@triton.jit
def _store_weights(
    span: tl.tensor,
    row: tl.tensor,
    coefficients: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    w: tl.tensor,
    sums: tl.tensor,
    COLUMNS: tl.constexpr,
    CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    blocks = (tl.load(span + tables.NOISE_BLOCK) + start // BLOCK).to(tl.int32) + at // BLOCK
    key, step = tl.load(span + tables.NOISE_KEY), tl.load(coefficients + tables.STEP_NUMBER)
    noise = block_hashes(key, step, blocks, sums) ^ (at % BLOCK * LANE_STRIDE)
    weights, residuals = tl.load(row + tables.WEIGHT), tl.load(row + COLUMNS - 1)
    halves.store_weights(weights, residuals, start, at, count, w, noise, CODE, ROUNDING, RUN)


@triton.jit
def _update_tile(
    span: tl.tensor,
    row: tl.tensor,
    c: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    CODE: tl.constexpr,
    GRAD_CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    WINDOW: tl.constexpr,
    KEEP: tl.constexpr,
    SIZE: tl.constexpr,
    DENSITY: tl.constexpr,
    RANKS: tl.constexpr,
    RING: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Values are loaded again where they are needed: holding them would take too many registers.

    Each barrier keeps one thread's writes apart from the others' reads of the same memory.
    """
    at, step = memory.tile_offsets(_TILE // BLOCK, BLOCK), tl.load(c + tables.STEP_NUMBER)
    ring = start // _TILE * (WINDOW * KEEP)
    indices = memory.pointer(tl.load(row + INDICES), ring, tl.int16, 1)
    values = memory.pointer(tl.load(row + VALUES), ring, tl.int16, 1)
    newest = ((step.to(tl.int32) - 1) & MAGNITUDE) % WINDOW
    keep = tl.ceil(tl.full((), DENSITY, tl.float64) * count.to(tl.float64)).to(tl.int32)

    a = _load_sum(row, c, start, at, count, GRAD_CODE, SIZE, RUN)
    least, last = _find_largest(a, at, indices + newest * KEEP, keep, KEEP)
    tl.debug_barrier()
    ranks = tl.arange(0, RANKS)
    chosen = memory.load(indices + newest * KEEP, ranks, KEEP, 1).to(tl.int32)
    taken = tl.where(ranks < keep, _load_sum(row, c, start, chosen, count, GRAD_CODE, SIZE, 1), 0.0)
    memory.store(values + newest * KEEP, ranks, halves.round_nearest(taken, BF16), KEEP, 1)
    tl.debug_barrier()

    if RING:
        named = memory.load(indices, tl.arange(0, RING), WINDOW * KEEP, 1).to(tl.int32)
        named &= _TILE - 1
        move = _direction(named, indices, values, newest, c, WINDOW, KEEP)
        rest = _load_rest(row, c, start, named, count, least, last, GRAD_CODE, SIZE, 1)
        few, few_sums = _new_weights(
            row, c, start, named, count, move, rest, COLUMNS, CODE, GRAD_CODE, ROUNDING, 1
        )
        tl.debug_barrier()

    if RUN != 1:
        error = _load_rest(row, c, start, at, count, least, last, GRAD_CODE, SIZE, RUN)
        direction = 0.0 if RING else _direction(at, indices, values, newest, c, WINDOW, KEEP)
        w, sums = _new_weights(
            row, c, start, at, count, direction, error, COLUMNS, CODE, GRAD_CODE, ROUNDING, RUN
        )
        _store_weights(span, row, c, start, at, count, w, sums, COLUMNS, CODE, ROUNDING, RUN)
    else:
        # In parts, or its masks and addresses would take more registers than the fast path.
        for done in tl.range(0, count, _TILE // 4):
            part = done + tl.arange(0, _TILE // 4)
            e = _load_rest(row, c, start, part, count, least, last, GRAD_CODE, SIZE, 1)
            direction = 0.0 if RING else _direction(part, indices, values, newest, c, WINDOW, KEEP)
            w, sums = _new_weights(
                row, c, start, part, count, direction, e, COLUMNS, CODE, GRAD_CODE, ROUNDING, 1
            )
            _store_weights(span, row, c, start, part, count, w, sums, COLUMNS, CODE, ROUNDING, 1)
        error = _load_rest(row, c, start, at, count, least, last, GRAD_CODE, SIZE, 1)
    tl.debug_barrier()
    if RING:
        # Several threads may name one element. They all write the same bits.
        _store_weights(span, row, c, start, named, count, few, few_sums, COLUMNS, CODE, ROUNDING, 1)

    error *= (1 - tl.load(c + ERROR_SHARE)).to(tl.float32)
    _store_error(row, start, count, error, step, SIZE, RUN)


@triton.jit
def update(
    tiles: tl.tensor,
    spans: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDE_COLUMNS: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    WEIGHT_CODE: tl.constexpr,
    GRAD_CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    WINDOW: tl.constexpr,
    KEEP: tl.constexpr,
    QUANT_BLOCK: tl.constexpr,
    DENSITY: tl.constexpr,
    RANKS: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    span, row, coefficients, start, count, taken = driver.enter(
        tiles, spans, addresses, table, COLUMNS, WIDE_COLUMNS, COEFFICIENTS, TILE
    )
    for path in tl.static_range(2):
        if taken == path:
            length = tl.full((), TILE, tl.int32) if path == 1 else count
            _update_tile(
                span, row, coefficients, start, length, COLUMNS, WEIGHT_CODE, GRAD_CODE, ROUNDING,
                WINDOW, KEEP, QUANT_BLOCK, DENSITY, RANKS, RING, RUN if path == 1 else 1,
            )  # fmt: skip
