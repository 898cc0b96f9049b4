"""Rules that update no weight, so that saving, loading and gradients can use the codecs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from surestep.rules.declarations import Code, ElementwiseRule, Slot, State, Values
from surestep.rules.expressions import Expr


@dataclass(frozen=True)
class Copy(ElementwiseRule):
    code: Code

    hyperparameters = ()
    scales_gradient: ClassVar[bool] = False
    only_copies: ClassVar[bool] = True
    shows_overflow = False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("codes", bool(self.code), at_8_bits=self.code),)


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


@dataclass(frozen=True)
class Accumulate(Copy):
    """Its gradient is added to the slot, which rounds stochastically."""

    only_copies = False
    scales_gradient = True

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        return w, [s.codes + g]
