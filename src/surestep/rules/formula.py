"""A rule that is written as one function. Its signature declares its hyperparameters."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from surestep.rules import cuts, mistakes, tracing
from surestep.rules.declarations import (
    ANY,
    BELOW_ONE,
    FINITE,
    GRAD_SCALE,
    GRAD_SIGN,
    LR,
    NON_NEGATIVE,
    SHAPES,
    ElementwiseRule,
    Hyperparameter,
    Rule,
    Slot,
)
from surestep.rules.expressions import (
    ELEMENT,
    TRACED_NDIM,
    Expr,
    as_expr,
    leaf,
    nodes,
    substituted,
    where,
)

Function = Callable[..., Any]
_INPUTS = 4
"""The weight, the gradient, the slots and the step come first."""


class Graph(NamedTuple):
    """What a function gives for one set of flags, and one number of dimensions."""

    weight: Expr
    new: dict[Slot, Expr]
    """The new value of each slot that is in use."""


@dataclass(frozen=True)
class Formula(ElementwiseRule):
    flags: tuple[Any, ...]
    ndim: int = 2

    state: ClassVar[Sequence[Slot]] = ()
    function: ClassVar[Function]
    flag_defaults: ClassVar[Mapping[str, Any]]
    """The keys whose values the function sees as they are, or of which it sees whether None."""
    group_state: ClassVar[Sequence[Slot]]
    """The slots that are kept in the groups. The table has a column for each."""
    kernel_type: ClassVar[type[cuts.Cut]]

    def for_ndim(self, ndim: int) -> "Formula":
        return type(self)(self.flags, ndim)

    @property
    def graph(self) -> Graph:
        return _graph(self)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.graph.new if slot.shape in SHAPES)

    @property
    def parts(self) -> cuts.Parts:
        return _parts(self)

    @property
    def kernels(self) -> tuple[Rule, ...]:
        return tuple(kernel.rule for kernel in self.parts.kernels)

    @property
    def needs_rows(self) -> bool:
        return self.parts.has_rows or any(slot.is_sampled for slot in self.slots)


@cache
def _parts(rule: Formula) -> cuts.Parts:
    return cuts.cut(*rule.graph, rule.kernel_type)


class _Slots(SimpleNamespace):
    def __getattr__(self, key: str) -> Any:
        raise TypeError(f"The rule uses s.{key}, but declares only {sorted(vars(self))}.")


@cache
def _graph(rule: Formula) -> Graph:
    """Run the function on symbols."""
    flags = dict(zip(rule.flag_defaults, rule.flags))
    arguments: dict[str, Any] = {}
    for each, column in zip(rule.hyperparameters, rule.columns().values()):
        value = tracing.hyperparameter(column)
        is_pair = each.index is not None
        arguments[each.key] = (*arguments.get(each.key, ()), value) if is_pair else value
    old = {slot: arguments.pop(slot.key) for slot in rule.group_state}
    for slot in rule.state:
        slot = slot._replace(every=flags.get(str(slot.every), slot.every))
        old[slot] = leaf(
            "stored" if slot.shape == "element" else "small", SHAPES[slot.shape], slot.key
        )
    arguments |= {k: v for k, v in flags.items() if k not in arguments or v is None}

    slots = _Slots(**{slot.key: value for slot, value in old.items()})
    factor = tracing.hyperparameter(GRAD_SCALE) * tracing.hyperparameter(GRAD_SIGN)
    inputs = tracing.WEIGHT, factor * tracing.GRADIENT, slots, tracing.STEP
    token = TRACED_NDIM.set(rule.ndim)
    try:
        weight = type(rule).function(*inputs, **arguments)
    finally:
        TRACED_NDIM.reset(token)
    mistakes.check_results(weight, vars(slots), old)

    new = {slot: as_expr(vars(slots)[slot.key]) for slot in old}
    used = set(nodes([weight, *(x for slot, x in new.items() if x is not old[slot])]))
    new = {slot: x for slot, x in new.items() if x is not old[slot] or x in used}
    mistakes.check_signs(new, old, rule.hyperparameters)
    elements = [slot for slot in new if slot.shape == "element"]
    for slot in [slot for slot in elements if new[slot].axes != ELEMENT]:
        new[slot] = where(tracing.REMAINING > 0, new[slot], 0)
    numbered = {old[slot]: tracing.stored(index) for index, slot in enumerate(elements)}
    weight, *values = substituted([weight, *new.values()], numbered)
    return Graph(weight, dict(zip(new, values)))


def _declared(key: str, default: Any) -> list[Hyperparameter]:
    def one(value: Any, index: int | None) -> Hyperparameter:
        is_negative = isinstance(value, Real) and float(value) < 0
        allowed = FINITE if is_negative else NON_NEGATIVE
        if value == math.inf:
            allowed = allowed._replace(highest=math.inf, text="at least 0")
        allowed = BELOW_ONE if key.startswith("beta") else allowed
        noun = LR.noun if key == LR.key else None
        return Hyperparameter(key, allowed, index, noun, value is None, is_negative)

    if isinstance(default, tuple | list):
        return [one(value, index) for index, value in enumerate(default)]
    return [one(default, None)]


def own_parameters(function: Function) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())[_INPUTS:]


def formula(*slots: Slot) -> Callable[[Function], type[Formula]]:
    """Turn a function `(w, g, s, t, **hyperparameters)` into a rule with these slots."""

    def decorate(function: Function) -> type[Formula]:
        defaults = {each.name: each.default for each in own_parameters(function)}
        mistakes.check_declarations(function.__name__, slots, own_parameters(function))
        sizes = {slot.every for slot in slots}
        flags = [k for k, v in defaults.items() if isinstance(v, bool | str) or k in sizes]
        numbers = [h for k, v in defaults.items() if k not in flags for h in _declared(k, v)]
        kept = [slot for slot in slots if slot.shape not in SHAPES]
        table = {"hyperparameters": (*numbers, *(Hyperparameter(s.key, ANY) for s in kept))}
        declarations = {
            "function": function,
            "flag_defaults": {k: v for k, v in defaults.items() if k in flags or v is None},
            "state": tuple(slot for slot in slots if slot not in kept),
            "group_state": tuple(kept),
            "kernel_type": type(function.__name__, (cuts.Cut,), table),
        }
        return type(function.__name__, (Formula,), table | declarations)

    return decorate
