"""AdEMAMix (Pagliardini et al., arXiv 2409.03137): Adam with a second, much slower momentum."""

from surestep import rules
from surestep.rules import Slot, log, minimum, repair, sqrt, where


@rules.optimizer(
    Slot("exp_avg_fast"),
    Slot("exp_avg_slow", least_bits=16),  # It would keep 8 bits' noise for thousands of steps.
    Slot("exp_avg_sq", signed=False),
)
def AdEMAMix(
    w, g, s, t, lr=1e-3, betas=(0.9, 0.999, 0.9999), alpha=2.0, slow_warmup=None,
    alpha_warmup=None, eps=1e-8, weight_decay=0.0,
):  # fmt: skip
    beta1, beta2, beta3 = betas
    if alpha_warmup is not None:
        alpha = alpha * minimum(t / alpha_warmup, 1)
    if slow_warmup is not None:  # The half-life grows linearly.
        share = t / slow_warmup
        beta3 = where(
            share < 1, rules.exp(1 / ((1 - share) / log(beta1) + share / log(beta3))), beta3
        )
    correction1, correction2 = 1 - beta1**t, sqrt(1 - beta2**t)

    fast = repair(s.exp_avg_fast, 3 * correction1 / correction2 * sqrt(s.exp_avg_sq))
    s.exp_avg_fast = beta1 * fast + (1 - beta1) * g
    s.exp_avg_slow = beta3 * s.exp_avg_slow + (1 - beta3) * g
    s.exp_avg_sq = beta2 * s.exp_avg_sq + (1 - beta2) * g**2
    momentum = s.exp_avg_fast / correction1 + alpha * s.exp_avg_slow
    return w - lr * (momentum / (sqrt(s.exp_avg_sq) / correction2 + eps) + weight_decay * w)


if __name__ == "__main__":
    rules.check(AdEMAMix)
    print("AdEMAMix passes.")
