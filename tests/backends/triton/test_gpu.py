"""What only a GPU can show. `make gpu-check` runs these."""

import io
from functools import partial

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.optimizers import buckets
from surestep.planning.planner import Planner
from tests.optimizers.test_in_backward import past_the_trial
from tests.support import (
    BF16,
    LLVM,
    PORTABLE,
    Setup,
    Target,
    all_params,
    assert_identical,
    clones,
    gradient,
    needs_gpu,
    set_gradients,
    snapshot,
    train,
)

pytestmark = needs_gpu
GPU = Target("auto", "cuda:0")


def pair(setup, **options):
    return [setup.build(setup.params(GPU), GPU, **options) for _ in range(2)]


def test_auto_picks_triton(setup):
    assert {row.backend for row in surestep.describe(pair(setup)[0]).parameters} == {"triton"}


def test_a_step_runs_on_the_current_stream(setup):
    aside, plain = pair(setup)
    train(aside, plain, steps=1)
    grads = [gradient(param, 1, index) for index, param in enumerate(all_params(aside))]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A step on any other stream would overtake the wait, and read the old gradients.
        torch.cuda._sleep(200_000_000)
        for param, grad in zip(all_params(aside), grads):
            param.grad.copy_(grad)
        aside.step()
    torch.cuda.synchronize()
    train(plain, steps=1, start=1)
    assert_identical(snapshot(aside), snapshot(plain))


@pytest.mark.parametrize("capacity", [1, 2**30])
@pytest.mark.parametrize("late", ["gradients", "update"])
def test_stepping_in_backward_is_in_order_with_another_stream(setup, capacity, late, monkeypatch):
    monkeypatch.setattr(buckets, "capacity", lambda _: capacity)
    aside, plain = pair(setup)
    past_the_trial(aside)
    past_the_trial(plain).remove()
    params = all_params(aside)
    grads = [gradient(param, 1, index) for index, param in enumerate(params)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        loss = sum((param * grad).sum() for param, grad in zip(params, grads))
    torch.cuda.synchronize()
    sleep, step = partial(torch.cuda._sleep, 200_000_000), Planner.step
    if late == "gradients":
        loss.register_hook(lambda _: sleep())
    else:
        monkeypatch.setattr(Planner, "step", lambda *a, **k: (sleep(), step(*a, **k)))
    loss.backward()
    after = snapshot(aside)
    aside.step()
    train(plain, steps=1, start=1)
    assert_identical(after, snapshot(plain))


@pytest.mark.parametrize(("device_lr", "limit"), [(False, None), (True, None), (False, 1.0)])
def test_a_step_never_waits_for_the_device(setup, device_lr, limit):
    lr = torch.tensor(0.1, device="cuda") if device_lr else 0.1
    optimizer = setup.build([{"params": [p]} for p in setup.params(GPU)], GPU, lr=lr)
    optimizer.max_grad_norm = limit
    train(optimizer)
    set_gradients(optimizer, 3)
    optimizer.param_groups[0]["lr"] *= 0.5
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    (slept := torch.cuda.Event()).record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not slept.query()


@pytest.mark.parametrize(("groups", "limit"), [(1, None), (2, None), (2, 1.0)])
def test_a_replayed_graph_equals_ordinary_steps(setup, groups, limit):
    lrs = [torch.tensor(0.1, device="cuda") for _ in range(2)]
    replayed, plain = (
        setup.build([{"params": params[i::groups]} for i in range(groups)], GPU, lr=lr)
        for params, lr in zip((setup.params(GPU), setup.params(GPU)), lrs)
    )
    replayed.max_grad_norm = plain.max_grad_norm = limit
    train(replayed, plain, steps=1)
    set_gradients(replayed, 0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed.step()
    for step in range(1, 5):
        for index, param in enumerate(all_params(replayed)):
            param.grad.copy_(gradient(param, step, index))
        for lr in lrs:
            lr.fill_(0.1 / step)
        graph.replay()
        train(plain, steps=1, start=step)
    assert_identical(snapshot(replayed), snapshot(plain))


def test_a_replayed_graph_of_muon_equals_ordinary_steps():
    setup, shapes = Setup("muon", surestep.Muon, BF16, {"state_bits": 8}), [(67, 65), (24, 200)]
    lr = torch.tensor(0.1, device="cuda")
    replayed, plain = (setup.build(setup.params(GPU, shapes), GPU, lr=lr) for _ in range(2))
    train(replayed, plain, steps=1)
    set_gradients(replayed, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed.step()
    lr.fill_(0.05)
    graph.replay()
    train(plain, steps=1, start=1)
    assert_identical(snapshot(replayed), snapshot(plain))


@pytest.mark.parametrize(("steps", "message"), [(0, "one ordinary step"), (1, "freeze the lr")])
def test_a_capture_that_would_replay_wrongly_is_refused(setup, steps, message):
    optimizer, _ = pair(setup)
    train(optimizer, steps=steps)
    set_gradients(optimizer, 0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
        optimizer.step()


def test_a_checkpoint_moves_to_the_cpu_and_back_and_resumes(setup):
    unbroken = setup.build(params := setup.params(GPU), GPU)
    train(unbroken)
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    file.seek(0)
    on_cpu, resumed = setup.build(setup.params(LLVM), PORTABLE), setup.build(clones(params), GPU)
    on_cpu.load_state_dict(torch.load(file, weights_only=True))
    resumed.load_state_dict(on_cpu.state_dict())
    train(unbroken, resumed, start=3)
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_both_ends_of_more_than_2_to_the_31_elements_are_updated():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB of GPU memory")
    param = Parameter(torch.ones(2**31 + 4097, dtype=BF16, device="cuda"))
    param.grad = torch.ones_like(param)
    surestep.Adam([param], lr=0.25, state_bits=8, weight_rounding="nearest").step()
    assert all((part == 0.75).all() for part in param.split(2**28))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_spread_over_two_gpus(setup):
    plain = setup.build(params := setup.params(GPU), GPU, lr=torch.tensor(0.1, device="cuda:0"))
    moved = [
        Parameter(param.detach().to(f"cuda:{1 - i}", copy=True)) for i, param in enumerate(params)
    ]
    spread = setup.build(moved, GPU, lr=torch.tensor(0.1, device="cuda:0"))
    train(plain, spread)
    assert_identical(snapshot(spread), snapshot(plain))
    assert spread.state[moved[0]]["step"].device == moved[0].device
    assert torch.cuda.current_device() == 0
