"""Check that time and memory grow in step with the model. It needs Linux and 18 GB.

python -m benchmarks.scale           # ten times distilgpt2, and 10,000 small tensors
python -m benchmarks.scale --huge    # one tensor of over 2^31 elements
"""

import argparse
import dataclasses
import multiprocessing

import torch

import surestep
from benchmarks.resident import peak_bytes, resident_bytes
from surestep.cli import timing
from surestep.cli.contenders import OURS, Contender
from surestep.cli.workloads import WORKLOADS

CPU = torch.device("cpu")
PAIRS = {
    "ten times distilgpt2": ("distilgpt2", WORKLOADS["distilgpt2"].shapes * 10),
    "10,000 small tensors": ("lora", WORKLOADS["lora"].shapes[:2] * 5000),
}


def compare(pair: str, contender: Contender, dtype: torch.dtype) -> str:
    name, shapes = PAIRS[pair]
    small = contender.build(WORKLOADS[name].parameters(dtype, CPU), lr=1e-5)
    small.step()
    params = dataclasses.replace(WORKLOADS[name], shapes=shapes).parameters(dtype, CPU)
    large, before = contender.build(params, lr=1e-5), resident_bytes()
    peak = peak_bytes(lambda: [large.step() for _ in range(10)]) - before
    for _ in range(10):
        small.step()
    times = timing.interleave({"large": large.step, "small": small.step}, 15, CPU)
    report = surestep.describe(large)
    ratio = timing.ratio(times["large"], times["small"]) * surestep.describe(small).numel
    figures = (figure / report.numel for figure in (ratio, report.state_bytes, peak))
    return f"| {pair} | {contender.name} | {dtype} | {' | '.join(f'{x:.2f}' for x in figures)} |"


def check_huge() -> None:
    """Step both ends of a huge tensor, and compare them with small tensors of the same values."""
    edge, tail = 2**16, 37
    weight = torch.nn.Parameter(torch.ones(2**31 + edge + tail, dtype=torch.bfloat16))
    weight.grad = torch.full_like(weight, 0.5)
    # The last part reaches from before element 2^31 to the end.
    parts = slice(0, edge), slice(2**31 - edge, None)
    for part in parts:
        grad = weight.grad[part].uniform_(0.5, 1.5)
        grad *= torch.randint(2, grad.shape) * 2 - 1
    twins = [torch.nn.Parameter(weight.detach()[part].clone()) for part in parts]
    for twin, part in zip(twins, parts):
        twin.grad = weight.grad[part].clone()
    options = {"lr": 0.125, "weight_decay": 0.0, "state_bits": 8, "weight_rounding": "nearest"}
    huge = surestep.AdamW([weight], **options)
    small = surestep.AdamW(twins, backend="portable", **options)

    for step in range(3):
        seconds = timing.seconds(huge.step, CPU)
        small.step()
        for twin, part in zip(twins, parts):
            # The first step is exact. Later ones read state that was rounded with other noise.
            actual = weight.detach()[part]
            torch.testing.assert_close(actual, twin.detach(), rtol=0, atol=0.025 * step)
            assert ((actual - 1).abs() > 0.1 * (step + 1)).all()
    lowest, highest = weight.detach()[edge : parts[1].start].aminmax()
    assert 0.6 < lowest <= highest < 0.65
    size = surestep.describe(huge).state_bytes / weight.numel()
    print(f"{weight.numel():,} elements: both ends and the middle are right")
    print(f"{seconds:.2f} s a step, {size:.2f} bytes of state each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--huge", action="store_true", help="check the one huge tensor instead")
    if parser.parse_args().huge:
        check_huge()
        return
    print("| Model | Optimizer | Weights | Time a parameter, over 1x | State bytes | Peak bytes |")
    print("|---|---|---|---|---|---|")
    # A new process for each, so that no freed memory is reused unseen.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for pair in PAIRS:
            for dtype, contenders in OURS.items():
                for contender in contenders:
                    print(pool.apply(compare, (pair, contender, dtype)), flush=True)


if __name__ == "__main__":
    main()
