"""Adam (Kingma and Ba, arXiv 1412.6980), with the options of torch.optim.Adam."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from surestep.rules.declarations import (
    EPS,
    LR,
    WEIGHT_DECAY,
    ElementwiseRule,
    Slot,
    State,
    Values,
    betas,
)
from surestep.rules.expressions import Expr
from surestep.rules.vocabulary import clip, decayed, maximum, sqrt, square, with_l2

RATIO_LIMIT = 3.0
"""The largest bias-corrected |m| / sqrt(v) that 4-bit state may decode to.

Beside an outlier, m can round up and v down so far that a step would be 10 times too long.
"""


@dataclass(frozen=True)
class Adam(ElementwiseRule):
    amsgrad: bool
    decoupled_weight_decay: bool
    cautious_decay: bool = False

    hyperparameters = (LR, *betas(), EPS, WEIGHT_DECAY)
    state: ClassVar[Sequence[Slot]] = (
        Slot("exp_avg", signed=True),
        Slot("exp_avg_sq", signed=False),
        # With independent noise, the maximum would keep v's upward errors, and shorten the steps.
        Slot("max_exp_avg_sq", signed=False, flag="amsgrad", shares_noise=True),
    )

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        if not self.decoupled_weight_decay:
            g = with_l2(g, w, h.weight_decay)
        m = h.beta1 * s.exp_avg + (1 - h.beta1) * g
        # Scaled before it is squared, a large gradient does not overflow early.
        v = h.beta2 * s.exp_avg_sq + square(sqrt(1 - h.beta2) * g)
        moments = [m, v, maximum(s.max_exp_avg_sq, v)] if self.amsgrad else [m, v]
        correction1, correction2 = 1 - h.beta1**t, sqrt(1 - h.beta2**t)
        direction = m / (sqrt(moments[-1]) + h.eps * correction2)
        if self.decoupled_weight_decay:
            w = decayed(w, h.lr * h.weight_decay, direction, self.cautious_decay)
        return w - h.lr * correction2 / correction1 * direction, moments

    def repair(self, s: State, h: Values, t: Expr) -> dict[str, Expr]:
        limit = RATIO_LIMIT * (1 - h.beta1**t) / sqrt(1 - h.beta2**t)
        return {"exp_avg": clip(s.exp_avg, limit * sqrt(s.exp_avg_sq))}
