"""Measure how the steps of narrow state compare with those of fp32 state, on synthetic gradients.

python -m benchmarks.step_size
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import surestep

SHAPE = (64, 64)
"""A row is one block, so an outlier column puts one outlier in every block."""
GRADIENTS = {
    "normal": 1,
    "heavy tails": 1,
    "10x column": 10,
    "30x column": 30,
    "100x column": 100,
    "1000x column": 1000,
}


def gradients(kind: str, steps: int) -> Tensor:
    """Return gradients with mean zero, which leaves momentum smallest beside its rounding."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(steps, *SHAPE, generator=generator)
    if kind == "heavy tails":  # Student's t with 3 degrees of freedom.
        values /= torch.randn(3, steps, *SHAPE, generator=generator).square().mean(0).sqrt()
    values[..., 0] *= GRADIENTS[kind]
    return values


def steps_of(
    name: str, grads: Tensor, dtype: torch.dtype = torch.float32, **options: Any
) -> Tensor:
    """Return each step's change of a weight that starts at zero."""
    weight = torch.nn.Parameter(torch.zeros_like(grads[0], dtype=dtype))
    optimizer, path = getattr(surestep, name)([weight], **options), torch.zeros_like(grads)
    for index, grad in enumerate(grads):
        weight.grad = grad.to(dtype)
        optimizer.step()
        path[index] = weight.detach()
    return path.diff(dim=0, prepend=torch.zeros_like(path[:1]))


class Comparison(NamedTuple):
    mean: float
    """The part of a step that lies along the reference's, over the reference's."""
    size: float
    """The mean absolute step over the reference's. It includes the noise of rounding."""
    drift: float
    """The mean of the weights' final error, in standard errors. Chance gives up to about 3."""


def compare(steps: Tensor, reference: Tensor) -> Comparison:
    """Compare the second half of two runs, leaving out the outliers themselves."""
    # A block's elements share a scale, so only whole rows are independent.
    errors = (steps - reference).sum(0).mean(1)
    drift = errors.mean() / (errors.std() + 1e-30) * len(errors) ** 0.5
    ours, theirs = (each[len(each) // 2 :, :, 1:].double() for each in (steps, reference))
    mean, size = (
        (ours * theirs).sum() / theirs.square().sum(),
        ours.abs().sum() / theirs.abs().sum(),
    )
    return Comparison(mean.item(), size.item(), drift.item())


ROWS: list[tuple[str, dict[str, Any]]] = [
    ("Adam", {"betas": (0.9, 0.999)}),
    ("Adam", {"betas": (0.9, 0.95)}),
    ("Adam", {"betas": (0.99, 0.999)}),
    ("Adam", {"betas": (0.9, 0.999), "amsgrad": True}),
    ("Adam", {"betas": (0.9, 0.95), "amsgrad": True}),
    ("Lion", {"betas": (0.9, 0.99)}),
    ("SGD", {"momentum": 0.9}),
]


def main() -> None:
    data, worst = {kind: gradients(kind, 2000) for kind in GRADIENTS}, 0.0
    for bits in (16, 8, 4):
        print(
            f"\n| {bits} bits: mean step, size | {' | '.join(data)} |\n|---|" + "---|" * len(data)
        )
        for name, options in ROWS:
            found = [
                compare(*(steps_of(name, grads, state_bits=b, **options) for b in (bits, 32)))
                for grads in data.values()
            ]
            worst = max(worst, *(abs(each.drift) for each in found))
            cells = " | ".join(f"{each.mean:.2f}, {each.size:.2f}" for each in found)
            print(f"| {name} {', '.join(f'{k}={v}' for k, v in options.items())} | {cells} |")
    print(f"\nThe largest drift is {worst:.1f} standard errors.")


if __name__ == "__main__":
    main()
