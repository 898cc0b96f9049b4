"""The checkpoints that each release saved, in `tests/data`, still load and resume."""

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.checkpoint.saving import without_guard
from surestep.rules.declarations import Code
from surestep.state.codecs import CODECS
from surestep.state.coded import rebuild
from tests.data.make_checkpoints import FOLDER, FORMATS, write_missing
from tests.support import LLVM, all_params, assert_identical, by_value

PATHS = sorted(FOLDER.glob("*/*.pt"))


@pytest.fixture(params=PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def record(request):
    return torch.load(request.param, weights_only=True)


def resumed(record, target):
    params = [Parameter(weight.to(target.device, copy=True)) for weight in record["weights"]]
    kind = getattr(surestep, record["optimizer"])
    lr = {"lr": 1.0} if record["optimizer"] == "Adafactor" else {}
    optimizer = kind(params, **lr, backend=target.backend, **record["options"])
    optimizer.load_state_dict(record["state_dict"])
    return optimizer


RECODED = ["muon-8-compensated", "compact-muon-8", "compact-sgd-8"]
"""In 0.2.0 their momentum had the signed code, whose smallest levels today's lacks."""


def signed_momentum(saved, shape):
    """Decode it as 0.2.0 did."""
    if saved.dtype != torch.uint8:
        return saved.float()
    if saved.dim() == 3:
        return CODECS[8, Code.SIGNED].decode(saved[..., :64], saved[..., 64:]).view(shape)
    return rebuild(saved[0, 32:].clone(), 8, True, shape, (1, 0)).clone()


@pytest.mark.parametrize("name", RECODED)
@pytest.mark.parametrize("route", ["file", "distributed", "flattened"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_momentum_in_the_signed_code_is_rounded_to_the_nearest_level(name, route, tmp_path):
    record = torch.load(FOLDER / f"0.2.0/{name}.pt", weights_only=True)
    saved, shape = record["state_dict"], tuple(record["weights"][0].shape)
    expected = signed_momentum(saved["state"][0]["momentum_buffer"], shape)
    if route != "file":
        if torch.__version__ < "2.6":
            pytest.skip("needs torch 2.6")
        from torch.distributed import checkpoint

        template = resumed(record, LLVM).state_dict()
        checkpoint.save(saved, checkpoint_id=tmp_path)
        checkpoint.load(template, checkpoint_id=tmp_path)
        template["param_groups"][0].pop("compact_version" if route == "flattened" else "", None)
        record["state_dict"] = template | {"state": {i: template["state"][i] for i in (0, 1)}}
        template["param_groups"][0]["params"] = [0, 1]
    optimizer = resumed(record, LLVM)
    actual = optimizer.state[all_params(optimizer)[0]]["momentum_buffer"].clone()
    assert (actual - expected).abs().max() <= expected.abs().max() / 220
    assert (actual == expected).float().mean() > 0.7


def test_it_loads_whole(record, fast_target, request):
    saved, again = record["state_dict"], resumed(record, fast_target).state_dict()
    if any(f"0.2.0-{name}-" in request.node.name for name in RECODED):
        for each in (again, saved):  # The test above has these.
            del each["state"][0]["momentum_buffer"]
            each["param_groups"] = [without_guard(each["param_groups"][0]) | {"compact_version": 1}]
    assert_identical(by_value(again["state"]), by_value(saved["state"]))
    for group, saved_group in zip(again["param_groups"], saved["param_groups"], strict=True):
        assert {key: without_guard(group)[key] for key in saved_group} == without_guard(saved_group)


def test_the_next_step_gives_the_recorded_weights(record, fast_target):
    """Wide weights are within 8 roundings. 16-bit ones are within a place, whatever the noise."""
    if record["optimizer"] == "Muon" and fast_target.device != "cpu":
        pytest.skip("a GPU's products are in 16 bits")
    optimizer = resumed(record, fast_target)
    params = all_params(optimizer)
    for param, gradient in zip(params, record["next_gradients"], strict=True):
        param.grad = gradient.to(param.device)
    optimizer.step()
    for param, expected in zip(params, record["next_weights"], strict=True):
        actual = param.detach().cpu()
        tolerance = torch.finfo(expected.dtype).eps * (1 if expected.element_size() == 2 else 8)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)
        # Compensated weights round to nearest, so a misread residual would move many by a place.
        if record["options"].get("weight_rounding") == "compensated":
            assert (actual != expected).sum() <= max(1, 0.01 * expected.numel())


def test_each_format_has_a_small_checkpoint():
    assert {path.stem for path in PATHS} >= FORMATS.keys()
    assert max(path.stat().st_size for path in PATHS) < 100_000


def test_the_script_adds_missing_checkpoints_and_overwrites_none(tmp_path):
    kept = tmp_path / "adam-32.pt"
    kept.write_bytes(b"an earlier file")
    assert {path.stem for path in write_missing(tmp_path)} == FORMATS.keys() - {kept.stem}
    assert write_missing(tmp_path) == []
    assert kept.read_bytes() == b"an earlier file"
