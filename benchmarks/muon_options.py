"""Muon's options on the from-scratch task: a sweep of the lr on one seed, and the best on three.

    python -m benchmarks.muon_options

Runs are kept in the results file of `benchmarks.loss`, and `benchmarks.tables` prints them.
"""

import argparse
import json
from pathlib import Path

from benchmarks.loss import Results, key, write
from benchmarks.loss_runs import MUON_OPTIONS, TASKS, train

LRS, SEEDS = (3e-3, 6e-3, 1e-2), 3


def final_loss(results: Results, setup: str, lr: float, seed: int) -> float:
    return results[key("scratch", setup, lr, seed)]["losses"][-1]


def best_lr(results: Results, setup: str) -> float:
    return min(LRS, key=lambda lr: final_loss(results, setup, lr, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path("benchmarks/loss.json"))
    results = json.loads((path := parser.parse_args().results).read_text())
    for setup in MUON_OPTIONS:
        for seed in range(SEEDS):
            for lr in [best_lr(results, setup)] if seed else LRS:
                if (run := key("scratch", setup, lr, seed)) not in results:
                    results[run] = train(TASKS["scratch"], setup, lr, seed)
                    print(f"{run}: {results[run]['losses'][-1]}", flush=True)
                    write(results, path)


if __name__ == "__main__":
    main()
