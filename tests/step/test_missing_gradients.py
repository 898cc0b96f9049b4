"""Which parameters have gradients is a mask over one plan, and costs no safety check."""

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.step import checks
from tests.support import (
    QUICK_PAIRS,
    all_params,
    assert_follows,
    assert_identical,
    clones,
    gradient,
    laid_out,
    refused,
    snapshot,
    train,
)

SHAPES = [(67, 65), (33,), (64, 64), (5,), (33,)]
TURNS = [(1, 3), (0, 1), (4,), (0, 1, 2, 3, 4), (2, 4), (), (0, 3), (0, 1, 2, 3, 4), (1,)]


def step_on(optimizer, chosen, step=0):
    optimizer.zero_grad()
    for index in chosen:
        param = all_params(optimizer)[index]
        param.grad = gradient(param, step, index)
    optimizer.step()


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize(("setup", "target"), QUICK_PAIRS, ids=str)
def test_a_mask_gives_what_a_new_plan_gives(setup, target, limit):
    masked, anew = (
        setup.build(setup.params(target, SHAPES), target, max_grad_norm=limit) for _ in range(2)
    )
    for step, chosen in enumerate(TURNS[: 5 if target.backend == "triton" else None]):
        before = snapshot(masked)
        anew._planner._plans.clear()
        for optimizer in (masked, anew):
            step_on(optimizer, chosen, step)
        assert_identical(after := snapshot(masked), snapshot(anew))
        for index in set(range(len(SHAPES))).difference(chosen):
            assert_identical(after[index], before[index])


def test_each_parameter_is_inspected_once_and_follows_torch(monkeypatch):
    params = [Parameter(torch.randn(shape)) for shape in SHAPES]
    params[2] = Parameter(laid_out(params[2].detach(), "every_second"))
    ours, theirs = surestep.Adam(params, lr=0.1), torch.optim.Adam(clones(params), lr=0.1)
    seen, inspect = [], checks.members
    monkeypatch.setattr(checks, "members", lambda *a: seen.extend(a[2]) or inspect(*a))
    for step, chosen in enumerate(TURNS * 2):
        for optimizer in (ours, theirs):
            step_on(optimizer, chosen, step)
    assert len(seen) == len(params)
    assert_follows(ours, theirs)


def test_the_memory_of_an_idle_parameter_may_be_freed_but_not_used(target):
    params = [Parameter(torch.ones(70, device=target.device)) for _ in range(3)]
    optimizer = surestep.AdamW(params, backend=target.backend)
    train(optimizer, steps=2)
    for tensor in optimizer.state[params[1]].values():
        tensor.untyped_storage().resize_(0)
    step_on(optimizer, (0, 2))
    assert optimizer.state[params[0]]["step"] == 3
    before = params[0].detach().clone()
    with pytest.raises(ValueError, match="freed"):
        step_on(optimizer, (0, 1))
    assert_identical(params[0].detach(), before)


@pytest.mark.parametrize("change", ["weight", "state", "deleted"])
def test_a_change_to_an_idle_parameter_is_seen_when_it_returns(change):
    params = [Parameter(torch.randn(70)) for _ in range(3)]
    ours, theirs = surestep.Adam(params, lr=0.1), torch.optim.Adam(clones(params), lr=0.1)
    for optimizer in (ours, theirs):
        train(optimizer)
        step_on(optimizer, (0, 2))
        idle = all_params(optimizer)[1]
        if change == "weight":
            idle.data = idle.data + 1
        elif change == "state":
            optimizer.state[idle]["exp_avg"] = torch.ones(70)
        else:
            del optimizer.state[idle]
        step_on(optimizer, (0,))
        step_on(optimizer, (1, 2))
    assert_follows(ours, theirs)


def test_a_newcomer_that_shares_memory_with_a_member_is_updated_in_turn():
    def build(kind):
        memory = torch.ones(200_000)
        return kind([Parameter(memory), Parameter(torch.ones(9)), Parameter(memory)], lr=0.1)

    ours, theirs = build(surestep.AdamW), build(torch.optim.AdamW)
    for step, chosen in enumerate([(0, 1), (1, 2), (0, 2), (0, 1, 2), (2,)]):
        for optimizer in (ours, theirs):
            step_on(optimizer, chosen, step)
    assert_follows(ours, theirs)


def test_a_bad_gradient_among_some_is_refused():
    optimizer = surestep.AdamW(params := [Parameter(torch.ones(70)) for _ in range(3)])
    train(optimizer)
    step_on(optimizer, (0, 2))
    params[2].grad.untyped_storage().resize_(4)
    with refused(optimizer, RuntimeError, "freed or shrunk"):
        optimizer.step()
