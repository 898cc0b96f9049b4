"""Schedule-Free AdamW (Defazio et al., arXiv 2405.15682), with the options of schedulefree 1.4.

The weight holds y, where gradients are taken. It lies between z, which takes AdamW's steps, and x,
the average of z that is evaluated. x is not stored.
"""

from typing import Any

from surestep.rules.declarations import Slot
from surestep.rules.expressions import Expr, where
from surestep.rules.formula import formula
from surestep.rules.vocabulary import maximum, sqrt, square, with_l2


@formula(
    # The weight follows z - y, which is less than a 16-bit weight's last place at a small lr.
    Slot("z", start="weight", least_bits=32),
    Slot("exp_avg_sq", signed=False),
    Slot("k", shape="group"),
    Slot("weight_sum", shape="group", start=0.0),
    Slot("lr_max", shape="group", start=-1.0),
    Slot("scheduled_lr", shape="group", start=0.0),
)
def adamw_schedule_free(
    y: Expr,
    g: Expr,
    s: Any,
    t: Expr,
    lr: Any = 0.0025,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    warmup_steps: Any = 0,
    r: Any = 0.0,
    weight_lr_power: Any = 2.0,
) -> Expr:
    beta1, beta2 = betas
    s.k = k = s.k + 1
    s.scheduled_lr = lr = where(k < warmup_steps, k / warmup_steps, 1) * lr
    s.lr_max = maximum(lr, s.lr_max)
    weight = k**r * s.lr_max**weight_lr_power
    s.weight_sum = s.weight_sum + weight
    c = where(s.weight_sum > 0, weight / s.weight_sum, 0)

    s.exp_avg_sq = beta2 * s.exp_avg_sq + square(sqrt(1 - beta2) * g)
    correction = sqrt(1 - beta2**k)
    u = with_l2(correction * (g / (sqrt(s.exp_avg_sq) + eps * correction)), y, weight_decay)
    new: Expr = y + c * (s.z - y) + lr * (beta1 * (1 - c) - 1) * u
    s.z = s.z - lr * u
    return new


adamw_schedule_free.counts_steps = False
