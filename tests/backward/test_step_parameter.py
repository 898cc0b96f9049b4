"""`step_parameter`, as the fused backward passes of OneTrainer and sd-scripts call it."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

import surestep
from tests.backward.test_grad_bits import backward, weights
from tests.support import (
    BF16,
    all_params,
    assert_identical,
    refused,
    set_gradients,
    snapshot,
    train,
)


def fuse(optimizer):
    for group in optimizer.param_groups:
        for index, param in enumerate(group["params"]):

            def hook(p, group=group, index=index):
                optimizer.step_parameter(p, group, index)
                p.grad = None

            param.register_post_accumulate_grad_hook(hook)


def assert_equals_ordinary_steps(make, calls_step=False, stride=1):
    ordinary, fused = make(), make()
    fuse(fused)
    for optimizer in (ordinary, fused):
        getattr(optimizer, "train", bool)()
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        for step in range(4):
            backward(all_params(optimizer)[step % stride :: stride], step)
            if calls_step or optimizer is ordinary:
                optimizer.step()
            optimizer.zero_grad(), schedule.step()
    assert_identical(snapshot(fused), snapshot(ordinary))
    assert fused.state_dict()["param_groups"] == ordinary.state_dict()["param_groups"]


@pytest.mark.filterwarnings("error")
def test_it_gives_the_bits_of_an_ordinary_step(setup, fast_target):
    assert_equals_ordinary_steps(lambda: setup.build(setup.params(fast_target), fast_target))


@pytest.mark.parametrize("calls_step", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (surestep.Adafactor, {"lr": 0.01, "relative_step": False, "grad_bits": 8}),
        (surestep.AdamWScheduleFree, {"warmup_steps": 3}),
        (surestep.Muon, {"normuon_beta": 0.9}),
    ],
)
def test_so_it_does_for_rules_with_sums_and_with_state_in_the_groups(kind, options, calls_step):
    def make():
        params = weights(dtype=BF16, shapes=[(67, 65), (5, 7), (9, 3)])
        return kind([{"params": params[:2]}, {"params": params[2:], "lr": 0.02}], **options)

    assert_equals_ordinary_steps(make, calls_step)


def test_schedule_free_counts_steps_whose_parameters_take_turns():
    assert_equals_ordinary_steps(lambda: surestep.AdamWScheduleFree(weights()), stride=2)


def test_a_layer_that_was_frozen_keeps_its_own_settings():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.LayerNorm(4).requires_grad_(False))
        optimizer = surestep.AdamW(surestep.param_groups(model, weight_decay=9.0), lr=0.1)
        model.requires_grad_(True)
        return optimizer

    assert_equals_ordinary_steps(make)


def test_a_block_may_move_between_calls():
    ordinary, moving = (surestep.AdamW(weights(), state_bits=8) for _ in "ab")
    for step in range(3):
        train(ordinary, steps=1, start=step)
        set_gradients(moving, step)
        for param in all_params(moving):
            param.data = param.data.clone()
            moving.step_param(param, moving.param_groups[0])
    assert_identical(snapshot(moving), snapshot(ordinary))


@pytest.mark.parametrize("group_size", [1, 1000])
def test_its_work_does_not_grow_with_the_optimizer(group_size):
    def calls(count):
        params = [nn.Parameter(torch.ones(2)) for _ in range(count)]
        groups = [{"params": params[i : i + group_size]} for i in range(0, count, group_size)]
        train(optimizer := surestep.AdamW(groups), steps=1)
        for _ in range(3):
            optimizer.step_parameter(params[-1])
        (profile := cProfile.Profile()).runcall(optimizer.step_parameter, params[-1])
        return pstats.Stats(profile).total_calls

    assert calls(300) == calls(2)


def test_what_cannot_work_is_refused():
    for optimizer, match in [
        (surestep.Prodigy(weights()), "needs a sum over all gradients"),
        (surestep.AdamW(weights(), max_grad_norm=1), "max_grad_norm"),
    ]:
        set_gradients(optimizer, 0)
        with refused(optimizer, ValueError, match):
            optimizer.step_parameter(all_params(optimizer)[0])
    with refused(optimizer := surestep.SGD(weights()), ValueError, "in none of"):
        optimizer.step_parameter(weights()[0])
    with refused(optimizer := surestep.AdamWScheduleFree(weights()), RuntimeError, "eval mode"):
        set_gradients(optimizer, 0), optimizer.step_parameter(all_params(optimizer)[0])
