"""The optimizers that each release pickled, in `tests/data`, still load whole and go on."""

import pickle

import pytest
import torch

import surestep
from surestep.checkpoint.saving import without_guard
from tests.data.make_checkpoints import FORMATS
from tests.data.make_pickles import FOLDER
from tests.support import all_params, assert_identical, by_value

PATHS = sorted(FOLDER.glob("*/*.pickle"))


@pytest.fixture(params=PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def record(request):
    return pickle.loads(request.param.read_bytes())


def test_it_has_its_state_and_its_options(record):
    optimizer = record["optimizer"]
    now, then = optimizer.state_dict(), record["state_dict"]
    if [
        then["param_groups"][0].get("compact_version"),
        now["param_groups"][0].get("compact_version"),
    ] == [1, 2]:
        # Saving converts the signed code. The next test shows that the live momentum is exact.
        del now["state"][0]["momentum_buffer"], then["state"][0]["momentum_buffer"]
        then["param_groups"][0]["compact_version"] = 2
    assert_identical(by_value(now["state"]), by_value(then["state"]))
    assert_identical(*([*map(without_guard, each["param_groups"])] for each in (now, then)))
    rows = surestep.describe(optimizer).parameters
    assert [(row.format, row.backend) for row in rows] == [
        (f, "portable") for f in record["formats"]
    ]
    settings = optimizer._table.read(optimizer.param_groups)
    assert [each.seed for each in settings] == [3, 4]
    assert (optimizer.max_grad_norm, settings[1].weight_rounding) == (50, "nearest")
    record["lr"].fill_(0.5)
    assert [float(group["lr"]) for group in optimizer.state_dict()["param_groups"]] == [0.5, 0.5]


def test_its_live_moments_are_floating_tensors(record):
    optimizer = record["optimizer"]
    live, saved = optimizer.state[all_params(optimizer)[0]], record["state_dict"]["state"][0]
    assert "scales" not in live
    saved = optimizer._keeper.upgraded(saved, tuple(all_params(optimizer)[0].shape))
    for key in saved.keys() & {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}:
        assert_identical(live[key].to(saved[key].dtype).clone(), saved[key].clone())


def test_the_next_step_gives_the_recorded_weights(record):
    params = all_params(record["optimizer"])
    for param, gradient in zip(params, record["next_gradients"], strict=True):
        param.grad = gradient
    record["optimizer"].step()
    for param, expected in zip(params, record["next_weights"], strict=True):
        is_half = expected.element_size() == 2
        tolerance = torch.finfo(expected.dtype).eps * (1 if is_half else 8)
        torch.testing.assert_close(param.detach(), expected, rtol=tolerance, atol=0)
        # Compensated weights round to nearest, so a misread residual would move many by a place.
        if "weight_residual" in record["optimizer"].state[param]:
            assert (param != expected).sum() <= max(1, 0.01 * expected.numel())


def test_each_format_has_a_pickle():
    assert {path.stem for path in PATHS} >= FORMATS.keys()
