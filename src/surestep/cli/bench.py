"""Time optimizer steps beside torch's and any installed peers.

Each optimizer takes one step a round, in turn, on the same weights and gradients, which move
between steps as they do in training. Python's overhead is included. Close other programs first.
"""

import argparse
import contextlib
import json
import statistics
import sys
import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

import torch
from rich import box
from rich.table import Column, Table

from surestep.cli import console, contenders, floor, machine, timing
from surestep.cli.contenders import BASELINE, Contender
from surestep.cli.workloads import WORKLOADS, Workload
from surestep.sharding import shards

_WARM_STEPS = 10
"""Enough to fill MicroAdam's window."""
_FLOOR = "streaming loop"


@dataclass
class Row:
    optimizer: str
    step_ms: float | None = None
    over_torch_fused: float | None = None
    over_floor: float | None = None
    state_bytes_per_parameter: float | None = None
    first_step_s: float | None = None
    over_reference: float | None = None
    """For other rules than AdamW: the time over that of the class that it replaces."""
    error: str | None = None


@dataclass
class Result:
    workload: str
    dtype: str
    tensors: int
    parameters: int
    stream_gb_per_s: float | None = None
    rows: list[Row] = field(default_factory=list)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"torch cannot use it: {error}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workload",
        action="append",
        choices=WORKLOADS,
        help="repeatable; default: the first seven",
    )
    parser.add_argument("--device", type=_device, help="default: cuda if there is one, else cpu")
    parser.add_argument("--rounds", type=_positive, default=31, help="default: %(default)s")
    parser.add_argument("--no-peers", action="store_true", help="time only surestep and torch")


def _field(workload: Workload, dtype: torch.dtype, peers: bool) -> list[Contender]:
    if workload.for_muon:
        # torch's Muon goes first: an entrant far slower than the first is timed in few rounds.
        entrants = [contenders.TORCH_MUON, *contenders.MUON[dtype], BASELINE]
        return [each for each in entrants if each.is_installed]
    if workload.replaces:
        package = contenders.REPLACED[workload.replaces]
        others = [contenders.replacement(workload.replaces), BASELINE]
        return [package] * (peers and package.is_installed) + others
    ours = contenders.OURS[dtype][: None if workload.all_formats else 1]
    if workload.sharded:
        return [BASELINE, *ours, contenders.PLAIN]
    entrants, others = [BASELINE, *ours, contenders.TORCH_DEFAULT], list(contenders.PEERS)
    if workload.all_formats:
        entrants += [*contenders.LION_AND_SGD[dtype], contenders.TORCH_SGD]
        others.append(contenders.LION_PYTORCH)
    return entrants + [peer for peer in others if peers and peer.is_installed]


def _plain(param: torch.Tensor) -> torch.Tensor:
    plain = torch.nn.Parameter(shards.local(param))
    plain.grad = None if param.grad is None else shards.local(param.grad)
    return plain


def measure(
    name: str,
    dtype: torch.dtype,
    options: argparse.Namespace,
    advance: Callable[[str], None],
) -> Result:
    workload, device = WORKLOADS[name], options.device
    params = workload.parameters(dtype, device)
    count = sum(param.numel() for param in params)
    result = Result(name, str(dtype).removeprefix("torch."), len(params), count)
    steps: dict[str, Callable[[], object]] = {}
    traffic, plains = {}, list(map(_plain, params)) if workload.sharded else []
    entrants = _field(workload, dtype, not options.no_peers)
    for contender in entrants:
        advance(f"{name}, {result.dtype}: starting {contender.name}")
        row = Row(contender.name)
        result.rows.append(row)
        try:
            optimizer = contender.build(
                workload.groups(plains if contender.on_local_tensors else params)
            )
            step = contender.stepper(optimizer, workload.max_grad_norm)
            row.first_step_s = timing.seconds(step, device)
            for _ in range(_WARM_STEPS if contender is contenders.MICRO_ADAM else 1):
                step()
        except Exception as error:  # Peers, and older torch, lack many devices and dtypes.
            if contender.package == "surestep":
                raise
            row.error = textwrap.shorten(f"{type(error).__name__}: {error}", 160)
            continue
        size = contenders.state_bytes(optimizer)
        row.state_bytes_per_parameter = size / count
        steps[row.optimizer] = step
        traffic[row.optimizer] = floor.step_bytes(params, size, workload.max_grad_norm is not None)

    steps[_FLOOR], streamed = floor.streaming_loop(params)
    label = f"{name}, {result.dtype}: timing"
    prepare = workload.backward_passes(params + plains)
    times = timing.interleave(steps, options.rounds, device, lambda: advance(label), prepare)
    result.stream_gb_per_s = streamed / statistics.median(times[_FLOOR]) / 1e9
    for row, contender in zip(result.rows, entrants):
        if seconds := times.get(row.optimizer):
            row.step_ms = statistics.median(seconds) * 1e3
            moved = traffic[row.optimizer] * (1 - workload.idle / len(params))
            row.over_floor = timing.ratio(seconds, times[_FLOOR]) * streamed / moved
            if BASELINE.name in times:
                row.over_torch_fused = timing.ratio(seconds, times[BASELINE.name])
            if contender.reference in times:
                row.over_reference = timing.ratio(seconds, times[contender.reference])
    return result


def _table(result: Result) -> Table:
    headings = (
        "step, ms",
        "/ torch fused",
        "/ floor",
        "state, bytes",
        "first step, s",
        "/ same rule",
    )
    table = Table(
        "optimizer",
        *(Column(heading, justify="right") for heading in headings),
        title=f"{WORKLOADS[result.workload].title}: {result.parameters / 1e6:.1f}M {result.dtype} "
        f"parameters in {result.tensors} tensors",
        caption="\n".join(
            [
                f"floor: the row's bytes at the streaming loop's {result.stream_gb_per_s:.1f} GB/s",
                "same rule: over the class that it replaces, which for SGD is torch's fused one",
                *(f"{row.optimizer} failed with {row.error}" for row in result.rows if row.error),
            ]
        ),
        box=box.SIMPLE,
        title_justify="left",
        caption_justify="left",
    )
    for row in result.rows:
        name, *figures, _ = asdict(row).values()
        cells = ["-" if figure is None else f"{figure:.2f}" for figure in figures]
        table.add_row(name, *cells, style="bold" if name.startswith("surestep") else None)
    return table


def run(options: argparse.Namespace) -> int:
    options.device = options.device or _device("cuda" if torch.cuda.is_available() else "cpu")
    names = options.workload or [name for name, each in WORKLOADS.items() if each.by_default]
    if any(WORKLOADS[name].sharded for name in names) and torch.__version__ < "2.6":
        raise SystemExit("The FSDP2 workloads need torch 2.6 or newer.")
    cases = [
        (name, dtype)
        for name in names
        for dtype in list(contenders.OURS)[: None if WORKLOADS[name].all_formats else 1]
    ]
    total = sum(
        len(_field(WORKLOADS[name], dtype, not options.no_peers)) + options.rounds
        for name, dtype in cases
    )
    # Peers print as they load, which would spoil the JSON.
    with console.progress() as progress, contextlib.redirect_stdout(sys.stderr):
        task = progress.add_task("", total=total)

        def advance(label: str) -> None:
            progress.update(task, advance=1, description=label, refresh=True)

        results = [measure(name, dtype, options, advance) for name, dtype in cases]

    facts = {
        "device": machine.device_name(options.device),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "rounds": options.rounds,
    }
    if options.json:
        print(json.dumps({**facts, "results": list(map(asdict, results))}, indent=2))
        return 0
    output = console.results()
    output.print(", ".join(f"{key}: {value}" for key, value in facts.items()))
    for result in results:
        output.print()
        output.print(_table(result))
    return 0
