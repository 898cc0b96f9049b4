"""An optimizer that exists only here, to show that a new rule needs no edit to the source.

It has three slots and nine hyperparameters. Its clipping would hide an infinite gradient, and its
offset would fill a block's padding, if the tracer did not guard against both.
"""

from dataclasses import dataclass

import torch

from surestep.core.elementwise import ElementwiseOptimizer
from surestep.rules.declarations import (
    EPS,
    FINITE,
    LR,
    WEIGHT_DECAY,
    ElementwiseRule,
    Hyperparameter,
    Slot,
    betas,
)
from surestep.rules.vocabulary import clip, sqrt, square

DEFAULTS = {
    "lr": 1e-3,
    "betas": (0.5, 0.99, 0.9),
    "eps": 1e-8,
    "weight_decay": 0.0,
    "alpha": 0.5,
    "cap": 8.0,
    "offset": 0.0,
    "maximize": False,
}


@dataclass(frozen=True)
class TwoSpeedRule(ElementwiseRule):
    hyperparameters = (
        LR,
        *betas(count=3),
        EPS,
        WEIGHT_DECAY,
        Hyperparameter("alpha"),
        Hyperparameter("cap"),
        Hyperparameter("offset", FINITE),
    )
    state = (Slot("fast", signed=True), Slot("power", signed=False), Slot("slow", signed=True))

    def update(self, w, g, s, h, t):
        g = clip(g, h.cap) - h.offset
        fast = h.beta1 * s.fast + (1 - h.beta1) * g
        power = h.beta2 * s.power + (1 - h.beta2) * square(g)
        slow = h.beta3 * s.slow + (1 - h.beta3) * g
        direction = (fast + h.alpha * slow) / (sqrt(power / (1 - h.beta2**t)) + h.eps)
        return w - h.lr * (direction + h.weight_decay * w), [fast, power, slow]


class TwoSpeed(ElementwiseOptimizer):
    _rule_type = TwoSpeedRule

    def __init__(self, params, **given):
        defaults = {key: given.pop(key, value) for key, value in DEFAULTS.items()}
        super().__init__(params, defaults, **given)


class PlainTwoSpeed(torch.optim.Optimizer):
    """The same as a plain loop, with no part of surestep."""

    def __init__(self, params, **hyperparameters):
        super().__init__(params, DEFAULTS | hyperparameters)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                if not state:
                    state["step"] = torch.tensor(0.0)
                    state.update({k: torch.zeros_like(param) for k in ("fast", "power", "slow")})
                state["step"] += 1
                g = -param.grad if group["maximize"] else param.grad
                g = g.clamp(-group["cap"], group["cap"]) - group["offset"]
                for key, beta, x in zip(("fast", "power", "slow"), group["betas"], (g, g * g, g)):
                    state[key].mul_(beta).add_(x, alpha=1 - beta)
                correction = 1 - group["betas"][1] ** state["step"].item()
                denominator = (state["power"] / correction).sqrt() + group["eps"]
                momentum = state["fast"] + group["alpha"] * state["slow"]
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.addcdiv_(momentum, denominator, value=-group["lr"])
