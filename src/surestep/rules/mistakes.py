"""Mistakes in a rule that would otherwise give a baffling error, or train wrongly in silence."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from surestep.rules import tracing
from surestep.rules.declarations import FIRST_DECLARED, SHAPES, Hyperparameter, Slot
from surestep.rules.expressions import ELEMENT, GROUP, Expr, Rate, as_expr, nodes, substituted

_SHAPES = (*SHAPES, "group", "optimizer")
_RESERVED = {"step", "params", "weight_residual", "memory_order", "shard"}


def check_declarations(
    name: str, slots: Sequence[Slot], parameters: Sequence[inspect.Parameter]
) -> None:
    keys = [each.name for each in parameters]
    if "lr" not in keys or any(
        each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters
    ):
        raise TypeError(f"{name} must take (w, g, s, t), then lr and any other named arguments.")
    for slot in slots:
        if not isinstance(slot, Slot) or not isinstance(slot.key, str):
            raise TypeError(f"Declare each slot as Slot('name'), and not as {slot!r}.")
        is_in_groups = slot.shape not in SHAPES
        if (
            slot.key in _RESERVED
            or [s.key for s in slots].count(slot.key) > 1
            or (is_in_groups and slot.key in keys)
        ):
            raise ValueError(f"The name '{slot.key}' is taken. Give that slot another.")
        starts = [0, *(["weight"] if slot.shape == "element" else [])]
        if is_in_groups:
            starts = [slot.start] if isinstance(slot.start, int | float) else list(keys)
        allowed = {"shape": _SHAPES, "least_bits": (4, 8, 16, 32), "start": starts}
        for field, choices in allowed.items():
            if getattr(slot, field) not in choices:  # type: ignore[operator]
                raise ValueError(
                    f"Slot '{slot.key}' has {field}={getattr(slot, field)!r}. Use one of {choices}."
                )


def check_results(weight: Any, new: Mapping[str, Any], old: Mapping[Slot, Expr]) -> None:
    if not isinstance(weight, Expr) or weight.axes != ELEMENT:
        raise TypeError("A rule must return the new weight alone, and assign to s.name for slots.")
    if unknown := sorted(new.keys() - {slot.key for slot in old}):
        raise TypeError(f"The rule sets s.{unknown[0]}, but does not declare that slot.")
    for slot in old:
        if as_expr(new[slot.key]).axes not in SHAPES.get(slot.shape, GROUP):
            raise TypeError(
                f"Slot '{slot.key}' has one value for each {slot.shape}, and is given more. Reduce "
                "them first, as with mean(), row_mean() or total(), or declare another shape. A "
                "slot of a group cannot depend on t, which each parameter counts for itself."
            )


def _is_complement(x: Expr) -> bool:
    """Say whether `x` is like `1 - beta`. Its sign depends on values that are not known yet."""
    has_constant = any(arg.op == "constant" and arg.detail > 0 for arg in x.args)
    is_subtraction = any(arg.op == "negate" for arg in x.args)
    return x.op == "add" and x.rate == Rate.TENSOR and has_constant and is_subtraction


def check_signs(
    new: Mapping[Slot, Expr], old: Mapping[Slot, Expr], columns: Sequence[Hyperparameter]
) -> None:
    """Raise unless each unsigned slot is sure to stay so."""
    unsigned = {x for slot, x in old.items() if not slot.signed}

    @cache
    def sign(x: Expr) -> int:
        """Return 1 if `x` is never negative, -1 if it is never positive, and else 0."""
        signs = list(map(sign, x.args))
        match x.op:
            case "square" | "abs" | "sqrt" | "exp" | "step" | "count":
                return 1
            case "constant":
                return -1 if x.detail < 0 else 1
            case "hyperparameter" if x not in unsigned:
                return int(
                    x.detail >= FIRST_DECLARED
                    and columns[x.detail - FIRST_DECLARED].range.lowest >= 0
                )
            case "negate":
                return -signs[0]
            case "multiply" | "divide":
                return _product_sign(x, sign)
            case "maximum" if 1 in signs:
                return 1
            case "power" | "repair":
                return max(signs[0], 0)
            case "add" | "sum" | "maximum" | "select":
                signs = signs[2:] if x.op == "select" else signs
                return signs[0] if len({*signs}) == 1 else int(_is_complement(x))
        return int(x in unsigned)

    for slot, x in new.items():
        if not slot.signed and sign(x) != 1:
            raise ValueError(
                f"Slot '{slot.key}' is declared with signed=False, but may become negative, and "
                "narrow formats would lose the sign. Write it as a sum of terms that never are, "
                "such as beta * old + (1 - beta) * square(g), or as maximum(x, 0), or declare it "
                "as signed."
            )


def _product_sign(x: Expr, sign: Any) -> int:
    """Gathering may have pulled the two halves of `g * g` apart, so factors are counted."""

    def factors(y: Expr) -> list[Expr]:
        if y.op == "negate":
            return [as_expr(-1), *factors(y.args[0])]
        return (
            [f for arg in y.args for f in factors(arg)] if y.op in ("multiply", "divide") else [y]
        )

    found, result = factors(x), 1
    for factor in {*found}:
        result *= sign(factor) if sum(f is factor for f in found) % 2 else 1
    return result


def assumed_signs(new: Mapping[Slot, Expr]) -> list[tuple[Slot, Expr]]:
    """Return what `check_signs` took on trust, as far as hyperparameters and the step decide it."""

    def terms(x: Expr) -> list[Expr]:
        is_linear = x.op in ("add", "multiply", "divide", "sum")
        return [x] if _is_complement(x) else [y for a in x.args if is_linear for y in terms(a)]

    known = ("hyperparameter", "constant", "step")
    found = ((slot, y) for slot, x in new.items() if not slot.signed for y in terms(x))
    return [(slot, y) for slot, y in found if all(z.args or z.op in known for z in nodes([y]))]


def check_repairs(weight: Expr, new: Mapping[Slot, Expr]) -> None:
    """Raise if a 4-bit signed slot is divided by a 4-bit unsigned one, with no `repair`."""
    slots = [slot for slot in new if slot.shape == "element"]
    narrow = {tracing.stored(i): slot for i, slot in enumerate(slots) if slot.is_4_bit_capable}
    repaired = {x: tracing.WEIGHT for x in nodes([weight]) if x.op == "repair"}
    sums = {x: as_expr(1) for x in nodes([weight]) if x.op == "sum"}  # Where errors average out.
    [rest] = substituted([weight], repaired | sums)
    for x in nodes([rest]):
        if x.op in ("divide", "multiply"):
            for top, bottom in (x.args, x.args[::-1])[: 1 + (x.op == "multiply")]:
                divisors = (
                    [bottom]
                    if x.op == "divide"
                    else [y.args[1] for y in nodes([bottom]) if y.op == "divide"]
                )
                signed = [narrow[y] for y in nodes([top]) if y in narrow and narrow[y].signed]
                scales = [
                    narrow[y] for y in nodes(divisors) if y in narrow and not narrow[y].signed
                ]
                if signed and scales:
                    m, v = signed[0].key, scales[0].key
                    raise ValueError(
                        f"This rule divides '{m}' by '{v}'. At 4 bits, beside an outlier, one "
                        "can round up and the other down until a step is 25 times too long. Read "
                        f"the first as repair(s.{m}, limit * sqrt(s.{v})), or declare it with "
                        "least_bits=8, or use state_bits=8."
                    )
