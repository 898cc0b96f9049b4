"""An exponential moving average. Its weight is the average, and its gradient the model's weight."""

from collections.abc import Sequence
from dataclasses import dataclass

from surestep.rules.declarations import UP_TO_ONE, ElementwiseRule, Hyperparameter, State, Values
from surestep.rules.expressions import Expr


@dataclass(frozen=True)
class Average(ElementwiseRule):
    hyperparameters = (Hyperparameter("decay", UP_TO_ONE),)
    state = ()
    scales_gradient = False

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        return w + (1 - h.decay) * (g - w), []
