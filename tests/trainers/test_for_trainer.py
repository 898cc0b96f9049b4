"""`for_trainer`, and switching a run of `Trainer` that another optimizer began."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import surestep
from tests.support import assert_identical
from tests.trainers.recipes import (
    MUON,
    STEPS_PER_EPOCH,
    TRAINER,
    loss_of,
    new_model,
    run,
    trainers_own,
)

ARGS = SimpleNamespace(learning_rate=0.5, adam_beta1=0.25, adam_beta2=0.75, adam_epsilon=0.125)
ADAMS = {"lr": 0.5, "betas": (0.25, 0.75), "eps": 0.125}


def args_with(**more):
    return SimpleNamespace(**vars(ARGS) | more)


@pytest.mark.parametrize(
    ("optimizer", "keys"),
    [
        (surestep.Adam, ["lr", "betas", "eps"]),
        (surestep.MicroAdam, ["lr", "betas", "eps"]),
        (surestep.Lion, ["lr", "betas"]),
        (surestep.SGD, ["lr"]),
    ],
)
def test_each_optimizer_gets_what_it_takes(optimizer, keys):
    assert surestep.for_trainer(ARGS, optimizer) == (optimizer, {key: ADAMS[key] for key in keys})


def test_options_overrule_the_arguments():
    options = {"betas": (0.5, 0.5), "state_bits": 4}
    assert surestep.for_trainer(ARGS, **options) == (surestep.AdamW, ADAMS | options)


def test_the_arguments_are_read_when_the_optimizer_is_built():
    _, keywords = surestep.for_trainer(args := copy.copy(ARGS))
    args.learning_rate = 0.25
    assert keywords["lr"] == 0.25


def test_groups_of_ones_own_get_the_arguments_decay():
    args = SimpleNamespace(**vars(ARGS), weight_decay=0.0)
    model = torch.nn.Linear(2, 2)
    factory, keywords = surestep.for_trainer(args, params=model.parameters())
    assert factory()(model, **keywords).param_groups[0]["weight_decay"] == 0


def test_groups_of_ones_own_that_lack_what_trains_get_a_message():
    args, model = args_with(weight_decay=0.0), torch.nn.Linear(2, 2)
    factory, keywords = surestep.for_trainer(args, params=[model.weight])
    with pytest.warns(UserWarning, match="such as 'bias'"):
        factory()(model, **keywords)
    with pytest.raises(ValueError, match="nothing would train"):
        factory()(copy.deepcopy(model), **keywords)


@pytest.mark.parametrize(
    "text",
    [
        "state_bits=8,betas=(0.5,0.25),weight_rounding=nearest",
        " state_bits = 8, betas=[0.5, 0.25], weight_rounding='nearest', ",
        "betas=0.5,0.25,state_bits=8,weight_rounding=nearest",
        {"state_bits": "8", "betas": [0.5, 0.25], "weight_rounding": "nearest"},
    ],
    ids=str,
)
def test_optim_args_are_read(text):
    expected = {"state_bits": 8, "betas": (0.5, 0.25), "weight_rounding": "nearest"}
    assert surestep.for_trainer(args_with(optim_args=text))[1] == ADAMS | expected


def test_lion_has_its_own_betas_unless_the_user_set_others():
    for given, expected in (((0.9, 0.999), (0.9, 0.99)), ((0.95, 0.98), (0.95, 0.98))):
        args = args_with(adam_beta1=given[0], adam_beta2=given[1])
        assert surestep.for_trainer(args, surestep.Lion)[1]["betas"] == expected


def test_the_optimizers_clipping_replaces_the_trainers_default():
    with pytest.warns(UserWarning, match="now off"):
        surestep.for_trainer(args := args_with(max_grad_norm=1.0), max_grad_norm=5)
    assert args.max_grad_norm == 0


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: surestep.for_trainer(ARGS, torch.optim.AdamW), TypeError, "surestep's optimizer"),
        (lambda: surestep.for_trainer(ARGS, "adamw"), TypeError, "surestep's optimizer"),
        (lambda: surestep.for_trainer(surestep.AdamW), TypeError, "TrainingArguments first"),
        (lambda: surestep.for_trainer(ARGS, optim_bits=8), TypeError, "AdamW.*'optim_bits'"),
        (lambda: surestep.for_trainer(ARGS, weight_decay=0.1), ValueError, "no effect"),
        (lambda: surestep.for_trainer(ARGS, state_bits="7"), ValueError, "Invalid state_bits"),
        (
            lambda: surestep.for_trainer(ARGS, embedding_bits=7),
            ValueError,
            "Invalid embedding_bits",
        ),
        (lambda: surestep.for_trainer(args_with(optim_args="8")), ValueError, "Invalid optim_args"),
        (lambda: surestep.for_trainer(args_with(optim_args="rank=8")), TypeError, "'rank'"),
        (
            lambda: surestep.for_trainer(args_with(optim_args="seed=1"), seed=2),
            ValueError,
            "only one",
        ),
        (
            lambda: surestep.for_trainer(args_with(max_grad_norm=2), max_grad_norm=3),
            ValueError,
            "clip",
        ),
    ],
)
def test_a_mistake_is_named_at_once(call, error, match):
    with pytest.raises(error, match=match):
        call()


@pytest.mark.parametrize(
    ("optim", "bits", "error"),
    [("adamw_torch", 32, 1e-4), ("adamw_torch_fused", 8, 0.05), ("adamw_bnb_8bit", 8, 0.1)],
)
def test_one_line_continues_another_optimizers_run(optim, bits, error, tmp_path, monkeypatch):
    if "bnb" in optim:
        # Trainer leaves overrides in this singleton, by ids that later parameters may get.
        manager = pytest.importorskip("bitsandbytes.optim").GlobalOptimManager
        monkeypatch.setattr(manager, "_instance", None)
    monkeypatch.chdir(tmp_path)
    theirs = run(TRAINER, [TRAINER.no_autocast, *trainers_own(optim)])
    start = type(new_model()).from_pretrained(TRAINER.first_checkpoint)
    edits = [TRAINER.no_autocast, trainers_own(optim)[1], ("state_bits=8", f"state_bits={bits}")]
    ours = run(TRAINER, edits, TRAINER.first_checkpoint)
    assert type(ours.optimizer) is surestep.AdamW
    assert ours.lrs == theirs.lrs[STEPS_PER_EPOCH:]
    before, a, b = (parameters_to_vector(m.parameters()) for m in (start, theirs.model, ours.model))
    assert (b - a).norm() < error * (a - before).norm()


def test_muon_adamw_trains_and_resumes_with_the_trainers_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edits = [MUON, ("weight_decay=0.1", "weight_decay=0.25")]
    unbroken, resumed = run(TRAINER, edits), run(TRAINER, edits, TRAINER.first_checkpoint)
    groups = [
        (g["algorithm"], g["initial_lr"], g["weight_decay"]) for g in resumed.optimizer.param_groups
    ]
    assert groups == [("muon", 2e-3, 0.25), ("adamw", 2e-3, 0.25), ("adamw", 2e-3, 0)]
    assert loss_of(unbroken.model) < loss_of(new_model()) - 0.1
    assert_identical(resumed.weights, unbroken.weights)
