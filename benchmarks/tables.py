"""Write the recorded figures into the README and the manual, and draw the comparison's plot.

python -m benchmarks.tables
"""

from pathlib import Path
from statistics import median

from benchmarks import loss_tables, results
from benchmarks.markdown import WEIGHTS, filled, spread, table
from surestep.cli.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TIME, REFERENCE, BYTES = "over_torch_fused", "over_reference", "state_bytes_per_parameter"
SHAPES = {"distilgpt2": "Large tensors", "lora": "Small tensors"}


def _rows(*sections: str) -> dict[tuple[str, ...], dict[str, list[float]]]:
    """Return rows by workload, dtype and optimizer. A later section overrules an earlier one."""
    found = results.read()
    return {tuple(key.split(" | ")): row for s in sections for key, row in found[s].items()}


def _cell(workload: str, dtype: str, name: str, field: str) -> str:
    """Each field comes from the later of the two sections that has it."""
    rows = [_rows(s).get((workload, dtype, name), {}) for s in ("peers", "steps")]
    return spread(next((row[field] for row in reversed(rows) if field in row), []))


def _entrants(family: str) -> list[tuple[str, str]]:
    """Return the dtype and the name of each optimizer of "adam", "lion" or "sgd"."""

    def family_of(name: str) -> str:
        return next((each for each in ("lion", "sgd") if each in name.lower()), "adam")

    keys = [key[1:] for key in _rows("peers") if key[0] == "distilgpt2"]
    pairs = [(dtype, name) for dtype, name in keys if family_of(name) == family]
    return sorted(pairs, key=lambda pair: (pair[0] != "float32", "surestep" not in pair[1]))


def _named(name: str) -> str:
    return f"**{name}**" if name.startswith("surestep") else name


def headline() -> str:
    chosen = {
        ("float32", "torch fused"): "`torch.optim.AdamW(fused=True)`",
        ("float32", "bitsandbytes 8-bit"): "`bitsandbytes.optim.AdamW8bit`",
        ("float32", "surestep 8-bit"): "**`surestep.AdamW(state_bits=8)`**",
        ("bfloat16", "torch fused"): "`torch.optim.AdamW(fused=True)`",
        ("bfloat16", "surestep 16-bit"): "**`surestep.AdamW`**",
        ("bfloat16", "surestep 8-bit"): "**`surestep.AdamW(state_bits=8)`**",
        ("bfloat16", "surestep 4-bit"): "**`surestep.AdamW(state_bits=4)`**",
    }
    lines, rows = [], _rows("peers", "steps")
    for (dtype, name), label in chosen.items():
        row, setup = (
            rows["distilgpt2", dtype, name],
            f"{name.removesuffix(' fused')}, {WEIGHTS[dtype]}",
        )
        figures = (f"{median(row[field]):.2f}" for field in (BYTES, TIME))
        extra = spread(loss_tables.extra_losses("finetune", setup), ".3f")
        lines.append([label, WEIGHTS[dtype], *figures, extra])
    headings = "State, bytes a parameter", "Step time relative to torch fused"
    return table(["Optimizer", "Weights", *headings, "Validation loss above fp32 AdamW"], lines)


def adam_steps() -> str:
    lines = [
        [_named(name), WEIGHTS[dtype], _cell("distilgpt2", dtype, name, BYTES)]
        + [_cell(workload, dtype, name, TIME) for workload in SHAPES]
        for dtype, name in _entrants("adam")
    ]
    return table(["Optimizer", "Weights", "State, bytes a parameter", *SHAPES.values()], lines)


def lion_and_sgd_steps() -> str:
    lines = [
        [name, WEIGHTS[dtype], _cell("distilgpt2", dtype, name, BYTES)]
        + [_cell(workload, dtype, name, REFERENCE) for workload in SHAPES]
        + [_cell("distilgpt2", dtype, name, TIME)]
        for dtype, name in _entrants("lion") + _entrants("sgd")
        if name.startswith("surestep")
    ]
    headings = "State, bytes a parameter", *SHAPES.values(), "Large, relative to torch fused AdamW"
    return table(["Optimizer", "Weights", *headings], lines)


def muon_steps() -> str:
    lines = [
        [_named(name), WEIGHTS[dtype], spread(row[BYTES]), spread(row.get(REFERENCE, [1]))]
        for (_, dtype, name), row in _rows("muon").items()
        if "Muon" in name
    ]
    headings = "State, bytes a parameter", "Time relative to `torch.optim.Muon`"
    return table(["Optimizer", "Weights", *headings], lines)


def replacement_steps() -> str:
    lines = [
        [_named(name), spread(row[BYTES]), spread(row[TIME]), spread(row.get(REFERENCE, [1]))]
        for (_, _, name), row in _rows("replacements").items()
        if name != "torch fused"
    ]
    headings = "Time relative to torch fused AdamW", "Time relative to the package"
    return table(["Optimizer", "State, bytes a parameter", *headings], lines)


def whole_steps() -> str:
    found = results.read()
    lines = [
        [_named(name), *(f"{seconds:.2f} ({share:.0%})" for seconds, share in runs)]
        + [f"{seconds:.1f}" for seconds in found["first_steps"][name]]
        for name, runs in found["training"].items()
    ]
    headings = "64 tokens", "512 tokens", "First step, empty cache", "First step, warm cache"
    return table(["Optimizer", *headings], lines)


def workloads() -> str:
    lines = [
        [f"`{name}`", each.title, str(len(each.shapes)), spread(row[TIME])]
        for name, each in WORKLOADS.items()
        if name not in SHAPES and (row := _rows("steps").get((name, "float32", "surestep 32-bit")))
    ]
    return table(["Workload", "What it is", "Tensors", "Time relative to torch fused"], lines)


def floors() -> str:
    lines = [
        [name, WEIGHTS[dtype], _cell("distilgpt2", dtype, name, "over_floor")]
        for dtype, name in _entrants("adam")
        if name.startswith("surestep")
    ]
    return table(["Optimizer", "Weights", "Time over the floor"], lines)


def host() -> str:
    lines = [[label, f"{ratio:.2f}"] for label, ratio in results.read()["host"].items()]
    return table(["Time of", "Ratio"], lines)


def scale() -> str:
    lines = [
        [name, WEIGHTS[dtype], *(f"{figure:.2f}" for pair in pairs for figure in pair)]
        for key, pairs in results.read()["scale"].items()
        for name, dtype in [key.split(" | ")]
    ]
    headings = [f"{shape}: {what}" for shape in SHAPES.values() for what in ("time", "peak")]
    return table(["Optimizer", "Weights", *headings], lines)


def memory() -> str:
    found = results.read()
    lines = [
        [name, WEIGHTS[dtype], loop, f"{found['memory returned'][key]:.2f}", f"{peak:.2f}"]
        for key, peak in found["memory"].items()
        for name, dtype, loop in [key.split(" | ")]
    ]
    headings = "Peak, bytes a parameter", "With the freed memory that glibc keeps"
    return table(["AdamW", "Weights", "Training loop", *headings], lines)


TABLES = {
    each.__name__: each
    for each in (
        *(headline, adam_steps, lion_and_sgd_steps, muon_steps, replacement_steps, whole_steps),
        *(workloads, floors, host, scale, memory),
        *(loss_tables.adam_loss, loss_tables.other_loss, loss_tables.reference_loss),
        *(loss_tables.sweeps, loss_tables.close_lrs, loss_tables.muon_options),
    )
}


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    columns = {
        "Large tensors:\ntime relative to torch fused": ("distilgpt2", TIME),
        "Small tensors:\ntime relative to torch fused": ("lora", TIME),
        "State, bytes a parameter": ("distilgpt2", BYTES),
    }
    figure, rows = Figure(figsize=(11, 6), layout="constrained"), _rows("peers", "steps")
    for axes, dtype in zip(figure.subplots(2, 3, sharex="col", sharey="row"), WEIGHTS):
        names = [name for each, name in _entrants("adam") if each == dtype]
        names.sort(key=lambda name: -median(rows["distilgpt2", dtype, name][TIME]))
        colors = ["tab:blue" if name.startswith("surestep") else "silver" for name in names]
        axes[0].set_ylabel(f"{WEIGHTS[dtype]} weights")
        for axis, (title, (workload, field)) in zip(axes, columns.items()):
            values = [median(rows[workload, dtype, name][field]) for name in names]
            axis.bar_label(axis.barh(names, values, color=colors), fmt="%.2f", padding=2)
            axis.margins(x=0.25)
            axis.set_title(title if dtype == "float32" else "", fontsize=10)
            if field == TIME:
                axis.set_xscale("log")
    figure.savefig(path, dpi=90)


def main() -> None:
    for page in PAGES:
        page.write_text(filled(page.read_text(), TABLES))
    draw(ROOT / "docs/comparison.png")


if __name__ == "__main__":
    main()
