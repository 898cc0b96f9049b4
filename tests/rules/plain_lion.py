"""Lion as a plain loop, from Algorithm 2 of Chen et al., arXiv 2302.06675."""

import torch


class PlainLion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                g = -param.grad if group.get("maximize") else param.grad
                m = self.state[param].setdefault("exp_avg", torch.zeros_like(param))
                c = torch.lerp(g, m, group["betas"][0])
                param -= group["lr"] * (c.sign() + group["weight_decay"] * param)
                m.copy_(torch.lerp(g, m, group["betas"][1]))
