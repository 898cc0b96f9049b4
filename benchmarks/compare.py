"""Time surestep, torch and every installed peer, and record that. Close other programs first.

python -m benchmarks.compare [SECTION ...]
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
from typing import Any

import torch

from benchmarks import results
from benchmarks.results import Section
from surestep.cli import timing
from surestep.cli.contenders import BASELINE, OURS, PEERS, TORCH_DEFAULT, Contender
from surestep.cli.workloads import WORKLOADS

CPU = torch.device("cpu")
ADAMS = [*OURS[torch.float32], BASELINE, TORCH_DEFAULT, *(p for p in PEERS if p.is_installed)]
BATCHES = [(1, 64), (4, 128)]
FIELDS = ("over_torch_fused", "over_reference", "over_floor", "state_bytes_per_parameter")


def bench(runs: int, workloads: list[str], *options: str) -> Section:
    """Run `surestep bench`. Return each field's values, by workload, dtype and optimizer."""
    command = [sys.executable, "-m", "surestep", "bench", "--json", "--device=cpu", *options]
    command += [f"--workload={name}" for name in workloads]
    rows: dict[str, Any] = {}
    for _ in range(runs):
        output = subprocess.check_output(command)
        for result in json.loads(output)["results"]:
            for row in result["rows"]:
                key = f"{result['workload']} | {result['dtype']} | {row['optimizer']}"
                if row["error"]:
                    print(f"{key}: {row['error']}")
                for field in filter(row.get, FIELDS):
                    rows.setdefault(key, {}).setdefault(field, []).append(round(row[field], 3))
    return rows


def steps() -> Section:
    names = [
        name
        for name, each in WORKLOADS.items()
        if name != "1b" and not (each.for_muon or each.replaces)
    ]
    return bench(3, names, "--no-peers")


def peers() -> Section:
    return bench(1, ["distilgpt2", "lora"], "--rounds=15")


def muon() -> Section:
    """On a CPU without bf16 instructions, torch's Muon makes this take hours."""
    return bench(1, ["muon-large"], "--rounds=9")


def replacements() -> Section:
    return bench(1, [name for name, each in WORKLOADS.items() if each.replaces], "--rounds=9")


def _first_step(contender: Contender, cache: str) -> float:
    """Time importing the optimizer, building it and its first step. Call it in a new process."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCH_EXTENSIONS_DIR=cache)
    params = WORKLOADS["distilgpt2"].parameters(torch.float32, CPU)
    torch.optim.SGD(params)  # Any optimizer's constructor imports Dynamo.
    return round(timing.seconds(lambda: contender.build(params).step(), CPU), 1)


def first_steps() -> Section:
    """The seconds with empty compile caches, and then with those that this leaves."""
    times: Section = {contender.name: [] for contender in ADAMS}
    for contender in ADAMS:
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(2):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    times[contender.name] += [pool.submit(_first_step, contender, cache).result()]
    return times


def _training_steps(rows: int, length: int) -> dict[str, tuple[float, float]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    tokens = torch.randint(50257, (rows, length))
    optimizers = {each.name: each.build(model.parameters(), lr=1e-5) for each in ADAMS}
    own: dict[str, list[float]] = {name: [] for name in optimizers}

    def step(name: str) -> None:
        model(tokens, labels=tokens).loss.backward()
        own[name].append(timing.seconds(optimizers[name].step, CPU))
        optimizers[name].zero_grad()

    for name in optimizers:
        step(name)
    whole = timing.interleave({name: lambda name=name: step(name) for name in own}, 5, CPU)
    return {
        name: (round(statistics.median(times), 2), round(timing.ratio(own[name][1:], times), 2))
        for name, times in whole.items()
    }


def training() -> Section:
    """The seconds of a whole fp32 training step of distilgpt2, and the optimizer's share."""
    runs = [_training_steps(*batch) for batch in BATCHES]
    return {name: [run[name] for run in runs] for name in runs[0]}


SECTIONS = {
    each.__name__: each for each in (steps, peers, muon, replacements, first_steps, training)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"default: {' '.join(SECTIONS)}")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(names) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()!r}")
    for name in names:
        results.record(name, SECTIONS[name]())
        print(f"Recorded {name}.", flush=True)


if __name__ == "__main__":
    main()
