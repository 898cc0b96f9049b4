"""What every rule shares: reading hyperparameters, counting steps, and finding a program's tile.

A launch is two kernels. A tiny prologue, with one program for each span, advances the step
counter and works out the coefficients. Doing that in the main kernel would race on the counter.
"""

import triton
import triton.language as tl

from surestep.backends.triton.halves import widen
from surestep.backends.triton.memory import is_fast
from surestep.backends.triton.tables import (
    BETA1,
    BETA2,
    BF16,
    CLIP,
    COEFFICIENTS,
    FIRST_TILE,
    FP16,
    FP32,
    FP64,
    GRAD_SCALE,
    GROUP,
    HYPER_COLUMNS,
    IS_LAST,
    LENGTH,
    LR,
    SPAN_FIELDS,
    STEP,
    STEP_NUMBER,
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
def begin(
    spans: tl.tensor,
    addresses: tl.tensor,
    hyper: tl.tensor,
    coefficients: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Advance this span's counter. Return its coefficients' address, the step, lr and betas."""
    span = tl.program_id(0)
    out, clip = coefficients + span * COEFFICIENTS, hyperparameter(hyper, spans, GRAD_SCALE)
    counter = tl.load(addresses + span * COLUMNS + STEP).to(tl.pointer_type(tl.float32))
    before = tl.load(counter)
    tl.debug_barrier()
    counts = (tl.load(spans + span * SPAN_FIELDS + IS_LAST) != 0) & (clip == clip)
    tl.store(counter, before + counts.to(tl.float32))
    step = before.to(tl.float64) + 1
    tl.store(out + CLIP, clip)
    tl.store(out + STEP_NUMBER, step)
    beta1, beta2 = hyperparameter(hyper, spans, BETA1), hyperparameter(hyper, spans, BETA2)
    return out, step, hyperparameter(hyper, spans, LR), beta1, beta2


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


@triton.jit
def enter(
    tiles: tl.tensor,
    spans: tl.tensor,
    addresses: tl.tensor,
    coefficients: tl.tensor,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return this program's rows of the three tables, its start and count, and its path.

    The path is 1 for a whole and aligned tile, 0 for any other, and -1 in a skipped step.
    """
    index, start, count = locate(tiles, spans, TILE)
    row, own = addresses + index * COLUMNS, coefficients + index * COEFFICIENTS
    clip, fast = tl.load(own + CLIP), is_fast(row, count == TILE, COLUMNS, STEP)
    path = tl.where(clip == clip, fast.to(tl.int32), -1)
    return spans + index * SPAN_FIELDS, row, own, start, count, path
