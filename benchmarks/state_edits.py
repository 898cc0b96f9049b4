"""Fine-tune distilgpt2 while logging the moments' norms, and reset some of their rows midway.

    python -m benchmarks.state_edits

The same code runs on torch's AdamW in fp32, and on surestep's with bf16 weights and 4-bit state.
"""

import torch
from torch import nn

import surestep
from benchmarks.loss_runs import TASKS
from examples.tiny_gpt import sample
from surestep.cli.contenders import state_bytes

TASK, MOMENTS, LOG_EVERY = TASKS["finetune"], ("exp_avg", "exp_avg_sq"), 10


def total_norm(optimizer: torch.optim.Optimizer, key: str) -> float:
    return torch.stack([state[key].norm() for state in optimizer.state.values()]).norm().item()


def reset_every_second_row(optimizer: torch.optim.Optimizer) -> None:
    for state in optimizer.state.values():
        if state["exp_avg"].dim() == 2:
            for key in MOMENTS:
                state[key][::2] = 0


def run(name: str, kind: type, dtype: torch.dtype, **options: object) -> None:
    """As in the loss benchmark, the passes are fp32, on the optimizer's weights widened."""
    model, (tokens, held_out) = TASK.model(), TASK.data()
    params = list(model.parameters())
    weights = [nn.Parameter(param.detach().to(dtype)) for param in params]
    optimizer = kind(weights, lr=5e-5, **options)
    batches, fixed = (torch.Generator().manual_seed(seed) for seed in (0, 1000))
    validation = [sample(held_out, TASK.rows, TASK.length, fixed) for _ in range(8)]

    @torch.no_grad()
    def log(when: str) -> None:
        loss = torch.stack(list(map(model, validation))).mean()
        m, v = (total_norm(optimizer, key) for key in MOMENTS)
        size = state_bytes(optimizer) / sum(weight.numel() for weight in weights)
        print(f"| {name} | {when} | {loss:.4f} | {m:.3f} | {v:.4f} | {size:.2f} |", flush=True)

    for step in range(1, TASK.steps + 1):
        loss = model(sample(tokens, TASK.rows, TASK.length, batches))
        for weight, grad in zip(weights, torch.autograd.grad(loss, params)):
            weight.grad = grad.to(dtype)
        optimizer.step()
        for param, weight in zip(params, weights):
            param.data.copy_(weight)
        if step % LOG_EVERY == 0:
            log(str(step))
        if step == TASK.steps // 2:
            reset_every_second_row(optimizer)
            log(f"{step}, after the reset")


def main() -> None:
    print("| Optimizer | Step | Validation loss | Norm of m | Norm of v | State bytes |")
    print("|---|---|---|---|---|---|")
    run("torch, fp32", torch.optim.AdamW, torch.float32, foreach=False)
    run("surestep 4-bit, bf16", surestep.AdamW, torch.bfloat16, state_bits=4)


if __name__ == "__main__":
    main()
