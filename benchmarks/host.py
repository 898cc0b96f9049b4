"""Time what the host spends outside the kernels' arithmetic. Close other programs first.

python -m benchmarks.host
"""

import ctypes
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks import results
from surestep import EMA
from surestep.cli import timing
from surestep.cli.contenders import BASELINE, Contender, adamw
from surestep.cli.workloads import WORKLOADS, Workload

CPU, FP32, BF16 = torch.device("cpu"), torch.float32, torch.bfloat16
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
Rows = Iterator[tuple[str, float]]


def many_optimizers() -> Rows:
    params = Workload("", WORKLOADS["lora"].shapes[:2] * 250).parameters(FP32, CPU)

    def stepper(contender: Contender) -> Callable[[], object]:
        steps = [contender.build([param]).step for param in params]
        [step() for step in steps * 2]
        return lambda: [step() for step in steps]

    theirs, ours = timing.interleave(
        {c.name: stepper(c) for c in (BASELINE, adamw(32))}, 31, CPU
    ).values()
    yield (
        "A step of 500 optimizers with one parameter each, over torch fused",
        timing.ratio(ours, theirs),
    )


def first_step() -> Rows:
    """The kernel has been compiled before."""
    params = Workload("", [(8, 32), (32, 8)] * 25_000).parameters(FP32, CPU)
    adamw(32).build(params[:1]).step()
    ratios = []
    for _ in range(5):
        theirs, ours = (timing.seconds(c.build(params).step, CPU) for c in (BASELINE, adamw(32)))
        ratios.append(ours / theirs)
    yield "The first step on 50,000 tensors, over torch fused", statistics.median(ratios)


def checkpoints() -> Rows:
    # glibc then keeps freed memory, so the time leaves out the system's first touch of new pages.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(M_MMAP_THRESHOLD, 2**25)
    params = Workload("", [(1024, 1024)] * 32).parameters(BF16, CPU)
    for bits in (8, 4):
        optimizer, loader = adamw(bits).build(params), adamw(bits).build(params)
        optimizer.step()
        load = partial(loader.load_state_dict, optimizer.state_dict())
        functions = {"Saving": optimizer.state_dict, "Loading": load, "step": optimizer.step}
        times = timing.interleave(functions, 21, CPU)
        for name in ("Saving", "Loading"):
            yield (
                f"{name} {bits}-bit state for 33M parameters, over one step",
                timing.ratio(times[name], times["step"]),
            )


def averages() -> Rows:
    from diffusers.training_utils import EMAModel

    for dtype, name in ((FP32, "fp32"), (BF16, "bf16")):
        params = WORKLOADS["distilgpt2"].parameters(dtype, CPU)
        kinds = {
            "ours": EMA(params),
            "loop": EMAModel(params),
            "foreach": EMAModel(params, foreach=True),
        }
        steps = {key: partial(each.step, params) for key, each in kinds.items()}
        [step() for step in steps.values()]
        ours, *theirs = timing.interleave(steps, 15, CPU).values()
        ratio = max(timing.ratio(ours, each) for each in theirs)
        yield (
            f"`EMA.step` on distilgpt2 in {name}, over the faster mode of diffusers' `EMAModel`",
            ratio,
        )


def main() -> None:
    rows = {}
    for measure in (many_optimizers, first_step, averages, checkpoints):
        for label, figure in measure():
            rows[label] = round(figure, 2)
            print(f"{label}: {figure:.2f}", flush=True)
    results.record("host", rows)


if __name__ == "__main__":
    main()
