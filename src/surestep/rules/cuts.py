"""Cut a rule's graph at its sums.

Each level of sums over elements is a kernel that only reads. One last kernel writes the weight and
the slots, and works out again what it shares with them. All that is smaller than the weight is left
to torch ops, and kernels get it from the side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from surestep.rules import tracing
from surestep.rules.declarations import SHAPES, ElementwiseRule, Side, Slot, State, Sum, Values
from surestep.rules.expressions import (
    COLUMN,
    ELEMENT,
    GROUP,
    ROW,
    TENSOR,
    Axes,
    Expr,
    Rate,
    leaf,
    nodes,
    substituted,
)


@dataclass(frozen=True)
class Cut(ElementwiseRule):
    """One kernel of a rule."""

    own_slots: tuple[Slot, ...]
    outputs: tuple[Expr, ...]
    """The new weight and slots."""
    own_side: Side

    hyperparameters = ()
    scales_gradient = False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.own_slots

    @property
    def side(self) -> Side:
        return self.own_side

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        weight, *slots = substituted(self.outputs, {tracing.GRADIENT: g})
        return weight, slots


class Part(NamedTuple):
    """A kernel, and the nodes that it gets from the side and gives."""

    rule: Cut
    scalars: list[Expr]
    vectors: list[Expr]
    sums: list[Expr]


class Parts(NamedTuple):
    kernels: list[Part]
    levels: list[list[Expr]]
    """The sums. Each needs only those of earlier levels."""
    totals: list[Expr]
    """The sums over the whole optimizer, in an order that does not depend on the flags."""
    small: dict[Slot, Expr]
    """The new value of each slot that no kernel writes."""
    has_rows: bool

    @property
    def needs_tensors(self) -> bool:
        """Whether the rule must know where each parameter starts and ends."""
        has_sums = any(x.axes != GROUP for level in self.levels for x in level)
        return (
            has_sums
            or self.has_rows
            or any(slot.shape in SHAPES for slot in self.small)
            or any(x.op == "count" for k in self.kernels for x in nodes(k.scalars))
        )


@cache
def _level(x: Expr) -> int:
    return max(map(_level, x.args), default=0) + (x.op == "sum")


@cache
def _is_from_the_side(x: Expr) -> bool:
    return x.op in ("sum", "count", "small") or any(map(_is_from_the_side, x.args))


def _part(kind: type[Cut], slots: tuple[Slot, ...], outputs: list[Expr], sums: list[Expr]) -> Part:
    roots = [each.args[0] for each in sums] or outputs
    found: dict[Expr, None] = {}

    @cache
    def visit(x: Expr) -> None:
        if x.rate == Rate.ELEMENT:
            list(map(visit, x.args))
        # A kernel of sums reads neither hyperparameters nor the step.
        elif _is_from_the_side(x) or (sums and x.op != "constant"):
            found[x] = None

    list(map(visit, roots))
    scalars, vectors = ([x for x in found if x.rate == rate] for rate in (Rate.TENSOR, Rate.BLOCK))
    axes = tuple(COLUMN if Axes.COLUMNS in x.axes else ROW for x in vectors)
    given = {x: leaf("scalar", TENSOR, index) for index, x in enumerate(scalars)}
    given |= {x: leaf("vector", ELEMENT, index) for index, x in enumerate(vectors)}
    roots = substituted(roots, given)
    terms = tuple(Sum.of(each.axes, root) for each, root in zip(sums, roots))
    kept = (tracing.WEIGHT, *map(tracing.stored, range(len(slots))))
    return Part(
        kind(slots, kept if sums else (*roots,), Side(len(scalars), axes, terms)),
        scalars,
        vectors,
        sums,
    )


def cut(weight: Expr, new: dict[Slot, Expr], kind: type[Cut]) -> Parts:
    slots = tuple(slot for slot in new if slot.shape == "element")
    # The groups' slots come first, since they are alike whatever the flags are.
    every = nodes(
        [*(x for slot, x in new.items() if slot.shape not in SHAPES), weight, *new.values()]
    )
    sums = [x for x in every if x.op == "sum"]
    depth = max(map(_level, sums), default=0)
    levels = [[x for x in sums if _level(x) == level + 1] for level in range(depth)]
    fused = ([x for x in level if x.args[0].axes == ELEMENT] for level in levels)
    kernels = [_part(kind, slots, [], each) for each in fused if each]
    kernels.append(_part(kind, slots, [weight, *map(new.__getitem__, slots)], []))
    small = {slot: x for slot, x in new.items() if slot not in slots}
    has_rows = (
        any(x.rate == Rate.BLOCK for x in every)
        or any(slot.shape in ("row", "column") for slot in small)
        or any(x.op == "count" and x.detail != ELEMENT ^ TENSOR for x in every)
    )
    return Parts(kernels, levels, [x for x in sums if x.axes == GROUP], small, has_rows)


NORM = Cut((), (tracing.WEIGHT,), Side(sums=(Sum(GROUP, tracing.GRADIENT, True),)))
"""The sum of the gradients' squares, for clipping."""
