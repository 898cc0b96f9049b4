"""Bad input gets an error that names the cause, and changes nothing."""

import math

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.support import assert_identical, refused, set_gradients, snapshot, train

BAD_OPTIONS = [
    ({"lr": -0.1}, "Invalid learning rate: -0.1"),
    ({"lr": math.nan}, "Invalid learning rate"),
    ({"lr": math.inf}, "Invalid learning rate"),
    ({"lr": "1e-3x"}, "Use a number"),
    ({"lr": None}, "Use a number"),
    ({"lr": torch.tensor(-1.0)}, "Invalid learning rate"),
    ({"lr": torch.ones(2)}, "Tensor lr must be 1-element"),
    ({"lr": torch.ones(1, device="meta")}, "must hold a real number"),
    ({"betas": (1.0, 0.9)}, "Invalid beta parameter at index 0: 1.0"),
    ({"betas": (0.9, -0.1)}, "Invalid beta parameter at index 1"),
    ({"betas": (0.9,)}, "pair of numbers"),
    ({"betas": 0.9}, "pair of numbers"),
    ({"eps": -1e-8}, "Invalid epsilon"),
    ({"weight_decay": -1}, "Invalid weight_decay value: -1"),
    ({"differentiable": True}, "differentiable=True is not supported"),
    ({"backend": "cuda"}, "Invalid backend: 'cuda'. Use one of 'auto'"),
    ({"state_bits": 2}, "Invalid state_bits"),
    ({"state_bits": "eight"}, "Invalid state_bits"),
    ({"weight_rounding": "kahan"}, "Invalid weight_rounding"),
    ({"maximize": "maybe"}, "Invalid maximize"),
    ({"amsgrad": 2}, "Invalid amsgrad"),
    ({"seed": 0.5}, "Invalid seed"),
]


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS)
def test_bad_options_are_refused_wherever_they_are_given(options, message):
    first, second, third = (Parameter(torch.ones(3)) for _ in range(3))
    with pytest.raises(ValueError, match=message):
        surestep.AdamW([first], **options)
    optimizer = surestep.AdamW([{"params": [first]}, {"params": [second]}])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [third], **options})
    assert len(optimizer.param_groups) == 2
    train(optimizer)
    optimizer.param_groups[1].update(options)
    with refused(optimizer, ValueError, message):
        optimizer.step()


def test_a_parameter_listed_twice_is_refused(setup):
    first, second = setup.params()
    with pytest.raises(ValueError, match="listed twice"):
        setup.build([first, second, first])
    with pytest.raises(ValueError, match="more than one parameter group"):
        setup.build([{"params": [first]}, {"params": [first]}])
    optimizer = setup.build([first, second])
    train(optimizer)
    optimizer.param_groups[0]["params"].append(first)
    with refused(optimizer, ValueError, "listed twice"):
        optimizer.step()


def with_grad(weight, grad=None):
    param = Parameter(weight)
    param.grad = (
        torch.ones(weight.shape, device=weight.device).to(weight.dtype) if grad is None else grad
    )
    return param


def reshaped():
    param = with_grad(torch.ones(4))
    param.data = torch.ones(400)
    return param


def freed(which):
    param = with_grad(torch.ones(4))
    (param.grad if which == "grad" else param).untyped_storage().resize_(0)
    return param


BAD_PARAMETERS = {
    "sparse gradient": lambda: with_grad(torch.ones(4), torch.ones(4).to_sparse()),
    "meta device": lambda: with_grad(torch.ones(4, device="meta")),
    "share memory, as": lambda: with_grad(torch.ones(4).expand(3, 4)),
    "share memory": lambda: with_grad(torch.ones(40).as_strided((3, 3), (4, 8))),
    "float8": lambda: with_grad(torch.ones(4).to(torch.float8_e4m3fn)),
    "but its gradient is": reshaped,
    "storage freed": lambda: freed("weight"),
    "storage freed or": lambda: freed("grad"),
}


@pytest.mark.parametrize("message", BAD_PARAMETERS)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_bad_last_parameter_stops_the_whole_step(setup, fast_target, message, steps):
    optimizer = setup.build(setup.params(fast_target), fast_target)
    train(optimizer, steps=steps)
    set_gradients(optimizer, 1)
    before = snapshot(optimizer)
    optimizer.add_param_group({"params": [BAD_PARAMETERS[message]()]})
    with pytest.raises(RuntimeError, match=f"parameter 0 of group 1.*{message}"):
        optimizer.step()
    optimizer.param_groups.pop()
    assert_identical(snapshot(optimizer), before)
    assert len(optimizer.state) == 2 * steps


def test_a_gradient_that_turns_bad_after_a_good_step_is_caught(setup):
    optimizer = setup.build(params := setup.params())
    train(optimizer)
    params[1].grad = params[1].grad.to_sparse()
    with refused(optimizer, RuntimeError, "sparse"):
        optimizer.step()
    for offset, size in ((0, 0), (16, 0), (0, 8)):
        params[1].grad = params[1].new_ones(33 + offset)[offset:]
        optimizer.step()
        params[1].grad.untyped_storage().resize_(size)
        with refused(optimizer, RuntimeError, "freed or shrunk"):
            optimizer.step()


def test_a_gradient_of_bytes_is_not_taken_for_an_8_bit_one(setup):
    train(optimizer := setup.build(params := setup.params()), steps=1)
    params[1].grad.data = torch.ones(33, dtype=torch.uint8)
    with refused(optimizer, RuntimeError, "a gradient of torch.uint8"):
        optimizer.step()


def shrink_in_place(entry, key):
    entry[key].data = entry[key].data[:1]


DAMAGE = {
    "shorter": lambda entry, key: entry.update({key: entry[key][:1].clone()}),
    "shrunk in place": shrink_in_place,
    "resized": lambda entry, key: getattr(entry[key], "packed", entry[key]).resize_(1),
    "freed": lambda entry, key: entry[key].untyped_storage().resize_(8),
    "deleted": lambda entry, key: entry.pop(key),
    "none": lambda entry, key: entry.update({key: None}),
    "meta": lambda entry, key: entry.update({key: entry[key].to("meta")}),
    "bool": lambda entry, key: entry.update({key: entry[key].bool()}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_no_state_tensor_can_lead_a_kernel_out_of_bounds(setup, damage):
    [param] = setup.params(shapes=[(67, 65)])
    optimizer = setup.build([param])
    train(optimizer, steps=1)
    optional = {"step", "max_exp_avg_sq", "weight_residual"} if damage == "deleted" else {"step"}
    if damage in ("deleted", "none") and setup.optimizer in (surestep.Lion, surestep.SGD):
        pytest.skip("a missing slot starts afresh, as in the reference")
    for key in optimizer.state[param].keys() - optional:
        optimizer.state.clear()
        train(optimizer, steps=2)
        DAMAGE[damage](optimizer.state[param], key)
        before = param.clone()
        with pytest.raises(ValueError, match="state of parameter 0 of group 0 does not fit"):
            optimizer.step()
        assert torch.equal(param, before)


@pytest.mark.parametrize("step", [torch.ones(0), torch.ones(2), -1, 1.5, math.nan, None, "3"])
def test_a_bad_step_counter_is_refused(setup, step):
    optimizer = setup.build(params := setup.params())
    train(optimizer)
    optimizer.state[params[1]]["step"] = step
    before = params[0].clone()
    with pytest.raises(ValueError, match="count of steps"):
        optimizer.step()
    assert torch.equal(params[0], before)
