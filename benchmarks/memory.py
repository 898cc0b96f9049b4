"""Measure the peak memory of training a deep model, in bytes a parameter. It needs Linux.

    python -m benchmarks.memory

The batch is one row, so activations take next to nothing. Each setup runs in a process of its own.
"""

import argparse
import multiprocessing
import os
from dataclasses import replace

import torch
from torch import nn

import surestep
from benchmarks import results
from benchmarks.resident import peak_bytes, resident_bytes
from surestep.cli.contenders import BASELINE, Contender, adamw

WIDTH = 1024
FP32, BF16 = torch.float32, torch.bfloat16
ALONE = "`step_parameter` in hooks"
USUAL, IN_BACKWARD = "Clipping and gradient accumulation", "`step_in_backward`"
SAVING = "The same, and `state_dict()`"


def _with(contender: Contender, label: str, **options: object) -> Contender:
    return replace(contender, name=contender.name + label, options=contender.options | options)


_NARROW = {bits: _with(adamw(bits), ", `grad_bits=8`", grad_bits=8) for bits in (8, 4)}
SETUPS = {
    f"{contender.name} | {str(dtype).removeprefix('torch.')} | {loop}": (contender, dtype, loop)
    for contender, dtype, loop in [
        (BASELINE, FP32, USUAL),
        (adamw(8), FP32, USUAL),
        (adamw(16), BF16, USUAL),
        (adamw(8), BF16, USUAL),
        (adamw(8), BF16, SAVING),
        (_NARROW[8], BF16, USUAL),
        (adamw(4), BF16, USUAL),
        (_NARROW[4], BF16, USUAL),
        (_NARROW[4], BF16, SAVING),
        (_with(_NARROW[4], ", compact", compact_checkpoints=True), BF16, SAVING),
        (adamw(4), BF16, IN_BACKWARD),
        (adamw(4), BF16, ALONE),
    ]
}


def train(setup: str, layers: int) -> None:
    contender, dtype, loop = SETUPS[setup]
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(layers)))
    optimizer = contender.build(model.parameters())
    is_usual = loop in (USUAL, SAVING)
    step = contender.stepper(optimizer, 1.0 if is_usual else None)

    def step_alone(param: nn.Parameter) -> None:
        optimizer.step_parameter(param)
        param.grad = None

    for param in model.parameters() if loop == ALONE else ():
        param.register_post_accumulate_grad_hook(step_alone)
    if loop == IN_BACKWARD:
        surestep.step_in_backward(optimizer)
    for _ in range(3):
        for _ in range(2 if is_usual else 1):
            model(torch.ones(1, WIDTH, dtype=dtype)).square().mean().backward()
        step()
        optimizer.zero_grad()
    if loop == SAVING:
        optimizer.state_dict()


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
    rows = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for setup in (setup for setup in SETUPS if options.only in setup):
            rows[setup] = round(pool.apply(measure, (setup, options.layers)), 2)
            print(f"{setup:88}{rows[setup]:6.2f}", flush=True)
    if not options.only and options.layers == parser.get_default("layers"):
        results.record("memory returned" if options.return_memory else "memory", rows)


if __name__ == "__main__":
    main()
