"""What a rule declares: its hyperparameters, its state and its flags."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar, NamedTuple

from surestep.rules.expressions import Expr


class Range(NamedTuple):
    """The values that a hyperparameter may take, both ends included."""

    lowest: float
    highest: float
    text: str


_LARGEST = sys.float_info.max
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


class Slot(NamedTuple):
    """A state tensor with one number for each element of the weight. It starts at zero."""

    key: str
    signed: bool
    """If False, the rule must never make it negative, and codes spend no bit on the sign."""
    flag: str | None = None
    """The rule's flag that switches this slot on, if it is optional."""
    shares_noise: bool = False
    """Whether it rounds on the noise of the slot before it, and not on noise of its own."""


# The hyperparameter table has a row for each group: these two columns, and then the rule's.
GRAD_SCALE, GRAD_SIGN, FIRST_DECLARED = range(3)


@dataclass(frozen=True)
class Rule:
    """An update rule. The fields of a subclass are its flags, and a kernel is compiled for each."""

    hyperparameters: ClassVar[Sequence[Hyperparameter]]
    scratch: ClassVar[str | None] = None
    """The operand, "weight" or "grad", that is scratch which it shares with another kernel."""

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
    """If True, its slots round to nearest, and a non-finite gradient leaves the weight alone."""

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
