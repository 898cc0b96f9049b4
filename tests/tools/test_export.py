"""`fp32_state_dict`, and the compensation of weights that are cast to fp32."""

import copy

import pytest
import torch
from torch import nn

import surestep
from tests.support import (
    BF16,
    FP16,
    FP32,
    assert_identical,
    laid_out,
    refused,
    snapshot,
    train,
)

each_half = pytest.mark.parametrize("dtype", [BF16, FP16])


def new_model(dtype):
    model = nn.Sequential(nn.Linear(520, 520), nn.BatchNorm1d(520), nn.Linear(520, 520)).to(dtype)
    model[0].weight.data = laid_out(model[0].weight.data, "transposed")
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def trained(dtype, kind=surestep.AdamW, **options):
    model = new_model(dtype)
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = kind(params, lr=1e-4, weight_rounding="compensated", **options)
    train(optimizer)
    return model, optimizer


def step_in_place(optimizer):
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, steps=1)


@each_half
def test_the_export_is_as_close_to_fp32_training_as_the_residual_allows(dtype):
    model = new_model(dtype)
    wide = copy.deepcopy(model).float()
    ours = surestep.SGD(model.parameters(), lr=1e-4, weight_rounding="compensated")
    theirs = torch.optim.SGD(wide.parameters(), lr=1e-4)
    for param, other in zip(model.parameters(), wide.parameters()):
        param.grad = torch.randn_like(param)
        other.grad = param.grad.float()
    ours.step()
    theirs.step()
    place = torch.finfo(dtype).eps
    # fp16's subnormal values are 2^-24 apart.
    exported = surestep.fp32_state_dict(model, ours)
    torch.testing.assert_close(exported, wide.state_dict(), rtol=place / 200, atol=2**-31 + 2**-36)
    assert not torch.allclose(model[1].weight.float(), wide[1].weight, rtol=place / 200, atol=0)


@pytest.mark.parametrize("rounding", ["compensated", "stochastic"])
def test_the_export_is_a_copy_with_the_models_keys_ties_and_integers(setup, rounding):
    model = new_model(setup.dtype)
    optimizer = setup.build(model.parameters(), weight_rounding=rounding)
    train(optimizer, steps=1)
    before, exported = snapshot(optimizer), surestep.fp32_state_dict(model, optimizer)
    assert list(exported) == list(model.state_dict())
    assert exported["2.weight"] is exported["0.weight"]
    for name, value in model.state_dict().items():
        assert exported[name].dtype == (FP32 if value.is_floating_point() else torch.int64)
        assert not exported[name].requires_grad
        place = torch.finfo(setup.dtype).eps * (rounding == "compensated")
        torch.testing.assert_close(exported[name].float(), value.float(), rtol=place, atol=2**-24)
    new_model(FP32).load_state_dict(exported)
    for value in exported.values():
        value.zero_()
    assert_identical(snapshot(optimizer), before)


@each_half
@pytest.mark.parametrize("kind", [surestep.AdamW, surestep.MicroAdam])
@pytest.mark.parametrize("wide", [FP32, torch.float64])
@pytest.mark.parametrize("history", ["trained", "loaded", "copied"])
def test_a_cast_to_a_wider_dtype_keeps_the_compensation(dtype, kind, wide, history):
    model, optimizer = trained(dtype, kind)
    if history == "loaded":
        optimizer.load_state_dict(optimizer.state_dict())
    elif history == "copied":
        model, optimizer = copy.deepcopy((model, optimizer))
    exact = surestep.fp32_state_dict(model, optimizer)
    assert not torch.equal(exact["0.weight"], model[0].weight.float())
    model.to(wide)
    assert_identical(surestep.fp32_state_dict(model, optimizer), exact)
    step_in_place(optimizer)
    assert_identical(model.float().state_dict(), exact)
    assert not any("weight_residual" in entry for entry in optimizer.state.values())


@each_half
def test_weights_that_hold_the_compensation_already_do_not_get_it_twice(dtype):
    model, optimizer = trained(dtype)
    exact = surestep.fp32_state_dict(model, optimizer)
    model.float().load_state_dict(exact)
    step_in_place(optimizer)
    assert_identical(model.state_dict(), exact)


@pytest.mark.parametrize("compact", [False, True])
def test_loading_a_compensated_checkpoint_for_fp32_weights_warns(compact):
    saved = trained(BF16, compact_checkpoints=compact)[1].state_dict()
    with pytest.warns(UserWarning, match="compensation .* is dropped.*then cast"):
        trained(FP32)[1].load_state_dict(saved)


def test_a_cast_to_the_other_16_bit_dtype_warns_and_never_misreads_the_residual():
    model, optimizer = trained(BF16)
    cast = copy.deepcopy(model.half()).float().state_dict()
    with pytest.warns(UserWarning, match="compensation .* is dropped.*bfloat16's"):
        step_in_place(optimizer)
    assert_identical(surestep.fp32_state_dict(model, optimizer), cast)


def test_another_models_optimizer_is_refused():
    optimizer = trained(BF16)[1]
    with refused(optimizer, ValueError, "none of this model's parameters"):
        surestep.fp32_state_dict(new_model(BF16), optimizer)


def test_a_state_dict_of_copies_is_refused_since_it_would_lack_the_compensation():
    class Copying(nn.Sequential):
        def state_dict(self, **options):
            return {name: value.clone() for name, value in super().state_dict(**options).items()}

    model, optimizer = trained(BF16)
    with pytest.raises(ValueError, match="compensation cannot be added"):
        surestep.fp32_state_dict(Copying(model), optimizer)


def test_going_back_to_an_earlier_rounding_drops_the_residual():
    param = torch.nn.Parameter(torch.ones(70, dtype=torch.bfloat16))
    optimizer, has_residual = surestep.SGD([param]), []
    for rounding in ("stochastic", "compensated", "stochastic"):
        optimizer.param_groups[0]["weight_rounding"] = rounding
        train(optimizer)
        has_residual.append("weight_residual" in optimizer.state[param])
    assert has_residual == [False, True, False]
