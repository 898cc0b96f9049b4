"""How far results may be from the portable backend's, for the doctor and the first-use check."""

from collections.abc import Mapping
from itertools import cycle

import torch
from torch import Tensor

from surestep.rules.declarations import Hyperparameter, Rule
from surestep.state.formats import RESIDUAL

_SHARE_ALLOWED = 0.01
"""Rounding is discontinuous, so one different last bit can change a code or a 16-bit value."""
_EPSILONS_ALLOWED = 16
"""For fp32 and fp64 values. The inputs are of order one, so it is absolute and relative."""

# Each is large enough that a kernel which mishandles it is far outside the tolerance. None is a
# short binary fraction, with which terms could cancel exactly and leave a sign to chance.
_PROBE_VALUES = (0.11, 0.73, 0.87, 0.13, 0.47, 0.29, 0.61)
WARM_STEPS = 2
"""Steps that the portable backend takes first, so that the state is not zero."""


def probe_values(rule: type[Rule]) -> dict[Hyperparameter, float]:
    """Return a value for each hyperparameter, with which to compare."""
    pairs = [
        (h, -x if h.is_negative else x) for h, x in zip(rule.hyperparameters, cycle(_PROBE_VALUES))
    ]
    return {each: min(max(x, each.range.lowest), each.range.highest) for each, x in pairs}


def probe_weights(random: Tensor) -> Tensor:
    """Move random values away from zero, where one rounding would be many places of the result."""
    return random / 4 + 2 * random.sign()


def _difference(key: str, actual: Tensor, expected: Tensor, precision: torch.dtype) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"'{key}' has the wrong dtype or shape"
    dtype, allowed = expected.dtype, 0.0
    actual, expected = actual.detach().cpu().double(), expected.detach().double()
    if dtype in (torch.float32, torch.float64):
        tolerance = _EPSILONS_ALLOWED * torch.finfo(precision).eps
        wrong = ~actual.isclose(expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        # A residual's last place is only a few fp32 roundings, so it is often off by one.
        wrong = ~actual.isclose(expected, rtol=0, atol=1 if key == RESIDUAL else 0)
        is_far = key == "weight" and not actual.allclose(expected, torch.finfo(dtype).eps, 0)
        allowed = 0 if is_far or key == "grad" else max(1, _SHARE_ALLOWED * wrong.numel())
    count = int(wrong.sum())
    return f"'{key}' differs in {count:,} of {wrong.numel():,} values" if count > allowed else None


def first_difference(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], precision: torch.dtype
) -> str | None:
    """Say what differs by more than arithmetic in `precision` explains, if anything does."""
    if RESIDUAL in expected and "weight" in expected:
        # Where terms of order one cancel, one fp32 rounding is many of a residual's places.
        is_small, theirs = expected["weight"].reshape(-1).abs() < 0.5, expected[RESIDUAL]
        actual = {**actual, RESIDUAL: torch.where(is_small, theirs, actual[RESIDUAL].cpu())}
    found = (_difference(key, actual[key], value, precision) for key, value in expected.items())
    return next(filter(None, found), None)
