"""Compare surestep with torch and every installed peer, print the tables and draw the plot.

    python -m benchmarks.compare

The losses are read from the results of `benchmarks.loss`.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import loss
from surestep.cli import timing
from surestep.cli.contenders import BASELINE, OURS, PEERS, TORCH_DEFAULT, Contender
from surestep.cli.workloads import WORKLOADS

CPU = torch.device("cpu")
OTHERS = [BASELINE, TORCH_DEFAULT, *(peer for peer in PEERS if peer.is_installed)]
BATCHES = [(1, 64), (8, 128)]
Row = dict[str, Any]


def step_times() -> dict[tuple[str, str], Row]:
    """Return a row for each optimizer and dtype, from `surestep bench`."""
    command = "-m surestep bench --json --device=cpu --workload=distilgpt2 --workload=lora"
    rows: dict[tuple[str, str], Row] = {}
    for result in json.loads(subprocess.check_output([sys.executable, *command.split()]))[
        "results"
    ]:
        for found in result["rows"]:
            if found["error"]:
                print(f"{found['optimizer']}, {result['dtype']}: {found['error']}")
                continue
            row = rows.setdefault((found["optimizer"], result["dtype"]), {})
            row[result["workload"]] = found["over_torch_fused"]
            row.setdefault("bytes", found["state_bytes_per_parameter"])
    return rows


def first_step(contender: Contender, dtype: torch.dtype, cache: str) -> float:
    """Time importing the optimizer, building it and its first step. Call it in a new process."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCH_EXTENSIONS_DIR=cache)
    params = WORKLOADS["distilgpt2"].parameters(dtype, CPU)
    torch.optim.SGD(params)  # Any optimizer's constructor imports Dynamo.
    return timing.seconds(lambda: contender.build(params).step(), CPU)


def first_steps(contender: Contender, dtype: torch.dtype) -> list[float]:
    """Return the time with empty caches, and with those that this leaves."""
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                times.append(pool.submit(first_step, contender, dtype, cache).result())
    return times


def extra_losses(name: str, dtype: str) -> list[float | None]:
    results = json.loads(Path("benchmarks/loss.json").read_text())
    short = {"float32": "fp32", "bfloat16": "bf16"}[dtype]
    setup = f"{name.removesuffix(' fused')}, {short}"
    extras = []
    for task in loss.TASKS:
        runs = loss.curves(results, task)
        pairs = list(zip(runs.get(setup, []), runs[loss.REFERENCE]))
        extras.append(statistics.mean(a[-1] - b[-1] for a, b in pairs) if pairs else None)
    return extras


def training_steps(rows: int, length: int) -> dict[str, tuple[float, float]]:
    """Return the seconds of a whole fp32 training step of distilgpt2, and the optimizer's share."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    tokens = torch.randint(50257, (rows, length))
    contenders = [*OURS[torch.float32], *OTHERS]
    optimizers = {each.name: each.build(model.parameters(), lr=1e-5) for each in contenders}
    own: dict[str, list[float]] = {name: [] for name in optimizers}

    def step(name: str) -> None:
        model(tokens, labels=tokens).loss.backward()
        own[name].append(timing.seconds(optimizers[name].step, CPU))
        optimizers[name].zero_grad()

    for name in optimizers:
        step(name)
    whole = timing.interleave({name: lambda name=name: step(name) for name in own}, 7, CPU)
    return {n: (statistics.median(whole[n]), timing.ratio(own[n][1:], whole[n])) for n in own}


def draw(rows: dict[tuple[str, str], Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = {
        "distilgpt2": "step time over torch fused:\ndistilgpt2's shapes",
        "lora": "step time over torch fused:\n448 small tensors",
        "bytes": "state bytes\na parameter",
    }
    for axes, dtype in zip(figure.subplots(2, 3, sharex="col", sharey="row"), OURS):
        own = {name: row for (name, kind), row in rows.items() if f"torch.{kind}" == str(dtype)}
        names = sorted(own, key=lambda name: -own[name]["distilgpt2"])
        colors = ["tab:blue" if name.startswith("surestep") else "silver" for name in names]
        axes[0].set_ylabel(f"{str(dtype).removeprefix('torch.')} weights")
        for axis, (key, title) in zip(axes, panels.items()):
            values = [own[name].get(key, float("nan")) for name in names]
            axis.bar_label(axis.barh(names, values, color=colors), fmt="%.2f", padding=2)
            axis.margins(x=0.18)
            axis.set_title(title if dtype == torch.float32 else "", fontsize=10)
            if key != "bytes":
                axis.set_xscale("log")
    figure.savefig(path, dpi=90)


def table(headings: list[str], rows: list[list[str]]) -> None:
    lines = [headings, ["---"] * len(headings), *rows]
    print("".join(f"\n| {' | '.join(line)} |" for line in lines), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, default=Path("docs/comparison.png"))
    plot, rows, lines = parser.parse_args().plot, step_times(), []
    draw(rows, plot)
    contenders = {each.name: each for each in (*OTHERS, *sum(OURS.values(), ()))}
    for (name, dtype), row in rows.items():
        cells = [
            f"{row[key]:.2f}" if key in row else "-" for key in ("distilgpt2", "lora", "bytes")
        ]
        cells += [f"{x:.1f}" for x in first_steps(contenders[name], getattr(torch, dtype))]
        cells += ["-" if x is None else f"{x:+.3f}" for x in extra_losses(name, dtype)]
        lines.append([name, dtype, *cells])
    headings = ["distilgpt2", "LoRA", "State bytes", "Cold, s", "Warm, s", *loss.TASKS]
    table(["Optimizer", "Weights", *headings], lines)

    runs = [training_steps(*batch) for batch in BATCHES]
    table(
        ["Optimizer", *(f"{rows} x {length} tokens, s" for rows, length in BATCHES)],
        [[n, *(f"{run[n][0]:.2f} ({run[n][1]:.0%})" for run in runs)] for n in runs[0]],
    )


if __name__ == "__main__":
    main()
