"""The rules' vocabulary as vector code."""

import math
import operator

from surestep.backends.llvm.halves import tame
from surestep.backends.llvm.simd import F32, F64, I32, I64, Value, fma, maximum, minimum, select
from surestep.rules.tracing import Ops


def _select(a: Value, b: Value, x: Value, y: Value) -> Value:
    condition = a < b
    if condition.lanes or not (x.lanes or y.lanes):
        return select(condition, x, y)
    # One condition for all lanes. As a mask it costs an `and`, where a `select` would branch.
    integer = I64 if x.element == F64 else I32
    mask = condition.to(integer, signed=True)
    return ((x.view(integer) & mask) | (y.view(integer) & (mask ^ -1))).view(x.element)


def _clip(x: Value, bound: Value) -> Value:
    x = _select(bound, x, bound, x)
    return _select(x, -bound, -bound, x)


def _series(x: Value, coefficients: list[float]) -> Value:
    """Return the polynomial with these coefficients, the constant one first."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


_LN2_HIGH = 0.693359375
"""Its products with small whole numbers are exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH


def _exp(x: Value) -> Value:
    """LLVM's own would call the C library for each lane. That is left to fp64."""
    if x.element == F64:
        return x.intrinsic("exp")
    x = minimum(maximum(x, -104.0), 89.0)
    octaves = fma(x, 1 / math.log(2), 1.5 * 2**23) - 1.5 * 2**23
    rest = fma(octaves, -_LN2_LOW, fma(octaves, -_LN2_HIGH, x))
    # In two factors, since the power of two alone may be out of range.
    half = (whole := octaves.to(I32)).shift_signed(1)
    first, second = (((n + 127) << 23).view(F32) for n in (half, whole - half))
    return _series(rest, [1 / math.factorial(n) for n in range(8)]) * first * second


def _log(x: Value) -> Value:
    if x.element == F64:
        return x.intrinsic("log")
    is_tiny = x < 2.0**-126
    bits = select(is_tiny, x * 2.0**23, x).view(I32)
    octaves = (bits - 0x3F3504F3).shift_signed(23)  # Leaves a number between sqrt(1/2) and sqrt(2).
    rest = (bits - (octaves << 23)).view(F32)
    ratio = (rest - 1) / (rest + 1)
    small = 2 * ratio * _series(ratio * ratio, [1 / n for n in (1, 3, 5, 7, 9)])
    found = fma(select(is_tiny, octaves - 23, octaves).to(F32), math.log(2), small)
    return select((x > 0) & (x < math.inf), found, select(x.equals(0), -math.inf, x.sqrt()))


OPS: Ops = {
    "add": operator.add,
    "multiply": operator.mul,
    "multiply_add": fma,
    "divide": operator.truediv,
    "negate": operator.neg,
    "abs": abs,
    "square": lambda x: x * x,
    "sqrt": Value.sqrt,
    "power": lambda x, y: x.intrinsic("pow", y),
    "exp": _exp,
    "log": _log,
    "maximum": lambda a, b: select(a.is_nan(), a, maximum(*b.match(a))),
    "clip": _clip,
    "select": _select,
    "tame": tame,
}
