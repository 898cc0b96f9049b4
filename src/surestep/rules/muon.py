"""Muon (Jordan et al., 2024), with the options of torch.optim.Muon.

A step has three parts: `Momentum` gives each matrix a direction, a Newton-Schulz iteration makes
that nearly orthogonal, and `Descent` applies it. The two rules run on the fused kernels, and the
iteration is in `step/matrices`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surestep.rules.adam import Adam
from surestep.rules.declarations import (
    EPS,
    LR,
    WEIGHT_DECAY,
    ElementwiseRule,
    Hyperparameter,
    Slot,
    State,
    Values,
    betas,
)
from surestep.rules.expressions import Expr

_HYPERPARAMETERS = (LR, WEIGHT_DECAY, Hyperparameter("momentum"))
_BUFFER = Slot("momentum_buffer", signed=True)

LR_FACTORS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    # Liu et al., arXiv 2502.16982: the update's root mean square is then about AdamW's, 0.2.
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
"""By `adjust_lr_fn`. A matrix has a row for each output."""


@dataclass(frozen=True)
class Momentum(ElementwiseRule):
    """Its weight is scratch, which receives the direction."""

    nesterov: bool

    hyperparameters = _HYPERPARAMETERS
    state = (_BUFFER,)
    counts_steps = False
    scratch = "weight"

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        b = h.momentum * s.momentum_buffer + (1 - h.momentum) * g
        return h.momentum * b + (1 - h.momentum) * g if self.nesterov else b, [b]


@dataclass(frozen=True)
class Descent(ElementwiseRule):
    """Its gradient is the orthogonalised direction, times the factor for its shape."""

    hyperparameters = _HYPERPARAMETERS
    state = ()
    scales_gradient = False
    scratch = "grad"

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        return (1 - h.lr * h.weight_decay) * w - h.lr * g, []


class Iteration(NamedTuple):
    """X is divided by its norm, and then `steps` times becomes aX + (bA + cAA)X, with A = XX'."""

    coefficients: tuple[float, ...]
    steps: int
    eps: float
    """The least norm by which X is divided."""


@dataclass(frozen=True)
class Muon(Momentum):
    """All that a group asks for. No kernel is compiled for it, only for its two rules."""

    iteration: Iteration
    adjust_lr_fn: str
    matrices: str | None
    split_rows: tuple[int, ...] | None

    @property
    def kernels(self) -> tuple[ElementwiseRule, ...]:
        return Momentum(self.nesterov), Descent()

    @property
    def row_dim(self) -> int:
        """The parameter's dimension that counts a matrix's rows."""
        return {"stacked": -2, "transposed": 1}.get(self.matrices or "", 0)

    def problem(self, shape: Sequence[int]) -> str | None:
        """Say why a parameter of this shape is no matrix or stack of them, if it is not."""
        has = f"has shape {tuple(shape)}"
        if len(shape) < 2:
            return (
                f"{has}, and Muon updates only matrices. Give it to AdamW, or use "
                "surestep.MuonAdamW(model), which does that"
            )
        if len(shape) > 2 and self.matrices not in ("flattened", "stacked"):
            return (
                f"{has}, so its group must say what its matrices are: matrices='flattened' for a "
                "convolution, or matrices='stacked' for experts"
            )
        if self.split_rows and sum(self.split_rows) != shape[self.row_dim]:
            return (
                f"{has}, with {shape[self.row_dim]} rows, but split_rows={self.split_rows} adds up "
                f"to {sum(self.split_rows)}. Put it in a group with its own split_rows"
            )
        return None


@dataclass(frozen=True)
class AdamBesideMuon(Adam):
    """Adam in an optimizer that has Muon too. The table's first columns are Muon's."""

    hyperparameters = (*_HYPERPARAMETERS, *betas(), EPS)
    state = (*Adam.state, _BUFFER._replace(flag="is_muon"))
    is_muon = False
