"""What only a GPU can show. `make gpu-check` runs these."""

import copy
import io
import signal
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.backward import buckets
from surestep.step.planner import Planner
from tests.backward.test_in_backward import past_the_trial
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
    laid_out,
    needs_gpu,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)

pytestmark = needs_gpu
GPU = Target("auto", "cuda:0")


@contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(optimizer):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return graph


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


@pytest.mark.parametrize("backend", ["triton", "portable"])
@pytest.mark.parametrize(("device_lr", "limit"), [(False, None), (True, None), (False, 1.0)])
def test_a_step_never_waits_for_the_device(setup, device_lr, limit, backend):
    lr = torch.tensor(0.1, device="cuda") if device_lr else 0.1
    groups = [{"params": [p]} for p in setup.params(GPU)]
    optimizer = setup.build(groups, Target(backend, GPU.device), lr=lr)
    optimizer.max_grad_norm = limit
    train(optimizer)
    set_gradients(optimizer, 3)
    optimizer.param_groups[0]["lr"] *= 0.5
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    (slept := torch.cuda.Event()).record()
    with no_waits():
        optimizer.step()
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


def test_after_one_step_a_capture_with_clipping_compiles_nothing_at_any_size(monkeypatch):
    from triton.compiler import CompiledKernel

    from surestep.backends.triton import port

    # The table of this weight's tiles would not fit, as that of a billion elements does not.
    monkeypatch.setattr(port, "_RESERVE", 320)
    monkeypatch.setattr(port.port_of(torch.device(GPU.device)), "_reserve", torch.empty(0))
    setup, lr = Setup("adamw", surestep.AdamW), torch.tensor(0.1, device="cuda")
    replayed, plain = (
        setup.build(setup.params(GPU, [(90, 8192)]), GPU, lr=lr, max_grad_norm=1.0) for _ in "ab"
    )
    train(plain, steps=2)
    train(replayed, steps=1)
    set_gradients(replayed, 1)
    monkeypatch.setattr(CompiledKernel, "__init__", lambda *_: pytest.fail("compiled a kernel"))
    captured(replayed).replay()
    assert_identical(snapshot(replayed), snapshot(plain))


@pytest.mark.parametrize("bits", [8, 4])
def test_an_edit_between_replays_takes_effect_and_checkpoints_stay_current(bits):
    setup = Setup("adamw", surestep.AdamW, options={"state_bits": bits})
    replayed, plain = pair(setup, lr=torch.tensor(0.1, device="cuda"))
    train(replayed, plain, steps=1)
    for optimizer, step in ((replayed, captured(replayed).replay), (plain, plain.step)):
        optimizer.state[all_params(optimizer)[0]]["exp_avg"][:64] = 0
        step()
        step()
    assert_identical(snapshot(replayed), snapshot(plain))
    assert_identical(replayed.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.parametrize("backend", ["triton", "portable"])
def test_a_step_is_skipped_on_the_device(setup, backend):
    target = Target(backend, GPU.device)
    optimizer = setup.build(setup.params(target), target, max_grad_norm=1.0)
    train(optimizer, steps=2)
    before = snapshot(optimizer)
    all_params(optimizer)[1].grad[3] = torch.inf
    with no_waits():
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert optimizer.skipped_steps == 1


def test_bits_do_not_depend_on_alignment(setup):
    aligned = setup.build(params := setup.params(GPU), GPU)
    shifted = setup.build([Parameter(laid_out(p.detach(), "misaligned")) for p in params], GPU)
    train(aligned, shifted)
    assert_identical(snapshot(shifted), snapshot(aligned))


@pytest.mark.parametrize("carry", [through_a_file, copy.deepcopy])
@pytest.mark.parametrize("bits", [32, 8])
def test_torch_never_waits_after_resuming_from_our_checkpoint(bits, carry):
    setup = Setup("adamw", surestep.AdamW, options={"state_bits": bits})
    ours = setup.build(params := setup.params(GPU, [(67, 65), (67, 65)]), GPU)
    train(ours)
    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(carry(ours.state_dict()))
    with no_waits():
        theirs.step()
    assert [theirs.state[param]["step"].item() for param in params] == [4, 4]


def test_the_step_counter_prints_as_torchs_does():
    train(optimizer := surestep.AdamW([param := Parameter(torch.ones(3, device="cuda"))]))
    step = optimizer.state[param]["step"]
    assert (f"{step:.0f}", f"{step}", repr(step)) == ("3", "3.0", "tensor(3., device='cuda:0')")


def test_a_signal_between_two_backward_passes_waits_for_the_step():
    params = [Parameter(torch.ones(64, device="cuda")) for _ in range(2)]
    optimizer, seen = surestep.AdamW(params), []

    def handler(*_):
        seen.append([int(optimizer.state[param]["step"]) for param in params])

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        handle = surestep.step_in_backward(optimizer)
        for is_signalled in (False, True):
            params[0].sum().backward()
            if is_signalled:
                signal.raise_signal(signal.SIGTERM)
            params[1].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        signal.raise_signal(signal.SIGTERM)
        handle.remove()
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [[2, 2], [2, 2]]


WITH_SUMS = [
    Setup("prodigy", surestep.Prodigy, BF16, {"state_bits": 8, "slice_p": 3, "d0": 0.01}),
    Setup("adafactor", surestep.Adafactor, BF16, {"relative_step": False, "beta1": 0.9}),
    Setup("schedule-free", surestep.AdamWScheduleFree),
]


@pytest.mark.parametrize("backend", ["triton", "portable"])
@pytest.mark.parametrize("setup", WITH_SUMS, ids=str)
def test_a_step_with_sums_never_waits(setup, backend):
    optimizer = setup.build(setup.params(GPU), Target(backend, GPU.device), max_grad_norm=1.0)
    getattr(optimizer, "train", bool)()
    train(optimizer, steps=2)
    with no_waits():
        optimizer.step()


@pytest.mark.parametrize("setup", WITH_SUMS, ids=str)
def test_a_replayed_graph_with_sums_equals_ordinary_steps(setup):
    replayed, plain = pair(setup, lr=torch.tensor(0.1, device="cuda"))
    for optimizer in (replayed, plain):
        getattr(optimizer, "train", bool)()
    train(replayed, plain, steps=1)
    graph = captured(replayed)
    for step in (graph.replay, plain.step) * 3:
        step()
    assert_identical(snapshot(replayed), snapshot(plain))
    assert_identical(*(each.state_dict()["param_groups"] for each in (replayed, plain)))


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
