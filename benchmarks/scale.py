"""Check that time and memory grow in step with the model. It needs Linux and 18 GB.

python -m benchmarks.scale           # ten times distilgpt2, and ten times the LoRA tensors
python -m benchmarks.scale --huge    # one tensor of over 2^31 elements
"""

import argparse
import dataclasses
import multiprocessing

import torch

import surestep
from benchmarks import results
from benchmarks.resident import peak_bytes, resident_bytes
from surestep.cli import timing
from surestep.cli.contenders import OURS, Contender, lion, muon, sgd
from surestep.cli.workloads import WORKLOADS, hidden_matrices

CPU = torch.device("cpu")
CONTENDERS = {
    torch.float32: OURS[torch.float32],
    torch.bfloat16: (*OURS[torch.bfloat16], lion(8), sgd(8), muon(8)),
}


def compare(name: str, contender: Contender, dtype: torch.dtype) -> list[float]:
    """Return the time for each parameter at ten times the size over the usual, and the peak."""
    shapes, rounds = WORKLOADS[name].shapes, 15
    if "Muon" in contender.name:  # Its steps are slow, so it gets one layer's matrices, and ten's.
        shapes, rounds = hidden_matrices(shapes)[:4] if name == "distilgpt2" else shapes, 5
    usual = dataclasses.replace(WORKLOADS[name], shapes=shapes)
    small = contender.build(usual.parameters(dtype, CPU), lr=1e-5)
    small.step()
    params = dataclasses.replace(usual, shapes=shapes * 10).parameters(dtype, CPU)
    large, before = contender.build(params, lr=1e-5), resident_bytes()
    peak = peak_bytes(lambda: [large.step() for _ in range(10)]) - before
    for _ in range(10):
        small.step()
    times = timing.interleave({"large": large.step, "small": small.step}, rounds, CPU)
    ratio = timing.ratio(times["large"], times["small"]) / 10
    return [round(ratio, 2), round(peak / surestep.describe(large).numel, 2)]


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
    rows = {}
    # A new process for each, so that no freed memory is reused unseen.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for dtype, contenders in CONTENDERS.items():
            for each in contenders:
                key = f"{each.name} | {str(dtype).removeprefix('torch.')}"
                rows[key] = [pool.apply(compare, (w, each, dtype)) for w in ("distilgpt2", "lora")]
                print(key, rows[key], flush=True)
    results.record("scale", rows)


if __name__ == "__main__":
    main()
