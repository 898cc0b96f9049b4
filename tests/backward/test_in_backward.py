"""`step_in_backward`, in one process."""

import copy
import gc
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import surestep
from surestep.backends import devices
from surestep.backward import buckets
from surestep.backward.spent import SpentGradient
from surestep.step.passes import Direct
from tests.support import (
    LLVM,
    QUICK_PAIRS,
    Setup,
    all_params,
    assert_identical,
    needs_torch,
    refused,
    run_python,
    snapshot,
)

ADAMW = Setup("adamw", surestep.AdamW)


class Model(nn.Module):
    """Tied ends, a layer that runs twice, and one that runs only on request."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(65, 64), nn.Linear(64, 65)
        self.twice, self.rare = nn.Linear(64, 64), nn.Linear(64, 64, bias=False)
        self.head.weight = self.embed.weight
        self.call = lambda layer, x: layer(x)

    def forward(self, seed, rare=True):
        tokens = torch.randint(65, (9,), generator=torch.Generator().manual_seed(seed))
        x = self.embed(tokens.to(self.embed.weight.device))
        for layer in [self.twice, self.twice] + [self.rare] * rare:
            x = self.call(layer, x).tanh()
        return self.head(x).float().square().mean()


def build(setup=ADAMW, target=LLVM, **options):
    torch.manual_seed(0)
    model = Model().to(target.device, setup.dtype)
    first, *others = model.parameters()
    groups = [{"params": [first], "weight_decay": 0.0}, {"params": others}]
    return model, setup.build(groups, target, **options)


def fit(model, optimizer, steps=3, start=0, after_step=lambda: None):
    for step in range(start, start + steps):
        model(step, rare=step != 1).backward()
        optimizer.step()
        after_step()
        optimizer.zero_grad()


def past_the_trial(optimizer):
    """Switch the mode on, and take its first step, with zero gradients."""
    handle = surestep.step_in_backward(optimizer)
    sum(0 * param.sum() for param in all_params(optimizer)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return handle


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("setup", "target"), QUICK_PAIRS, ids=str)
def test_the_weights_equal_ordinary_steps_under_a_schedule(setup, target):
    runs = [build(setup, target), build(setup, target)]
    surestep.step_in_backward(runs[0][1])
    for model, optimizer in runs:
        fit(model, optimizer, after_step=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5).step)
    assert_identical(snapshot(runs[0][1]), snapshot(runs[1][1]))


@pytest.mark.parametrize(("capacity", "most"), [(1, 1), (10_000, 3), (2**23, 5)])
def test_gradients_live_until_their_bucket_is_full_and_none_after_backward(
    monkeypatch, capacity, most
):
    monkeypatch.setattr(buckets, "capacity", lambda _: capacity)
    (model, optimizer), plain, grads, held = build(), build(), [], []

    def count(param):
        grads.append(weakref.ref(param.grad))
        held.append(sum(grad() is not None for grad in grads))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(count)
    surestep.step_in_backward(optimizer)
    fit(model, optimizer, steps=2)
    model(2).backward()
    assert max(held) <= most
    assert [grad() for grad in grads] == [None] * 14
    fit(*plain)
    assert_identical(snapshot(optimizer), snapshot(plain[1]))


def test_a_bucket_holds_a_small_share_of_the_gradients_within_fixed_bounds():
    params = [
        torch.empty(n, device="meta", requires_grad=True) for n in (9, 2**20, 3 * 2**26, 2**36)
    ]
    assert [buckets.capacity([param]) for param in params] == [2**24, 2**22, 2**24, 2**28]


def test_reentrant_checkpointing_leaves_nothing_waiting():
    runs = [build(), build()]
    runs[0][0].call = lambda layer, x: (
        checkpoint(layer, x, use_reentrant=True) if layer.bias is None else layer(x)
    )
    surestep.step_in_backward(runs[0][1])
    for model, optimizer in runs:
        fit(model, optimizer, steps=1)
        model(0).backward()
    runs[1][1].step()
    assert_identical(snapshot(runs[0][1]), snapshot(runs[1][1]))


@pytest.mark.parametrize("removes", [False, True])
def test_a_backward_pass_that_fails_loses_no_gradient(removes):
    first, second = params = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    optimizer = surestep.SGD(params, lr=0.25)
    handle = past_the_trial(optimizer)
    (hidden := first * 1).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (hidden * second).sum().backward()
    if removes:
        handle.remove()
    optimizer.step()
    assert (first[0], second[0]) == (1, 0.75)


def test_a_refused_gradient_changes_nothing_and_the_others_are_kept():
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4))
    optimizer = surestep.AdamW(model.parameters())
    surestep.step_in_backward(optimizer)
    with refused(optimizer, RuntimeError, "sparse"):
        model(torch.tensor([1])).sum().backward()
    model[0].weight.grad = None
    optimizer.step()
    assert [entry["step"] for entry in optimizer.state.values()] == [1, 1]


def test_a_bucket_is_applied_on_the_stream_of_its_gradients(monkeypatch):
    events, current, recorded = [], ["main"], []

    @dataclass(frozen=True)
    class Stream:
        name: str
        device = torch.device("cuda")

        def record_event(self):
            return None

        def wait_stream(self, other):
            events.append(f"{self.name} waits for {other.name}")

    @contextmanager
    def switch(stream):
        events.append(f"{len(optimizer.state)} updated, go to {stream.name}")
        yield
        events.append(f"{len(optimizer.state)} updated")

    monkeypatch.setattr(
        devices, "current_stream", lambda _: Stream(current.pop() if current else "main")
    )
    monkeypatch.setattr(torch.cuda, "stream", switch)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: recorded.append(s.name))
    optimizer = surestep.AdamW(params := [nn.Parameter(torch.ones(3)) for _ in range(3)])
    past_the_trial(optimizer)
    optimizer.state.clear()
    recorded.clear()
    current += ["side", "side"]
    torch.cat(params).sum().backward()
    assert events == ["0 updated, go to side", "2 updated", "main waits for side"]
    assert recorded == ["side", "side", "main"]
    assert len(optimizer.state) == 3


@pytest.mark.parametrize("pauses_the_last", [False, True])
def test_pausing_accumulates_also_what_the_last_pass_does_not_reach(setup, pauses_the_last):
    (model, optimizer), (plain_model, plain) = build(setup), build(setup)
    handle = surestep.step_in_backward(optimizer)
    for step in range(2):
        for part in range(3):
            with handle.pause() if part < 2 or pauses_the_last else nullcontext():
                model(3 * step + part, rare=part == 0).backward()
            plain_model(3 * step + part, rare=part == 0).backward()
        for each in (optimizer, plain):
            each.step()
            each.zero_grad(set_to_none=step == 0)
    assert_identical(snapshot(optimizer), snapshot(plain))


def test_a_checkpoint_resumes_in_either_mode(setup):
    model, optimizer = build(setup)
    surestep.step_in_backward(optimizer)
    fit(model, optimizer, steps=2)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    fit(model, optimizer, start=2)
    expected = snapshot(optimizer)
    for model, optimizer in ((model, optimizer), build(setup)):  # noqa: B020
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        fit(model, optimizer, start=2)
        assert_identical(snapshot(optimizer), expected)


def test_it_follows_closures_new_groups_unfrozen_weights_and_new_formats():
    results = []
    for in_backward in (True, False):
        model, _ = build()
        model.twice.requires_grad_(False)
        optimizer = ADAMW.build([*model.embed.parameters(), *model.twice.parameters()])
        if in_backward:
            surestep.step_in_backward(optimizer)
        optimizer.step(lambda model=model: model(0).backward())
        model.zero_grad()
        model.twice.requires_grad_(True)
        optimizer.add_param_group({"params": [model.rare.weight, model.head.bias]})
        optimizer.param_groups[0]["state_bits"] = 8
        fit(model, optimizer)
        model(9).backward()
        assert {isinstance(param.grad, SpentGradient) for param in model.parameters()} == {
            in_backward
        }
        optimizer.step()
        results.append(snapshot(optimizer))
    assert_identical(*results)


def test_activation_checkpointing_gives_the_same_weights():
    runs = [build(), build()]
    runs[0][0].call = lambda layer, x: checkpoint(layer, x, use_reentrant=False)
    surestep.step_in_backward(runs[0][1])
    for run in runs:
        fit(*run)
    assert_identical(snapshot(runs[0][1]), snapshot(runs[1][1]))


def test_a_compiled_model_gives_the_same_weights():
    runs = [build(), build()]
    surestep.step_in_backward(runs[0][1])
    for model, optimizer in runs:
        model.twice.compile(backend="aot_eager")
        fit(model, optimizer)
    assert_identical(snapshot(runs[0][1]), snapshot(runs[1][1]))


def test_removing_goes_back_to_ordinary_steps():
    (model, optimizer), plain = build(), build()
    handle = surestep.step_in_backward(optimizer)
    fit(model, optimizer, steps=1)
    handle.remove()
    second = surestep.step_in_backward(optimizer)
    handle.remove()
    fit(model, optimizer, steps=1, start=1)
    second.remove()
    model(2).backward()
    assert all(param.grad is not None for param in model.parameters())
    optimizer.step()
    fit(*plain)
    assert_identical(snapshot(optimizer), snapshot(plain[1]))


def test_a_dropped_optimizer_is_freed_and_updates_nothing():
    model, optimizer = build()
    surestep.step_in_backward(optimizer)
    fit(model, optimizer, steps=1)
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    model(0).backward()
    assert alive() is None
    assert all(param.grad is not None for param in model.parameters())


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("before", [0, 1])
def test_a_second_backward_pass_is_refused_and_training_can_go_on(paused, before):
    model, optimizer = build()
    handle = surestep.step_in_backward(optimizer)
    fit(model, optimizer, steps=before)
    model(0).backward()
    with handle.pause() if paused else nullcontext(), refused(optimizer, RuntimeError, "pause"):
        model(1).backward()
    optimizer.zero_grad()
    fit(model, optimizer, steps=1)
    assert {entry["step"].item() for entry in snapshot(optimizer)} == {3 if before else 1}


def test_reentrant_checkpointing_of_a_shared_weight_is_refused():
    model, optimizer = build()
    model.call = lambda layer, x: checkpoint(layer, x, use_reentrant=True)
    surestep.step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(0).backward()


def test_a_bad_hyperparameter_in_any_group_is_refused_before_the_first_update():
    model, optimizer = build()
    surestep.step_in_backward(optimizer)
    optimizer.param_groups[0]["lr"] = -1.0
    with refused(optimizer, ValueError, "learning rate"):
        model(0).backward()


def test_clipping_is_refused_in_either_order():
    with pytest.raises(ValueError, match="cannot be combined"):
        surestep.step_in_backward(build(max_grad_norm=1.0)[1])
    _, optimizer = build()
    handle = surestep.step_in_backward(optimizer)
    with pytest.raises(ValueError, match="cannot be combined"):
        optimizer.max_grad_norm = 1.0
    handle.remove()
    optimizer.max_grad_norm = 1.0


def test_a_disabled_scaler_and_another_runs_scaler_are_no_obstacle():
    other, disabled = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False)
    other.scale(torch.ones(()))
    model, optimizer = build()
    surestep.step_in_backward(optimizer)
    disabled.scale(model(0)).backward()
    disabled.step(optimizer)
    assert [entry["step"] for entry in snapshot(optimizer)] == [1] * 5


@pytest.mark.parametrize("has_state", [False, True])
def test_a_scaler_that_serves_another_optimizer_is_no_obstacle(has_state):
    (model, optimizer), plain, (other_model, other) = build(), build(), build()
    fit(model, optimizer, steps=int(has_state))
    surestep.step_in_backward(optimizer)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(has_state, 3):
        scaler.scale(other_model(step)).backward()
        scaler.step(other)
        scaler.update()
        fit(model, optimizer, steps=1, start=step)
    fit(*plain)
    assert_identical(snapshot(optimizer), snapshot(plain[1]))


def test_a_process_that_exits_with_the_mode_on_prints_nothing():
    script = """
import os, torch, surestep
os.dup2(1, 2)
model = torch.nn.Linear(4, 4)
os.optimizer = optimizer = surestep.AdamW(model.parameters())
surestep.step_in_backward(optimizer)
model(torch.ones(4)).sum().backward()
optimizer.step()
"""
    assert run_python("-c", script) == ""


def test_a_second_handle_and_a_foreign_optimizer_are_refused():
    _, optimizer = build()
    second = ADAMW.build(all_params(optimizer)[-1:])
    surestep.step_in_backward(optimizer)
    for other in (optimizer, second):
        with pytest.raises(ValueError, match="already on"):
            surestep.step_in_backward(other)
    with pytest.raises(TypeError, match="surestep's optimizers"):
        surestep.step_in_backward(torch.optim.AdamW(all_params(optimizer)))


def test_a_newer_optimizer_ends_the_mode_of_one_that_a_scheduler_keeps_alive():
    model, optimizer = build()
    surestep.step_in_backward(optimizer)
    before = snapshot(optimizer)
    with pytest.warns(UserWarning, match="now off"):
        newer = ADAMW.build(model.parameters(), lr=0.0)
    fit(model, newer)
    assert_identical(snapshot(optimizer), before)


def test_loading_a_checkpoint_abandons_a_step_that_was_under_way():
    model, optimizer = build()
    surestep.step_in_backward(optimizer)
    saved = optimizer.state_dict()
    model(0).backward()
    optimizer.load_state_dict(saved)
    fit(model, optimizer, steps=1)
    assert [entry["step"] for entry in snapshot(optimizer)] == [1] * 5


def test_a_model_that_holds_its_handle_is_copied_without_the_mode_and_is_freed():
    model, optimizer = build()
    model.handle = surestep.step_in_backward(optimizer)
    other = copy.deepcopy(model)
    other.handle.remove()
    for each in (model, other):
        each(0).backward()
    assert (type(model.rare.weight.grad), type(other.rare.weight.grad)) == (
        SpentGradient,
        torch.Tensor,
    )
    weight = weakref.ref(model.rare.weight)
    del model, optimizer
    gc.collect()
    gc.collect()
    assert weight() is None


def test_a_failure_inside_a_bucket_updates_no_weight_twice(monkeypatch):
    params = [nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in (torch.float32, torch.float64)]
    past_the_trial(optimizer := surestep.SGD(params, lr=0.25))
    run, calls = Direct.run, []

    def failing_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise MemoryError
        run(*arguments)

    monkeypatch.setattr(Direct, "run", failing_once)
    with pytest.raises(MemoryError):
        sum(param.sum() for param in params).backward()
    optimizer.step()
    assert [(p[0].item(), optimizer.state[p]["step"].item()) for p in params] == [(0.75, 2)] * 2


@pytest.mark.parametrize("start", [surestep.step_in_backward, past_the_trial])
@pytest.mark.parametrize("owner", ["optimizer", "model"])
@pytest.mark.parametrize("then", ["remove", "step", "backward"])
def test_zero_grad_drops_the_gradients_of_a_failed_pass(start, owner, then):
    early, late = model = nn.ParameterList([torch.ones(3), torch.ones(3)])
    handle = start(optimizer := surestep.SGD(model, lr=0.25))
    (hidden := early * 2).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (hidden * late).sum().backward()
    (optimizer if owner == "optimizer" else model).zero_grad()
    if then == "remove":
        handle.remove()
    elif then == "backward":
        early.sum().backward()
    optimizer.step()
    assert (early[0].item(), late[0].item()) == (0.75 if then == "backward" else 1, 1)


def test_a_failed_pass_that_has_updated_some_weights_says_so(monkeypatch):
    monkeypatch.setattr(buckets, "capacity", lambda _: 1)
    early, late = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    past_the_trial(optimizer := surestep.SGD([early, late], lr=0.25))
    (hidden := early * 2).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (hidden * late).sum().backward()
    with pytest.warns(UserWarning, match="updated some of the weights"):
        optimizer.zero_grad()
    assert (early[0].item(), late[0].item()) == (1, 0.5)


@needs_torch("2.6")
def test_a_compiled_backward_pass_has_updated_the_weights_when_it_ends():
    param = nn.Parameter(torch.ones(3))
    past_the_trial(optimizer := surestep.SGD([param], lr=0.25))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        param.sum().backward()
    assert param[0].item() == 0.75
    optimizer.step()
