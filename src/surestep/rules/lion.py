"""Lion (Chen et al., arXiv 2302.06675)."""

from collections.abc import Sequence
from dataclasses import dataclass

from surestep.rules.declarations import (
    LR,
    UP_TO_ONE,
    WEIGHT_DECAY,
    ElementwiseRule,
    Slot,
    State,
    Values,
    betas,
)
from surestep.rules.expressions import Expr
from surestep.rules.vocabulary import decayed, sign


@dataclass(frozen=True)
class Lion(ElementwiseRule):
    cautious_decay: bool = False

    hyperparameters = (LR, *betas(UP_TO_ONE), WEIGHT_DECAY)
    state = (Slot("exp_avg", signed=True),)
    counts_steps = False

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        direction = sign(h.beta1 * s.exp_avg + (1 - h.beta1) * g)
        m = h.beta2 * s.exp_avg + (1 - h.beta2) * g
        return decayed(
            w, h.lr * h.weight_decay, direction, self.cautious_decay
        ) - h.lr * direction, [m]
