"""The rules' vocabulary as vector code."""

import operator

from surestep.backends.llvm.halves import tame
from surestep.backends.llvm.simd import F64, I32, I64, Value, fma, maximum, select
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
    "maximum": lambda a, b: select(a.is_nan(), a, maximum(*b.match(a))),
    "clip": _clip,
    "select": _select,
    "tame": tame,
}
