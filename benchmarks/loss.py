"""Compare optimizers by validation loss, record the runs and draw their curves.

    python -m benchmarks.loss

Finished runs are kept in the results file and not repeated. Delete it to measure anew.
`benchmarks.tables` prints it.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.loss_runs import (
    BITSANDBYTES,
    REFERENCE,
    SETUPS,
    TASKS,
    Task,
    reference_of,
    train,
)

Results = dict[str, Any]


def key(task: str, setup: str, lr: float, seed: int) -> str:
    return f"{task} | {setup} | lr {lr:g} | seed {seed}"


def write(results: Results, path: Path) -> None:
    lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(results.items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def swept(task: Task) -> dict[str, tuple[float, ...]]:
    return {setup: task.sweeps[reference_of(setup)] for setup in (*task.sweeps, *task.also_swept)}


def wanted_runs(task: Task) -> Iterator[tuple[str, float, int]]:
    yield from ((setup, lr, 0) for setup, lrs in swept(task).items() for lr in lrs)
    for seed in range(task.seeds):
        yield from ((setup, task.lr(setup), seed) for setup in SETUPS)
        yield from ((s, lr, seed) for s in (REFERENCE, BITSANDBYTES) for lr in task.close_lrs)


def curves(results: Results, name: str) -> dict[str, list[list[float]]]:
    """Return the losses of each seed, for each setup that has run with all of them."""
    task = TASKS[name]
    keys = {s: [key(name, s, task.lr(s), seed) for seed in range(task.seeds)] for s in SETUPS}
    done = {setup: each for setup, each in keys.items() if all(k in results for k in each)}
    return {setup: [results[k]["losses"] for k in each] for setup, each in done.items()}


def draw(results: Results, names: list[str], path: Path) -> None:
    import numpy as np
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(names), 7.5), layout="constrained")
    for name, (top, bottom) in zip(names, figure.subplots(2, len(names), squeeze=False).T):
        task, runs = TASKS[name], curves(results, name)
        steps = np.arange(1, task.evaluations + 1) * (task.steps // task.evaluations)
        for setup, seeds in runs.items():
            index = list(SETUPS).index(setup)
            style = {
                "color": colormaps["tab20"]((2 * index - 2) % 20 + (index > 10))
                if index
                else "black",
                "linestyle": "-" if setup.startswith("surestep") else "--",
                "marker": "." if index > 20 else None,
            }
            extra = np.array(seeds) - np.array(runs[reference_of(setup)])
            top.plot(steps, np.mean(seeds, 0), label=setup, **style)
            bottom.plot(steps, extra.mean(0), **style)
            bottom.fill_between(steps, extra.min(0), extra.max(0), alpha=0.1, color=style["color"])
        top.set(title=task.title, ylabel="validation loss")
        bottom.set_yscale("symlog", linthresh=0.01)
        bottom.set(xlabel="step", ylabel="loss above the fp32 reference")
    figure.legend(*top.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", action="append", choices=TASKS, help="default: all")
    parser.add_argument("--only", default="", help="run only the setups whose name contains this")
    parser.add_argument("--results", type=Path, default=Path("benchmarks/loss.json"))
    parser.add_argument("--plot", type=Path, default=Path("docs/loss.png"))
    options = parser.parse_args()

    names = options.task or list(TASKS)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for name in names:
        for setup, lr, seed in wanted_runs(TASKS[name]):
            run = key(name, setup, lr, seed)
            if run in results or (options.only not in setup and setup not in TASKS[name].lrs):
                continue
            if not SETUPS[setup][0].is_installed:
                print(f"{run}: skipped, not installed")
                continue
            results[run] = train(TASKS[name], setup, lr, seed)
            print(f"{run}: {results[run]['losses'][-1]}", flush=True)
            write(results, options.results)
    draw(results, names, options.plot)


if __name__ == "__main__":
    main()
