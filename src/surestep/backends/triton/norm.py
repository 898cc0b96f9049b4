"""The sum of the gradients' squares, for clipping. Each program writes its own tile's sum."""

import triton
import triton.language as tl

from surestep.backends.triton import driver, halves, memory

TILE, WARPS = 8192, 8


@triton.jit
def sum_squares(
    tiles: tl.tensor,
    spans: tl.tensor,
    addresses: tl.tensor,
    sums: tl.tensor,
    GRAD_CODE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index, start, count = driver.locate(tiles, spans, TILE)
    address, at = tl.load(addresses + index), tl.arange(0, TILE)
    for is_fast in tl.static_range(2):
        if ((count == TILE) & ((address & 15) == 0)) == (is_fast == 1):
            # No other access needs these values, so Triton may share them out as it likes.
            base = halves.float_pointer(address, start, GRAD_CODE, 1 + is_fast)
            stored = tl.load(base + at) if is_fast else memory.load(base, at, count, 1)
            g = halves.widen(stored, GRAD_CODE).to(tl.float64)
            tl.store(sums + tl.program_id(0), tl.sum(g * g))
