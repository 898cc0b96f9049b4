"""Turn a rule into a program, which a backend evaluates with its own table of ops.

A table needs: constant, add, multiply, divide, negate, abs, square, sqrt, power, exp, log, maximum,
clip, and select(a, b, x, y), which is x where a < b and y elsewhere. It may have multiply_add.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import and_
from types import SimpleNamespace
from typing import Any, TypeVar

from surestep.rules.declarations import GRAD_SCALE, GRAD_SIGN, ElementwiseRule
from surestep.rules.expressions import (
    ELEMENT,
    GROUP,
    TENSOR,
    Expr,
    Rate,
    as_expr,
    leaf,
    nodes,
    substituted,
    where,
)
from surestep.rules.vocabulary import clip

T = TypeVar("T")
Ops = Mapping[str, Callable[..., Any]]

WEIGHT, GRADIENT = leaf("weight", ELEMENT), leaf("gradient", ELEMENT)
STEP = leaf("step", TENSOR)
REMAINING = leaf("remaining", ELEMENT)
"""Positive for a real element, and not for the padding that completes a tensor's last block."""
LARGEST_ROOT = 2.0**62
"""At 8 and 4 bits, a rule that keeps squares takes a finite gradient from here on as zero."""


def hyperparameter(column: int) -> Expr:
    return leaf("hyperparameter", GROUP, column)


def stored(index: int) -> Expr:
    """Return the value that one of the rule's slots has before the step."""
    return leaf("stored", ELEMENT, index)


_FACTOR = hyperparameter(GRAD_SCALE) * hyperparameter(GRAD_SIGN)


def gradient_limit(rule: ElementwiseRule) -> Expr:
    return LARGEST_ROOT / abs(_FACTOR) if rule.scales_gradient else as_expr(LARGEST_ROOT)


def screened(rule: ElementwiseRule) -> Expr:
    """Return the gradient, with zero for a finite one from the limit on, and NaN for infinity."""
    return GRADIENT * (abs(GRADIENT) < gradient_limit(rule))


def sampled(x: Expr, every: int) -> Expr:
    """Return `x` at the elements that a slot with this `every` keeps, and zero at the others."""
    return x if every == 1 else where(leaf("sampled", ELEMENT, every) > 0, x, 0)


@dataclass(frozen=True)
class Program:
    """The new weight and the new slots, and the terms of any sums."""

    weight: Expr
    slots: tuple[Expr, ...]
    terms: tuple[Expr, ...] = ()

    @property
    def outputs(self) -> list[Expr]:
        return [*self.terms] or [self.weight, *self.slots]

    @property
    def keeps_weight(self) -> bool:
        """Whether the weight stays as it is. A kernel then does not write to its memory."""
        return self.weight is WEIGHT

    @property
    def written(self) -> list[int]:
        """The indices of the slots that do not stay as they are."""
        return [index for index, slot in enumerate(self.slots) if slot is not stored(index)]

    @cached_property
    def coefficients(self) -> list[Expr]:
        """The values to work out in fp64, once for a tensor, and then round once."""
        used = [arg for node in nodes(self.outputs) if node.rate > Rate.TENSOR for arg in node.args]
        return [node for node in dict.fromkeys(used) if node.rate == Rate.TENSOR]

    def substituted(self, replacements: Mapping[Expr, Expr]) -> "Program":
        """Return the program with some nodes replaced, and its scalar factors gathered anew."""
        weight, *others = substituted([self.weight, *self.slots, *self.terms], replacements)
        return Program(weight, (*others[: len(self.slots)],), (*others[len(self.slots) :],))


def evaluate(node: Expr, known: dict[Expr, T], ops: Ops, read: Callable[[Expr], T]) -> T:
    """Return a node's value, and add it to `known`. `read` gives the value of an input."""

    def value(*args: Expr) -> list[T]:
        return [evaluate(arg, known, ops, read) for arg in args]

    if node in known:
        return known[node]
    products = [arg for arg in node.args if arg.op in ("multiply", "square") and arg not in known]
    if node.op == "add" and "multiply_add" in ops and products:
        product = products[-1]
        other = node.args[node.args[0] is product]
        result = ops["multiply_add"](*value(product.args[0], product.args[-1], other))
    elif node.args:
        result = ops[node.op](*value(*node.args))
    else:
        result = ops["constant"](node.detail) if node.op == "constant" else read(node)
    known[node] = result
    return known[node]


@cache
def passes_on_overflow(node: Expr, source: Expr) -> bool:
    """Say whether a `source` that is infinite or NaN is sure to make `node` so too."""
    found = [passes_on_overflow(arg, source) for arg in node.args]
    if node is source or node.op == "divide":
        return node is source or found[0]
    if node.op in ("select", "clip", "exp"):
        return node.op == "select" and all(found[2:])
    if node.op == "maximum":  # Which would hide minus infinity.
        return all(found) or any(map(and_, found, map(_has_no_minus, node.args)))
    return any(found)


@cache
def _has_no_minus(node: Expr) -> bool:
    """Say whether `node` is a square or a magnitude, or a sum or a maximum with one.

    Such a value is never -0.0, and where that term overflows it is not -inf.
    """
    if node.op not in ("add", "maximum"):
        return node.op in ("square", "abs")
    return any(map(_has_no_minus, node.args))


@cache
def _keeps_zero(node: Expr) -> bool:
    """Say whether `node` is sure to be zero where the weight, the gradient and the state are."""
    if node.rate < Rate.ELEMENT:
        return node.op == "constant" and node.detail == 0
    found = list(map(_keeps_zero, node.args))
    if node.op == "select":
        return all(found[2:])
    if any(
        x.op in ("divide", "exp", "log", "vector") for x in nodes([node]) if x.rate == Rate.ELEMENT
    ):
        return False
    return any(found) if node.op == "multiply" else all(found)


@cache
def trace(rule: ElementwiseRule, widths: tuple[int, ...]) -> Program:
    """Return a rule's program for slots of these widths, with the guards that the rule needs."""
    program = _guarded(rule, widths)
    while repairs := [x for x in nodes(program.outputs) if x.op == "repair"]:
        slot, limit = repairs[0].args
        is_narrow = widths[slot.detail] == 4
        program = program.substituted({repairs[0]: clip(slot, limit) if is_narrow else slot})
    return program


def _guarded(rule: ElementwiseRule, widths: tuple[int, ...]) -> Program:
    bits = min(widths, default=32)
    if sums := rule.side.sums:
        # Codes that are never zero are not so in the padding either.
        is_safe = {
            x: _keeps_zero(x) and all(y.op != "stored" for y in nodes([x])) for _, x, _ in sums
        }
        terms = (x if is_safe[x] else where(REMAINING > 0, x, 0) for _, x, _ in sums)
        return Program(WEIGHT, tuple(map(stored, range(len(widths)))), tuple(terms))
    h = SimpleNamespace(**{name: hyperparameter(i) for name, i in rule.columns().items()})
    s = SimpleNamespace(**{slot.key: stored(i) for i, slot in enumerate(rule.slots)})
    if bits == 4:
        vars(s).update(rule.repair(s, h, STEP))

    def update(g: Expr) -> tuple[Expr, Sequence[Expr]]:
        return rule.update(WEIGHT, _FACTOR * g if rule.scales_gradient else g, s, h, STEP)

    weight, new = update(GRADIENT)
    if bits <= 8 and any(x.op == "square" for x in nodes(map(as_expr, new))):
        weight, new = update(screened(rule))  # A square that overflows would spoil its whole block.
    slots = list(map(as_expr, new))
    if len(slots) != len(rule.slots) or any(x.rate != Rate.ELEMENT for x in [weight, *slots]):
        raise TypeError(f"{rule} must return the weight and each of its slots, for each element.")

    if rule.shows_overflow and not passes_on_overflow(weight, GRADIENT):
        weight = weight - 0 * abs(GRADIENT)
    for index in Program(weight, tuple(slots)).written:
        x, slot = slots[index], rule.slots[index]
        if widths[index] <= 8:
            # The CPU's unsigned codecs take a sign bit, even that of -0.0, for a huge value.
            x = x if slot.signed or _has_no_minus(x) else abs(x)
            # The padding shares a scale with real elements, so it must not grow.
            slots[index] = x if _keeps_zero(x) else where(REMAINING > 0, x, 0)
    return Program(weight, tuple(slots))
