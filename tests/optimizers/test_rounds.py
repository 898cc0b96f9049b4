"""Rounding stays sound when optimizers are rebuilt, weights are copied, or gradients are huge."""

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.support import BF16, FP16, FP32, Setup, assert_identical, gradient, train

STEPS = 600


def error_in_rounds(setup, target, length, seed_of=lambda _: 0):
    """Return the rms distance from the same run in fp32, with state cleared after each round."""
    generator = torch.Generator().manual_seed(0)
    dtypes = setup.dtype, FP32
    params = [Parameter(torch.ones(64, 64, dtype=d, device=target.device)) for d in dtypes]
    ours = setup.build(params[:1], target, lr=1e-4, weight_decay=0)
    wide = setup.optimizer(params[1:], lr=1e-4, weight_decay=0, backend=target.backend)
    for step in range(STEPS):
        if step % length == 0:
            ours.state.clear()
            wide.state.clear()
            ours.param_groups[0]["seed"] = seed_of(step)
        grad = torch.randn(64, 64, generator=generator).bfloat16()
        for param, optimizer in zip(params, (ours, wide)):
            param.grad = grad.to(param)
            optimizer.step()
    return (params[0] - params[1]).square().mean().sqrt().item()


ROUNDED = [
    Setup("adamw-bf16", surestep.AdamW, BF16),
    Setup("adamw8-fp16", surestep.AdamW, FP16, {"state_bits": 8}),
    Setup("adamw8", surestep.AdamW, FP32, {"state_bits": 8}),
    Setup("adamw4", surestep.AdamW, FP32, {"state_bits": 4}),
    Setup("lion-bf16", surestep.Lion, BF16),
    Setup("sgd-bf16", surestep.SGD, BF16),
    Setup("micro-bf16", surestep.MicroAdam, BF16),
]


@pytest.mark.parametrize("setup", ROUNDED, ids=str)
def test_rounds_are_as_accurate_as_with_fresh_noise_in_each(setup, kernel_target):
    fresh = error_in_rounds(setup, kernel_target, 10, seed_of=lambda step: step)
    assert error_in_rounds(setup, kernel_target, 10) < 1.1 * fresh


@pytest.mark.parametrize("length", [1, 10])
@pytest.mark.parametrize("setup", ROUNDED[4:6], ids=str)
def test_rounds_are_as_accurate_as_a_kept_optimizer_with_steps_as_long(
    setup, length, kernel_target
):
    kept = error_in_rounds(setup, kernel_target, STEPS)
    assert error_in_rounds(setup, kernel_target, length) < 1.5 * kept


def test_copies_of_a_weight_stay_equal_wherever_they_stand(setup, fast_target):
    (first, small), (last, other) = setup.params(fast_target), setup.params(fast_target)
    optimizers = [
        setup.build([first, small], fast_target),
        setup.build([{"params": [other]}, {"params": [last]}], fast_target),
    ]
    for step in range(5):
        first.grad, last.grad, small.grad = (gradient(p, step) for p in (first, last, small))
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(first, last)


def test_equal_weights_with_other_gradients_round_independently():
    params = [Parameter(torch.ones(2048, 1024, dtype=BF16)) for _ in range(2)]
    for param in params:
        param.grad = torch.randn_like(param).abs()
    surestep.Adam(params, lr=2**-9).step()
    moved = torch.stack([(param != 1).float().flatten() for param in params])
    assert moved.mean().item() == pytest.approx(0.5, abs=0.01)
    assert moved.corrcoef()[0, 1].abs() < 0.02


def spiked(optimizer, spike, steps=range(4)):
    [param] = optimizer.param_groups[0]["params"]
    for step in steps:
        param.grad = torch.ones_like(param)
        param.grad[0, 3] = spike if step == 1 else 1
        optimizer.step()
    return param.detach().float()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("dtype", "spike"), [(FP32, 1e21), (BF16, -3.38e38)])
def test_a_gradient_whose_square_overflows_leaves_its_neighbours_alone(target, bits, dtype, spike):
    ours, theirs = (
        Parameter(torch.zeros(64, 64, dtype=d, device=target.device)) for d in (dtype, FP32)
    )
    actual = spiked(surestep.AdamW([ours], state_bits=bits, backend=target.backend), spike)
    expected = spiked(torch.optim.AdamW([theirs]), spike)
    assert actual[0, 3].abs() < 4e-3
    actual[0, 3] = expected[0, 3]
    torch.testing.assert_close(actual, expected, rtol=0.15, atol=0)


@pytest.mark.parametrize("spike", [1e18, 4e18, 1e21, 1e30])
def test_no_finite_gradient_makes_a_weight_non_finite(setup, spike):
    optimizer = setup.build([Parameter(torch.zeros(64, 64))])
    assert spiked(optimizer, spike).isfinite().all()


@pytest.mark.parametrize("bits", [8, 4])
def test_a_second_moment_that_overflowed_in_torch_loads(bits):
    spiked(theirs := torch.optim.AdamW([Parameter(torch.zeros(64, 64))]), 1e21)
    ours = surestep.AdamW([param := Parameter(torch.zeros(64, 64))], state_bits=bits)
    ours.load_state_dict(theirs.state_dict())
    spiked(ours, 1, steps=[4])
    assert param[0].tolist() == pytest.approx([-1e-3] * 64, rel=0.5)
    train(ours)
    assert param.isfinite().all()


@pytest.mark.parametrize("density", [0, 0.05])
def test_weights_with_few_gradients_or_none_decay_through_the_rounds(density, kernel_target):
    param = Parameter(torch.randn(64, 64).to(kernel_target.device, BF16))
    wide, first = Parameter(param.detach().float()), param.detach().float()
    for _ in range(100):
        ours = surestep.AdamW([param], weight_decay=0.1, backend=kernel_target.backend)
        theirs = torch.optim.AdamW([wide], weight_decay=0.1)
        for _ in range(10):
            param.grad = torch.randn_like(param) * (torch.rand_like(wide) < density)
            wide.grad = param.grad.float()
            ours.step()
            theirs.step()
    assert (param.float().norm() / wide.norm()).item() == pytest.approx(1, abs=0.005)
    assert wide.norm() < 0.92 * first.norm()
