"""The vocabulary of a rule: arithmetic operators, `sqrt`, `square`, `sign`, `where` and the like.

A rule computes with `Expr`, which records the operations in a graph and does not perform them. Each
node knows how often its value changes. So a backend can work out `1 - beta1**t` once for a tensor,
in fp64, although the rule writes it in the middle of a formula.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Union


class Rate(IntEnum):
    """How often a value changes."""

    TENSOR = 0
    BLOCK = 1
    ELEMENT = 2


Number = Union["Expr", float]


class Expr:
    """An operation on other nodes, or an input. Equal expressions are the same object."""

    def __init__(self, op: str, args: tuple["Expr", ...], detail: Any, rate: Rate) -> None:
        self.op, self.args, self.rate = op, args, rate
        self.detail = detail
        """An input's index, or a constant's value."""

    def __add__(self, other: Number) -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: Number) -> "Expr":
        return apply("add", self, -other)

    def __rsub__(self, other: Number) -> "Expr":
        return apply("add", other, -self)

    def __mul__(self, other: Number) -> "Expr":
        return apply("multiply", self, other)

    def __truediv__(self, other: Number) -> "Expr":
        return apply("divide", self, other)

    def __rtruediv__(self, other: Number) -> "Expr":
        return apply("divide", other, self)

    def __pow__(self, other: Number) -> "Expr":
        power = apply("power", self, other)
        if power.rate != Rate.TENSOR:
            raise TypeError("** is for hyperparameters and the step. Use square() or sqrt().")
        return power

    def __rpow__(self, other: float) -> "Expr":
        return as_expr(other) ** self

    def __neg__(self) -> "Expr":
        return apply("negate", self)

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __lt__(self, other: Number) -> "Less":
        return Less(self, other)

    def __gt__(self, other: Number) -> "Less":
        return Less(other, self)

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the step runs. Use where(), or a flag.")

    def __eq__(self, other: object) -> bool:
        # `t == 1` must not quietly be False.
        return bool(self) if isinstance(other, int | float) else self is other

    __hash__ = object.__hash__
    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True)
class Less:
    """A condition for `where`. It is false if either side is NaN."""

    smaller: Number
    larger: Number

    def __bool__(self) -> bool:
        return bool(as_expr(self.smaller))


_NODES: dict[tuple[Any, ...], Expr] = {}


def leaf(op: str, rate: Rate, detail: Any = None) -> Expr:
    """Return an input, or a constant."""
    return _NODES.setdefault((op, repr(detail)), Expr(op, (), detail, rate))


def _node(op: str, *args: Expr) -> Expr:
    return _NODES.setdefault((op, args), Expr(op, args, None, max(arg.rate for arg in args)))


def as_expr(value: Number) -> Expr:
    return value if isinstance(value, Expr) else leaf("constant", Rate.TENSOR, float(value))


def _is_scaled(x: Expr) -> bool:
    """Say whether `x` is a product whose first factor changes less often than its second."""
    return x.op == "multiply" and x.args[0].rate < x.args[1].rate


def apply(op: str, *operands: Number) -> Expr:
    """Return an operation's node. Scalar factors are gathered, so they cost one multiply in all."""
    args = list(map(as_expr, operands))
    if op == "multiply":
        factor, x = args = sorted(args, key=lambda arg: arg.rate)
        if factor.rate < x.rate and _is_scaled(x):
            return (factor * x.args[0]) * x.args[1]
    elif op == "negate" and _is_scaled(args[0]):
        return -args[0].args[0] * args[0].args[1]
    return _node(op, *args)


def sqrt(x: Number) -> Expr:
    return apply("sqrt", x)


def square(x: Number) -> Expr:
    return apply("square", x)


def maximum(a: Number, b: Number) -> Expr:
    """Return the larger value, or NaN if either is NaN."""
    return apply("maximum", a, b)


def where(condition: Less, if_true: Number, if_false: Number) -> Expr:
    return apply("select", condition.smaller, condition.larger, if_true, if_false)


def clip(x: Expr, bound: Expr) -> Expr:
    """Limit `x` to the range from -bound to bound. NaN stays NaN, and a NaN bound may give NaN."""
    return apply("clip", x, bound)


def sign(x: Expr) -> Expr:
    """Return 1, 0 or -1, or NaN if `x` is infinite or NaN, so that an overflow stays visible."""
    return where(x > 0, 1, where(x < 0, -1, 0)) + 0 * x


def with_l2(g: Expr, w: Expr, weight_decay: Expr) -> Expr:
    """Add an L2 penalty to a gradient. With no decay the weight stays out, even an infinite one."""
    return g + weight_decay * where(weight_decay > 0, w, 0)
