"""Train a GPT of 126M parameters on the bytes of Python's standard library, with each format."""

import math
import time
from collections.abc import Iterator
from functools import partial

import torch

import surestep
from benchmarks import resident
from benchmarks.gpu.steps import BF16, FP32, Case, Row, dtype_name, is_rehearsal
from examples.tiny_gpt import TinyGPT, python_source, sample
from surestep.cli import timing
from surestep.cli.contenders import BASELINE, MICRO_ADAM, Contender, adamw, lion, sgd

MUON_ADAMW_8 = Contender("surestep MuonAdamW 8-bit", "surestep:MuonAdamW", {"state_bits": 8})
_RUNS = [
    (BASELINE, FP32, 3e-4),
    *((adamw(bits), BF16, 3e-4) for bits in (16, 8, 4)),
    (BASELINE, BF16, 3e-4),
    *((adamw(bits), FP32, 3e-4) for bits in (32, 8)),
    (MICRO_ADAM, FP32, 1e-4),
    (lion(8), BF16, 3e-5),
    (sgd(8), BF16, 1e-2),
    (MUON_ADAMW_8, BF16, 3e-4),
]
"""Each optimizer, with the dtype of its weights and an lr that is usual for it, and not tuned."""
_SIZES, _REHEARSAL = (896, 13, 16, 512, 150), (64, 1, 2, 16, 5)
"""The width, the layers, a batch's rows, the context, and the steps."""
_UNTIMED_STEPS = 3


def _train(
    contender: Contender, dtype: torch.dtype, lr: float, in_backward: bool, device: torch.device
) -> Row:
    width, layers, rows, context, steps = _REHEARSAL if is_rehearsal(device) else _SIZES
    torch.manual_seed(0)
    with device:
        model = TinyGPT(width, layers, heads=width // 64, context=context).to(dtype)
    optimizer = contender.build(model if contender is MUON_ADAMW_8 else model.parameters(), lr=lr)
    if in_backward:
        surestep.step_in_backward(optimizer)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min(5 * (t + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * t / steps))
    )
    generator = torch.Generator().manual_seed(0)
    batches, held_out = (
        sample(text, count * rows, context + 1, generator).to(device).split(rows)
        for text, count in zip(python_source(), (steps, 4))
    )
    loss_of = torch.autocast(device.type, BF16)(model.forward)

    for step, batch in enumerate(batches):
        if step == _UNTIMED_STEPS:
            timing.wait(device)
            start = time.perf_counter()
        loss_of(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    timing.wait(device)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        loss = torch.stack(list(map(loss_of, held_out))).mean().item()
    return {
        "parameters": sum(param.numel() for param in model.parameters()),
        "steps": steps,
        "validation_loss": round(loss, 4),
        "tokens_per_s": round((steps - _UNTIMED_STEPS) * rows * context / seconds),
    }


def _with_peak(run: partial[Row], device: torch.device) -> Row:
    row: Row = {}
    if is_rehearsal(device):
        peak = resident.peak_bytes(lambda: row.update(run()))
    else:
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        row, peak = run(), torch.cuda.max_memory_allocated(device)
    return row | {"peak_mb": round(peak / 1e6)}


def runs(device: torch.device) -> Iterator[Case]:
    modes = [(*run, False) for run in _RUNS]
    modes.insert(4, (*_RUNS[3], True))
    for contender, dtype, lr, in_backward in modes:
        labels = {"optimizer": contender.name, "weights": dtype_name(dtype), "lr": lr}
        run = partial(_train, contender, dtype, lr, in_backward, device)
        yield labels | {"in_backward": in_backward}, partial(_with_peak, run, device)
