"""Prodigy (Mishchenko and Defazio, arXiv 2306.06101), with the options of prodigyopt 1.1."""

import math
from typing import Any

from surestep.rules.adam import RATIO_LIMIT
from surestep.rules.declarations import Slot
from surestep.rules.expressions import Expr, where
from surestep.rules.formula import formula
from surestep.rules.tracing import sampled
from surestep.rules.vocabulary import maximum, minimum, repair, sqrt, square, total, with_l2


@formula(
    Slot("exp_avg"),
    Slot("exp_avg_sq", signed=False),
    Slot("s", least_bits=16, every="slice_p"),
    Slot("p0", start="weight", every="slice_p"),
    *(Slot(key, shape="optimizer", start="d0") for key in ("d", "d_max", "d_hat")),
    *(Slot(key, shape="optimizer", start=0.0) for key in ("d_numerator", "d_denom")),
    Slot("k", shape="optimizer"),
)
def prodigy(
    w: Expr,
    g: Expr,
    s: Any,
    t: Expr,
    lr: Any = 1.0,
    betas: Any = (0.9, 0.999),
    beta3: Any = None,
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: Any = 1e-6,
    d_coef: Any = 1.0,
    growth_rate: Any = math.inf,
    slice_p: int = 1,
    has_momentum: bool = True,
) -> Any:
    d, beta3 = s.d, sqrt(betas[1]) if beta3 is None else beta3
    correction = sqrt(1 - betas[1] ** (s.k + 1)) / (1 - betas[0] ** (s.k + 1))
    dlr: Expr = d * lr * (correction if use_bias_correction else 1)
    g = g if decouple else with_l2(g, w, weight_decay)

    # A group with an lr of 0 is left as it is, and has no say in d.
    beta1, beta2, kept = (where(lr > 0, beta, 1) for beta in (*betas, beta3))
    if has_momentum:
        m = repair(s.exp_avg, RATIO_LIMIT / correction * sqrt(s.exp_avg_sq))
        s.exp_avg = beta1 * m + (1 - beta1) * d * g
    s.exp_avg_sq = beta2 * s.exp_avg_sq + square(sqrt(1 - beta2) * d * g)
    s.s = kept * s.s + d / d0 * ((lr > 0) * d if safeguard_warmup else dlr) * g

    numerator = beta3 * s.d_numerator + total(sampled(d / d0 * dlr * g * (s.p0 - w), slice_p))
    denominator = total(sampled((lr > 0) * abs(s.s), slice_p))
    d_hat = d_coef * numerator / denominator
    d_max = maximum(s.d_max, d_hat)
    grown = minimum(d_max, where(d == d0, maximum(d, d_hat), d) * growth_rate)

    # Until some gradient is not zero, a step does not count.
    counts = denominator != 0
    new = {"d": grown, "d_max": d_max, "d_hat": d_hat, "d_numerator": numerator, "k": s.k + 1}
    for key, value in (new | {"d_denom": denominator}).items():
        setattr(s, key, where(counts, value, getattr(s, key)))
    dlr = counts * dlr
    w = w - weight_decay * dlr * w if decouple else w
    return w - dlr * ((s.exp_avg if has_momentum else s.d * g) / (sqrt(s.exp_avg_sq) + s.d * eps))
