"""The sum of the gradients' squares, for clipping. Each program writes its own tile's sum."""

import triton
import triton.language as tl

from surestep.backends.triton import driver, halves

OPTIONS = {"TILE": 8192, "num_warps": 8}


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
    fast = (count == TILE) & ((address & 15) == 0)
    for path in tl.static_range(2):
        if fast == (path == 1):
            g = halves.load_floats(address, start, at, count, GRAD_CODE, path == 1).to(tl.float64)
            tl.store(sums + tl.program_id(0), tl.sum(g * g))
