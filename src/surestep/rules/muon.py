"""Muon (Jordan et al., 2024), with the options of torch.optim.Muon.

A step has three parts: `Momentum` gives each matrix a direction, a Newton-Schulz iteration makes
that nearly orthogonal, and `Descent` applies it. The two rules run on the fused kernels, and the
iteration is in `step/matrices`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from surestep.rules.adam import Adam
from surestep.rules.declarations import (
    EPS,
    LR,
    WEIGHT_DECAY,
    Code,
    ElementwiseRule,
    Hyperparameter,
    Slot,
    State,
    Values,
    betas,
)
from surestep.rules.expressions import Expr, where
from surestep.rules.vocabulary import column_mean, decayed, row_mean, sqrt, square

_HYPERPARAMETERS = (LR, WEIGHT_DECAY, Hyperparameter("momentum"))
_BUFFER = Slot("momentum_buffer", at_8_bits=Code.FINE)
ROW_MOMENT = Slot("row_second_moment", signed=False, shape="row", flag="has_row_moment")

POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    (1.875, -1.25, 0.375),
)
"""Amsel et al., arXiv 2505.16932. Five are dion's. The last is their limit, and repeats."""
POLAR_MARGIN = 1.02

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
    state: ClassVar[Sequence[Slot]] = (_BUFFER,)
    counts_steps = False
    scratch = "weight"

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        b = h.momentum * s.momentum_buffer + (1 - h.momentum) * g
        return h.momentum * b + (1 - h.momentum) * g if self.nesterov else b, [b]


@dataclass(frozen=True)
class Descent(ElementwiseRule):
    """Its gradient is the orthogonalised direction, times the factor for its shape."""

    cautious_decay: bool = False

    hyperparameters = _HYPERPARAMETERS
    state = ()
    scales_gradient = False
    scratch = "grad"

    def update(self, w: Expr, g: Expr, s: State, h: Values, t: Expr) -> tuple[Expr, Sequence[Expr]]:
        return decayed(w, h.lr * h.weight_decay, g, self.cautious_decay) - h.lr * g, []


def normuon(o: Expr, v: Expr, beta: Expr) -> tuple[Expr, Expr]:
    """Return each row's factor, which leaves a matrix's norm as it is, and its new second moment.

    This is NorMuon (Li et al., arXiv 2510.05491), on a stack `o` of orthogonalised directions.
    """
    squares = row_mean(square(o))
    v = beta * v + (1 - beta) * squares
    factor = 1 / (sqrt(v) + 1e-8)
    before, after = column_mean(squares), column_mean(squares * square(factor))
    return factor * sqrt(where(after > 0, before / after, 0)), v


class Iteration(NamedTuple):
    """X is divided by its norm, and for each (a, b, c) becomes aX + (bA + cAA)X, with A = XX'."""

    coefficients: tuple[tuple[float, ...], ...]
    eps: float
    """The least norm by which X is divided."""
    margin: float = 0.0
    """If given, X is divided by this many times its norm, plus eps."""


@dataclass(frozen=True)
class Muon(Momentum):
    """All that a group asks for. No kernel is compiled for it, only for its two rules."""

    iteration: Iteration
    adjust_lr_fn: str
    matrices: str | None
    split_rows: tuple[int, ...] | None
    cautious_decay: bool = False
    normuon_beta: float | None = None

    state = (_BUFFER, ROW_MOMENT)

    @property
    def slots(self) -> tuple[Slot, ...]:
        shape = {"flattened": "first", "transposed": "column"}.get(self.matrices or "", "row")
        rows = ROW_MOMENT._replace(shape=shape)
        return (_BUFFER,) if self.normuon_beta is None else (_BUFFER, rows)

    @property
    def kernels(self) -> tuple[ElementwiseRule, ...]:
        return Momentum(self.nesterov), Descent(self.cautious_decay)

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
    state = (*Adam.state, _BUFFER._replace(flag="is_muon"), ROW_MOMENT)
    is_muon = has_row_moment = False
