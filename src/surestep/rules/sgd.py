"""Stochastic gradient descent, with the options of torch.optim.SGD."""

from collections.abc import Sequence
from dataclasses import dataclass

from surestep.rules.declarations import (
    FINITE,
    LR,
    WEIGHT_DECAY,
    Code,
    ElementwiseRule,
    Hyperparameter,
    Slot,
    State,
    Values,
)
from surestep.rules.expressions import Expr, where
from surestep.rules.vocabulary import with_l2


@dataclass(frozen=True)
class SGD(ElementwiseRule):
    has_momentum: bool
    nesterov: bool

    hyperparameters = (
        LR,
        Hyperparameter("momentum"),
        Hyperparameter("dampening", FINITE),
        WEIGHT_DECAY,
    )
    state = (Slot("momentum_buffer", flag="has_momentum", at_8_bits=Code.FINE),)
    counts_steps = False

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        g = with_l2(g, w, h.weight_decay)
        if not self.has_momentum:
            return w - h.lr * g, []
        # The first step is not dampened, and nor is one whose momentum is a tensor that holds 0.
        share = where((t - 1) * h.momentum > 0, 1 - h.dampening, 1)
        b = h.momentum * s.momentum_buffer + share * g
        return w - h.lr * (g + h.momentum * b if self.nesterov else b), [b]
