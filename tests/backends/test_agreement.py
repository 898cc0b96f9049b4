"""One step from identical state: each kernel beside the portable backend."""

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.state.codecs import unpack_nibbles
from tests.support import BF16, FP16, FP32, KERNEL_TARGETS, clones, combinations, gradient

DTYPES = [FP32, BF16, FP16]
ROUNDINGS = ["stochastic", "compensated", "nearest"]


def assert_nearly_equal(key, actual, expected, nibbles, scale):
    """Floats may differ by a few roundings, and 0.1% of codes or 16-bit values by one place."""
    actual, expected = actual.cpu(), expected.cpu()
    if expected.dtype == FP32:
        torch.testing.assert_close(actual, expected, rtol=2**-21, atol=2**-21 * scale)
        return
    if key == "exp_avg" and expected.dtype == BF16:
        # Where the two terms cancel, the fp32 rounding error is many places of the result.
        actual = actual.where((actual.float() - expected.float()).abs() > 2**-21 * scale, expected)
    if nibbles:
        actual, expected, modulus = unpack_nibbles(actual), unpack_nibbles(expected), 16
    else:
        integer = torch.int16 if expected.element_size() == 2 else torch.uint8
        actual, expected = actual.view(integer).int(), expected.view(integer).int()
        modulus = 2 ** (8 * integer.itemsize)
    distance = torch.minimum((actual - expected) % modulus, (expected - actual) % modulus)
    assert distance.max() <= 1, key
    # A residual's last place is as little as 32 fp32 roundings, so more of those differ.
    allowed = 0.03 if key == "weight_residual" else 0.001
    assert distance.sum() <= max(1, allowed * distance.numel()), key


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
                k: v.cpu().clone() for k, v in ours.state.get(param, {}).items()
            }
            for each in (param, twin):
                each.grad_dtype = None
                each.grad = gradient(values[index], step).to(each.device, grad_dtype)
        ours.step()
        portable.step()
        for param, twin in zip(params, twins):
            assert_nearly_equal("weight", param.detach(), twin.detach(), False, 0)
            assert ours.state[param].keys() == portable.state[twin].keys()
            for key, expected in portable.state[twin].items():
                nibbles = expected.dtype == torch.uint8 and options.get("state_bits") != 8
                assert_nearly_equal(key, ours.state[param][key], expected, nibbles, 1)


@combinations(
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
