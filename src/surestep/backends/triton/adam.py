"""Adam's update rule for GPUs."""

from typing import Any

import triton
import triton.language as tl

from surestep.backends.contract import Variant
from surestep.backends.triton import driver, halves, memory, tables
from surestep.backends.triton.codecs import load_moment, store_moment
from surestep.backends.triton.noise import block_hashes, element_noise
from surestep.backends.triton.tables import BLOCK, FP64
from surestep.state import codecs
from surestep.state.formats import AdamFormat

RATIO_LIMIT = tl.constexpr(codecs.RATIO_LIMIT)

TILE = 2048
OPTIONS = {"num_warps": 4}
"""That is 16 elements a thread, the fewest at which byte codes move 16 bytes at a time."""


def constants(variant: Variant) -> dict[str, Any]:
    assert isinstance(variant.format, AdamFormat)
    return {"BITS": variant.format.bits, "MOMENTS": len(variant.format.moments)}


@triton.jit
def prologue(
    spans: tl.tensor,
    addresses: tl.tensor,
    hyper: tl.tensor,
    coefficients: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    out, step, lr, beta1, beta2 = driver.begin(spans, addresses, hyper, coefficients, COLUMNS)
    weight_decay = driver.hyperparameter(hyper, spans, tables.WEIGHT_DECAY)
    decoupled = driver.hyperparameter(hyper, spans, tables.DECOUPLED)
    sign = 1 - 2 * driver.hyperparameter(hyper, spans, tables.MAXIMIZE)
    correction1 = driver.bias_correction(beta1, step)
    correction2 = tl.sqrt(driver.bias_correction(beta2, step))
    tl.store(out + 0, sign * weight_decay * (1 - decoupled))
    tl.store(out + 1, 1 - lr * weight_decay * decoupled)
    tl.store(out + 2, beta1)
    tl.store(out + 3, sign * (1 - beta1))
    tl.store(out + 4, beta2)
    tl.store(out + 5, 1 - beta2)
    tl.store(out + 6, lr * correction2 / correction1)
    tl.store(out + 7, driver.hyperparameter(hyper, spans, tables.EPS) * correction2)
    tl.store(out + 8, correction1 / correction2 * RATIO_LIMIT)


@triton.jit
def _update_tile(
    span: tl.tensor,
    row: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    WEIGHT_CODE: tl.constexpr,
    GRAD_CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    BITS: tl.constexpr,
    MOMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    FAST: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if WEIGHT_CODE == FP64 else tl.float32
    l2, decay = tl.load(own + 0).to(REAL), tl.load(own + 1).to(REAL)
    beta1, new1 = tl.load(own + 2).to(REAL), tl.load(own + 3).to(REAL)
    beta2, new2 = tl.load(own + 4).to(REAL), tl.load(own + 5).to(REAL)
    step_size, eps = tl.load(own + 6).to(REAL), tl.load(own + 7).to(REAL)
    first_block = tl.load(span + tables.NOISE_BLOCK) + start // BLOCK
    step = tl.load(own + tables.STEP_NUMBER)
    hashes = block_hashes(tl.load(span + tables.NOISE_KEY), step, first_block, ROWS)

    weights, residuals = tl.load(row + tables.WEIGHT), tl.load(row + COLUMNS - 1)
    at = memory.tile_offsets(ROWS, BLOCK)
    w = halves.load_weights(weights, residuals, start, at, count, WEIGHT_CODE, ROUNDING, FAST)
    g = halves.load_floats(tl.load(row + tables.GRAD), start, at, count, GRAD_CODE, FAST).to(REAL)
    m = load_moment(row, start, count, 0, MOMENTS, BITS, ROWS, FAST)
    v = load_moment(row, start, count, 1, MOMENTS, BITS, ROWS, FAST)
    if BITS == 4:
        bound = tl.load(own + 8).to(REAL) * tl.sqrt(v)
        m = tl.where(m > bound, bound, tl.where(m < -bound, -bound, m))

    # Without L2 the weight stays out of the gradient, even an infinite one.
    g = g * tl.load(own + tables.CLIP).to(REAL) + l2 * tl.where(l2 != 0, w, 0.0)
    m = beta1 * m + new1 * g
    v = beta2 * v + new2 * g * g
    largest = v
    if MOMENTS == 3:
        previous = load_moment(row, start, count, 2, MOMENTS, BITS, ROWS, FAST)
        largest = tl.maximum(previous, v, propagate_nan=tl.PropagateNan.ALL)
    # Triton's plain fp32 root and division are off by up to two places, which rounded state hides.
    direction = (
        tl.div_rn(m, tl.sqrt_rn(largest) + eps) if BITS == 32 else m / (tl.sqrt(largest) + eps)
    )
    w = decay * w - step_size * direction

    if BITS <= 8:
        # Several threads read each scale, and all must have it before one overwrites it.
        tl.debug_barrier()
    noise = element_noise(hashes)
    halves.store_weights(
        weights, residuals, start, at, count, w, noise, WEIGHT_CODE, ROUNDING, FAST
    )
    store_moment(row, start, count, m, hashes, 0, MOMENTS, BITS, FAST)
    store_moment(row, start, count, v, hashes, 1, MOMENTS, BITS, FAST)
    if MOMENTS == 3:
        store_moment(row, start, count, largest, hashes, 2, MOMENTS, BITS, FAST)


@triton.jit
def update(
    tiles: tl.tensor,
    spans: tl.tensor,
    addresses: tl.tensor,
    coefficients: tl.tensor,
    COLUMNS: tl.constexpr,
    WEIGHT_CODE: tl.constexpr,
    GRAD_CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> None:
    span, row, own, start, count, taken = driver.enter(
        tiles, spans, addresses, coefficients, COLUMNS, TILE
    )
    for path in tl.static_range(2):
        if taken == path:
            _update_tile(
                span, row, own, start, count,
                COLUMNS, WEIGHT_CODE, GRAD_CODE, ROUNDING, BITS, MOMENTS, TILE // BLOCK, path == 1,
            )  # fmt: skip
