"""MicroAdam's update rule for GPUs. One program updates one block, which stays in registers."""

from typing import Any

import triton
import triton.language as tl

from surestep.backends.contract import Variant
from surestep.backends.triton import driver, halves, memory, ops, tables
from surestep.backends.triton.noise import block_hashes, element_noise
from surestep.backends.triton.tables import BF16, BLOCK, FIRST_BUFFER, FP64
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
# No fused multiply-add: one different bit in the error could select different entries.
OPTIONS = {"num_warps": 2, "enable_fp_fusion": False}


def constants(variant: Variant) -> dict[str, Any]:
    form = variant.format
    assert isinstance(form, formats.MicroFormat)
    sizes = {"WINDOW": form.window, "KEEP": form.keep, "QUANT_BLOCK": form.quant_block}
    return {**sizes, "DENSITY": form.density}


def coefficients(variant: Variant) -> tuple[Any, int]:
    return _store_coefficients, _COEFFICIENTS


@triton.jit
def _store_coefficients(out: tl.tensor, cells: tl.tensor, step: tl.tensor) -> None:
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
def _load_error(
    row: tl.tensor, start: tl.tensor, TILE: tl.constexpr, SIZE: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    bounds = halves.float_pointer(tl.load(row + BOUNDS), start // SIZE * 2, BF16, False)
    bounds += tl.arange(0, TILE // SIZE)[:, None] * 2
    low, high = halves.widen(tl.load(bounds), BF16), halves.widen(tl.load(bounds + 1), BF16)
    codes = memory.load_nibbles(tl.load(row + ERROR), start, TILE, TILE // BLOCK, FAST)
    error = low + tl.reshape(codes, (TILE // SIZE, SIZE)).to(tl.float32) * ((high - low) * (1 / 15))
    return tl.reshape(error, (TILE // BLOCK, BLOCK))


@triton.jit
def _store_error(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    error: tl.tensor,
    step: tl.tensor,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    error, at = tl.reshape(error, (TILE // SIZE, SIZE)), memory.tile_offsets(TILE // SIZE, SIZE)
    if not FAST:
        # Padding repeats the last real element, so it moves neither bound.
        last = tl.sum(tl.where(at == count - 1, halves.bits(error), 0))
        error = tl.where(at < count, error, halves.floats(last))
    nan_unless_finite = tl.sum(error - error, axis=1)
    low = halves.round_nearest(tl.min(error, axis=1) + nan_unless_finite, BF16)
    high = halves.round_nearest(tl.max(error, axis=1) + nan_unless_finite, BF16)
    bounds = halves.float_pointer(tl.load(row + BOUNDS), start // SIZE * 2, BF16, False)
    tl.store(bounds + tl.arange(0, TILE // SIZE) * 2, low)
    tl.store(bounds + tl.arange(0, TILE // SIZE) * 2 + 1, high)

    low = halves.widen(low, BF16)
    span = halves.widen(high, BF16) - low
    stretch = tl.where(
        span > SMALLEST_RANGE, tl.div_rn(tl.full(span.shape, 15, tl.float32), span), 0.0
    )
    half = (step.to(tl.int32) & 1).to(tl.float32) * (2 * TIE_BREAK) + (0.5 - TIE_BREAK)
    level = (error - low[:, None]) * stretch[:, None] + half
    codes = tl.minimum(tl.where(level > 0, level, 0.0), 15.0).to(tl.int32)
    codes = tl.reshape(codes, (TILE // BLOCK, BLOCK))
    memory.store_nibbles(tl.load(row + ERROR), start, codes, TILE, FAST)


@triton.jit
def _update_tile(
    span: tl.tensor,
    row: tl.tensor,
    coefficients: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    WEIGHT_CODE: tl.constexpr,
    GRAD_CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    KEEP: tl.constexpr,
    QUANT_BLOCK: tl.constexpr,
    DENSITY: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    at, step = memory.tile_offsets(TILE // BLOCK, BLOCK), tl.load(coefficients + tables.STEP_NUMBER)
    g = halves.load_floats(tl.load(row + tables.GRAD), start, at, count, GRAD_CODE, FAST)
    g = g.to(tl.float32) * tl.load(coefficients + SCALE).to(tl.float32)
    a = g + _load_error(row, start, TILE, QUANT_BLOCK, FAST)
    a = tl.where(at < count, a, 0.0)

    ring = start // TILE * (WINDOW * KEEP)
    indices = memory.pointer(tl.load(row + INDICES), ring, tl.int16, False)
    values = memory.pointer(tl.load(row + VALUES), ring, tl.int16, False)
    newest = ((step.to(tl.int32) - 1) & halves.MAGNITUDE) % WINDOW
    keep = tl.ceil(tl.full((), DENSITY, tl.float64) * count.to(tl.float64)).to(tl.int32)

    # Take the largest magnitude that is left, KEEP times. A taken entry's key is -1.
    keys = halves.bits(a) & halves.MAGNITUDE
    for rank in range(KEEP):
        largest = tl.max(keys)
        tagged = tl.min(tl.where(keys == largest, at * 2 + (halves.bits(a) < 0), 2 * TILE))
        value = halves.round_nearest(halves.floats(largest | (tagged << 31)), BF16)
        tl.store(indices + newest * KEEP + rank, tl.where(rank < keep, tagged >> 1, 0).to(tl.int16))
        tl.store(values + newest * KEEP + rank, tl.where(rank < keep, value, 0).to(tl.int16))
        keys = tl.where((at == tagged >> 1) & (rank < keep), -1, keys)
    error = tl.where(keys < 0, 0.0, a)
    # One thread wrote the ring, and all read it. All have read the error's bounds by now, too.
    tl.debug_barrier()

    m, v = tl.zeros_like(a), tl.zeros_like(a)
    share1, share2 = tl.load(coefficients + SHARE1), tl.load(coefficients + SHARE2)
    for age in range(WINDOW):
        first = (newest + WINDOW - age) % WINDOW * KEEP
        for rank in range(KEEP):
            is_here = at == (tl.load(indices + first + rank).to(tl.int32) & (TILE - 1))
            entry = halves.widen(tl.load(values + first + rank), BF16)
            m = tl.where(is_here, m + share1.to(tl.float32) * entry, m)
            v = tl.where(is_here, v + share2.to(tl.float32) * entry * entry, v)
        share1 *= tl.load(coefficients + RATE1)
        share2 *= tl.load(coefficients + RATE2)
    denominator, alpha = (
        tl.sqrt_rn(v) + tl.load(coefficients + GUARD).to(tl.float32),
        tl.load(coefficients + ERROR_SHARE),
    )
    direction = tl.where(denominator == 0, 0.0, tl.div_rn(m, denominator))
    direction += alpha.to(tl.float32) * error

    REAL: tl.constexpr = tl.float64 if WEIGHT_CODE == FP64 else tl.float32
    weights, residuals = tl.load(row + tables.WEIGHT), tl.load(row + COLUMNS - 1)
    w = halves.load_weights(weights, residuals, start, at, count, WEIGHT_CODE, ROUNDING, FAST)
    w = (
        tl.load(coefficients + DECAY).to(REAL) * w
        - tl.load(coefficients + STEP_SIZE).to(REAL) * direction
    )
    first_block = tl.load(span + tables.NOISE_BLOCK) + start // BLOCK
    key = tl.load(span + tables.NOISE_KEY)
    noise = element_noise(block_hashes(key, step, first_block, TILE // BLOCK))
    halves.store_weights(
        weights, residuals, start, at, count, w, noise, WEIGHT_CODE, ROUNDING, FAST
    )
    error *= (1 - alpha).to(tl.float32)
    _store_error(row, start, count, error, step, TILE, QUANT_BLOCK, FAST)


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
    WINDOW: tl.constexpr,
    KEEP: tl.constexpr,
    QUANT_BLOCK: tl.constexpr,
    DENSITY: tl.constexpr,
) -> None:
    span, row, coefficients, start, count, taken = driver.enter(
        tiles, spans, addresses, table, COLUMNS, WIDE_COLUMNS, COEFFICIENTS, TILE
    )
    for path in tl.static_range(2):
        if taken == path:
            _update_tile(
                span, row, coefficients, start, count, COLUMNS, WEIGHT_CODE, GRAD_CODE, ROUNDING,
                TILE, WINDOW, KEEP, QUANT_BLOCK, DENSITY, path == 1,
            )  # fmt: skip
