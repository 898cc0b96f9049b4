"""The MuonAdamW, the compiled model and the handle that each release pickled still load."""

import pickle

import pytest
import torch

import surestep
from tests.data.make_objects import FOLDER, TOKENS, take_step
from tests.support import assert_identical, needs_torch

pytestmark = pytest.mark.parametrize("release", sorted(path.name for path in FOLDER.iterdir()))


def stored(release, name):
    return pickle.loads((FOLDER / release / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["muon_adamw", "in_backward"])
def test_a_run_has_its_state_and_goes_on(release, name):
    record = stored(release, name)
    assert_identical(record["optimizer"].state_dict()["state"], record["state"])
    take_step(record["model"], record["optimizer"])
    torch.testing.assert_close(record["model"].state_dict(), record["next_weights"])


def test_the_cpu_backend_has_its_present_name(release):
    rows = surestep.describe(stored(release, "muon_adamw")["optimizer"]).parameters
    assert {row.backend for row in rows} == {"llvm"}


def test_the_handle_is_a_removed_one(release):
    record = stored(release, "in_backward")
    with record["model"].handle.pause():
        record["model"].handle.remove()
    record["model"](TOKENS).sum().backward()
    assert {type(param.grad) for param in record["model"].parameters()} == {torch.Tensor}


@needs_torch("2.6")
def test_a_compiled_model_runs_compiled(release):
    record = stored(release, "compiled")
    torch.testing.assert_close(record["model"](TOKENS), record["output"])
    report = surestep.describe_blocks(record["model"])
    assert (list(report.blocks), report.not_called) == (["1", "2"], [])


def test_an_average_has_its_residuals_and_goes_on(release):
    if release == "0.2.0":
        pytest.skip("it had no EMA")
    record = stored(release, "average")
    assert_identical(record["ema"].state_dict(), record["state"])
    record["ema"].step(record["model"])
    assert record["ema"].optimization_step == 4
