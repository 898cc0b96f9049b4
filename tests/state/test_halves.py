import pytest
import torch

from surestep.state import halves
from tests.support import BF16, FP16, assert_identical

pytestmark = pytest.mark.parametrize("dtype", [BF16, FP16])
EVERY_NOISE = torch.arange(2**16, dtype=torch.int32)


def every_value(dtype):
    return EVERY_NOISE.to(torch.int16).view(dtype)


def neighbours(dtype):
    """Return every finite value and the next one away from zero, in fp32."""
    low, high = every_value(dtype)[:-1].float(), every_value(dtype)[1:].float()
    finite = low.isfinite() & high.isfinite()
    return low[finite], high[finite]


@pytest.mark.parametrize("share", [0.0, 0.25, 0.5, 0.75])
def test_nearest_is_torchs_cast_between_all_neighbours(dtype, share):
    low, high = neighbours(dtype)
    x = torch.cat([low + (high - low) * share, torch.tensor([1e38, -3.4e38, torch.inf, torch.nan])])
    x = x[(x == 0) | ~(x.abs() < 2.0**-126)]  # Some CPUs flush subnormals in torch's cast.
    assert_identical(halves.round_nearest(x, dtype), x.to(dtype))


@pytest.mark.parametrize("noise", [0, 0x8000, 0xFFFF])
def test_no_noise_moves_a_value_that_is_exact(dtype, noise):
    values = every_value(dtype)
    assert_identical(halves.round_stochastic(values.float(), dtype, noise), values)
    weight, residual = halves.split(values.float(), dtype, noise)
    assert_identical(weight, values)
    assert not residual.any()


@pytest.mark.parametrize("x", [1.0001, -0.3, 1.99999, 3e-6, 1e-9, 6.1e-5])
def test_rounding_is_unbiased_over_all_noise(dtype, x):
    x = torch.full((2**16,), x)
    rounded = halves.round_stochastic(x, dtype, EVERY_NOISE)
    joined = halves.join(*halves.split(x, dtype, EVERY_NOISE))
    assert len(rounded.unique()) == 2
    for result in (rounded, joined):
        assert result.double().mean().item() == pytest.approx(x[0].item(), rel=1e-9, abs=2.0**-37)


@pytest.mark.parametrize("residual", [-128, -1, 1, 127])
def test_a_residual_never_changes_which_weight_is_nearest(dtype, residual):
    values = every_value(dtype)
    joined = halves.join(values, torch.full(values.shape, residual, dtype=torch.int8))
    weight, again = halves.split(joined, dtype, 0xFFFF)
    assert_identical(weight, values)
    assert (again[values.isfinite() & (values != 0)] == residual).all()
