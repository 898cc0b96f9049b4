"""What the user wrote is what trains: values from configs, groups' options, and frozen layers."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import Parameter

import surestep
from surestep import param_groups
from tests.support import (
    BF16,
    assert_identical,
    gradient,
    refused,
    snapshot,
    through_a_file,
    train,
)

TYPED = [
    ("AdamW", "lr", "1e-2", 0.01),
    ("AdamW", "maximize", "False", False),
    ("AdamW", "maximize", " true ", True),
    ("AdamW", "amsgrad", "False", False),
    ("AdamW", "amsgrad", "yes", True),
    ("AdamW", "differentiable", "0", False),
    ("Adam", "decoupled_weight_decay", "false", False),
    ("AdamW", "betas", "(0.5, 0.75)", (0.5, 0.75)),
    ("AdamW", "betas", "0.5,0.75", (0.5, 0.75)),
    ("AdamW", "betas", ["0.5", "7.5e-1"], (0.5, 0.75)),
    ("AdamW", "state_bits", "8", 8),
    ("AdamW", "state_bits", 4.0, 4),
    ("AdamW", "state_bits", "None", None),
    ("AdamW", "seed", "7", 7),
    ("AdamW", "weight_rounding", "'Compensated'", "compensated"),
    ("AdamW", "compact_checkpoints", "False", False),
    ("SGD", "momentum", "0", 0),
    ("SGD", "momentum", "0.9", 0.9),
    ("SGD", "nesterov", "False", False),
    ("Muon", "nesterov", "False", False),
    ("Muon", "split_rows", "[16, 48]", (16, 48)),
]
AT_THE_START = [
    ("AdamW", "max_grad_norm", 0, None),
    ("AdamW", "max_grad_norm", "0.0", None),
    ("AdamW", "max_grad_norm", "1", 1.0),
    ("Muon", "ns_steps", "3", 3),
    ("Muon", "eps", "1e-3", 1e-3),
    ("Muon", "adjust_lr_fn", "None", None),
    ("MicroAdam", "m", "3", 3),
    ("MicroAdam", "k_init", "1e-1", 0.1),
]


def run_with(name, key, value, place):
    group = {"params": [Parameter(torch.ones(64, 64, dtype=BF16))], "weight_decay": 0.1}
    given = {key: value} if place == "constructor" else {}
    optimizer = getattr(surestep, name)(
        [group | ({key: value} if place == "group" else {})], **given
    )
    if place == "later":
        optimizer.param_groups[0][key] = value
    train(optimizer)
    return snapshot(optimizer), optimizer.state_dict()["state"], optimizer.grad_norm


@pytest.mark.parametrize(
    ("case", "place"),
    [(case, place) for case in TYPED for place in ("constructor", "group", "later")]
    + [(case, "constructor") for case in AT_THE_START],
    ids=str,
)
def test_a_value_from_a_config_gives_the_result_of_the_clean_one(case, place):
    name, key, typed, clean = case
    assert_identical(run_with(name, key, typed, place), run_with(name, key, clean, place))


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("optim_bits", "state_bits"),
        ("state_bit", "state_bits"),
        ("Weight-Decay", "weight_decay"),
        ("weightdecay", "weight_decay"),
        ("learning_rate", "lr"),
    ],
)
def test_a_near_miss_gets_a_message(key, meant):
    with pytest.warns(UserWarning, match=f"'{key}'.*Did you mean '{meant}'") as caught:
        train(surestep.AdamW([{"params": [Parameter(torch.ones(1))], key: 8}]))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_usual_keys_of_ones_own_get_none():
    keys = (
        "name",
        "lr_scale",
        "initial_lr",
        "max_lr",
        "max_momentum",
        "weight_decay_scale",
        "lr_mult",
    )
    optimizer = surestep.SGD([{"params": [Parameter(torch.ones(1))], **dict.fromkeys(keys, 1)}])
    assert optimizer.param_groups[0].keys() > {*keys}


def test_a_group_with_an_option_stays_the_callers_dict_and_keeps_the_option():
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64, bias=False))
    groups = param_groups(model, embedding_bits=32)
    first = surestep.AdamW(groups, state_bits=8)
    for group in groups:
        group["lr"] = 0.5
    assert [group["lr"] for group in first.param_groups] == [0.5, 0.5]
    assert first.param_groups[1].keys() == first.param_groups[0].keys()
    first.load_state_dict(first.state_dict())
    copies = [dict(group) for group in groups], pickle.loads(pickle.dumps(first)).param_groups
    for again in (groups, first.param_groups, *copies):
        rows = surestep.describe(surestep.AdamW(again, state_bits=4)).parameters
        assert [row.format for row in rows] == ["4-bit", "fp32"]


@pytest.mark.parametrize("place", ["constructor", "group", "later"])
def test_another_muon_keeps_split_rows(place):
    option = {"split_rows": (16, 48)}
    group = {"params": [Parameter(torch.ones(64, 64))], **(option if place == "group" else {})}
    old = surestep.Muon([group], **(option if place == "constructor" else {}))
    if place == "later":
        group.update(option)
        old.step()
    expected = surestep.Muon([Parameter(torch.ones(64, 64))], **option)
    train(new := surestep.Muon(old.param_groups), expected)
    assert_identical(snapshot(new), snapshot(expected))


@pytest.mark.filterwarnings("error")
def test_steps_that_find_no_gradient_from_the_start_warn_once():
    idle, busy = (surestep.AdamW([Parameter(torch.ones(1))]) for _ in range(2))
    train(busy, steps=1)
    busy.zero_grad()
    with pytest.warns(UserWarning, match="nothing is training") as caught:
        [optimizer.step() for optimizer in [idle, busy] * 8]
    assert len(caught) == 1


def new_model():
    torch.manual_seed(0)
    layers = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64, bias=False)
    return nn.Sequential(nn.Embedding(70, 64), *layers, nn.Linear(64, 9, bias=False))


BUILDERS = {
    "param_groups": lambda m: surestep.AdamW(param_groups(m, None, 32), 0.1, state_bits=8),
    "muon": lambda m: surestep.MuonAdamW(m, 0.1, state_bits=8, embedding_bits=32),
}
TRAINABLE = ["4.weight", "3.weight", "2.bias", "0.weight"]


def frozen(model, but):
    for name, param in model.named_parameters():
        param.requires_grad_(name == but)
    return model


def fit(model, optimizer, steps):
    for step in steps:
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / (1 + step)
        for index, param in enumerate(model.parameters()):
            param.grad = gradient(param, step, index) if param.requires_grad else None
        optimizer.step()
        model.requires_grad_(True) if step == 1 else None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("trainable", TRAINABLE)
@pytest.mark.parametrize("name", BUILDERS)
def test_an_unfrozen_layer_trains_as_if_it_had_been_frozen_after_the_build(name, trainable):
    early, late, again = (frozen(new_model(), trainable) for _ in range(3))
    optimizer, resumed = BUILDERS[name](early), BUILDERS[name](again)
    expected = BUILDERS[name](late.requires_grad_(True))
    assert len(optimizer.param_groups) == 1
    fit(early, optimizer, range(3))
    again.requires_grad_(True).load_state_dict(early.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for run in ((early, optimizer), (again, resumed)):
        fit(*run, range(3, 5))
    fit(frozen(late, trainable), expected, range(5))
    assert_identical([early.state_dict(), again.state_dict()], [late.state_dict()] * 2)
    rows = [{*surestep.describe(each).parameters} for each in (copy.deepcopy(optimizer), expected)]
    assert rows[0] == rows[1]


@pytest.mark.parametrize("name", BUILDERS)
def test_a_resume_with_other_layers_frozen_that_would_change_their_settings_is_refused(name):
    fit(model := frozen(new_model(), "3.weight"), source := BUILDERS[name](model), range(3))
    with refused(optimizer := BUILDERS[name](model), ValueError, "Freeze the same layers"):
        optimizer.load_state_dict(source.state_dict())


def test_an_unfrozen_layer_may_be_given_groups_of_its_own():
    model = frozen(new_model(), "4.weight")
    optimizer = surestep.AdamW(param_groups(model))
    for group in param_groups(model[1].requires_grad_(True)):
        optimizer.add_param_group(group | {"lr": 0.5})
    assert [len(group["params"]) for group in optimizer.param_groups] == [5, 1, 1]
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group(param_groups(model[1])[0])
    train(optimizer, steps=1)
    assert (model[1].bias - new_model()[1].bias).abs().tolist() == pytest.approx(
        [0.5] * 64, rel=1e-3
    )


def test_a_frozen_norm_keeps_its_decay_when_the_names_are_deleted():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.LayerNorm(4).requires_grad_(False))
    groups = surestep.param_groups(model, 0.5)
    del groups[0]["param_names"]
    optimizer = surestep.AdamW(groups, lr=0.5)
    before = model[0].weight.detach().clone()
    for param in model.requires_grad_().parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert model[1].weight.tolist() == [1] * 4
    torch.testing.assert_close(model[0].weight, 0.75 * before)


def test_frozen_parameters_may_be_left_out_for_a_callback_to_add():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    groups = surestep.param_groups(model, frozen=False)
    assert [group["param_names"] for group in groups] == [["1.weight"], ["1.bias"]]


def test_a_new_group_around_an_old_list_of_parameters_has_the_new_optimizers_format():
    old = surestep.AdamW([{"params": [nn.Parameter(torch.ones(64, 64))], "state_bits": 4}])
    [group] = old.param_groups
    copied, new = (
        surestep.AdamW([g], state_bits=32) for g in ({**group}, {"params": group["params"]})
    )
    formats = [surestep.describe(each).parameters[0].format for each in (copied, new)]
    assert formats == ["4-bit", "fp32"]


def test_a_group_that_names_its_rule_is_not_split():
    hidden, head = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
    groups = [{"params": m.parameters(), "use_muon": m is hidden} for m in (hidden, head)]
    assert list(map(id, surestep.MuonAdamW(groups).param_groups)) == list(map(id, groups))


def test_two_saved_groups_that_are_one_here_resume_with_their_own_decay():
    def build(*decays):
        named = [(name, nn.Parameter(torch.ones(3))) for name in "ab"]
        parts = [named] if len(decays) == 1 else [named[:1], named[1:]]
        return surestep.AdamW(
            {"params": [p for _, p in part], "param_names": [n for n, _ in part], "weight_decay": d}
            for part, d in zip(parts, decays)
        )

    train(saved := build(0.5, 0.0))
    with pytest.warns(UserWarning, match="a scheduler that exists already cannot follow"):
        (resumed := build(0.0)).load_state_dict(saved.state_dict())
    assert [group["weight_decay"] for group in resumed.param_groups] == [0.5, 0.0]
