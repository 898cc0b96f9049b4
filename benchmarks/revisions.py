"""Time this source tree's steps beside those of other revisions. Close other programs first.

python -m benchmarks.revisions REVISION [REVISION ...] [--case REGEX]

A revision is a commit, or a folder that holds `src`. Each runs in a process of its own, and they
take turns. The ratios are to the first one's time. An equals sign means that the weights ended
with the same bits. A case that ends in "host" leaves out the time of the kernel.
"""

import argparse
import hashlib
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
CASES: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "AdamW fp32": ("distilgpt2", "float32", "AdamW", {}),
    "AdamW fp32, 8-bit": ("distilgpt2", "float32", "AdamW", {"state_bits": 8}),
    "AdamW bf16, 16-bit": ("distilgpt2", "bfloat16", "AdamW", {}),
    "AdamW bf16, 8-bit": ("distilgpt2", "bfloat16", "AdamW", {"state_bits": 8}),
    "AdamW bf16, 4-bit": ("distilgpt2", "bfloat16", "AdamW", {"state_bits": 4}),
    "AdamW fp16, 16-bit": ("distilgpt2", "float16", "AdamW", {}),
    "AdamW fp32, clipped": ("distilgpt2", "float32", "AdamW", {"max_grad_norm": 1.0}),
    "SGD fp32": ("distilgpt2", "float32", "SGD", {"momentum": 0.9}),
    "SGD bf16, 8-bit": ("distilgpt2", "bfloat16", "SGD", {"momentum": 0.9, "state_bits": 8}),
    "MicroAdam fp32": ("distilgpt2", "float32", "MicroAdam", {}),
    "Muon fp32": ("muon", "float32", "Muon", {}),
    "LoRA fp32": ("lora", "float32", "AdamW", {}),
    "LoRA bf16, 8-bit": ("lora", "bfloat16", "AdamW", {"state_bits": 8}),
    "LoRA fp32, host": ("lora", "float32", "AdamW", {}),
    "LoRA 8-bit, host": ("lora", "bfloat16", "AdamW", {"state_bits": 8}),
    "LoRA, clipped": ("lora", "float32", "AdamW", {"max_grad_norm": 1.0}),
    "LoRA in groups": ("lora-groups", "float32", "AdamW", {}),
    "LoRA, portable": ("lora", "bfloat16", "AdamW", {"state_bits": 4, "backend": "portable"}),
    "experts": ("experts", "float32", "AdamW", {}),
}
_STEPS_A_TURN = 3


def _serve(source: str, case: str, pipe: Any) -> None:
    sys.path.insert(0, source)
    import torch

    import surestep
    from surestep.backends.llvm import threads
    from surestep.cli.workloads import WORKLOADS

    # The kernel still runs, so that the host finds the cache as cold as it really is.
    def run_untimed(*arguments: Any, run: Any = threads.run) -> None:
        nonlocal start
        before = time.perf_counter()
        run(*arguments)
        start += time.perf_counter() - before

    if case.endswith("host"):
        threads.run = run_untimed
    name, dtype, kind, options = CASES[case]
    params = WORKLOADS[name].parameters(getattr(torch, dtype), torch.device("cpu"))
    optimizer = getattr(surestep, kind)(WORKLOADS[name].groups(params), **options)
    set_gradients = WORKLOADS[name].backward_passes(params)
    while (turn := pipe.recv()) is not None:
        times = []
        for number in range(_STEPS_A_TURN):
            set_gradients(turn * _STEPS_A_TURN + number)
            start = time.perf_counter()
            optimizer.step()
            times.append(time.perf_counter() - start)
        pipe.send(min(times))
    weights = (param.detach().flatten().view(torch.uint8).numpy() for param in params)
    pipe.send(hashlib.blake2s(b"".join(weights)).hexdigest())


def measure(sources: list[str], case: str, rounds: int) -> str:
    context, pipes = multiprocessing.get_context("spawn"), []
    for source in sources:
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(source, case, theirs), daemon=True).start()
        pipes.append(ours)

    def ask(pipe: Any, turn: int | None) -> Any:
        time.sleep(0.02)  # The last one's threads spin for a while.
        pipe.send(turn)
        return pipe.recv()

    times = [[ask(pipe, turn) for pipe in pipes] for turn in range(4 + rounds)][4:]
    digests = [ask(pipe, None) for pipe in pipes]
    cells = [f"{statistics.median(row[0] for row in times) * 1e3:8.2f} ms"]
    for index, digest in list(enumerate(digests))[1:]:
        ratio = statistics.median(row[index] / row[0] for row in times)
        cells.append(f"{ratio:6.2f}{' =' if digest == digests[0] else '  '}")
    return f"{case:22}" + "".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revisions", nargs="+")
    parser.add_argument("--case", default="")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = []
        for revision in options.revisions:
            if not (folder := Path(revision)).is_dir():
                (folder := Path(scratch, revision)).mkdir()
                archive = subprocess.check_output(["git", "archive", revision, "src"], cwd=ROOT)
                subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
            folders.append(folder)
        sources = [str(folder / "src") for folder in (*folders, ROOT)]
        for case in filter(re.compile(options.case).search, CASES):
            print(measure(sources, case, options.rounds), flush=True)


if __name__ == "__main__":
    main()
