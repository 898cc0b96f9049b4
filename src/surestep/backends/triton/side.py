"""Loads that follow an element's place in its parameter: rows, columns and sampled slots."""

import triton
import triton.language as tl

from surestep.backends.triton.halves import float_pointer
from surestep.backends.triton.tables import MATRIX_ROWS, PHASE, ROW_LENGTH, START


@triton.jit
def load_scalar(address: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(tl.float64)) + INDEX)


@triton.jit
def _divided(first: tl.tensor, at: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the quotient and the rest of `first + at`. Only `first` need be divided in 64 bits."""
    near, narrow = (first % size).to(at.dtype) + at, size.to(at.dtype)
    return near // narrow, near % narrow


@triton.jit
def load_vector(
    address: tl.tensor,
    span: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    IS_ROW: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    first, rows, columns = (
        tl.load(span + START) + start,
        tl.load(span + MATRIX_ROWS),
        tl.load(span + ROW_LENGTH),
    )
    row, column = _divided(first, at, columns)
    if IS_ROW:
        index = first // columns + row
    else:
        matrix, _ = _divided(first // columns, row, rows)
        index = (first // columns // rows + matrix) * columns + column
    return tl.load(float_pointer(address, index, CODE, 1), at < count, other=0)


@triton.jit
def is_sampled(
    span: tl.tensor, start: tl.tensor, at: tl.tensor, count: tl.tensor, EVERY: tl.constexpr
) -> tl.tensor:
    first = tl.load(span + PHASE) + tl.load(span + START) + start
    return (((first % EVERY).to(at.dtype) + at) % EVERY == 0) & (at < count)


@triton.jit
def samples(
    address: tl.tensor,
    span: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    EVERY: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """Return pointers into a sampled slot. They are right where `is_sampled` says so."""
    first = tl.load(span + START) + start
    return (
        float_pointer(address, first // EVERY, CODE, 1)
        + ((first % EVERY).to(at.dtype) + at) // EVERY
    )
