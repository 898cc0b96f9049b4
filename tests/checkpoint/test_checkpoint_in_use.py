"""Checkpoints among wrappers, configs, background savers and a lack of memory."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.step import live_state
from tests.support import (
    KINDS,
    all_params,
    assert_identical,
    clones,
    refused,
    snapshot,
    through_a_file,
    train,
)


@pytest.mark.parametrize("has_extra_key", [False, True])
def test_a_state_dict_that_is_held_is_of_one_moment(setup, has_extra_key):
    optimizer = setup.build(params := setup.params(), lr=(lr := torch.tensor(0.05)))
    train(optimizer, steps=2)
    if has_extra_key:
        optimizer.state[params[1]]["count"] = 2
    held = optimizer.state_dict()
    then = copy.deepcopy(held)
    lr.fill_(0.01)
    train(optimizer, start=2)
    is_live = setup.name in ("adam32", "adamw16-bf16") and not has_extra_key
    assert_identical(held, optimizer.state_dict() if is_live else then)


def test_plain_state_beside_a_compressed_group_is_copied_too():
    groups = [{"params": [Parameter(torch.ones(4096))], "state_bits": b} for b in (32, 8)]
    train(optimizer := surestep.AdamW(groups))
    then = copy.deepcopy(held := optimizer.state_dict())
    train(optimizer)
    assert_identical(held, then)


@pytest.mark.parametrize("bits", [32, 8])
def test_a_held_state_dict_is_of_one_moment_whatever_happens_to_the_entries(bits):
    first, late = (Parameter(torch.ones(4096)) for _ in range(2))
    optimizer = surestep.AdamW([first, late], state_bits=bits)
    first.grad = torch.ones(4096)
    optimizer.step()
    assert not optimizer.state[late]
    optimizer.state["wrapper"] = {"count": torch.zeros(())}
    then = copy.deepcopy(held := optimizer.state_dict())
    optimizer.state[first]["exp_avg"] = optimizer.state[first]["exp_avg"].clone()
    optimizer.state["wrapper"]["count"] += 1
    train(optimizer)
    expected = then["state"] if bits == 8 else {**optimizer.state_dict()["state"], 1: {}}
    assert_identical(through_a_file(held)["state"], expected)


def look_ahead(optimizer, step):
    """Take a step of Lookahead, which keeps its slow weights in the optimizer's state."""
    for param in all_params(optimizer):
        state = optimizer.state[param]
        state.setdefault("slow_weight", param.detach().float().clone())
        state["notes"] = {"syncs": state.get("notes", {"syncs": 0})["syncs"] + 1}
    train(optimizer, steps=1, start=step)
    for param in all_params(optimizer):
        param.data.copy_(optimizer.state[param]["slow_weight"].lerp_(param.detach().float(), 0.5))


def test_a_wrappers_keys_are_saved_and_loaded(setup):
    unbroken = setup.build(params := setup.params())
    look_ahead(unbroken, 0)
    resumed = setup.build(clones(params))
    resumed.load_state_dict(saved := through_a_file(unbroken.state_dict()))
    before = copy.deepcopy(saved)
    for optimizer in (unbroken, resumed):
        look_ahead(optimizer, 1)
    assert_identical(snapshot(resumed), snapshot(unbroken))
    assert_identical(saved, before)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_wrappers_keys_survive_a_change_of_format_and_need_no_other_state(kind):
    params = [Parameter(torch.ones(4096)), Parameter(torch.ones(3))]
    source = kind.optimizer(params, state_bits=4, **kind.stateful)
    look_ahead(source, 0)
    source.state[params[1]] = {"slow_weight": torch.zeros(3)}
    source.param_groups[0]["state_bits"] = 16
    params[1].grad = None
    source.step()
    other = kind.optimizer(clones(params), state_bits=8, **kind.stateful)
    other.load_state_dict(through_a_file(source.state_dict()))
    first, second = (other.state[param] for param in all_params(other))
    assert_identical(first["slow_weight"], source.state[params[0]]["slow_weight"])
    assert (first["notes"], list(second)) == ({"syncs": 1}, ["slow_weight"])


def test_a_wrappers_keys_load_from_torchs_checkpoint():
    theirs = torch.optim.AdamW([Parameter(torch.ones(5))])
    train(theirs)
    look_ahead(theirs, 3)
    ours = surestep.AdamW(params := clones(all_params(theirs)))
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[params[0]].keys() == {"step", "exp_avg", "exp_avg_sq", "slow_weight", "notes"}


@pytest.mark.parametrize("name", ["AdamW", "Lion", "MicroAdam"])
def test_values_from_a_config_or_from_numpy_are_saved_as_plain_data(name):
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"betas": [0.8, 0.9], "layers": {"first": [1, 2]}})
    params = [Parameter(torch.ones(5)) for _ in range(3)]
    groups = [{"params": [param]} for param in params]
    groups[1].update(betas=config.betas, layers=config.layers)
    optimizer = getattr(surestep, name)(groups, betas=config.betas, lr=np.float32(0.5))
    assert {type(g["betas"]) for g in [optimizer.defaults, *optimizer.param_groups]} == {tuple}
    optimizer.param_groups[2].update(betas=config.betas, lr=np.cos(1.0))
    train(optimizer)
    saved = through_a_file(optimizer.state_dict())
    assert [list(group["betas"]) for group in saved["param_groups"]] == [[0.8, 0.9]] * 3
    assert saved["param_groups"][1]["layers"] == {"first": [1, 2]}
    optimizer.load_state_dict(saved)


@pytest.mark.parametrize("key", ["alpha", "momentum", "mask"])
@pytest.mark.parametrize("make", [lambda: torch.ones(3), lambda: Parameter(torch.ones(())) * 2])
def test_a_tensor_under_the_users_own_key_breaks_no_load(key, make):
    value = make()
    optimizer = surestep.AdamW([{"params": [Parameter(torch.ones(5))], key: value} for _ in "ab"])
    plain = surestep.AdamW([{"params": [Parameter(torch.ones(5))]} for _ in "ab"])
    train(optimizer, plain)
    assert all(group[key] is value for group in optimizer.param_groups)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_identical(optimizer.param_groups[1][key], value)
    optimizer.load_state_dict(plain.state_dict())
    train(optimizer, plain)
    assert_identical(snapshot(optimizer), snapshot(plain))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_load_that_fails_halfway_changes_nothing(setup, error, monkeypatch):
    optimizer, twin, source = (setup.build(setup.params()) for _ in range(3))
    train(optimizer, twin)
    train(source, steps=1)
    source.param_groups[0]["lr"] = 0.5
    make_state, calls = live_state.make_state, []

    def fail_at_the_second(*arguments, **keywords):
        calls.append(None)
        if len(calls) == 2:
            raise error
        return make_state(*arguments, **keywords)

    monkeypatch.setattr(live_state, "make_state", fail_at_the_second)
    with refused(optimizer, error, None):
        optimizer.load_state_dict(source.state_dict())
    train(optimizer, twin)
    assert_identical(snapshot(optimizer), snapshot(twin))
