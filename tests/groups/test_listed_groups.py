"""A group's options and tensors do not depend on which other groups are listed."""

import copy
import gc
import weakref

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.support import all_params, assert_identical, clones, set_gradients, snapshot, train


def build(setup, lr):
    params = setup.params(shapes=[(67, 65), (33,), (64, 64), (65, 64), (4096,)])
    wide = {} if setup.optimizer is surestep.MicroAdam else {"state_bits": 32}
    groups = [
        {"params": params[:2]},
        {"params": params[2:4], "seed": 7, **wide},
        {"params": params[4:], "weight_rounding": "nearest", "backend": "portable"},
    ]
    return setup.build(groups, lr=lr)


def alone(groups):
    return ([group] for group in groups)


def as_copies_made_first(groups):
    copies = [dict(group) for group in groups]
    groups.clear()
    return alone(copies)


def with_the_others_emptied(groups):
    return ([g if g is one else {**g, "params": []} for g in groups] for one in groups)


LISTINGS = {
    "alone": alone,
    "reversed": lambda groups: [groups[::-1]],
    "copies": lambda groups: ([dict(group)] for group in groups),
    "copies made first": as_copies_made_first,
    "one parameter": lambda groups: ([{**g, "params": [p]}] for g in groups for p in g["params"]),
    "others emptied": with_the_others_emptied,
}


@pytest.mark.parametrize("listing", LISTINGS)
def test_stepping_groups_in_turn_equals_stepping_them_together(setup, listing):
    lrs = [torch.tensor(0.05), torch.tensor(0.05)]
    together, in_turn = (build(setup, lr) for lr in lrs)
    for step in range(3):
        for lr in lrs:
            lr.fill_(0.05 / (1 + step))
        train(together, steps=1, start=step)
        set_gradients(in_turn, step)
        groups, listed = in_turn.param_groups, {}
        for in_turn.param_groups in LISTINGS[listing](groups):
            in_turn.step()
            listed |= {id(group): group for group in in_turn.param_groups}
        in_turn.param_groups = groups or list(listed.values())
    assert_identical(snapshot(in_turn), snapshot(together))
    assert str(surestep.describe(in_turn)) == str(surestep.describe(together))


def test_flat_buffers_stepped_in_turn_keep_their_formats_and_resume():
    """As DeepSpeed's ZeRO 1 and 2 do."""

    def engine():
        groups = [{"params": [Parameter(torch.ones(3)) for _ in range(5)]} for _ in range(2)]
        optimizer = surestep.AdamW([groups[0], {**groups[1], "state_bits": 32}], state_bits=4)
        for group in optimizer.param_groups:
            group["params"] = [Parameter(torch.ones(8192, dtype=torch.bfloat16))]
        return optimizer

    def step(optimizer, index):
        set_gradients(optimizer, index)
        groups = optimizer.param_groups
        for optimizer.param_groups in alone(groups):
            optimizer.step()
        optimizer.param_groups = groups

    unbroken, resumed = engine(), engine()
    step(unbroken, 0)
    assert [row.format for row in surestep.describe(unbroken).parameters] == ["4-bit", "fp32"]
    resumed.load_state_dict(unbroken.state_dict())
    for param, source in zip(all_params(resumed), all_params(unbroken)):
        param.data.copy_(source)
    copied = copy.deepcopy(unbroken)
    for optimizer in (unbroken, resumed, copied):
        step(optimizer, 1)
    assert_identical([snapshot(resumed), snapshot(copied)], [snapshot(unbroken)] * 2)


def test_a_copy_that_is_made_while_one_group_is_listed_knows_the_others(setup):
    optimizer = build(setup, 0.05)
    groups, optimizer.param_groups = optimizer.param_groups, optimizer.param_groups[:1]
    copied, copied_groups = copy.deepcopy((optimizer, groups))
    optimizer.param_groups, copied.param_groups = groups, copied_groups
    train(optimizer, copied, steps=1)
    assert_identical(snapshot(copied), snapshot(optimizer))


def test_a_group_that_has_grown_resumes_in_an_optimizer_built_whole(setup):
    params = setup.params(shapes=[(4096,)] * 3)
    grown = setup.build([{"params": params[:1]}, {"params": params[2:]}])
    train(grown, steps=1)
    grown.param_groups[0]["params"].append(params[1])
    twins = clones(params)
    whole = setup.build([{"params": twins[:2]}, {"params": twins[2:]}])
    whole.load_state_dict(grown.state_dict())
    train(grown, whole)
    assert_identical(snapshot(whole), snapshot(grown))


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)], ids=["float", "tensor"])
def test_a_deleted_group_is_freed(lr):
    optimizer = surestep.AdamW([{"params": [Parameter(torch.ones(5))]} for _ in range(2)], lr)
    train(optimizer)
    param = weakref.ref(optimizer.param_groups[0]["params"][0])
    del optimizer.state[param()], optimizer.param_groups[0]
    train(optimizer)
    gc.collect()
    assert param() is None


def test_groups_that_come_and_go_all_follow_a_tensor_lr():
    optimizer = surestep.SGD([Parameter(torch.ones(()))], lr := torch.tensor(1.0))
    for turn in range(1, 9):
        optimizer.add_param_group({"params": [param := Parameter(torch.zeros(()))]})
        del optimizer.param_groups[0]
        lr.fill_(turn)
        param.grad = torch.ones(())
        optimizer.step()
        assert param.item() == -turn


def test_a_group_that_is_listed_twice_is_saved_as_in_torch_and_cannot_step(setup):
    train(optimizer := setup.build(setup.params()))
    once = optimizer.state_dict()
    optimizer.param_groups.extend(optimizer.param_groups)
    twice = optimizer.state_dict()
    assert twice["param_groups"] == once["param_groups"] * 2
    assert_identical(twice["state"], once["state"])
    with pytest.raises(ValueError, match="listed twice"):
        optimizer.step()
