"""Ctrl-C, at any line of a step, leaves the step either undone or whole."""

import signal
import sys

import pytest
import torch
from torch.nn import Parameter

from surestep.planning import batches
from tests.support import (
    ROOT,
    all_params,
    assert_identical,
    laid_out,
    set_gradients,
    snapshot,
    train,
)


def step_with_sigint(optimizer, at_line):
    """Raise a real SIGINT at one of surestep's lines. Return how many lines ran."""
    count, source = 0, str(ROOT / "src")

    def trace(frame, event, _):
        nonlocal count
        if event == "line":
            count += 1
            if count == at_line:
                signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(source) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        optimizer.step()
    finally:
        sys.settrace(previous)
    return count


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("warm", [0, 1])
def test_an_interrupted_step_is_undone_or_whole(setup, fast_target, warm, monkeypatch):
    for name in ("_STAGED_CHUNK", "_PORTABLE_CHUNK_CPU", "_PORTABLE_CHUNK"):
        monkeypatch.setattr(batches, name, 2048)

    def ready():
        large, small = setup.params(fast_target)
        params = [Parameter(laid_out(large.detach(), "inset")), small]
        optimizer = setup.build(params, fast_target, max_grad_norm=1.0)
        train(optimizer, steps=warm)
        set_gradients(optimizer, warm)
        return optimizer

    ready().step()
    before = snapshot(optimizer := ready())
    lines, after, outcomes = step_with_sigint(optimizer, 0), snapshot(optimizer), set()
    for line in range(1, lines * 9 // 10, lines // 12):
        with pytest.raises(KeyboardInterrupt):
            step_with_sigint(optimizer := ready(), line)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        is_undone = torch.equal(all_params(optimizer)[0], before[0]["weight"])
        outcomes.add(is_undone)
        if is_undone:
            assert_identical(snapshot(optimizer), before)
            optimizer.step()
        assert_identical(snapshot(optimizer), after)
    assert outcomes == {False, True}
