"""Muon as its paper and torch's docs give it, one matrix at a time, in fp64."""

import torch


def orthogonal(u, coefficients, steps, eps):
    a, b, c = coefficients
    x = u / u.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def factor(name, rows, columns):
    if name == "match_rms_adamw":
        return 0.2 * max(rows, columns) ** 0.5
    return (rows / columns if name == "spectral_unclamped" else max(1, rows / columns)) ** 0.5


class PlainMuon(torch.optim.Optimizer):
    def __init__(self, params, **options):
        defaults = {"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True}
        defaults |= {"ns_coefficients": (3.4445, -4.775, 2.0315), "eps": 1e-7, "ns_steps": 5}
        defaults |= {"adjust_lr_fn": None, "matrices": None, "split_rows": None}
        super().__init__(params, defaults | options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in [param for param in group["params"] if param.grad is not None]:
                mu, grad = group["momentum"], param.grad.double()
                buffer = self.state[param].setdefault("momentum_buffer", torch.zeros_like(grad))
                buffer.copy_(mu * buffer + (1 - mu) * grad)
                u = (
                    (1 - mu) * grad + mu * buffer if group["nesterov"] else buffer + 0
                ).contiguous()
                for matrix in self.matrices(u, group) if u.numel() else ():
                    how = group["ns_coefficients"], group["ns_steps"], group["eps"]
                    scale = factor(group["adjust_lr_fn"], *matrix.shape)
                    matrix.copy_(scale * orthogonal(matrix, *how))
                param.copy_(
                    (1 - group["lr"] * group["weight_decay"]) * param.double() - group["lr"] * u
                )

    @staticmethod
    def matrices(u, group):
        stack = {"stacked": lambda: u.view(-1, *u.shape[-2:]), "transposed": lambda: [u.T]}
        whole = stack.get(group["matrices"], lambda: [u.view(len(u), -1)])()
        return [part for each in whole for part in each.split(group["split_rows"] or len(each))]
