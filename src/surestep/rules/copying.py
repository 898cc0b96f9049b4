"""Two rules that only copy, so that saving and loading can use the kernels' codecs."""

from collections.abc import Sequence
from dataclasses import dataclass

from surestep.rules.declarations import Code, ElementwiseRule, Slot, State, Values
from surestep.rules.expressions import Expr


@dataclass(frozen=True)
class Copy(ElementwiseRule):
    code: Code

    hyperparameters = ()
    scales_gradient = False
    only_copies = True

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("codes", bool(self.code), is_fine=self.code == Code.FINE),)


@dataclass(frozen=True)
class Decode(Copy):
    """Its weight receives the slot's values."""

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        return s.codes, [s.codes]


@dataclass(frozen=True)
class Encode(Copy):
    """Its gradient holds the slot's new values."""

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        return w, [g]
