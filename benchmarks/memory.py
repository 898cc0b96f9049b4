"""Measure the peak memory of training a deep model, in bytes a parameter. It needs Linux.

    python -m benchmarks.memory

The batch is one row, so activations take next to nothing. Each setup runs in a process of its own.
"""

import argparse
import multiprocessing
import os

import torch
from torch import nn

import surestep
from benchmarks.resident import peak_bytes, resident_bytes
from surestep.cli.contenders import BASELINE, adamw

WIDTH = 1024
SETUPS = {
    "torch fused, fp32": (BASELINE, torch.float32, False),
    "surestep 16-bit, bf16": (adamw(16), torch.bfloat16, False),
    "surestep 4-bit, bf16": (adamw(4), torch.bfloat16, False),
    "surestep 4-bit, bf16, in backward": (adamw(4), torch.bfloat16, True),
}


def train(setup: str, layers: int) -> None:
    contender, dtype, in_backward = SETUPS[setup]
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(layers)))
    optimizer = contender.build(model.parameters())
    if in_backward:
        surestep.step_in_backward(optimizer)
    for _ in range(3):
        model(torch.ones(1, WIDTH, dtype=dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def measure(setup: str, layers: int) -> float:
    train(setup, 2)  # The libraries and kernels that this loads do not grow with the model.
    before = resident_bytes()
    return (peak_bytes(lambda: train(setup, layers)) - before) / (layers * WIDTH * (WIDTH + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=128, help="of 1M parameters each")
    parser.add_argument("--only", default="", help="run only the setups whose name contains this")
    parser.add_argument("--return-memory", action="store_true", help="stop glibc from hoarding")
    options = parser.parse_args()
    if options.return_memory:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for setup in SETUPS:
            if options.only in setup:
                print(f"{setup:36}{pool.apply(measure, (setup, options.layers)):6.2f}", flush=True)


if __name__ == "__main__":
    main()
