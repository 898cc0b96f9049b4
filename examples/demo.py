"""Train a small GPT with surestep and with torch's AdamW, on the same batches, and compare."""

import argparse
import copy
import statistics

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from tiny_gpt import CONTEXT, TinyGPT, python_source, sample

import surestep
from surestep.cli.contenders import state_bytes
from surestep.cli.timing import seconds

OPTIMIZERS = {
    "torch.optim.AdamW": (torch.optim.AdamW, {}),
    "torch.optim.AdamW(fused=True)": (torch.optim.AdamW, {"fused": True}),
    "surestep.AdamW": (surestep.AdamW, {}),
    "surestep.AdamW(state_bits=16)": (surestep.AdamW, {"state_bits": 16}),
    "surestep.AdamW(state_bits=8)": (surestep.AdamW, {"state_bits": 8}),
    "surestep.AdamW(state_bits=4)": (surestep.AdamW, {"state_bits": 4}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = max(parser.parse_args().steps, 1)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    train, validation = python_source()
    start = TinyGPT(width=192, layers=3).to(device)
    runs = {}
    for name, (make, options) in OPTIMIZERS.items():
        if options.get("fused") and device.type == "cpu" and torch.__version__ < "2.4":
            continue  # That torch has no fused step for the CPU.
        model = copy.deepcopy(start)
        runs[name] = model, make(model.parameters(), lr=1e-3, **options), []

    count = sum(param.numel() for param in start.parameters())
    title = f"a GPT of {count / 1e6:.1f}M parameters on Python's standard library"
    for _ in track(range(steps), f"Training {title}"):
        batch = sample(train, 8, CONTEXT + 1, generator).to(device)
        for model, optimizer, times in runs.values():
            optimizer.zero_grad()
            model(batch).backward()
            times.append(seconds(optimizer.step, device))

    headings = ("validation loss", "step time, ms", "state memory, MB")
    table = Table("optimizer", *(Column(h, justify="right") for h in headings), box=box.SIMPLE)
    table.columns[0].no_wrap = True
    held_out = sample(validation, 64, CONTEXT + 1, generator).to(device)
    for name, (model, optimizer, times) in runs.items():
        with torch.no_grad():
            loss = model(held_out).item()
        step_ms, megabytes = statistics.median(times) * 1e3, state_bytes(optimizer) / 1e6
        table.add_row(name, f"{loss:.4f}", f"{step_ms:.2f}", f"{megabytes:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
