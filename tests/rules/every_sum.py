"""A rule with every kind of sum and of slot, and the same in plain torch."""

import torch

from surestep import rules
from surestep.rules import Slot


@rules.optimizer(
    Slot("momentum"),
    Slot("square", signed=False),
    Slot("rows", shape="row"),
    Slot("columns", shape="column"),
    Slot("size", shape="tensor"),
    Slot("energy", shape="optimizer", start=1.0),
)
def EverySum(w, g, s, t, lr=0.1):
    if w.ndim >= 2:
        s.rows = s.rows / 2 + rules.row_mean(g * w + s.momentum)
        s.columns = s.columns / 2 + rules.column_sum(abs(g)) / rules.column_sum(1)
        g2 = g + s.rows * s.columns + rules.row_sum(s.columns) / 99 + rules.column_mean(s.rows)
    else:
        g2 = g
    s.size = s.size + rules.tensor_sum(s.square) / 999 + rules.rms(g2)
    s.energy = s.energy + rules.total(g**2) / 9999
    s.momentum, s.square = s.momentum / 2 + g, s.square / 2 + g**2
    return w - lr * g2 / (1 + s.size) / s.energy * t


class PlainEverySum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "energy": 1.0})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        params = [param for param in group["params"] if param.grad is not None]
        group["energy"] += sum(float(p.grad.double().square().sum()) for p in params) / 9999
        for param in params:
            s, w, g = self.state[param], param.double(), param.grad.double()
            if not s:
                s.update(momentum=0 * g, square=0 * g, rows=0, columns=0, size=0, t=0)
            g2, s["t"] = g, s["t"] + 1
            if w.dim() >= 2:
                rows = s["rows"] = s["rows"] / 2 + (g * w + s["momentum"]).mean(-1, keepdim=True)
                columns = s["columns"] = s["columns"] / 2 + g.abs().mean(-2, keepdim=True)
                g2 = (
                    g
                    + rows * columns
                    + columns.sum(-1, keepdim=True) / 99
                    + rows.mean(-2, keepdim=True)
                )
            s["size"] = s["size"] + s["square"].sum() / 999 + g2.square().mean().sqrt()
            s["momentum"], s["square"] = s["momentum"] / 2 + g, s["square"] / 2 + g**2
            param.copy_(w - group["lr"] * g2 / (1 + s["size"]) / group["energy"] * s["t"])
