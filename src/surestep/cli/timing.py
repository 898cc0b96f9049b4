"""Time several functions in turn, so that a drifting machine affects all of them alike."""

import random
import statistics
import time
from collections.abc import Callable

import torch

_SLOW_ROUNDS = 3
"""A slow function sits out the rounds after these."""
_SLOW_RATIO = 5
"""A function is slow if it takes this many times as long as the first one."""
_SLOW_SECONDS = 20
"""A function is also slow once its calls have taken this long in all."""


def wait(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def seconds(function: Callable[[], object], device: torch.device) -> float:
    wait(device)
    start = time.perf_counter()
    function()
    wait(device)
    return time.perf_counter() - start


def _is_slow(times: list[float], reference: list[float]) -> bool:
    return min(times) >= _SLOW_RATIO * min(reference) or sum(times) >= _SLOW_SECONDS


def interleave(
    functions: dict[str, Callable[[], object]],
    rounds: int,
    device: torch.device,
    after_round: Callable[[], None] = lambda: None,
    prepare: Callable[[int], None] = lambda _: None,
) -> dict[str, list[float]]:
    """Return each function's seconds in each round. The order changes from round to round.

    `prepare` is given the round's number before each call, and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in functions}
    reference, shuffler = next(iter(times.values())), random.Random(0)
    for index in range(rounds):
        for name in shuffler.sample(list(functions), len(functions)):
            if index < _SLOW_ROUNDS or not _is_slow(times[name], reference):
                prepare(index)
                times[name].append(seconds(functions[name], device))
        after_round()
    return times


def ratio(times: list[float], reference: list[float]) -> float:
    """Return the median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(times, reference))
