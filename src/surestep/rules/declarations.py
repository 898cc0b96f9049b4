"""What a rule declares: its hyperparameters, its state and its flags."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

from surestep.rules.expressions import COLUMN, ELEMENT, ROW, TENSOR, Axes, Expr


class Range(NamedTuple):
    """The values that a hyperparameter may take, both ends included."""

    lowest: float
    highest: float
    text: str


_LARGEST = sys.float_info.max
ANY = Range(-math.inf, math.inf, "a number")
FINITE = Range(-_LARGEST, _LARGEST, "finite")
NON_NEGATIVE = Range(0, _LARGEST, "at least 0 and finite")
BELOW_ONE = Range(0, math.nextafter(1, 0), "at least 0 and less than 1")
UP_TO_ONE = Range(0, 1, "at least 0 and at most 1")


@dataclass(frozen=True)
class Hyperparameter:
    """A number in each parameter group, or a one-element tensor. It may change at any step."""

    key: str
    range: Range = NON_NEGATIVE
    index: int | None = None
    """Its place, if the group's value is a tuple. A rule reads `betas[0]` as `h.beta1`."""
    noun: str | None = None
    """What an error calls it."""
    is_optional: bool = False
    """Whether it may be None, which the table holds as zero."""
    is_negative: bool = False
    """Whether it usually is, so that checks of a kernel try it so."""

    @property
    def name(self) -> str:
        return self.key if self.index is None else f"{self.key.removesuffix('s')}{self.index + 1}"

    @property
    def label(self) -> str:
        return self.key if self.index is None else f"{self.key}[{self.index}]"


LR = Hyperparameter("lr", noun="learning rate")
EPS = Hyperparameter("eps", noun="epsilon value")
WEIGHT_DECAY = Hyperparameter("weight_decay")


def betas(allowed: Range = BELOW_ONE, count: int = 2) -> list[Hyperparameter]:
    return [
        Hyperparameter("betas", allowed, i, f"beta parameter at index {i}") for i in range(count)
    ]


SHAPES = {"element": ELEMENT, "row": ROW, "column": COLUMN, "tensor": TENSOR}
"""Those of a parameter's own slots. The slots of a "group" or the "optimizer" are in the groups."""


class Code(IntEnum):
    """How 8 or 4 bits stand for a value. Pickles hold these numbers."""

    UNSIGNED, SIGNED, FINE, ROOT = range(4)


class Slot(NamedTuple):
    """A piece of a rule's state.

    Args:
        key: Its name, in the rule as `s.key`, and in `optimizer.state` or in the groups.
        signed: If False it is never negative, and narrow formats spend no bit on the sign.
        shape: What it has one number for: each "element", "row", "column" or "tensor", each
            "group", or the whole "optimizer". All but the first are kept in full precision.
        least_bits: It is never stored in fewer, whatever `state_bits` is: 4, 8, 16 or 32.
        start: Its first value. That is 0, or "weight" for a copy of the weight, which keeps the
            weight's precision. In a group it is any number, or the name of a hyperparameter.
    """

    key: str
    signed: bool = True
    shape: str = "element"
    least_bits: int = 4
    start: float | str = 0

    # The other fields are private.
    flag: str | None = None
    """The rule's flag that switches this slot on, if it is optional."""
    shares_noise: bool = False
    """Whether it rounds on the noise of the slot before it, and not on noise of its own."""
    every: int | str | None = None
    """If given, only every so manyth element is kept, and it is saved flat. A name is a flag's."""
    at_8_bits: Code | None = None
    """Where errors count against a block's largest value, a code with less range is more exact."""

    def code(self, bits: int) -> Code:
        return self.at_8_bits if self.at_8_bits and bits == 8 else Code(self.signed)

    @property
    def is_sampled(self) -> bool:
        return self.every not in (None, 1)

    @property
    def is_4_bit_capable(self) -> bool:
        return self.least_bits == 4 and self.start == 0 and not self.is_sampled


class Sum(NamedTuple):
    """What a kernel adds up. The terms are fp32, and the sum is fp64 where the device has that."""

    kept: Axes
    term: Expr
    is_squared: bool = False
    """Whether each term is squared first, in the sum's precision, so that it cannot overflow."""

    @staticmethod
    def of(kept: Axes, term: Expr) -> "Sum":
        return Sum(kept, term.args[0], True) if term.op == "square" else Sum(kept, term)


class Side(NamedTuple):
    """What a kernel exchanges with torch ops, besides a parameter's own tensors."""

    scalars: int = 0
    """How many numbers it is given for each parameter."""
    vectors: tuple[Axes, ...] = ()
    """It is given values for each row, or each column, of these."""
    sums: tuple[Sum, ...] = ()
    """If it gives any, it writes nothing else."""


# The hyperparameter table has a row for each group: these two columns, and then the rule's.
GRAD_SCALE, GRAD_SIGN, FIRST_DECLARED = range(3)


@dataclass(frozen=True)
class Rule:
    """An update rule. The fields of a subclass are its flags, and a kernel is compiled for each."""

    hyperparameters: ClassVar[Sequence[Hyperparameter]]
    scratch: ClassVar[str | None] = None
    """The operand, "weight" or "grad", that is scratch which it shares with another kernel."""

    @property
    def side(self) -> Side:
        return Side()

    def for_ndim(self, ndim: int) -> "Rule":
        """Return the rule for a weight with this many dimensions."""
        return self

    @property
    def needs_rows(self) -> bool:
        """Whether kernels must walk the weight in row-major order, whatever its strides are."""
        return False

    @property
    def kernels(self) -> tuple["Rule", ...]:
        """The rules for which kernels are compiled, in the order in which they run."""
        return (self,)

    @classmethod
    def columns(cls) -> dict[str, int]:
        """Return each hyperparameter's column in the table, by its name."""
        return {each.name: i for i, each in enumerate(cls.hyperparameters, FIRST_DECLARED)}

    @classmethod
    def width(cls) -> int:
        return FIRST_DECLARED + len(cls.hyperparameters)


State = SimpleNamespace
Values = SimpleNamespace


@dataclass(frozen=True)
class ElementwiseRule(Rule):
    """A rule that updates each element from its own gradient and state alone."""

    state: ClassVar[Sequence[Slot]]
    counts_steps: ClassVar[bool] = True
    """False if other implementations keep no `step`, so that their checkpoints lack it."""
    scales_gradient: ClassVar[bool] = True
    """False if `g` comes from an earlier rule, which has applied clipping and `maximize`."""
    only_copies: ClassVar[bool] = False
    """If True, its slots round to nearest."""
    shows_overflow: ClassVar[bool] = True
    """Whether a non-finite gradient must make the weight so."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The slots that are in use with these flags."""
        return tuple(slot for slot in self.state if not slot.flag or getattr(self, slot.flag))

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        """Return the new weight, and the new value of each of `slots`.

        `g` is the gradient after clipping and `maximize`. `s` has the slots and `h` the
        hyperparameters, as attributes. `t` is the number of this step, from 1.
        """
        raise NotImplementedError

    def repair(self, s: State, h: Values, t: Expr) -> dict[str, Expr]:
        """Return new values for any slots that 4-bit rounding may have made unsafe."""
        return {}
