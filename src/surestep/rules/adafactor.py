"""Adafactor (Shazeer and Stern, arXiv 1804.04235), with the options of transformers' class."""

from typing import Any

from surestep.rules.declarations import Slot
from surestep.rules.expressions import Expr
from surestep.rules.formula import formula
from surestep.rules.vocabulary import column_mean, maximum, minimum, rms, row_mean, rsqrt, square


@formula(
    Slot("exp_avg"),
    Slot("exp_avg_sq", signed=False, least_bits=32),
    Slot("exp_avg_sq_row", signed=False, shape="row"),
    Slot("exp_avg_sq_col", signed=False, shape="column"),
    Slot("RMS", shape="tensor"),
)
def adafactor(
    w: Expr,
    g: Expr,
    s: Any,
    t: Expr,
    lr: Any = None,
    eps: Any = (1e-30, 1e-3),
    clip_threshold: Any = 1.0,
    decay_rate: Any = -0.8,
    beta1: Any = None,
    weight_decay: Any = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> Any:
    s.RMS = rms(w)
    if relative_step:
        lr = minimum(1e-6 * t if warmup_init else 1e-2, rsqrt(t))
    size: Expr = maximum(eps[1], s.RMS) * lr if scale_parameter else lr

    share = t**decay_rate
    if w.ndim < 2:
        s.exp_avg_sq = (1 - share) * s.exp_avg_sq + share * (square(g) + eps[0])
        u = g * rsqrt(s.exp_avg_sq)
    else:
        rows = (1 - share) * s.exp_avg_sq_row + share * (row_mean(square(g)) + eps[0])
        columns = (1 - share) * s.exp_avg_sq_col + share * (column_mean(square(g)) + eps[0])
        s.exp_avg_sq_row, s.exp_avg_sq_col = rows, columns
        u = g * (rsqrt(rows / column_mean(rows)) * rsqrt(columns))

    u = size / maximum(rms(u) / clip_threshold, 1) * u
    if beta1 is not None:
        s.exp_avg = u = beta1 * s.exp_avg + (1 - beta1) * u
    return w - weight_decay * size * w - u
