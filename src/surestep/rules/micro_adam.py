"""MicroAdam's hyperparameters. It is not elementwise, so each backend has a handwritten kernel."""

from dataclasses import dataclass

from surestep.rules.declarations import (
    BELOW_ONE,
    EPS,
    LR,
    WEIGHT_DECAY,
    Hyperparameter,
    Rule,
    betas,
)


@dataclass(frozen=True)
class MicroAdam(Rule):
    hyperparameters = (
        LR,
        *betas(),
        EPS,
        WEIGHT_DECAY,
        Hyperparameter("alpha", BELOW_ONE, noun="alpha"),
    )
