"""What is particular to Lion and to SGD. `tests/rules` has what they share with every rule."""

import copy

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.cli.contenders import state_bytes
from tests.support import (
    BF16,
    all_params,
    assert_follows,
    assert_identical,
    clones,
    refused,
    snapshot,
    through_a_file,
    train,
)

DAMPENED = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}


def test_lion_follows_the_lion_pytorch_package_and_shares_its_checkpoints(target):
    package = pytest.importorskip("lion_pytorch")
    params = [Parameter(torch.randn(9, 8, device=target.device))]
    ours = surestep.Lion(params, 0.1, (0.8, 0.9), 0.5, backend=target.backend)
    unbroken = package.Lion(clones(params), 0.1, (0.8, 0.9), 0.5)
    assert surestep.Lion(params).defaults == {**package.Lion(params).defaults, "maximize": False}
    for leg, kind in enumerate([package.Lion, surestep.Lion, surestep.Lion]):
        train(ours, unbroken, start=3 * leg)
        saved, ours = through_a_file(ours.state_dict()), kind(params)
        ours.load_state_dict(saved)
    assert_follows(ours, unbroken)


def test_lion_leaves_a_weight_with_no_gradient_or_momentum_still(target):
    weight = Parameter(torch.ones(4096, device=target.device))
    optimizer = surestep.Lion([weight], lr=0.25, state_bits=4, backend=target.backend)
    for _ in range(2):
        weight.grad = (torch.arange(4096, device=target.device) % 3 - 1) * 1e-20
        optimizer.step()
    assert weight[:3].tolist() == [1.5, 1.0, 0.5]


@pytest.mark.parametrize(("bits", "size"), [(8, 1.02), (4, 0.54)])
@pytest.mark.parametrize("options", [{"lr": 1e-4}, {"momentum": 0.9}], ids=["Lion", "SGD"])
def test_the_state_is_half_of_adams(options, bits, size):
    kind = surestep.SGD if "momentum" in options else surestep.Lion
    train(optimizer := kind([Parameter(torch.ones(256, 256))], state_bits=bits, **options))
    assert state_bytes(optimizer) == surestep.describe(optimizer).state_bytes <= size * 256**2


def test_sgd_has_torchs_group_keys_and_its_state_keys_with_a_step():
    ours, theirs = (m.SGD([Parameter(torch.ones(3))], **DAMPENED) for m in (surestep, torch.optim))
    train(ours, theirs)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    expected = {"step": torch.tensor(3.0), **theirs.state_dict()["state"][0]}
    torch.testing.assert_close(ours.state_dict()["state"][0], expected)


@pytest.mark.parametrize("through_state", [False, True])
def test_a_buffer_from_torch_is_not_a_first_step(target, through_state):
    theirs = torch.optim.SGD([Parameter(torch.ones(70, device=target.device))], **DAMPENED)
    train(theirs)
    ours = surestep.SGD(params := clones(all_params(theirs)), backend=target.backend, **DAMPENED)
    if through_state:
        ours.state[params[0]] = copy.deepcopy(theirs.state_dict()["state"][0])
    else:
        ours.load_state_dict(theirs.state_dict())
    train(ours, theirs, start=3)
    assert_follows(ours, theirs)


CHANGES = {
    "off and on": lambda optimizer, step: optimizer.param_groups[0].update(momentum=step % 2 * 0.9),
    "none": lambda o, step: step == 2 and o.state[all_params(o)[0]].update(momentum_buffer=None),
    "deleted": lambda o, step: step == 2 and o.state[all_params(o)[0]].pop("momentum_buffer"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reloads", [False, True])
def test_a_buffer_starts_and_waits_as_in_torch(change, reloads):
    ours, theirs = (m.SGD([Parameter(torch.ones(70))], **DAMPENED) for m in (surestep, torch.optim))
    for step in range(5):
        for optimizer in (ours, theirs):
            CHANGES[change](optimizer, step)
        if reloads:
            ours.load_state_dict(through_a_file(ours.state_dict()))
        train(ours, theirs, steps=1, start=step)
    assert_follows(ours, theirs)


def test_torch_starts_its_buffer_afresh_if_ours_had_none_yet():
    ours, theirs = (m.SGD([Parameter(torch.ones(5))], 0.1, 0, 0.5) for m in (surestep, torch.optim))
    train(ours, theirs, steps=1)
    ours.param_groups[0]["momentum"] = theirs.param_groups[0]["momentum"] = 0.9
    moved = torch.optim.SGD(all_params(ours))
    moved.load_state_dict(ours.state_dict())
    train(moved, theirs)
    assert_follows(moved, theirs)


def test_without_momentum_sgd_keeps_no_buffer_and_small_updates_add_up(fast_target):
    weight = Parameter(torch.ones(4096, dtype=BF16, device=fast_target.device))
    optimizer = surestep.SGD([weight], lr=1e-4, state_bits=8, backend=fast_target.backend)
    weight.grad = torch.ones_like(weight)
    for _ in range(200):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(0.98, abs=5e-4)
    assert list(optimizer.state[weight]) == ["step"]
    [row] = surestep.describe(optimizer).parameters
    assert (row.format, row.state_bytes) == ("counter", 4)

    resumed = surestep.SGD(clones([weight]), backend=fast_target.backend)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, resumed)
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (surestep.SGD, {"momentum": -0.5}, "Invalid momentum value: -0.5"),
        (surestep.SGD, {"dampening": float("nan")}, "Invalid dampening"),
        (surestep.SGD, {"nesterov": True}, "requires a momentum and zero dampening"),
        (surestep.SGD, {**DAMPENED, "nesterov": True}, "requires a momentum and zero dampening"),
        (surestep.SGD, {"differentiable": True}, "differentiable=True is not supported"),
        (surestep.Lion, {"betas": (0.9, 1.5)}, "at index 1: 1.5.*at most 1"),
    ],
)
def test_bad_arguments_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind([Parameter(torch.ones(3))], **options)


def test_sgd_refuses_a_sparse_gradient():
    embedding = torch.nn.Embedding(5, 3, sparse=True)
    optimizer = surestep.SGD(embedding.parameters())
    embedding(torch.tensor([1])).sum().backward()
    with refused(optimizer, RuntimeError, "sparse gradients are not supported.*torch.optim.SGD"):
        optimizer.step()
