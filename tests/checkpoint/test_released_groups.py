"""Runs of earlier releases resume, though frozen layers, marks and routing have changed groups."""

import pytest
import torch

from tests.data.make_grouped import FOLDER, RUNS, fit
from tests.support import needs_torch

PATHS = sorted(FOLDER.glob("*/*.pt"))
FROZEN = [path for path in PATHS if "frozen" in path.stem]


def start(path):
    record, (new_model, new_optimizer) = torch.load(path, weights_only=True), RUNS[path.stem]
    (model := new_model().double()).load_state_dict(record["weights"])
    return record, model, new_optimizer(model)


def assert_goes_on(record, model, optimizer):
    assert len(optimizer.param_groups) == len(record["state_dict"]["param_groups"])
    fit(model, optimizer, range(2, 4))
    torch.testing.assert_close(model.state_dict(), record["next_weights"], rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore:This checkpoint has other parameter groups")
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_the_run_goes_on_as_it_was_also_after_another_resume(path):
    (record, _, first), (_, model, second) = start(path), start(path)
    first.load_state_dict(record["state_dict"])
    second.load_state_dict(first.state_dict())
    assert_goes_on(record, model, second)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.stem)
def test_frozen_layers_need_no_names_and_add_no_group(path):
    record, model, optimizer = start(path)
    groups = record["state_dict"]["param_groups"]
    assert len(optimizer.param_groups) == len(groups)
    for group in groups:
        del group["param_names"]
    optimizer.load_state_dict(record["state_dict"])
    assert_goes_on(record, model, optimizer)


@needs_torch("2.6")
@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.stem)
def test_frozen_layers_fit_a_distributed_checkpoint_without_them(path, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as helpers

    record, model, optimizer = start(path)
    state, groups = record["state_dict"].values()
    names = {i: name for g in groups for i, name in zip(g["params"], g["param_names"])}
    by_name = {
        "state": {names[i]: entry for i, entry in state.items()},
        "param_groups": [group | {"params": group["param_names"]} for group in groups],
    }
    checkpoint.save(by_name, checkpoint_id=tmp_path)
    checkpoint.load(
        found := helpers.get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path
    )
    helpers.set_optimizer_state_dict(model, optimizer, found)
    assert_goes_on(record, model, optimizer)
