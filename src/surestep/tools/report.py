"""`describe`: what an optimizer stores for each parameter, and which backend updates it."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch.optim import Optimizer

from surestep.backends.contract import UnavailableError
from surestep.core import wrappers
from surestep.core.optimizer import require_ours
from surestep.sharding import shards, subclasses
from surestep.state.formats import MIN_QUANTISED, REAL_DTYPES, SlotFormat
from surestep.state.keeper import Entry, Keeper
from surestep.step.inputs import Request
from surestep.step.routes import routes


@dataclass(frozen=True)
class ParameterReport:
    """One parameter. Under sharding, `numel` and `state_bytes` are this rank's."""

    name: str
    shape: tuple[int, ...]
    numel: int
    dtype: torch.dtype
    device: torch.device
    format: str
    state_bytes: int
    """What its state takes, or will take after its first step. Zero if it is frozen."""
    backend: str
    note: str
    """Why the backend is not the fast one, or the format not the one asked for."""
    algorithm: str | None = None
    """Under `MuonAdamW`: "muon" or "adamw"."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `describe`. Print it, or read its fields."""

    optimizer: str
    parameters: tuple[ParameterReport, ...]

    @property
    def numel(self) -> int:
        return sum(row.numel for row in self.parameters)

    @property
    def state_bytes(self) -> int:
        return sum(row.state_bytes for row in self.parameters)

    def __repr__(self) -> str:
        headings = "parameter", "shape", "dtype", "device", "format", "state bytes", "backend", ""
        rows: list[tuple[str, ...]] = [headings]
        totals: dict[str, int] = defaultdict(int)
        for row in self.parameters:
            shape, dtype = "x".join(map(str, row.shape)), str(row.dtype).removeprefix("torch.")
            place, size = str(row.device), f"{row.state_bytes:,}"
            rows.append((row.name, shape, dtype, place, row.format, size, row.backend, row.note))
            totals[row.format] += row.state_bytes
        if any(algorithms := [row.algorithm or "" for row in self.parameters]):
            rows = [(r[0], name, *r[1:]) for r, name in zip(rows, ["algorithm", *algorithms])]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join(
                cell.rjust(width) if heading == "state bytes" else cell.ljust(width)
                for cell, width, heading in zip(cells, widths, rows[0])
            ).rstrip()
            for cells in rows
        ]
        lines += [f"Total in {name}: {size:,} bytes" for name, size in totals.items() if size]
        lines.append(
            f"Total for {self.optimizer}: {self.state_bytes:,} bytes of state for {self.numel:,} "
            f"parameters, {self.state_bytes / max(self.numel, 1):.2f} bytes each"
        )
        return "\n".join(lines)


def describe(optimizer: Optimizer) -> Report:
    """Report each parameter's state format, state bytes and backend, with totals.

    It works before the first step too, and changes no weight or state. The optimizer may be inside
    a wrapper of Accelerate's, Lightning's or DeepSpeed's.

    Example:
        >>> import torch, surestep
        >>> model = torch.nn.Linear(1024, 1024)
        >>> report = surestep.describe(surestep.AdamW(model.parameters(), state_bits=4))
        >>> [(row.format, row.state_bytes) for row in report.parameters]
        [('4-bit', 1114116), ('fp32', 8196)]
    """
    optimizer = require_ours(optimizer, "describe")
    groups = optimizer.param_groups
    settings = optimizer._table.read(groups)
    if partitions := wrappers.zero3_partitions(optimizer):
        groups = [g | {"params": p, "param_names": ()} for g, p in zip(groups, partitions)]
    with torch.no_grad():
        requests = optimizer._listed_requests(groups, settings)
        rows = [_row(r, optimizer.state.get(r.param, {}), optimizer._keeper) for r in requests]
    if "algorithm" in optimizer.defaults:
        homes = {p: row for row in optimizer._rows(groups, settings) for p in row.group["params"]}
        names = [homes[request.param].group["algorithm"] for request in requests]
        rows = [replace(row, algorithm=name) for row, name in zip(rows, names)]
    return Report(type(optimizer).__name__, tuple(rows))


def _row(request: Request, entry: Entry, keeper: Keeper) -> ParameterReport:
    param, form, bits = request.param, request.format, request.options.state_bits
    weight = subclasses.unwrapped(shards.local(param))
    layout = keeper.layout(entry, weight, form)
    name = request.label.removeprefix("parameter ").strip("'")
    facts = name, tuple(param.shape), layout.numel, weight.dtype, weight.device
    is_frozen = not (param.requires_grad or entry or param.grad is not None)
    if is_frozen or weight.dtype not in REAL_DTYPES:
        return ParameterReport(*facts, "none", 0, "none", "frozen")

    notes = []
    if isinstance(form, SlotFormat) and form.slots and bits not in (None, form.bits):
        is_wide = form.is_complex or form.bits == 64
        cause = "fp64 and complex weights" if is_wide else f"under {MIN_QUANTISED:,} elements"
        is_rules = not is_wide and param.numel() >= MIN_QUANTISED
        notes.append("the rule needs this width" if is_rules else f"{cause}: full-width state")
    if request.options.offload_state and not weight.is_cpu:
        notes.append("state in pinned host memory")
    grad = weight if param.grad is None or param.grad.is_sparse else shards.local(param.grad)
    try:
        found = routes(request, weight, shards.for_kernels(grad, weight), layout)
    except UnavailableError as error:
        return ParameterReport(*facts, form.name, form.nbytes(layout), "none", str(error))
    choice = next((r.choice for r in found if r.choice.kernel is None), found[0].choice)
    if choice.kernel is None:
        notes.append(choice.reason or "backend='portable' was asked for")
    elif found[-1].stages_weight or found[0].stages_grad:
        which = "weight" if found[-1].stages_weight else "gradient"
        notes.append(f"the {which}'s strides need a copy through scratch")
    return ParameterReport(*facts, form.name, form.nbytes(layout), choice.name, "; ".join(notes))
