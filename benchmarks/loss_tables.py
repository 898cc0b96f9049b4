"""The manual's tables of validation loss, from the runs that `benchmarks.loss` has recorded."""

from statistics import mean

from benchmarks import results
from benchmarks.loss import curves, key, swept
from benchmarks.loss_runs import BITSANDBYTES, MUON_OPTIONS, REFERENCE, SETUPS, TASKS, reference_of
from benchmarks.markdown import spread, table
from benchmarks.muon_options import SEEDS, best_lr, final_loss


def _finals(task: str, setup: str) -> list[float]:
    return [losses[-1] for losses in curves(results.read("loss"), task).get(setup, [])]


def extra_losses(task: str, setup: str) -> list[float]:
    """Return, for each seed, the final loss less that of the same rule's fp32 reference."""
    return [a - b for a, b in zip(_finals(task, setup), _finals(task, reference_of(setup)))]


def _extra_table(is_adam: bool) -> str:
    rows = [
        [*setup.rsplit(", ", 1), *(spread(extra_losses(t, setup), "+.3f", mean) for t in TASKS)]
        for setup in SETUPS
        if setup != reference_of(setup) and (reference_of(setup) == REFERENCE) == is_adam
    ]
    return table(["Optimizer", "Weights", "From scratch", "Fine-tuning"], rows)


def adam_loss() -> str:
    return _extra_table(True)


def other_loss() -> str:
    return _extra_table(False)


def reference_loss() -> str:
    rows = [
        ["torch AdamW" if setup == REFERENCE else setup.removesuffix(", fp32")]
        + [
            f"{spread(_finals(n, setup), '.3f', mean)}, lr {t.lr(setup):g}"
            for n, t in TASKS.items()
        ]
        for setup in TASKS["scratch"].lrs
    ]
    return table(["Reference, with fp32 weights", "From scratch", "Fine-tuning"], rows)


def sweeps() -> str:
    runs = results.read("loss")

    def cell(task: str, setup: str) -> str:
        lrs = swept(TASKS[task]).get(setup, ())
        found = {lr: runs[key(task, setup, lr, 0)]["losses"][-1] for lr in lrs}
        cells = {f"{lr:g}: {loss:.3f}": loss == min(found.values()) for lr, loss in found.items()}
        return (
            ", ".join(f"**{text}**" if is_best else text for text, is_best in cells.items()) or "-"
        )

    rows = [[setup, *(cell(task, setup) for task in TASKS)] for setup in swept(TASKS["scratch"])]
    return table(["Optimizer, weights", "From scratch", "Fine-tuning"], rows)


def muon_options() -> str:
    runs = results.read("loss")
    rates = {setup: best_lr(runs, setup) for setup in MUON_OPTIONS}
    finals = {s: [final_loss(runs, s, lr, n) for n in range(SEEDS)] for s, lr in rates.items()}
    usual, rows = next(iter(finals.values())), []
    for setup, options in MUON_OPTIONS.items():
        words = ", ".join(f"`{key}={value!r}`".replace("'", '"') for key, value in options.items())
        gaps = spread([a - b for a, b in zip(finals[setup], usual)], "+.3f", mean)
        cells = [f"{rates[setup]:g}", f"{mean(finals[setup]):.3f}", gaps if options else ""]
        rows.append([words or "None", *cells])
    return table(["Options", "Best lr", "Final loss", "Above that without options"], rows)


def close_lrs() -> str:
    runs, task, rows = results.read("loss"), TASKS["scratch"], []
    for lr in task.close_lrs:
        ours, theirs = (
            [runs[key("scratch", setup, lr, seed)]["losses"][-1] for seed in range(task.seeds)]
            for setup in (REFERENCE, BITSANDBYTES)
        )
        difference = spread([b - a for a, b in zip(ours, theirs)], "+.3f", mean)
        rows.append([f"{lr:g}", f"{mean(ours):.3f}", f"{mean(theirs):.3f}", difference])
    return table(["Learning rate", "torch AdamW", "bitsandbytes 8-bit", "Difference"], rows)
