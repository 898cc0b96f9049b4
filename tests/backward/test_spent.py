"""Whatever a loop does with gradients under `step_in_backward` is right, or raises."""

import copy
import math
import tempfile

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import surestep
from surestep.backward import buckets
from tests.backward.test_in_backward import ADAMW, build, fit
from tests.support import assert_identical, needs_torch, refused, snapshot


@pytest.fixture(autouse=True)
def _several_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "capacity", lambda _: 10_000)


def stepping_in_backward(target, steps):
    model, optimizer = build(ADAMW, target)
    handle = surestep.step_in_backward(optimizer)
    fit(model, optimizer, steps)
    return model, optimizer, handle


def after_backward(action):
    def iteration(model, optimizer):
        model(0).backward()
        action(model, optimizer)
        optimizer.step()

    return iteration


def on_a_gradient(action):
    return after_backward(lambda model, _: action(model.twice.weight))


def with_a_later_hook(model, optimizer):
    def halve(param):
        param.grad /= 2

    with model.embed.weight.register_post_accumulate_grad_hook(halve):
        model(0).backward()


def in_a_pre_hook(action):
    def iteration(model, optimizer):
        with optimizer.register_step_pre_hook(lambda *_: action(model, optimizer) and None):
            model(0).backward()
            optimizer.step()

    return iteration


def with_a_scaler(model, optimizer):
    scaler = torch.amp.GradScaler(model.embed.weight.device.type)
    scaler.scale(model(0)).backward()
    scaler.step(optimizer)


def halve_the_lr(_, optimizer):
    optimizer.param_groups[1]["lr"] /= 2


def clipping(limit):
    return lambda model, _: clip_grad_norm_(model.parameters(), limit)


MISTAKES = {
    "clipping": (after_backward(clipping(1e-3)), "that clips"),
    "clipping that has no effect yet": (after_backward(clipping(1e6)), "that clips"),
    "clipping values": (on_a_gradient(lambda p: clip_grad_value_(p, 0.1)), "that clips"),
    "clipping in a pre-hook": (in_a_pre_hook(clipping(1.0)), "that clips"),
    "a scaler": (with_a_scaler, "GradScaler"),
    "unscaling": (on_a_gradient(lambda p: p.grad.div_(8)), "register_hook"),
    "unscaling .data": (on_a_gradient(lambda p: p.grad.data.mul_(1 / 8)), "register_hook"),
    "unscaling a list": (on_a_gradient(lambda p: torch._foreach_mul_([p.grad], 0.5)), "register"),
    "setting .data": (on_a_gradient(lambda p: setattr(p.grad, "data", p * 0)), "register_hook"),
    "reading": (on_a_gradient(lambda p: p.grad.isnan().any()), "Only its L2 norm"),
    "another norm": (on_a_gradient(lambda p: p.grad.norm(math.inf)), "Only its L2 norm"),
    "norms of rows": (on_a_gradient(lambda p: p.grad.norm(dim=1)), "Only its L2 norm"),
    "a later hook": (with_a_later_hook, "register_hook"),
    "cancelling one": (on_a_gradient(lambda p: setattr(p, "grad", None)), "cleared or replaced"),
    "zeroing one": (on_a_gradient(lambda p: p.grad.zero_()), "cleared or replaced"),
    "replacing one": (on_a_gradient(lambda p: setattr(p, "grad", p.detach() * 0)), "or replaced"),
    "a late lr": (after_backward(halve_the_lr), "hyperparameter changed between"),
    "an lr from a pre-hook": (in_a_pre_hook(halve_the_lr), "hyperparameter changed between"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_the_first_step_is_refused_before_any_change(name, kernel_target):
    (model, optimizer, _), (mistake, match) = stepping_in_backward(kernel_target, 0), MISTAKES[name]
    for _ in range(2):
        with refused(optimizer, ValueError, f"{match}.*No weight has been updated"):
            mistake(model, optimizer)
        optimizer.zero_grad()


@pytest.mark.parametrize("name", MISTAKES)
def test_a_later_mistake_says_that_it_came_late_and_cannot_do_harm_twice(name, kernel_target):
    (model, optimizer, _), (mistake, match) = stepping_in_backward(kernel_target, 1), MISTAKES[name]
    with pytest.raises(ValueError, match=f"{match}.*already been updated"):
        mistake(model, optimizer)
    optimizer.zero_grad()
    with refused(optimizer, ValueError, match):
        mistake(model, optimizer)


EDITS = {
    "a weight": (lambda o, p: p.detach().mul_(0.5), [0, 1]),
    "a weight's .data": (lambda o, p: p.data.mul_(0.5), [0]),
    "a moment": (lambda o, p: o.state[p]["exp_avg"].mul_(0.5), [1]),
    "all the state": (lambda o, p: o.state.clear(), [1]),
    "a flag": (lambda o, p: o.param_groups[1].update(amsgrad=True), [0, 1]),
    "the members": (lambda o, p: o.param_groups[1]["params"].pop(), [0, 1]),
}


@pytest.mark.parametrize(("name", "steps"), [(k, n) for k, (_, ns) in EDITS.items() for n in ns])
def test_an_edit_that_should_have_come_before_the_update_is_refused(name, steps, kernel_target):
    model, optimizer, _ = stepping_in_backward(kernel_target, steps)
    model(0).backward()
    EDITS[name][0](optimizer, model.twice.weight)
    with pytest.raises(ValueError, match="changed between backward"):
        optimizer.step()


def test_finite_gradients_whose_norm_overflows_are_applied(kernel_target):
    param = torch.nn.Parameter(torch.zeros(256, 256).to(kernel_target.device, torch.float16))
    surestep.step_in_backward(optimizer := surestep.SGD([param], lr=2**-8))
    for _ in range(2):
        param.backward(torch.full_like(param, 512))
        optimizer.step()
        optimizer.zero_grad()
    assert (param == -4).all()


def test_a_nan_that_starts_midway_says_that_earlier_buckets_were_applied(kernel_target):
    model, optimizer, _ = stepping_in_backward(kernel_target, 1)
    model.embed.weight.register_hook(lambda grad: grad * math.nan)
    model(0).backward()
    with pytest.raises(RuntimeError, match="earlier ones were finite"):
        optimizer.zero_grad()
    assert all(param.isfinite().all() for param in model.parameters())


def test_the_marker_survives_sharing_and_copying():
    surestep.step_in_backward(
        optimizer := surestep.SGD([leaf := torch.ones(3, requires_grad=True)])
    )
    leaf.sum().backward()
    optimizer.step()
    leaf.grad.share_memory_()
    assert torch.empty(0).set_(leaf.grad.untyped_storage()).sum() == 0
    assert copy.deepcopy(optimizer).param_groups[0]["params"][0].grad is None


def test_after_a_refusal_the_step_can_be_finished_the_ordinary_way(kernel_target):
    (model, optimizer, handle), plain = (
        stepping_in_backward(kernel_target, 0),
        build(ADAMW, kernel_target),
    )
    with pytest.raises(ValueError, match="that clips"):
        after_backward(clipping(1e-3))(model, optimizer)
    handle.remove()
    clip_grad_norm_(model.parameters(), 1e-3)
    optimizer.step()
    after_backward(clipping(1e-3))(*plain)
    assert_identical(snapshot(optimizer), snapshot(plain[1]))


def log_norms(model, optimizer, logged):
    def log():
        grads = [param.grad for param in model.parameters()]
        logged.extend([g.norm() for g in grads] + [g.data.double().norm(2).float() for g in grads])
        logged.append(clip_grad_norm_(model.parameters(), math.inf))

    model.rare.weight.register_post_accumulate_grad_hook(lambda p: logged.append(p.grad.norm()))
    for step in range(3):
        model(step).backward()
        log()
        optimizer.step()
        log()
        optimizer.zero_grad()


def skip_bad_batches(model, optimizer, _):
    for step, factor in enumerate([math.nan, 1, math.nan, 1, math.inf, math.nan, 1]):
        (loss := model(step) * factor).backward()
        if loss.isfinite():
            optimizer.step()
        (model if step > 3 else optimizer).zero_grad()


def zero_in_place(model, optimizer, _):
    for step in range(4):
        model(step, rare=step in (0, 3)).backward()
        optimizer.step()
        (model if step % 2 else optimizer).zero_grad(set_to_none=False)


def move_between_steps(model, optimizer, _):
    for step, dtype in enumerate([torch.float32, torch.float64, torch.float32]):
        model.to(dtype).zero_grad(set_to_none=step == 0)
        model(step).backward()
        optimizer.step()
        copy.deepcopy(model)


def compile_with_old_gradients(model, optimizer, _):
    model.twice.compile(backend="aot_eager")
    for step in range(3):
        loss = model(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.compiler.reset()


LOOPS = [log_norms, skip_bad_batches, zero_in_place, move_between_steps]
LOOPS.append(pytest.param(compile_with_old_gradients, marks=needs_torch("2.6")))


@pytest.mark.filterwarnings("error::UserWarning:surestep")
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_can_be_right_equals_ordinary_steps(loop, kernel_target):
    (model, optimizer, _), plain = (
        stepping_in_backward(kernel_target, 0),
        build(ADAMW, kernel_target),
    )
    loop(model, optimizer, logged := [])
    loop(*plain, expected := [])
    assert_identical(snapshot(optimizer), snapshot(plain[1]))
    torch.testing.assert_close(logged, expected)


@pytest.mark.parametrize("owner", ["optimizer", "model"])
def test_skipping_a_finite_batch_is_right_in_the_trial_and_refused_later(owner, kernel_target):
    model, optimizer, _ = stepping_in_backward(kernel_target, 0)

    def skip_and_go_on():
        model(9).backward()
        (optimizer if owner == "optimizer" else model).zero_grad()
        fit(model, optimizer, steps=1)

    skip_and_go_on()
    fit(*(plain := build(ADAMW, kernel_target)), steps=1)
    assert_identical(snapshot(optimizer), snapshot(plain[1]))
    with pytest.raises(RuntimeError, match=r"Decide before backward.*already been updated"):
        skip_and_go_on()


def test_stepping_on_a_nan_batch_raises_and_spares_the_weights(kernel_target):
    model, optimizer, _ = stepping_in_backward(kernel_target, 1)
    with refused(optimizer, RuntimeError, "that is not finite"):
        for _ in range(2):  # A GPU's verdict is read without waiting, and so a step later.
            (loss := model(0) * math.nan).backward()
            loss.item()
            optimizer.step()
            optimizer.zero_grad()


def test_a_loop_without_zero_grad_is_refused(kernel_target):
    model, optimizer, _ = stepping_in_backward(kernel_target, 0)
    model(0).backward()
    optimizer.step()
    for action in (optimizer.step, model(1).backward):
        with refused(optimizer, RuntimeError, r"Call zero_grad\(\) between"):
            action()


def test_a_trial_with_no_room_for_its_gradients_says_so(monkeypatch, tmp_path):
    model, optimizer = build()
    surestep.step_in_backward(optimizer)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with refused(optimizer, RuntimeError, "TMPDIR"):
        model(0).backward()
