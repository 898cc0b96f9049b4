"""How far Muon's update with narrow momentum is from that with fp32 momentum.

    python -m benchmarks.momentum

Every format gets the same gradients, and the last update is compared. The real gradients are those
of distilgpt2's fourth block on the fine-tuning task, at the pretrained weights.
"""

import torch
from torch import Tensor

import surestep
from benchmarks.loss_runs import TASKS
from examples.tiny_gpt import sample

STEPS, WIDTHS = 60, (16, 8, 4)


class Runs:
    """One optimizer for each format, on one shape."""

    def __init__(self, shape: torch.Size) -> None:
        self._weights = [torch.zeros(shape) for _ in (32, *WIDTHS)]
        pairs = zip(self._weights, (32, *WIDTHS))
        self._optimizer = surestep.Muon([{"params": [w], "state_bits": n} for w, n in pairs])

    def step(self, grad: Tensor, is_last: bool) -> None:
        for group, weight in zip(self._optimizer.param_groups, self._weights):
            weight.zero_().grad, group["ns_steps"] = grad, 5 * is_last
        self._optimizer.step()

    def errors(self) -> str:
        exact, *others = self._weights
        return " | ".join(f"{(each - exact).norm() / exact.norm():.1%}" for each in others)


def main() -> None:
    torch.manual_seed(0)
    task, batches = TASKS["finetune"], torch.Generator().manual_seed(0)
    model, (tokens, _) = task.model(), task.data()
    real = {n: p for n, p in model.model.transformer.h[3].named_parameters() if p.dim() == 2}
    noise = torch.empty(96, 384)
    runs = {name: Runs(x.shape) for name, x in {"Gaussian": noise, **real}.items()}
    for step in range(1, STEPS + 1):
        loss = model(sample(tokens, task.rows, task.length, batches))
        grads = noise.normal_(), *torch.autograd.grad(loss, list(real.values()))
        for run, grad in zip(runs.values(), grads):
            run.step(grad, step == STEPS)
    print("Gradients |", " | ".join(f"{bits} bits" for bits in WIDTHS))
    for name, run in runs.items():
        print(name, "|", run.errors())


if __name__ == "__main__":
    main()
