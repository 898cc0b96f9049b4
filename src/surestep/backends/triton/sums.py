"""Kernels that add up a rule's terms. Each program writes a share, and torch adds the shares.

No atomics are used, so the order is fixed. `TERM` gives the terms at any offsets, in fp64.
"""

import triton
import triton.language as tl

from surestep.backends.triton import driver, memory
from surestep.backends.triton.tables import FIRST_TILE, LENGTH, MATRIX_ROWS, ROW_LENGTH, SPAN_FIELDS

TILE, WARPS = 8192, 8
SHARES = 1024
"""The most programs for one tensor's sum. That many fill any GPU."""
OUTPUTS, DEPTH, SEGMENT = 64, 32, 512
"""For rows and columns, a program has this many outputs, and adds so many terms to each at a time,
and so many in all."""


@triton.jit
def over_tensors(
    tiles: tl.tensor,
    spans: tl.tensor,
    addresses: tl.tensor,
    shares: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDE_COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    SHARES: tl.constexpr,
    TERM: tl.constexpr,
) -> None:
    index, start, _ = driver.locate(tiles, spans, TILE)
    span, row, at = spans + index * SPAN_FIELDS, addresses + index * COLUMNS, tl.arange(0, TILE)
    length, total = tl.load(span + LENGTH), tl.zeros((), tl.float64)
    while start < length:
        count = tl.minimum(length - start, TILE).to(tl.int32)
        if memory.is_fast(row, count == TILE, COLUMNS, WIDE_COLUMNS):
            total += tl.sum(TERM(span, row, start, at, tl.full((), TILE, tl.int32), 0))
        else:
            # In parts. For AMD each masked load becomes a branch, and with a whole tile of them
            # Triton 3.3, 3.4 and 3.7 take minutes to compile (triton-lang/triton#10465).
            for done in range(0, count, TILE // 8):
                part = tl.arange(0, TILE // 8)
                total += tl.sum(TERM(span, row, start + done, part, count - done, 1))
        start += TILE * SHARES
    tl.store(shares + index * SHARES + (tl.program_id(0) - tl.load(span + FIRST_TILE)), total)


@triton.jit
def over_lines(
    spans: tl.tensor,
    addresses: tl.tensor,
    shares: tl.tensor,
    COLUMNS: tl.constexpr,
    IS_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SEGMENT: tl.constexpr,
    TERM: tl.constexpr,
) -> None:
    """All spans have one shape. The shares are [span, segment, row or column]."""
    length, columns = tl.load(spans + LENGTH), tl.load(spans + ROW_LENGTH)
    terms = columns if IS_ROW else tl.load(spans + MATRIX_ROWS)
    lines, segments = length // terms, tl.cdiv(terms, SEGMENT)
    program, groups = tl.program_id(0).to(tl.int64), tl.cdiv(lines, OUTPUTS)
    index, segment = program // groups // segments, program // groups % segments
    line = program % groups * OUTPUTS + tl.arange(0, OUTPUTS)
    span, row = spans + index * SPAN_FIELDS, addresses + index * COLUMNS
    total, done = tl.zeros((OUTPUTS,), tl.float64), segment * SEGMENT
    while done < tl.minimum((segment + 1) * SEGMENT, terms):
        term = done + tl.arange(0, DEPTH)
        # Neighbours in memory go along the last axis.
        if IS_ROW:
            at = line[:, None] * terms + term[None, :]
            is_real = (line < lines)[:, None] & (term < terms)[None, :]
        else:
            at = (line // columns * terms * columns + line % columns)[None, :] + term[
                :, None
            ] * columns
            is_real = (line < lines)[None, :] & (term < terms)[:, None]
        found = TERM(span, row, length * 0, tl.where(is_real, at, length), length, 1)
        total += tl.sum(found, axis=1 if IS_ROW else 0)
        done += DEPTH
    tl.store(shares + (index * segments + segment) * lines + line, total, line < lines)
