"""What every rule shares: reading hyperparameters, counting steps, and finding a program's tile.

A launch is two kernels. A tiny prologue, with one program for each span, advances the step
counter and works out the coefficients. Doing that in the main kernel would race on the counter.
"""

import triton
import triton.language as tl

from surestep.backends.triton.halves import widen
from surestep.backends.triton.tables import (
    BF16,
    COEFFICIENTS,
    FIRST_TILE,
    FP16,
    FP32,
    FP64,
    GROUP,
    HYPER_COLUMNS,
    IS_LAST,
    LENGTH,
    SPAN_FIELDS,
    STEP,
)


@triton.jit
def hyperparameter(hyper: tl.tensor, spans: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """Return one of this span's hyperparameters as fp64, from the table or from its tensor."""
    group = tl.load(spans + tl.program_id(0) * SPAN_FIELDS + GROUP)
    cell = hyper + (group * HYPER_COLUMNS + COLUMN) * 2
    kind, payload = tl.load(cell), tl.load(cell + 1)
    value = payload.to(tl.float64, bitcast=True)
    if kind == FP32:
        value = tl.load(payload.to(tl.pointer_type(tl.float32))).to(tl.float64)
    if kind == FP64:
        value = tl.load(payload.to(tl.pointer_type(tl.float64)))
    if kind == BF16:
        value = widen(tl.load(payload.to(tl.pointer_type(tl.int16))), BF16).to(tl.float64)
    if kind == FP16:
        value = widen(tl.load(payload.to(tl.pointer_type(tl.int16))), FP16).to(tl.float64)
    return value


@triton.jit
def count_step(
    spans: tl.tensor, addresses: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Advance this span's counter, and note and return the step's number."""
    span = tl.program_id(0)
    counter = tl.load(addresses + span * COLUMNS + STEP).to(tl.pointer_type(tl.float32))
    before = tl.load(counter)
    tl.debug_barrier()
    tl.store(counter, before + tl.load(spans + span * SPAN_FIELDS + IS_LAST).to(tl.float32))
    step = before.to(tl.float64) + 1
    tl.store(out + COEFFICIENTS - 1, step)
    return step


@triton.jit
def bias_correction(beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return 1 - beta^step."""
    return 1 - tl.exp(step * tl.log(beta))


@triton.jit
def locate(tiles: tl.tensor, spans: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's span, the 64-bit index of its first element there, and its count."""
    index = tl.load(tiles + tl.program_id(0))
    span = spans + index * SPAN_FIELDS
    start = (tl.program_id(0).to(tl.int64) - tl.load(span + FIRST_TILE)) * TILE
    return index, start, tl.minimum(tl.load(span + LENGTH) - start, TILE).to(tl.int32)
