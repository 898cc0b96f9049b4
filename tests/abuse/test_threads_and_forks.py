"""Other threads and forked processes change no bit of a step, and do not hang it."""

import hashlib
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader

from surestep.backends.llvm import threads
from surestep.state.coded import stored_tensors
from tests.support import (
    SETUPS,
    all_params,
    assert_identical,
    run_python,
    set_gradients,
    snapshot,
    train,
)

SHAPES = [(300, 301), (33,)]
"""Large enough for a step to use several threads."""
PATIENCE = 120
"""Seconds after which a process counts as hung."""

forks = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)


def test_two_threads_step_two_optimizers_from_their_first_compile_on():
    printed = run_python("-m", "tests.abuse.two_threads", timeout=2 * PATIENCE)
    assert set(printed.split()) == set(map(str, SETUPS))


def digest(optimizer):
    """Hash weights and state with no parallel torch op, since those hang in a forked child."""
    params, result = all_params(optimizer), hashlib.sha256()
    for tensor in (
        *params,
        *(v for param in params for v in stored_tensors(optimizer.state[param]).values()),
    ):
        result.update(tensor.detach().view(-1).view(torch.uint8).numpy())
    return result.hexdigest()


@forks
def test_steps_before_between_and_after_forked_data_loader_workers(setup, set_threads):
    alone, beside = (setup.build(setup.params(shapes=SHAPES)) for _ in range(2))
    train(alone, steps=6)
    set_threads(3)
    train(beside, steps=1)
    loader = DataLoader(
        range(1, 5), None, num_workers=2, multiprocessing_context="fork", timeout=PATIENCE
    )
    for step in loader:
        train(beside, steps=1, start=step)
    train(beside, steps=1, start=5)
    assert_identical(snapshot(beside), snapshot(alone))


@forks
def test_a_data_loader_worker_may_build_and_step_an_optimizer(setup, set_threads):
    def trained(steps):
        optimizer = setup.build(setup.params(shapes=SHAPES))
        train(optimizer, steps=steps)
        return digest(optimizer)

    set_threads(3)
    expected = trained(2)
    loader = DataLoader(
        [2],
        None,
        num_workers=1,
        collate_fn=trained,
        multiprocessing_context="fork",
        timeout=PATIENCE,
    )
    assert list(loader) == [expected]


@forks
@pytest.mark.parametrize("openmp", [True, False])
def test_a_forked_child_steps_its_copy_on_several_threads(setup, openmp, set_threads, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    set_threads(3)
    optimizer = setup.build(setup.params(shapes=SHAPES))
    train(optimizer, steps=1)
    set_gradients(optimizer, 1)
    context, before = multiprocessing.get_context("fork"), digest(optimizer)
    receiver, sender = context.Pipe(duplex=False)

    def step():
        optimizer.step()
        sender.send(digest(optimizer))

    child = context.Process(target=step)
    child.start()
    sender.close()
    try:
        assert receiver.poll(PATIENCE), "the child hangs"
        in_child = receiver.recv()
    finally:
        child.kill()
        child.join()
    assert digest(optimizer) == before
    optimizer.step()
    assert digest(optimizer) == in_child != before


@forks
def test_a_child_that_is_forked_while_another_thread_compiles_can_compile():
    script = """
import os, signal, threading, torch, surestep
from llvmlite import binding

def step(dtype):
    (param := torch.nn.Parameter(torch.ones(5, dtype=dtype))).grad = torch.ones(5, dtype=dtype)
    surestep.SGD([param], lr=0.5, backend="llvm").step()
    return param[0].item()

parse, is_compiling = binding.parse_assembly, threading.Event()
binding.parse_assembly = lambda text: is_compiling.set() or parse(text)
threading.Thread(target=step, args=[torch.float32]).start()
is_compiling.wait()
if not os.fork():
    signal.alarm(60)
    print(step(torch.bfloat16), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python("-c", script) == "0.5\n"
