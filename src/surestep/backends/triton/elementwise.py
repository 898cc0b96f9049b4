"""Any elementwise rule for GPUs: the tiles, weights and noise around the functions of `source`."""

from typing import Any

import triton
import triton.language as tl

from surestep.backends.contract import Variant
from surestep.backends.triton import codecs, driver, halves, memory, source
from surestep.backends.triton.codecs import ROOT
from surestep.backends.triton.tables import (
    BLOCK,
    CODED,
    FP64,
    GRAD,
    NOISE_BLOCK,
    NOISE_KEY,
    STEP_NUMBER,
    WEIGHT,
)

TILE, WARPS = 2048, 4
"""That is 16 elements a thread, so that four threads share a block."""


def options(variant: Variant) -> dict[str, Any]:
    return {"num_warps": WARPS}


def coefficients(variant: Variant) -> tuple[Any, int]:
    """Return the function that stores a span's coefficients, and how many there are."""
    return source.coefficients(variant), len(variant.program.coefficients)


def constants(variant: Variant) -> dict[str, Any]:
    return {"RULE": source.update(variant)}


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
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if WEIGHT_CODE == FP64 else tl.float32
    first_block = tl.load(span + NOISE_BLOCK) + start // BLOCK
    step = tl.load(coefficients + STEP_NUMBER)
    key, blocks = tl.load(span + NOISE_KEY), first_block.to(tl.int32) + tl.arange(0, ROWS)

    weights, residuals = tl.load(row + WEIGHT), tl.load(row + COLUMNS - 1)
    at = memory.tile_offsets(ROWS, BLOCK)
    w = halves.load_weights(weights, residuals, start, at, count, WEIGHT_CODE, ROUNDING, RUN)
    if GRAD_CODE == CODED:
        g = codecs.load_slot(row, start, count, ROWS, GRAD, 8, ROOT, RUN)
    else:
        g = halves.load_floats(tl.load(row + GRAD), start, at, count, GRAD_CODE, RUN).to(REAL)
    remaining = (count - at).to(REAL) if RUN == 1 else tl.full((ROWS, BLOCK), 1, REAL)
    RULE(
        w, g, remaining, coefficients, key, step, blocks, span, row, start, at, count,
        COLUMNS, WEIGHT_CODE, ROUNDING, RUN,
    )  # fmt: skip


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
    RULE: tl.constexpr,
) -> None:
    span, row, coefficients, start, count, taken = driver.enter(
        tiles, spans, addresses, table, COLUMNS, WIDE_COLUMNS, COEFFICIENTS, TILE
    )
    PART: tl.constexpr = TILE // (8 if WEIGHT_CODE == FP64 else 4)
    if taken == 1:
        _update_tile(
            span, row, coefficients, start, tl.full((), TILE, tl.int32),
            COLUMNS, WEIGHT_CODE, GRAD_CODE, ROUNDING, RULE, TILE // BLOCK, RUN,
        )  # fmt: skip
    elif taken == 0:
        # In parts, or its masks and addresses would take more registers than the fast path.
        for done in range(0, count, PART):
            _update_tile(
                span, row, coefficients, start + done, count - done,
                COLUMNS, WEIGHT_CODE, GRAD_CODE, ROUNDING, RULE, PART // BLOCK, 1,
            )  # fmt: skip
