"""Compare surestep with torch and every installed peer, print the tables and draw the plot.

    python -m benchmarks.compare

The losses are read from the results of `benchmarks.loss`.
"""

import argparse
import json
import multiprocessing
import os
import re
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
BATCHES = [(1, 64), (4, 128)]
DTYPES = {"float32": "fp32", "bfloat16": "bf16"}
COLUMNS = {
    "Time over torch fused: distilgpt2": ("distilgpt2", "over_torch_fused"),
    "Time over torch fused: LoRA": ("lora", "over_torch_fused"),
    "State bytes a parameter": ("distilgpt2", "state_bytes_per_parameter"),
}
Row = dict[str, Any]
Rows = dict[tuple[str, str, str], list[Row]]


def bench(*options: str) -> Rows:
    """Run `surestep bench`, and return the Adam family's rows by optimizer, dtype and workload."""
    command = [sys.executable, "-m", "surestep", "bench", "--json", "--device=cpu", *options]
    rows: Rows = {}
    for result in json.loads(subprocess.check_output(command))["results"]:
        for row in result["rows"]:
            if row["error"]:
                print(f"{row['optimizer']}, {result['dtype']}: {row['error']}")
            elif not re.search("lion|sgd", row["optimizer"], re.IGNORECASE):
                row["stream"] = result["stream_gb_per_s"]
                rows[row["optimizer"], result["dtype"], result["workload"]] = [row]
    return rows


def step_times() -> Rows:
    """Return three runs of surestep and torch, and one of the peers, most of which are slow."""
    runs = [bench("--no-peers", "--rounds=21") for _ in range(3)]
    ours = {key: [run[key][0] for run in runs] for key in runs[0]}
    peers = bench("--workload=distilgpt2", "--workload=lora", "--rounds=21")
    return ours | {key: rows for key, rows in peers.items() if key not in ours}


def median(rows: list[Row], field: str) -> float:
    return statistics.median(row[field] for row in rows) if rows else float("nan")


def cell(rows: list[Row], field: str) -> str:
    """Return the median, and the range if there is one."""
    values = sorted(f"{row[field]:8.2f}" for row in rows)
    if len(set(values)) <= 1:
        return values[0].strip() if values else "-"
    return f"{median(rows, field):.2f} ({values[0].strip()} to {values[-1].strip()})"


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
    setup = f"{name.removesuffix(' fused')}, {DTYPES[dtype]}"
    extras = []
    for task in loss.TASKS:
        runs = loss.curves(results, task)
        pairs = list(zip(runs.get(setup, []), runs[loss.reference_of(setup)]))
        extras.append(statistics.mean(a[-1] - b[-1] for a, b in pairs) if pairs else None)
    return extras


def training_steps(rows: int, length: int) -> dict[str, tuple[float, float]]:
    """Return the seconds of a whole fp32 training step of distilgpt2, and the optimizer's share."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    tokens = torch.randint(50257, (rows, length))
    contenders = [*OURS[torch.float32], *OTHERS]
    optimizers = {each.name: each.build(model.parameters(), lr=1e-5) for each in contenders}
    of_dtype: dict[str, list[float]] = {name: [] for name in optimizers}

    def step(name: str) -> None:
        model(tokens, labels=tokens).loss.backward()
        of_dtype[name].append(timing.seconds(optimizers[name].step, CPU))
        optimizers[name].zero_grad()

    for name in optimizers:
        step(name)
    whole = timing.interleave({name: lambda name=name: step(name) for name in of_dtype}, 5, CPU)
    return {
        n: (statistics.median(whole[n]), timing.ratio(of_dtype[n][1:], whole[n])) for n in of_dtype
    }


def draw(rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, dtype in zip(figure.subplots(2, 3, sharex="col", sharey="row"), DTYPES):
        of_dtype = {key[0]: each for key, each in rows.items() if key[1:] == (dtype, "distilgpt2")}
        names = sorted(of_dtype, key=lambda name: -median(of_dtype[name], "over_torch_fused"))
        colors = ["tab:blue" if name.startswith("surestep") else "silver" for name in names]
        axes[0].set_ylabel(f"{DTYPES[dtype]} weights")
        for axis, (title, (workload, field)) in zip(axes, COLUMNS.items()):
            values = [median(rows.get((name, dtype, workload), []), field) for name in names]
            axis.bar_label(axis.barh(names, values, color=colors), fmt="%.2f", padding=2)
            axis.margins(x=0.18)
            axis.set_title(title if dtype == "float32" else "", fontsize=10)
            if field == "over_torch_fused":
                axis.set_xscale("log")
    figure.savefig(path, dpi=90)


def table(headings: list[str], rows: list[list[str]]) -> None:
    lines = [headings, ["---"] * len(headings), *rows]
    print("".join(f"\n| {' | '.join(line)} |" for line in lines), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, default=Path("docs/comparison.png"))
    plot, rows = parser.parse_args().plot, step_times()
    draw(rows, plot)
    fields = ("step_ms", "over_torch_fused", "over_floor", "stream")
    table(
        ["Optimizer", "Weights", "Workload", *fields],
        [
            [*key, *(cell(each, field) for field in fields)]
            for key, each in rows.items()
            if key[0].startswith(("surestep", BASELINE.name))
        ],
    )

    contenders, lines = {each.name: each for each in (*OTHERS, *sum(OURS.values(), ()))}, []
    for name, dtype in sorted((k[:2] for k in rows if k[2] == "distilgpt2"), key=lambda k: k[1]):
        cells = [cell(rows.get((name, dtype, w), []), field) for w, field in COLUMNS.values()]
        if dtype == "float32" or contenders[name] not in PEERS:
            cells += [f"{x:.1f}" for x in first_steps(contenders[name], getattr(torch, dtype))]
        else:  # Building a peer's kernels takes minutes, so one dtype must do.
            cells += ["-", "-"]
        cells += ["-" if x is None else f"{x:+.3f}" for x in extra_losses(name, dtype)]
        lines.append([name, DTYPES[dtype], *cells])
    table(["Optimizer", "Weights", *COLUMNS, "Cold, s", "Warm, s", *loss.TASKS], lines)

    runs = [training_steps(*batch) for batch in BATCHES]
    table(
        ["Optimizer", *(f"{rows} x {length} tokens, s" for rows, length in BATCHES)],
        [[n, *(f"{run[n][0]:.2f} ({run[n][1]:.0%})" for run in runs)] for n in runs[0]],
    )


if __name__ == "__main__":
    main()
