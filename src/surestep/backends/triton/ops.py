"""The rules' vocabulary as Triton source. Generated functions see this module's names."""

import triton
import triton.language as tl

from surestep.backends.triton import halves, memory, side
from surestep.backends.triton.codecs import load_slot, load_slot_at, store_slot
from surestep.backends.triton.driver import hyperparameter
from surestep.backends.triton.halves import SIGN, bits, floats
from surestep.backends.triton.noise import LANE_STRIDE, block_hashes, element_noise, next_hashes
from surestep.backends.triton.tables import BLOCK, WEIGHT

__all__ = [
    "block_hashes",
    "hyperparameter",
    "load_slot",
    "load_slot_at",
    "next_hashes",
    "side",
    "store_slot",
]

OPS = {
    "constant": "tl.full((), float('{!r}'), tl.float64)",
    "add": "{} + {}",
    "multiply": "{} * {}",
    "multiply_add": "tl.fma({}, {}, {})",
    "divide": "{} / {}",
    "negate": "negate({})",
    "abs": "tl.abs({})",
    "square": "{0} * {0}",
    "sqrt": "tl.sqrt({})",
    "power": "power({}, {})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "clip": "clip({}, {})",
    "select": "tl.where({} < {}, {}, {})",
}

EXACT_OPS = OPS | {"divide": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
"""For fp32 state. Triton's plain root and division are off by up to two places."""
QUICK_OPS = OPS | {"divide": "quick_divide({}, {})"}
"""For narrower state, whose rounding hides an error of a few places."""


@triton.jit
def quick_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # Four instructions. Triton's own division takes nine, to scale subnormal and huge divisors.
    root = tl.rsqrt(tl.abs(b))
    return a * root * floats(bits(root) | (bits(b) & SIGN))


@triton.jit
def never_subnormal(coefficient: tl.tensor) -> tl.tensor:
    # `quick_divide` takes a subnormal divisor, such as a tiny eps, for zero.
    smallest = tl.full((), 2.0**-126, tl.float64)
    return tl.where((coefficient > 0) & (coefficient < smallest), smallest, coefficient)


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    # Triton's own is 0 - x, which never gives -0.0.
    return x * -1.0


@triton.jit
def clip(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    x, bound = tl.broadcast(x, bound)
    if x.dtype == tl.float64:  # For which Triton asks for an instruction that does not exist.
        clipped = tl.where(x > bound, bound, tl.where(x < -bound, -bound, x))
    else:
        clipped = tl.clamp(x, -bound, bound, propagate_nan=tl.PropagateNan.ALL)
    return clipped


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    magnitude = tl.where(exponent == 0, 1.0, tl.exp(exponent * tl.log(tl.abs(base))))
    remainder = exponent - 2 * tl.floor(exponent * 0.5)
    sign = tl.where(remainder == 0, 1.0, tl.where(remainder == 1, -1.0, float("nan")))
    return tl.where(base < 0, sign * magnitude, magnitude)


@triton.jit
def store_weights(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    w: tl.tensor,
    hashes: tl.tensor,
    COLUMNS: tl.constexpr,
    CODE: tl.constexpr,
    ROUNDING: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    weights, residuals = tl.load(row + WEIGHT), tl.load(row + COLUMNS - 1)
    at, noise = memory.tile_offsets(w.shape[0], BLOCK), element_noise(hashes, LANE_STRIDE)
    halves.store_weights(weights, residuals, start, at, count, w, noise, CODE, ROUNDING, RUN)
