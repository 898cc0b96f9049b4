"""`compact_checkpoints=True`, in one process."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.support import (
    BF16,
    SETUPS,
    all_params,
    assert_identical,
    clones,
    combinations,
    compact,
    laid_out,
    refused,
    snapshot,
    through_a_file,
    train,
)

SHAPES = [(33, 128), (67, 65), (4099,), (8, 64, 3, 3), (2, 32, 64), (33,), (), (0, 64)]


def weights(layout="dense", shapes=SHAPES, dtype=BF16, device="cpu"):
    return [Parameter(laid_out(torch.randn(shape).to(device, dtype), layout)) for shape in shapes]


def trained(params=None, **options):
    options = {"state_bits": 4, "compact_checkpoints": True} | options
    optimizer = surestep.AdamW(params or weights(), **options)
    train(optimizer)
    return optimizer


@pytest.mark.parametrize("layout", ["dense", "transposed", "channels_last"])
def test_resume_is_bit_for_bit_with_or_without_the_option(setup, fast_target, layout):
    params = weights(layout, dtype=setup.dtype, device=fast_target.device)
    unbroken = compact(setup).build(params, fast_target)
    train(unbroken)
    saved = through_a_file(unbroken.state_dict())
    assert {type(v) for entry in saved["state"].values() for v in entry.values()} == {torch.Tensor}
    resumed = [each.build(clones(params), fast_target) for each in (setup, compact(setup))]
    for optimizer in resumed:
        optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0].keys() == unbroken.param_groups[0].keys()
    train(unbroken, *resumed, start=3)
    for optimizer in resumed:
        assert_identical(snapshot(optimizer), snapshot(unbroken))


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_the_file_is_within_two_percent_of_the_live_state(setup, rounding):
    params = weights("channels_last", [(700, 1024), (701, 1001), (128, 128, 5, 5)])
    optimizer, file = compact(setup).build(params, weight_rounding=rounding), io.BytesIO()
    train(optimizer, steps=1)
    torch.save(optimizer.state_dict(), file)
    assert 1 <= file.tell() / surestep.describe(optimizer).state_bytes < 1.02


@combinations(
    saved_bits=[8, 4],
    state_bits=[32, 16, 8, 4],
    weight_rounding=["compensated", "stochastic"],
    layout=["dense", "transposed"],
)
def test_both_forms_load_into_any_format_and_layout_alike(case):
    options = dict(case)
    source = trained(state_bits=options.pop("saved_bits"), weight_rounding="compensated")
    forms, layout = [source.state_dict()], options.pop("layout")
    source.param_groups[0]["compact_checkpoints"] = False
    forms.append(source.state_dict())
    assert [form["state"][0]["exp_avg"].dtype for form in forms] == [torch.uint8, BF16]
    assert ["compact_version" in form["param_groups"][0] for form in forms] == [True, False]
    results = []
    for form in forms:
        params = [Parameter(laid_out(param.detach(), layout)) for param in all_params(source)]
        results.append(surestep.AdamW(params, **options))
        results[-1].load_state_dict(form)
    assert_identical(snapshot(results[0]), snapshot(results[1]))


CHANGES = {
    "an edit": lambda o: o.state[all_params(o)[0]]["exp_avg"][3].fill_(0.37),
    "a new tensor": lambda o: o.state[all_params(o)[0]].update(exp_avg=torch.randn(33, 128)),
    "other bits": lambda o: o.param_groups[0].update(state_bits=8),
    "full width": lambda o: o.param_groups[0].update(state_bits=32),
    "amsgrad": lambda o: o.param_groups[0].update(amsgrad=True),
    "other strides": lambda o: [
        setattr(p, "data", laid_out(p.data, "transposed")) for p in all_params(o)
    ],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_since_the_last_step_is_saved_as_the_next_step_will_take_it(change):
    unbroken = trained(weight_rounding="compensated")
    CHANGES[change](unbroken)
    saved, resumed = unbroken.state_dict(), copy.deepcopy(unbroken)
    resumed.state.clear()
    resumed.load_state_dict(saved)
    train(unbroken, resumed, start=3)
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_a_held_state_dict_and_the_state_loaded_from_it_share_no_memory():
    optimizer = trained(weight_rounding="compensated")
    held = optimizer.state_dict()
    then = copy.deepcopy(held["state"])
    train(optimizer)
    optimizer.load_state_dict(held)
    train(optimizer)
    assert_identical(held["state"], then)


def test_a_step_adopts_state_that_was_written_in_the_compact_form(setup):
    source = compact(setup).build(params := weights(dtype=setup.dtype))
    train(source)
    adopter = setup.build(clones(params))
    entries = copy.deepcopy(source.state_dict()["state"]).values()
    adopter.state.update(zip(all_params(adopter), entries))
    train(source, adopter, start=3)
    assert_identical(snapshot(adopter), snapshot(source))


def test_a_pickle_keeps_the_option():
    saved = pickle.loads(pickle.dumps(trained())).state_dict()
    assert saved["param_groups"][0]["compact_version"] == 1


@pytest.mark.parametrize("setup", [SETUPS[2], SETUPS[-1]], ids=str)
def test_a_newer_version_is_refused(setup):
    optimizer = compact(setup).build(setup.params())
    train(optimizer)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["compact_version"] = 3
    with refused(optimizer, ValueError, "version 3.*Upgrade surestep"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("shape", [(67, 65), (64, 128)])
def test_a_checkpoint_of_transposed_shapes_is_refused(shape):
    source, optimizer = (trained(weights(shapes=[each])) for each in (shape, shape[::-1]))
    with refused(optimizer, ValueError, rf"\({shape[1]}, {shape[0]}\)"):
        optimizer.load_state_dict(source.state_dict())


def test_a_damaged_order_of_dimensions_is_refused():
    optimizer = trained(weights(shapes=[(67, 65)]))
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"][0, 16] = 1
    with refused(optimizer, ValueError, "no order of dimensions"):
        optimizer.load_state_dict(saved)


def test_a_negative_scale_of_the_second_moment_is_refused():
    optimizer = trained(weights(shapes=[(64, 128)]))
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg_sq"][0, 0, -1] |= 128
    with refused(optimizer, ValueError, "negative scales"):
        optimizer.load_state_dict(saved)


def test_code_that_slices_a_flat_parameters_moments_fails_and_never_gets_codes():
    """DeepSpeed's converter to universal checkpoints does that."""
    saved = trained(weights(shapes=[(8192,)]), state_bits=8).state_dict()["state"][0]
    with pytest.raises(RuntimeError, match="exceeds"):
        saved["exp_avg"].narrow(0, 0, 64)


@pytest.mark.parametrize("shape", [(67, 65), (64, 64), (4096,)])
def test_torchs_optimizer_raises_and_never_takes_the_codes_for_moments(shape):
    source = trained(weights(shapes=[shape]), state_bits=8, fused=True)
    theirs = torch.optim.AdamW(clones(all_params(source)))
    with pytest.raises(ValueError, match="size"):
        theirs.load_state_dict(source.state_dict())
    source.load_state_dict(source.state_dict())
    assert source.param_groups[0]["fused"] is True


def test_a_value_that_is_no_flag_is_refused():
    with pytest.raises(ValueError, match="compact_checkpoints: 'maybe'"):
        surestep.Lion(weights(), compact_checkpoints="maybe")


def test_a_scalars_residual_resumes_and_is_not_shared_with_the_checkpoint():
    params = [torch.nn.Parameter(torch.tensor(1.0, dtype=torch.bfloat16))]
    options = {"weight_rounding": "compensated", "compact_checkpoints": True}
    train(unbroken := surestep.AdamW(params, **options))
    resumed, saved = surestep.AdamW(clones(params), **options), unbroken.state_dict()
    resumed.load_state_dict(saved)
    train(unbroken, resumed, start=3)
    assert_identical(snapshot(resumed), snapshot(unbroken))
    assert_identical(snapshot(copy.deepcopy(unbroken)), snapshot(unbroken))
