import copy

import pytest
import torch
from torch.nn import Parameter
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import surestep
from tests.support import (
    ADAM_SETUPS,
    SETUPS,
    all_params,
    assert_follows,
    assert_identical,
    clones,
    needs_torch,
    snapshot,
    train,
)

LRS = {
    "0-d": lambda x: torch.tensor(x),
    "one element": lambda x: torch.tensor([[x]]),
    "fp64": lambda x: torch.tensor(x, dtype=torch.float64),
    "bf16": lambda x: torch.tensor(x, dtype=torch.bfloat16),
    "leaf with grad": lambda x: torch.tensor(x, requires_grad=True),
    "computed with grad": lambda x: torch.tensor([2 * x], requires_grad=True) / 2,
}


def groups(count):
    return [{"params": [Parameter(torch.full((70,), 1.0 + i))]} for i in range(count)]


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


@pytest.mark.parametrize("kind", LRS)
@pytest.mark.parametrize("flag", ["foreach", "fused"])
def test_groups_added_one_by_one_with_tensor_lrs(target, kind, flag):
    params = [Parameter(torch.randn(70, device=target.device)) for _ in range(3)]
    twins = clones(params)
    ours = surestep.Adam(params[:1], lr=LRS[kind](0.25), backend=target.backend, **{flag: True})
    theirs = torch.optim.Adam(twins[:1], lr=0.25, foreach=False)
    for i in (1, 2):
        ours.add_param_group({"params": params[i], "lr": LRS[kind](0.25 / 2**i)})
        theirs.add_param_group({"params": twins[i], "lr": 0.25 / 2**i})
        train(ours, theirs, steps=1, start=i)
    for group in ours.param_groups:
        group["fused"] = False
    train(ours, theirs, steps=1)
    assert_follows(ours, theirs)
    assert rates(copy.deepcopy(ours)) == rates(theirs)


@pytest.mark.parametrize("setup", [*ADAM_SETUPS, SETUPS[-1]], ids=str)
def test_every_hyperparameter_may_be_a_tensor_and_be_written_to(setup, target):
    tensors = [torch.tensor(0.5, device=target.device) for _ in range(5)]
    lr, beta1, beta2, eps, decay = tensors
    options = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": decay}
    actual = setup.build(setup.params(target), target, **options)
    options = {"lr": 0.125, "betas": (0.25, 0.75), "eps": 2**-9, "weight_decay": 0.375}
    expected = setup.build(setup.params(target), target, **options)
    for tensor, value in zip(tensors, (0.125, 0.25, 0.75, 2**-9, 0.375)):
        tensor.fill_(value)
    train(actual, expected, steps=2)
    assert_identical(snapshot(actual), snapshot(expected))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", LRS)
@pytest.mark.parametrize("through_data", [False, True])
def test_the_callers_fill_takes_effect_even_after_a_load(count, kind, through_data):
    lr = LRS[kind](0.5)
    ours, theirs = surestep.AdamW(groups(count), lr=lr), torch.optim.AdamW(groups(count))
    for value in (0.25, 0.125, 0.0625):
        (lr.data if through_data else lr.detach()).fill_(value)
        for group in theirs.param_groups:
            group["lr"] = value
        train(ours, theirs, steps=1)
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert_follows(ours, theirs)


def schedulers_can_set(shape):
    """Those of torch 2.6 take only a tensor with no dimensions, for torch's optimizers too."""
    try:
        LambdaLR(torch.optim.AdamW(groups(1), lr=torch.ones(shape)), lambda t: 0.5)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("kind", ["0-d", "leaf with grad", "computed with grad"])
@pytest.mark.parametrize("inherited", [True, False])
def test_a_scheduler_drives_groups_that_share_a_tensor_apart(kind, inherited):
    lr = LRS[kind](0.25)
    lr = lr if schedulers_can_set(lr.shape) else lr.squeeze()
    ours = surestep.AdamW([g if inherited else {**g, "lr": lr} for g in groups(2)], lr=lr)
    theirs = torch.optim.AdamW(groups(2), lr=0.25)
    schedules = [LambdaLR(o, [lambda t: 0.5**t, lambda t: 0.25**t]) for o in (ours, theirs)]
    for step in range(3):
        train(ours, theirs, steps=1, start=step)
        for schedule in schedules:
            schedule.step()
    assert rates(ours) == rates(theirs) == [2**-5, 2**-8]
    assert_follows(ours, theirs)


def test_a_scheduler_drives_one_lr_that_requires_grad():
    optimizer = surestep.Adam(groups(1), lr=torch.tensor(0.5, requires_grad=True))
    schedule = ExponentialLR(optimizer, 0.5)
    train(optimizer)
    schedule.step()
    assert rates(optimizer) == [0.25]


def test_a_write_to_both_the_shared_tensor_and_a_copy_warns():
    lr = torch.tensor(0.5)
    optimizer = surestep.Adam(groups(2), lr=lr)
    optimizer.param_groups[1]["lr"].fill_(0.125)
    lr.fill_(0.25)
    with pytest.warns(UserWarning, match="shared tensor's value now applies"):
        train(optimizer)
    assert rates(optimizer) == [0.25, 0.25]


def test_groups_that_share_a_tensor_in_torchs_checkpoint_get_their_own():
    optimizer = surestep.Adam(groups(2))
    optimizer.load_state_dict(torch.optim.Adam(groups(2), lr=torch.tensor(0.5)).state_dict())
    optimizer.param_groups[0]["lr"].fill_(0.25)
    assert rates(optimizer) == [0.25, 0.5]


@needs_torch("2.5")
def test_a_resumed_run_finds_its_lr_in_the_callers_tensor():
    lr = torch.tensor(0.5)
    optimizer = surestep.Adam(groups(1), lr=lr)
    optimizer.load_state_dict(surestep.Adam(groups(1), lr=0.125).state_dict())
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr == 0.125


def test_a_schedule_may_miss_zero_by_a_rounding_error():
    optimizer = surestep.Adam(groups(1))
    optimizer.param_groups[0]["lr"] = -1e-19
    train(optimizer)
    assert (all_params(optimizer)[0] == 1).all()
