"""Cautious AdamW (Liang et al., arXiv 2411.16085): step only where the gradient agrees."""

from surestep import rules
from surestep.rules import Slot, maximum, mean, repair, sqrt


@rules.optimizer(Slot("exp_avg"), Slot("exp_avg_sq", signed=False))
def CautiousAdamW(w, g, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    beta1, beta2 = betas
    correction1, correction2 = 1 - beta1**t, sqrt(1 - beta2**t)
    m = repair(s.exp_avg, 3 * correction1 / correction2 * sqrt(s.exp_avg_sq))
    s.exp_avg = m = beta1 * m + (1 - beta1) * g
    s.exp_avg_sq = v = beta2 * s.exp_avg_sq + (1 - beta2) * g**2
    agrees = m * g > 0
    update = m / correction1 / (sqrt(v) / correction2 + eps)
    return (1 - lr * weight_decay) * w - lr * update * agrees / maximum(mean(agrees), 1e-3)


if __name__ == "__main__":
    rules.check(CautiousAdamW)
    print("CautiousAdamW passes.")
