"""Measure all that needs a GPU, within eight minutes, and write it to one JSON file.

    python -m benchmarks.gpu.report [--report gpu-report.json] [SECTION ...]

Each section runs in a process of its own until its time is up, and the file is written after every
row. So a hang or a crash costs only the rest of one section. `--device cpu` is a small rehearsal.
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import surestep
from benchmarks.gpu import steps, training
from benchmarks.gpu.steps import Row
from surestep.cli import machine

SECTIONS = {
    "steps": (steps.ours, 110),
    "training": (training.runs, 120),
    "host": (steps.host, 30),
    "in_backward": (steps.in_backward, 25),
    "muon": (steps.muon, 45),
    "less_memory": (steps.less_memory, 30),
    "sums": (steps.sums, 25),
    "peers": (steps.peers, 35),
    "sweep": (steps.sweep, 40),
}
"""Most important first, each with its seconds. What one does not use goes to the next."""


def _work(name: str, device: torch.device, pipe: Connection) -> None:
    for labels, measure in SECTIONS[name][0](device):
        gc.collect()  # A scheduler and its optimizer refer to each other.
        try:
            pipe.send(labels | measure())
        except Exception:
            pipe.send(labels | {"error": traceback.format_exc(limit=-4)})


def _rows(name: str, device: torch.device, deadline: float) -> Iterator[Row]:
    context = multiprocessing.get_context("spawn")
    results, pipe = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(name, device, pipe))
    worker.start()
    pipe.close()
    try:
        while results.poll(max(deadline - time.monotonic(), 0)):
            yield results.recv()
        yield {"unfinished": "Its time was up. Run this section alone, and it gets all the time."}
    except EOFError:
        worker.join(5)
        if worker.exitcode:
            yield {"error": f"Its process ended with status {worker.exitcode}."}
    finally:
        worker.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--report", type=Path, default="gpu-report.json")
    options = parser.parse_args()
    names = options.sections or list(SECTIONS)
    if unknown := set(names) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    if options.device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"

    report = {
        "device": machine.device_name(options.device),
        "surestep": surestep.__version__,
        **{package: machine.version_of(package) for package in ("torch", "triton")},
    }
    shares = {name: share for name, (_, share) in SECTIONS.items()}
    stretch = sum(shares.values()) / sum(map(shares.get, names))
    deadline, has_failed = time.monotonic(), False
    for name in names:
        deadline += shares[name] * stretch
        rows = report[name] = []
        for row in _rows(name, options.device, deadline):
            rows.append(row)
            options.report.write_text(json.dumps(report, indent=1))
            print(name, *(f"{key}={value}" for key, value in row.items()), flush=True)
            # Peers lack many devices and dtypes.
            has_failed |= "error" in row and name != "peers"
    options.report.write_text(json.dumps(report, indent=1))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
