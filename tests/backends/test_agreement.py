"""One step from identical state: each kernel beside the portable backend."""

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.backends.agreement import assert_agrees
from tests.support import (
    BF16,
    FP16,
    FP32,
    KERNEL_TARGETS,
    KINDS,
    cases_for,
    clones,
    combinations,
    gradient,
)

DTYPES = [FP32, BF16, FP16]
ROUNDINGS = ["stochastic", "compensated", "nearest"]


def assert_steps_agree(kind, case):
    options = {"lr": 0.01, "weight_decay": 0.1, **case}
    target, dtype, grad_dtype = (options.pop(key) for key in ("target", "dtype", "grad_dtype"))
    if dtype != grad_dtype and not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("this torch has no gradients of another dtype")
    values = [(torch.rand(n) + 0.5) * torch.randn(n).sign() for n in (4096 + 1024 + 37, 100)]
    params = [Parameter(value.to(target.device, dtype)) for value in values]
    ours = kind(params, backend=target.backend, **options)
    for step in range(3):
        twins = [Parameter(param.cpu()) for param in clones(params)]
        portable = kind(twins, backend="portable", **options)
        for index, (param, twin) in enumerate(zip(params, twins)):
            portable.state[twin] = {
                k: v.to("cpu", copy=True) for k, v in ours.state.get(param, {}).items()
            }
            for each in (param, twin):
                each.grad_dtype = None
                each.grad = gradient(values[index], step).to(each.device, grad_dtype)
        ours.step()
        portable.step()
        for param, twin in zip(params, twins):
            assert_agrees(ours, param, portable, twin, options.get("state_bits"))


@combinations(
    interprets_all=True,
    target=KERNEL_TARGETS,
    dtype=DTYPES,
    grad_dtype=DTYPES,
    state_bits=[32, 16, 8, 4],
    weight_rounding=ROUNDINGS,
    amsgrad=[False, True],
    maximize=[False, True],
    decoupled_weight_decay=[False, True],
)
def test_adam(case):
    assert_steps_agree(surestep.Adam, case)


@combinations(
    interprets_all=True,
    target=KERNEL_TARGETS,
    dtype=DTYPES,
    grad_dtype=DTYPES,
    weight_rounding=ROUNDINGS,
    quant_block_size=[16, 256],
    k_init=[0.002, 0.01],
    alpha=[0.0, 0.5],
)
def test_micro_adam(case):
    assert_steps_agree(surestep.MicroAdam, {**case, "m": 2})


@cases_for(
    KINDS[2:],
    lambda kind: {
        "target": KERNEL_TARGETS,
        "dtype": DTYPES,
        "state_bits": [32, 16, 8, 4],
        "weight_rounding": ROUNDINGS,
    },
    interprets_all=True,
)
def test_every_other_rule(kind, case):
    busiest = {key: values[-1] for key, values in kind.axes.items() if key != "nesterov"}
    # A small lr, since the largest of these gradients would take an SGD weight to near zero.
    assert_steps_agree(
        kind.optimizer, {**busiest, "lr": 0.002, "grad_dtype": case["dtype"], **case}
    )
