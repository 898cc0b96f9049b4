"""A signal's handler, at any line of a step, finds the step either undone or whole."""

import faulthandler
import gc
import itertools
import signal
import sys
from functools import partial

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.step import interrupts
from tests.backward.test_in_backward import past_the_trial
from tests.support import (
    ROOT,
    all_params,
    assert_identical,
    laid_out,
    set_gradients,
    snapshot,
    train,
    use_small_chunks,
)


def with_signal(action, at_line, number=signal.SIGINT):
    """Raise a real signal at one of surestep's lines. Return how many lines ran."""
    count, source = 0, str(ROOT / "src")

    def trace(frame, event, _):
        nonlocal count
        if event == "line":
            count += 1
            if count == at_line:
                signal.raise_signal(number)
        return trace if frame.f_code.co_filename.startswith(source) else None

    # A collection would run the finalizers of other tests' optimizers. Their lines would count,
    # and Python swallows what is raised in them.
    gc.disable()
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
        gc.enable()
    return count


@pytest.fixture(autouse=True)
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("warm", [0, 1])
def test_an_interrupted_step_is_undone_or_whole(setup, fast_target, warm, monkeypatch):
    use_small_chunks(monkeypatch)

    def ready():
        large, small = setup.params(fast_target)
        params = [Parameter(laid_out(large.detach(), "inset")), small]
        optimizer = setup.build(params, fast_target, max_grad_norm=1.0)
        train(optimizer, steps=warm)
        set_gradients(optimizer, warm)
        return optimizer

    ready().step()
    before = snapshot(optimizer := ready())
    lines, after, outcomes = with_signal(optimizer.step, 0), snapshot(optimizer), set()
    for line in range(1, lines * 9 // 10, lines // 12):
        with pytest.raises(KeyboardInterrupt):
            with_signal((optimizer := ready()).step, line)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        is_undone = torch.equal(all_params(optimizer)[0], before[0]["weight"])
        outcomes.add(is_undone)
        if is_undone:
            assert_identical(snapshot(optimizer), before)
            optimizer.step()
        assert_identical(snapshot(optimizer), after)
    assert outcomes == {False, True}


def test_an_interrupted_load_is_undone_or_whole():
    def trained(steps, lr):
        params = [Parameter(torch.ones(size)) for size in (4096, 5)]
        train(optimizer := surestep.AdamW(params, torch.tensor(lr), state_bits=8), steps=steps)
        return optimizer

    saved, old = trained(2, 0.5).state_dict(), trained(1, 0.25).state_dict()
    outcomes, lines = set(), with_signal(partial(trained(1, 0.25).load_state_dict, saved), 0)
    for line in [*range(1, lines - 100, lines // 20), *range(lines - 100, lines - 10, 3)]:
        # A traced line may be the one that would have left a `no_grad` block.
        with pytest.raises(KeyboardInterrupt), torch.enable_grad():
            with_signal(partial((optimizer := trained(1, 0.25)).load_state_dict, saved), line)
        outcomes.add(is_whole := optimizer.param_groups[0]["lr"].item() == 0.5)
        assert_identical(optimizer.state_dict(), saved if is_whole else old)
    assert outcomes == {False, True}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_handler_that_saves_sees_a_step_undone_or_whole(number, in_backward):
    # Two formats, and so two launches.
    params = [Parameter(torch.ones(size)) for size in (4096, 5, 4096)]
    optimizer, seen = surestep.AdamW(params, state_bits=8), []
    if in_backward:
        surestep.step_in_backward(optimizer)

    def iteration():
        sum(param.sum() for param in params).backward()
        optimizer.step()
        optimizer.zero_grad()

    def save(*_):
        seen.append({entry["step"].item() for entry in optimizer.state_dict()["state"].values()})

    previous = signal.signal(number, save)
    try:
        for _ in range(2):  # These have more to do than later ones.
            iteration()
        # The count of lines varies a little, with where the gradients are allocated.
        for line in itertools.count(1, 7):
            if with_signal(iteration, line, number) < line:
                break
            assert signal.getsignal(number) is save
    finally:
        signal.signal(number, previous)
    assert [len(counts) for counts in seen] == [1] * (line // 7)
    assert {counts.pop() - taken for taken, counts in enumerate(seen, 2)} == {0, 1}


def test_every_held_signal_is_delivered_though_one_handler_raises():
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append("saved"))
    try:
        hold = interrupts.Hold()
        for number in (signal.SIGINT, signal.SIGUSR1):
            signal.raise_signal(number)
        assert not seen
        with pytest.raises(KeyboardInterrupt):
            hold.release()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert seen == ["saved"]


def test_ctrl_c_works_after_a_backward_pass_that_no_step_follows():
    optimizer = surestep.AdamW([param := Parameter(torch.ones(5))])
    handle = past_the_trial(optimizer)
    param.sum().backward()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    handle.remove()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_between_passes_a_signal_waits_for_the_step_unless_it_is_repeated():
    optimizer = surestep.AdamW(params := [Parameter(torch.ones(5)) for _ in range(2)])
    past_the_trial(optimizer)
    params[0].sum().backward()
    signal.raise_signal(signal.SIGINT)
    params[1].sum().backward()
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    optimizer.zero_grad()
    params[0].sum().backward()
    signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    optimizer.step()


def test_a_handler_that_c_code_has_installed_survives_a_step(tmp_path):
    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        train(surestep.AdamW([Parameter(torch.ones(5))]))
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)
    assert "most recent call first" in (tmp_path / "dump").read_text()
