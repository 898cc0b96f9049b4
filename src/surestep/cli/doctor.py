"""Report on this machine, and check every optimizer and format on each device.

Each check takes one step with backend="auto" and one with the portable backend, from the same
state. The exit status is 1 if any of them disagrees or raises.
"""

import argparse
import contextlib
import json
import os
import platform
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from rich.console import Console
from rich.text import Text

from surestep import __version__
from surestep.backends import how_to_install
from surestep.cli import checks, console, machine, toolchain
from surestep.cli.checks import FAILURES, Check

Fact = tuple[str, str | Text]

_PURPOSES = {"llvm": "the fastest for CPU tensors", "triton": "the fastest for GPU tensors"}
# The worst comes first.
_STYLES = dict.fromkeys(FAILURES, "bold red") | {
    "fallback": "yellow",
    "ok": "green",
    "unsupported": "dim",
}
_FAILURES_SHOWN = 5
_INDENT = 14
_WRONG_TARGET = (
    "LLVM is set to generate instructions that this CPU lacks, so a step would crash. "
    "Unset SURESTEP_CPU_NAME and SURESTEP_CPU_FEATURES."
)


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str
    checks: int


@dataclass(frozen=True)
class Device:
    device: str
    name: str
    backends: list[Backend]
    """What `auto` chose. There are several if some kernels work and others do not."""
    checks: list[Check]


@dataclass(frozen=True)
class Threads:
    count: int
    logical_cpus: int | None
    runtime: str | None


@dataclass(frozen=True)
class Findings:
    ok: bool
    versions: dict[str, str | None]
    llvm: toolchain.Llvm
    triton: toolchain.Triton
    threads: Threads
    devices: list[Device]


def _devices_named(text: str) -> list[torch.device]:
    present = machine.devices()
    if chosen := [device for device in present if text in (device.type, str(device))]:
        return chosen
    raise argparse.ArgumentTypeError(
        f"torch sees no {text!r} here. Use one of: {', '.join(map(str, present))}"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", action="extend", type=_devices_named, help="repeatable; default: all of them"
    )


def _versions() -> dict[str, str | None]:
    return {
        "surestep": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "numpy": machine.version_of("numpy"),
    }


def _threads() -> Threads:
    from surestep.backends.llvm import threads

    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Threads(torch.get_num_threads(), usable, threads.describe())


def _summarise(device: torch.device, results: list[Check]) -> Device:
    choices = Counter(
        (check.backend, _PURPOSES.get(check.backend) or check.reason or "")
        for check in results
        if check.backend
    )
    try:
        name = machine.device_name(device)
    except RuntimeError:  # A GPU that has faulted. The checks hold its error.
        name = "not responding"
    return Device(str(device), name, [Backend(*k, count) for k, count in choices.items()], results)


def examine(devices: list[torch.device]) -> Findings:
    cases, reports = checks.cases(), []
    # Compilers may print, which would spoil the JSON.
    with console.progress() as progress, contextlib.redirect_stdout(sys.stderr):
        task = progress.add_task("loading the compilers", total=len(devices) * len(cases))
        progress.refresh()
        llvm, triton = toolchain.llvm(), toolchain.triton()
        for device in devices:
            results = []
            for case in cases:
                label = f"{device}: {case.optimizer}, {case.state}"
                progress.update(task, description=f"{label:<26}", refresh=True)
                if device.type == "cpu" and not llvm.cpu_runs_its_code:
                    results.append(case.result("error", detail=_WRONG_TARGET))
                else:
                    results.append(checks.run(case, device))
                progress.advance(task)
            reports.append(_summarise(device, results))
    ok = not any(check.status in FAILURES for report in reports for check in report.checks)
    return Findings(ok, _versions(), llvm, triton, _threads(), reports)


def _print_section(output: Console, heading: str, facts: Iterator[Fact]) -> None:
    output.print(heading, style="bold")
    for label, value in facts:
        text = Text(value) if isinstance(value, str) else value
        for number, line in enumerate(text.wrap(output, max(output.width - _INDENT, 20))):
            line.rstrip()
            margin = f"  {'' if number else label}".ljust(_INDENT)
            output.print(Text.assemble((margin, "dim"), line))
    output.print()


def _software(findings: Findings) -> Iterator[Fact]:
    versions, triton = findings.versions, findings.triton
    builds = [f"{name} {number}" for name in ("CUDA", "ROCm") if (number := versions[name.lower()])]
    yield "Python", f"{versions['python']} on {versions['platform']}"
    yield "torch", ", built for ".join([str(versions["torch"]), *builds])
    yield "NumPy", str(versions["numpy"])
    tools: dict[str, toolchain.Llvm | toolchain.Triton] = {
        "llvmlite": findings.llvm,
        "Triton": triton,
    }
    for name, tool in tools.items():
        yield name, ", ".join(filter(None, (tool.version, tool.problem)))
    if triton.version is None and torch.cuda.is_available():
        yield "", Text(f"GPU steps are slow without it: {how_to_install('triton')}", "yellow")
    if triton.problem is None:
        missing = "none found. Triton needs one on a GPU: install gcc or clang, or set CC"
        yield "C compiler", triton.c_compiler or Text(missing, "yellow")
        if not triton.python_headers:
            missing = "not found. Triton needs it on a GPU: install Python's development headers"
            yield "Python.h", Text(missing, "yellow")


def _verdict(results: list[Check]) -> Text:
    """Sum up one optimizer: each state format is listed under the worst of its statuses."""
    states = dict.fromkeys(check.state for check in results)
    left, parts = list(states), []
    for status, style in _STYLES.items():
        found = {check.state for check in results if check.status == status}
        if listed := [state for state in left if state in found]:
            left = [state for state in left if state not in found]
            names = f": {', '.join(listed)}" if len(states) > 1 else ""
            parts.append(Text.assemble((status, style), names))
    return Text("\n").join(parts)


def _failures(results: list[Check]) -> Iterator[Fact]:
    alike: dict[tuple[str, str | None], list[Check]] = defaultdict(list)
    for check in results:
        if check.status in FAILURES:
            alike[check.status, check.detail].append(check)
    groups = list(alike.values())
    for first, *rest in groups[:_FAILURES_SHOWN]:
        label = f"{first.optimizer}, {first.state}, {first.weights}"
        others = f" (and {len(rest)} more)" if rest else ""
        yield first.status, Text(f"{label}{others}: {first.detail}", "red")
    if hidden := sum(map(len, groups[_FAILURES_SHOWN:])):
        yield "", f"and {hidden} more, which --json lists"


def _device(findings: Findings, report: Device) -> Iterator[Fact]:
    for backend in report.backends:
        share = f", in {backend.checks} checks" if len(report.backends) > 1 else ""
        style = "yellow" if backend.name == "portable" else ""
        yield "backend", Text(f"{backend.name}{share}: {backend.reason}", style)
    if report.device == "cpu":
        threads, bits = findings.threads, findings.llvm.vector_bits
        if bits:
            yield "vectors", f"{bits} bits in the kernels"
        runtime = "" if findings.llvm.problem else f", on {threads.runtime}"
        yield "threads", f"{threads.count} of {threads.logical_cpus} logical CPUs{runtime}"
    for optimizer in dict.fromkeys(check.optimizer for check in report.checks):
        yield optimizer, _verdict([c for c in report.checks if c.optimizer == optimizer])
    yield from _failures(report.checks)


def _conclusion(findings: Findings) -> Text:
    counts = Counter(check.status for report in findings.devices for check in report.checks)
    total = counts.total() - counts["unsupported"]
    if not findings.ok:
        message = f"{sum(counts[status] for status in FAILURES)} of {total} checks failed."
        if counts["mismatch"]:
            message += " Pass backend='portable' for now, and please report this with --json."
        return Text(message, "bold red")
    if counts["fallback"]:
        message = (
            f"{counts['fallback']} of {total} checks fell back to the slower portable backend, so "
            "they tried no fused kernel. Nothing disagreed."
        )
        return Text(message, "yellow")
    return Text(f"All {total} checks agree with the portable backend.", "green")


def run(options: argparse.Namespace) -> int:
    findings = examine(list(dict.fromkeys(options.device or machine.devices())))
    if options.json:
        print(json.dumps(asdict(findings), indent=2))
    else:
        output = console.results()
        _print_section(output, f"surestep {__version__}", _software(findings))
        for report in findings.devices:
            _print_section(output, f"{report.device}: {report.name}", _device(findings, report))
        output.print(_conclusion(findings))
    return 0 if findings.ok else 1
