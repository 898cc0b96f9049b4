"""Times of steps: on the device, on the host, in the backward pass, and with other tiles."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import surestep
from surestep import backends
from surestep.cli import contenders, floor, timing
from surestep.cli.contenders import BASELINE, Contender
from surestep.cli.workloads import WORKLOADS, Workload, hidden_matrices

Row = dict[str, Any]
Case = tuple[Row, Callable[[], Row]]
"""A row's labels, and a function that measures the rest."""

FP32, BF16 = torch.float32, torch.bfloat16
_WARM_STEPS = 10
_REHEARSAL = Workload("a rehearsal", [(64, 64), (5,)])
# Most promising first: tile and warps for the elementwise rules, warps and registers for MicroAdam.
TILES = [(2048, 4), (1024, 2), (4096, 8), (1024, 4), (2048, 8), (4096, 4), (512, 1)]
MICRO_TILES = [(2, 96), (2, 128), (1, 255), (1, 128), (4, 64)]


def is_rehearsal(device: torch.device) -> bool:
    return device.type == "cpu"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _large(device: torch.device) -> Workload:
    if is_rehearsal(device):
        return _REHEARSAL
    has_room = torch.cuda.get_device_properties(device).total_memory > 60e9
    return WORKLOADS["1b" if has_room else "distilgpt2"]


def _rounds(device: torch.device) -> int:
    return 1 if is_rehearsal(device) else 15


def _milliseconds(times: Sequence[float]) -> float:
    return round(statistics.median(times) * 1e3, 4)


def _warm(contender: Contender, workload: Workload, params: list[Tensor]) -> torch.optim.Optimizer:
    optimizer = contender.build(workload.groups(params))
    for _ in range(1 if is_rehearsal(params[0].device) else _WARM_STEPS):
        optimizer.step()
    return optimizer


def _device_times(
    contender: Contender, workload: Workload, dtype: torch.dtype, device: torch.device
) -> Row:
    """Time a step beside torch fused and a copy.

    `step_ms` runs from an idle device to an idle device. For `device_ms` the step is queued behind
    two copies, which hide the host's time, and theirs is taken off.
    """
    params = workload.parameters(dtype, device)
    ours, fused = (_warm(each, workload, params) for each in (contender, BASELINE))
    copy, copied = floor.streaming_loop(params)
    functions = {
        "queued": lambda: (copy(), copy(), ours.step()),
        "fused queued": lambda: (copy(), copy(), fused.step()),
        "copies": lambda: (copy(), copy()),
        "step": ours.step,
        "fused step": fused.step,
    }
    times = timing.interleave(functions, _rounds(device), device)
    copies = statistics.median(times["copies"])
    busy, fused_busy = ([t - copies for t in times[key]] for key in ("queued", "fused queued"))
    state, count = contenders.state_bytes(ours), sum(map(Tensor.numel, params))
    least = floor.step_bytes(params, state, clips=False) * copies / (2 * copied)
    return {
        "parameters": count,
        "state_bytes": round(state / count, 3),
        "step_ms": _milliseconds(times["step"]),
        "step_over_torch_fused": round(timing.ratio(times["step"], times["fused step"]), 3),
        "device_ms": _milliseconds(busy),
        "device_over_torch_fused": round(timing.ratio(busy, fused_busy), 3),
        "device_over_floor": round(statistics.median(busy) / least, 3),
        "copy_gb_per_s": round(2 * copied / copies / 1e9, 1),
    }


def _cases(
    measure: Callable[..., Row],
    entrants: Sequence[tuple[Contender, torch.dtype]],
    workload: Workload,
    device: torch.device,
) -> Iterator[Case]:
    for contender, dtype in entrants:
        labels = {"optimizer": contender.name, "weights": dtype_name(dtype)}
        yield labels, partial(measure, contender, workload, dtype, device)


def _each(table: dict[torch.dtype, Sequence[Contender]]) -> list[tuple[Contender, torch.dtype]]:
    return [(contender, dtype) for dtype in (BF16, FP32) for contender in table.get(dtype, ())]


def ours(device: torch.device) -> Iterator[Case]:
    entrants = [
        *_each(contenders.OURS),
        *_each(dict.fromkeys((BF16, FP32), (BASELINE,))),
        *_each(contenders.LION_AND_SGD),
        (contenders.adamw(4), FP32),
        (contenders.MICRO_ADAM, BF16),
        (contenders.TORCH_SGD, FP32),
    ]
    return _cases(_device_times, entrants, _large(device), device)


def _training_times(
    contender: Contender, workload: Workload, dtype: torch.dtype, device: torch.device
) -> Row:
    """Time two backward passes that cost next to nothing and a step, with and without an option."""

    def iteration(each: Contender) -> Callable[[], None]:
        params = workload.parameters(dtype, device)
        optimizer, grads = _warm(each, workload, params), [param.grad for param in params]

        def run() -> None:
            optimizer.zero_grad()
            for _ in range(2):
                torch.autograd.backward(params, grads)
            optimizer.step()

        run()
        return run

    functions = {"with": iteration(contender), "without": iteration(contenders.adamw(8))}
    own, usual = timing.interleave(functions, _rounds(device), device).values()
    return {"ms": _milliseconds(own), "over_without": round(timing.ratio(own, usual), 3)}


def _average_times(workload: Workload, device: torch.device, offload_state: bool) -> Row:
    params = workload.parameters(BF16, device)
    ema, (copy, _) = surestep.EMA(params, offload_state=offload_state), floor.streaming_loop(params)
    ema.step(params)
    functions = {"step": partial(ema.step, params), "copy": copy}
    own, copies = timing.interleave(functions, _rounds(device), device).values()
    return {"step_ms": _milliseconds(own), "over_a_copy": round(timing.ratio(own, copies), 3)}


def less_memory(device: torch.device) -> Iterator[Case]:
    workload, usual = _large(device), contenders.adamw(8)
    entrants = [
        (replace(usual, name=f"{usual.name}, {key}", options=usual.options | {key: value}), BF16)
        for key, value in (("grad_bits", 8), ("offload_state", True))
    ]
    yield from _cases(_training_times, entrants, workload, device)
    for is_offloaded in (False, True):
        labels = {"optimizer": "EMA" + ", offload_state" * is_offloaded, "weights": "bfloat16"}
        yield labels, partial(_average_times, workload, device, is_offloaded)


def sums(device: torch.device) -> Iterator[Case]:
    entrants = [(contenders.replacement(name), BF16) for name in contenders.REPLACED]
    return _cases(_device_times, entrants, _large(device), device)


def peers(device: torch.device) -> Iterator[Case]:
    # DeepSpeed's optimizer is for the CPU. torchao compiles for each shape, so it comes last.
    left_out = ("deepspeed", "torchao" if is_rehearsal(device) else None)
    known = (*contenders.PEERS, contenders.LION_PYTORCH, contenders.TORCH_DEFAULT)
    present = [peer for peer in known if peer.is_installed and peer.package not in left_out]
    entrants = _each(dict.fromkeys((BF16, FP32), present))
    entrants.sort(key=lambda entrant: entrant[0].package == "torchao")
    return _cases(_device_times, entrants, _large(device), device)


def _muon_times(
    contender: Contender, workload: Workload, dtype: torch.dtype, device: torch.device
) -> Row:
    params, rivals = workload.parameters(dtype, device), [contender, contenders.TORCH_MUON]
    steps = {c.name: _warm(c, workload, params).step for c in rivals if c.is_installed}
    own, *theirs = timing.interleave(steps, _rounds(device), device).values()
    ratios = {"over_torch_muon": round(timing.ratio(own, theirs[0]), 3)} if theirs else {}
    return {"tensors": len(params), "step_ms": _milliseconds(own), **ratios}


def muon(device: torch.device) -> Iterator[Case]:
    large = replace(workload := _large(device), shapes=hidden_matrices(workload.shapes))
    for workload in [large] if is_rehearsal(device) else [large, WORKLOADS["muon-large"]]:
        yield from _cases(_muon_times, _each(contenders.MUON), workload, device)


def _host_times(
    contender: Contender, workload: Workload, dtype: torch.dtype, device: torch.device
) -> Row:
    """Time how long `step()` takes to return, with gradients that have moved, as in training."""
    params = workload.parameters(dtype, device)
    grads = [[param.grad for param in params], [param.grad.clone() for param in params]]
    times: dict[Any, list[float]] = {_warm(c, workload, params): [] for c in (contender, BASELINE)}
    for index in range(2 * _rounds(device)):
        for param, grad in zip(params, grads[index % 2]):
            param.grad = grad
        for optimizer, seconds in times.items():
            timing.wait(device)
            start = time.perf_counter()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
    own, fused = times.values()
    return {
        "tensors": len(params),
        "host_ms": _milliseconds(own),
        "host_over_torch_fused": round(timing.ratio(own, fused), 3),
    }


def host(device: torch.device) -> Iterator[Case]:
    for name in ["lora"] if is_rehearsal(device) else ["lora", "distilgpt2", "lora-groups"]:
        for labels, measure in _cases(_host_times, _each(contenders.OURS), WORKLOADS[name], device):
            yield {"workload": name, **labels}, measure


def _backward_times(
    contender: Contender, workload: Workload, dtype: torch.dtype, device: torch.device
) -> Row:
    """Time a backward pass that costs next to nothing, a step and a scheduler, in both modes."""

    def iteration(is_in_backward: bool) -> Callable[[], None]:
        params = workload.parameters(dtype, device)
        optimizer, grads = _warm(contender, workload, params), [param.grad for param in params]
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        if is_in_backward:
            surestep.step_in_backward(optimizer)

        def run() -> None:
            optimizer.zero_grad()
            torch.autograd.backward(params, grads)
            optimizer.step()
            schedule.step()

        run()
        return run

    functions = {"ordinary_ms": iteration(False), "in_backward_ms": iteration(True)}
    times = timing.interleave(functions, _rounds(device), device)
    return {
        "tensors": len(workload.shapes),
        **{key: _milliseconds(seconds) for key, seconds in times.items()},
        "over_ordinary": round(timing.ratio(times["in_backward_ms"], times["ordinary_ms"]), 3),
    }


def in_backward(device: torch.device) -> Iterator[Case]:
    entrants = [(contenders.adamw(32), FP32), (contenders.adamw(4), BF16)]
    small = replace(WORKLOADS["lora"], shapes=WORKLOADS["lora"].shapes[:300])
    for workload in [small] if is_rehearsal(device) else [small, WORKLOADS["distilgpt2"]]:
        yield from _cases(_backward_times, entrants, workload, device)


def _tuned(module: str, constants: Row, measure: Callable[[], Row]) -> Row:
    from surestep.backends.triton import kernel

    backends.choose.cache_clear()
    kernel.load.cache_clear()
    with mock.patch.multiple(f"surestep.backends.triton.{module}", **constants):
        return measure()


def sweep(device: torch.device) -> Iterator[Case]:
    # Only large tensors, so that each row compiles one kernel.
    shapes = [(64, 64)] if is_rehearsal(device) else [(4096, 4096)] * 16
    workload, count = Workload("large matrices", shapes), 2 if is_rehearsal(device) else None
    formats = [(contenders.adamw(bits), BF16) for bits in (4, 8, 16)][: count and 1]
    settings = [
        *(("elementwise", {"TILE": a, "WARPS": b}, formats) for a, b in TILES[:count]),
        *(
            ("micro_adam", {"WARPS": a, "REGISTERS": b}, [(contenders.MICRO_ADAM, FP32)])
            for a, b in MICRO_TILES[: count and 1]
        ),
    ]
    for module, constants, entrants in settings:
        named = [(replace(c, options=c.options | {"backend": "triton"}), d) for c, d in entrants]
        for labels, measure in _cases(_device_times, named, workload, device):
            labels |= {key.lower(): value for key, value in constants.items()}
            yield labels, partial(_tuned, module, constants, measure)
