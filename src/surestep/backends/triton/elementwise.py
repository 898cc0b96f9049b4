"""Any elementwise rule for GPUs: the tiles, weights and noise around the functions of `source`."""

from typing import Any

import triton
import triton.language as tl

from surestep.backends.contract import Variant
from surestep.backends.triton import driver, halves, memory, source
from surestep.backends.triton.noise import block_hashes
from surestep.backends.triton.tables import (
    BLOCK,
    FP64,
    GRAD,
    NOISE_BLOCK,
    NOISE_KEY,
    STEP_NUMBER,
    WEIGHT,
)

TILE = 2048
OPTIONS = {"num_warps": 4}
"""That is 16 elements a thread, the fewest at which byte codes move 16 bytes at a time."""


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
    FAST: tl.constexpr,
) -> None:
    REAL: tl.constexpr = tl.float64 if WEIGHT_CODE == FP64 else tl.float32
    first_block = tl.load(span + NOISE_BLOCK) + start // BLOCK
    step = tl.load(coefficients + STEP_NUMBER)
    hashes = block_hashes(tl.load(span + NOISE_KEY), step, first_block, ROWS)

    weights, residuals = tl.load(row + WEIGHT), tl.load(row + COLUMNS - 1)
    at = memory.tile_offsets(ROWS, BLOCK)
    w = halves.load_weights(weights, residuals, start, at, count, WEIGHT_CODE, ROUNDING, FAST)
    g = halves.load_floats(tl.load(row + GRAD), start, at, count, GRAD_CODE, FAST).to(REAL)
    remaining = tl.full((ROWS, BLOCK), 1, REAL) if FAST else (count - at).to(REAL)
    RULE(
        w,
        g,
        remaining,
        coefficients,
        hashes,
        row,
        start,
        count,
        COLUMNS,
        WEIGHT_CODE,
        ROUNDING,
        FAST,
    )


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
    RULE: tl.constexpr,
) -> None:
    span, row, coefficients, start, count, taken = driver.enter(
        tiles, spans, addresses, table, COLUMNS, WIDE_COLUMNS, COEFFICIENTS, TILE
    )
    for path in tl.static_range(2):
        if taken == path:
            _update_tile(
                span, row, coefficients, start, count,
                COLUMNS, WEIGHT_CODE, GRAD_CODE, ROUNDING, RULE, TILE // BLOCK, path == 1,
            )  # fmt: skip
