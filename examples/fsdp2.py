"""Train a small GPT under FSDP2 with 8-bit state, and resume on any number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2.py /tmp/run
    torchrun --standalone --nproc-per-node 3 examples/fsdp2.py /tmp/run

It uses GPUs if there is one for each rank, and otherwise the CPU. It needs torch 2.6.
"""

import argparse
import os
from pathlib import Path

import torch
from tiny_gpt import CONTEXT, TinyGPT, python_source, sample
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import surestep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where checkpoints are read and written")
    parser.add_argument("--steps", type=int, default=20, help="steps to add to the run")
    parser.add_argument("--state-bits", type=int, choices=(32, 16, 8, 4), default=8)
    options = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)
    model, mesh = TinyGPT().to(device), init_device_mesh(device, (size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = surestep.AdamW(model.parameters(), lr=2e-3, state_bits=options.state_bits)

    saved = sorted(options.folder.glob("step-*/.metadata"))
    start = int(saved[-1].parent.name.removeprefix("step-")) if saved else 0
    if saved:
        weights, state = get_state_dict(model, optimizer)
        parts = {"model": weights, "optimizer": state}
        checkpoint.load(parts, checkpoint_id=saved[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=parts["model"], optim_state_dict=parts["optimizer"]
        )

    tokens, _ = python_source()
    for step in range(start + 1, start + options.steps + 1):
        generator = torch.Generator().manual_seed(step * size + rank)
        loss = model(sample(tokens, 8, CONTEXT + 1, generator).to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} on {size} ranks: loss {loss.item():.3f}")

    if options.steps > 0:
        weights, state = get_state_dict(model, optimizer)
        folder = options.folder / f"step-{start + options.steps:08}"
        checkpoint.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
