"""State that the caller has put in shared memory, as Hogwild and A3C do."""

import multiprocessing

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.support import (
    all_params,
    assert_follows,
    assert_identical,
    clones,
    refused,
    snapshot,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def with_shared_state(step, target, **options):
    param = Parameter(torch.randn(64, 64))
    optimizer = surestep.Adam([param], lr=0.1, backend=target, **options)
    moments = {key: torch.zeros_like(param).share_memory_() for key in ("exp_avg", "exp_avg_sq")}
    optimizer.state[param].update(step=step, **moments)
    return optimizer, optimizer.state[param]


@pytest.mark.parametrize("backend", ["llvm", "portable"])
@pytest.mark.parametrize("step", [lambda: torch.zeros(1).share_memory_(), lambda: 0])
def test_the_callers_tensors_stay_in_use(backend, step):
    ours, state = with_shared_state(step(), backend)
    given, theirs = dict(state), torch.optim.Adam(clones(all_params(ours)), lr=0.1)
    train(ours, theirs)
    assert_follows(ours, theirs)
    assert all(state[key] is value for key, value in given.items() if torch.is_tensor(value))
    assert state["step"] == 3
    assert ours.state_dict()["state"][0]["step"].shape == ()


@pytest.mark.parametrize(
    ("step", "options", "lost"),
    [
        (torch.zeros(1, dtype=torch.int64), {}, "step"),
        (torch.zeros(1), {"state_bits": 8}, "exp_avg"),
    ],
)
def test_sharing_that_would_be_lost_gets_a_warning(step, options, lost):
    optimizer, _ = with_shared_state(step.share_memory_(), "auto", **options)
    with refused(optimizer, UserWarning, f"'{lost}'.* is in shared memory"):
        train(optimizer)


def test_so_does_a_load():
    optimizer, _ = with_shared_state(0, "auto")
    with pytest.warns(UserWarning, match="is in shared memory"):
        optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_another_process_steps_shared_state_of_any_format(setup):
    shared, alone = (setup.build(setup.params()) for _ in range(2))
    train(shared, alone, steps=1)
    for param in all_params(shared):
        for tensor in (param, *shared.state[param].values()):
            assert tensor.share_memory_().is_shared()
    child = multiprocessing.get_context("fork").Process(target=shared.step)
    child.start()
    child.join(120)
    for optimizer in (shared, alone, alone):
        optimizer.step()
    assert_identical(snapshot(shared), snapshot(alone))


def test_an_edit_of_shared_codes_reaches_the_shared_memory_at_once():
    train(optimizer := surestep.Adam([param := Parameter(torch.ones(64, 64))], state_bits=8))
    moment = optimizer.state[param]["exp_avg"].share_memory_()
    moment[0] = 0
    assert moment.edited is None
    assert not moment.packed[:64].any()
