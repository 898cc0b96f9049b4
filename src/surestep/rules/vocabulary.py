"""The functions that a rule may call."""

from surestep.rules.expressions import (
    COLUMN,
    ELEMENT,
    GROUP,
    ROW,
    TENSOR,
    TRACED_NDIM,
    Axes,
    Expr,
    Number,
    apply,
    as_expr,
    leaf,
    node,
    where,
)


def sqrt(x: Number) -> Expr:
    return apply("sqrt", x)


def rsqrt(x: Number) -> Expr:
    return 1 / sqrt(x)


def square(x: Number) -> Expr:
    return apply("square", x)


def exp(x: Number) -> Expr:
    return apply("exp", x)


def log(x: Number) -> Expr:
    return apply("log", x)


def maximum(a: Number, b: Number) -> Expr:
    """Return the larger value, or NaN if either is NaN."""
    return apply("maximum", a, b)


def minimum(a: Number, b: Number) -> Expr:
    """Return the smaller value, or NaN if either is NaN."""
    return -maximum(-a, -b)


def sign(x: Expr) -> Expr:
    """Return 1, 0 or -1, or NaN if `x` is infinite or NaN, so that an overflow stays visible."""
    return where(x > 0, 1, where(x < 0, -1, 0)) + 0 * x


def repair(slot: Expr, limit: Expr) -> Expr:
    """Return a slot's old value. If it is stored in 4 bits, its magnitude is cut to `limit`."""
    if as_expr(slot).op not in ("stored", "small"):
        raise TypeError("repair() takes a slot as it is stored, such as s.exp_avg, first.")
    return apply("repair", slot, limit) if slot.op == "stored" else slot


def clip(x: Expr, bound: Expr) -> Expr:
    """Limit `x` to the range from -bound to bound. NaN stays NaN, and a NaN bound may give NaN."""
    return apply("clip", x, bound)


def with_l2(g: Expr, w: Expr, weight_decay: Expr) -> Expr:
    """Add an L2 penalty to a gradient. With no decay the weight stays out, even an infinite one."""
    return g + weight_decay * where(weight_decay > 0, w, 0)


def decayed(w: Expr, rate: Expr, update: Expr, is_cautious: bool) -> Expr:
    """Shrink a weight. If cautious (Chen et al., arXiv 2510.12402), not where `update` grows it."""
    return where(is_cautious and update * w < 0, w, (1 - rate) * w)


def _count(axes: Axes) -> Expr:
    """Return the product of the whole weight's sizes along these axes."""
    return leaf("count", TENSOR, axes)


def _mean(value: Number, kept: Axes) -> Expr:
    x, ndim = as_expr(value), TRACED_NDIM.get()
    if kept != TENSOR and ndim is not None and ndim < 2:
        raise TypeError(
            f"A weight with {ndim} dimensions has no rows or columns. Give it a branch of its own, "
            "with `if w.ndim < 2:`."
        )
    dropped = x.axes & (ELEMENT ^ kept)
    return node("sum", (x,), dropped, x.axes & kept) / _count(dropped) if dropped else x


def mean(x: Number) -> Expr:
    """Return the mean over the whole weight."""
    return _mean(x, TENSOR)


def row_mean(x: Number) -> Expr:
    """Return each row's mean, over the last dimension."""
    return _mean(x, ROW)


def column_mean(x: Number) -> Expr:
    """Return each column's mean, over the last dimension but one."""
    return _mean(x, COLUMN)


def tensor_sum(x: Number) -> Expr:
    return mean(x) * _count(ELEMENT ^ TENSOR)


def row_sum(x: Number) -> Expr:
    return row_mean(x) * _count(ELEMENT ^ ROW)


def column_sum(x: Number) -> Expr:
    return column_mean(x) * _count(ELEMENT ^ COLUMN)


def rms(x: Number) -> Expr:
    return sqrt(mean(square(x)))


def total(x: Number) -> Expr:
    """Return the sum over every element of every parameter that has a gradient."""
    if as_expr(x).axes != ELEMENT:
        raise TypeError("total() takes a value for each element, such as square(g).")
    return node("sum", (as_expr(x),), ELEMENT, GROUP)
