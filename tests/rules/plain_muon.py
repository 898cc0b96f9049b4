"""Muon as its paper and torch's docs give it, one matrix at a time, in fp64."""

import torch

POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    *[(15 / 8, -10 / 8, 3 / 8)] * 9,
]


def orthogonal(u, coefficients, steps, eps):
    x = u / u.norm().clamp(min=eps)
    if coefficients == "polar_express":
        x, coefficients = u / (1.02 * u.norm() + eps), POLAR_EXPRESS[:steps]
    for a, b, c in coefficients if hasattr(coefficients[0], "__len__") else [coefficients] * steps:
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
        defaults |= {"normuon_beta": None, "cautious_decay": False}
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
                for index, matrix in enumerate(self.matrices(u, group) if u.numel() else ()):
                    how = group["ns_coefficients"], group["ns_steps"], group["eps"]
                    scale = factor(group["adjust_lr_fn"], *matrix.shape)
                    o = orthogonal(matrix, *how)
                    if (beta := group["normuon_beta"]) is not None:
                        v = self.state[param].get(index, 0)
                        v = self.state[param][index] = beta * v + (1 - beta) * o.square().mean(1)
                        normed = o / (v.sqrt()[:, None] + 1e-8)
                        o = normed * o.norm() / normed.norm()
                    matrix.copy_(scale * o)
                w = param.double()
                mask = u * w >= 0 if group["cautious_decay"] else 1
                param.copy_(w - group["lr"] * (u + group["weight_decay"] * w * mask))

    @staticmethod
    def matrices(u, group):
        stack = {"stacked": lambda: u.view(-1, *u.shape[-2:]), "transposed": lambda: [u.T]}
        whole = stack.get(group["matrices"], lambda: [u.view(len(u), -1)])()
        return [part for each in whole for part in each.split(group["split_rows"] or len(each))]
