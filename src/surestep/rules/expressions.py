"""The graph of a rule, and its arithmetic operators.

A rule computes with `Expr`, which records the operations in a graph and does not perform them. Each
node knows along which axes its value changes. So a backend can work out `1 - beta1**t` once for a
tensor, in fp64, although the rule writes it in the middle of a formula.
"""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from enum import IntEnum, IntFlag
from typing import Any, NoReturn, Union


class Rate(IntEnum):
    """How often a kernel must work a value out."""

    TENSOR = 0
    BLOCK = 1
    ELEMENT = 2


class Axes(IntFlag):
    """What a value depends on. A weight is a stack of matrices, in its last two dimensions."""

    PARAMETERS, STACK, ROWS, COLUMNS = 1, 2, 4, 8


GROUP, TENSOR, ELEMENT = Axes(0), Axes.PARAMETERS, Axes(15)
ROW, COLUMN = ELEMENT ^ Axes.COLUMNS, ELEMENT ^ Axes.ROWS
"""The axes of what has one value for each row, and for each column."""

Number = Union["Expr", float]

TRACED_NDIM: ContextVar[int | None] = ContextVar("TRACED_NDIM", default=None)
"""While a rule's function runs, the number of its weight's dimensions."""


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"A rule's values are symbols, and not tensors or numbers, so {what} cannot work. Use "
        "operators, and the functions of surestep.rules, such as sqrt(x), maximum(x, 0) or mean(x)."
    )


class Expr:
    """An operation on other nodes, or an input. Equal expressions are the same object."""

    def __init__(self, op: str, args: tuple["Expr", ...], detail: Any, axes: Axes) -> None:
        self.op, self.args, self.axes = op, args, axes
        self.detail = detail
        """An input's index, a constant's value, or what a sum adds up."""
        is_scalar = axes in TENSOR
        self.rate = Rate.ELEMENT if axes == ELEMENT else Rate.TENSOR if is_scalar else Rate.BLOCK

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
        if power.rate < Rate.ELEMENT:
            return power
        if isinstance(other, Expr) or (2 * other) % 1:
            return apply("exp", other * apply("log", self))
        if other <= 0:
            return 1 / self**-other if other else as_expr(1)
        known = {0.5: apply("sqrt", self), 1: self, 2: apply("square", self)}
        part = 2 if other > 2 else 1
        return known[other] if other in known else self**part * self ** (other - part)

    def __rpow__(self, other: float) -> "Expr":
        return as_expr(other) ** self

    def __neg__(self) -> "Expr":
        return apply("negate", self)

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    # A comparison is 1 where it holds, and 0 elsewhere.

    def __lt__(self, other: Number) -> "Expr":
        return apply("select", self, other, 1, 0)

    def __gt__(self, other: Number) -> "Expr":
        return apply("select", other, self, 1, 0)

    def __le__(self, other: Number) -> "Expr":
        return apply("select", other, self, 0, 1)

    def __ge__(self, other: Number) -> "Expr":
        return apply("select", self, other, 0, 1)

    def __eq__(self, other: Any) -> Any:
        # Outside a rule's function, nodes are keys and items of lists.
        if isinstance(other, int | float) or TRACED_NDIM.get() is not None:
            return (self <= other) & (self >= other)
        return self is other

    def __ne__(self, other: Any) -> Any:
        is_equal = self == other
        return ~is_equal if isinstance(is_equal, Expr) else not is_equal

    def __and__(self, other: Number) -> "Expr":
        return where(self, other, 0)

    def __or__(self, other: Number) -> "Expr":
        return where(self, 1, other)

    def __invert__(self) -> "Expr":
        return where(self, 0, 1)

    def __bool__(self) -> bool:
        raise TypeError(
            "This value is known only when the step runs, so if, and, or, min and max cannot use "
            "it. Use where(), &, |, minimum() and maximum(), or a flag."
        )

    def __float__(self) -> float:
        _refuse("a function of math or NumPy")

    def __getattr__(self, name: str) -> Any:
        if name == "ndim" and (ndim := TRACED_NDIM.get()) is not None:
            return ndim
        if name.startswith("_") or TRACED_NDIM.get() is None:
            raise AttributeError(name)
        _refuse(f".{name}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"torch.{function.__name__}")

    def __array_ufunc__(self, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"numpy.{function.__name__}")

    __hash__ = object.__hash__
    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__


_NODES: dict[tuple[Any, ...], Expr] = {}


def node(op: str, args: tuple[Expr, ...], detail: Any, axes: Axes) -> Expr:
    key = op, tuple(map(id, args)), repr(detail), axes
    return _NODES.setdefault(key, Expr(op, args, detail, axes))


def leaf(op: str, axes: Axes, detail: Any = None) -> Expr:
    """Return an input, or a constant."""
    return node(op, (), detail, axes)


def as_expr(value: Any) -> Expr:
    if not isinstance(value, Expr | int | float):
        raise TypeError(f"A rule computes with its inputs and with numbers, not with {value!r}.")
    return value if isinstance(value, Expr) else leaf("constant", GROUP, float(value))


def _is_scaled(x: Expr) -> bool:
    """Say whether `x` is a product whose first factor changes less often than its second."""
    return x.op == "multiply" and x.args[0].rate < x.args[1].rate


def apply(op: str, *operands: Number) -> Expr:
    """Return an operation's node. Scalar factors are gathered, so they cost one multiply in all."""
    args, axes = list(map(as_expr, operands)), GROUP
    if op == "multiply":
        factor, x = args = sorted(args, key=lambda arg: arg.rate)
        if factor.rate < x.rate and _is_scaled(x):
            return (factor * x.args[0]) * x.args[1]
    elif op == "negate" and _is_scaled(args[0]):
        return -args[0].args[0] * args[0].args[1]
    for arg in args:
        axes |= arg.axes
    return node(op, tuple(args), None, axes)


def where(condition: Number, if_true: Number, if_false: Number) -> Expr:
    """Choose by a comparison, or by a flag."""
    if not isinstance(condition, Expr):
        return as_expr(if_true if condition else if_false)
    outcomes = [x.op == "constant" and repr(x.detail) for x in condition.args[2:]]
    if condition.op == "select" and outcomes in (["1.0", "0.0"], ["0.0", "1.0"]):
        choices = (if_true, if_false)[:: 1 if outcomes[0] == "1.0" else -1]
        return apply("select", *condition.args[:2], *choices)
    return apply("select", 0, abs(condition), if_true, if_false)


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Return all that `roots` depend on, and themselves, each after its operands."""
    found: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        if x not in found:
            for arg in x.args:
                visit(arg)
            found[x] = None

    for root in roots:
        visit(root)
    return list(found)


def substituted(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Return `roots` with some nodes replaced, and their scalar factors gathered anew."""
    new = dict(replacements)

    def visit(x: Expr) -> Expr:
        if x not in new:
            args = tuple(map(visit, x.args))
            is_plain = args and x.op != "sum"
            new[x] = apply(x.op, *args) if is_plain else node(x.op, args, x.detail, x.axes)
        return new[x]

    return list(map(visit, roots))
