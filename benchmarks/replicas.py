"""Muon's step with `replica_group` over that without, on distilgpt2's hidden matrices.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.replicas
"""

import statistics
import time

import torch
from torch import distributed

import surestep

SHAPES, ROUNDS = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 6, 7


def seconds(optimizer: torch.optim.Optimizer) -> float:
    distributed.barrier()
    start = time.perf_counter()
    optimizer.step()
    distributed.barrier()
    return time.perf_counter() - start


def main() -> None:
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    weights = [torch.randn(shape) for shape in SHAPES]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    pair = [surestep.Muon(weights, replica_group=g) for g in (distributed.group.WORLD, None)]
    ratios = [seconds(pair[0]) / seconds(pair[1]) for _ in range(1 + ROUNDS)][1:]
    if distributed.get_rank() == 0:
        print(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
