"""Rounding adds noise to the steps, but no drift, and does not change their mean.

docs/formats.md has the limits that these tests allow for. All gradients are seeded.
"""

import math
from functools import cache

import pytest
import torch
from torch.nn import Parameter

import surestep
from benchmarks.step_size import SHAPE, compare, gradients, steps_of
from surestep.state import counter
from tests.support import (
    BF16,
    FAST_TARGETS,
    FP16,
    FP32,
    PORTABLE,
    TARGETS,
    assert_identical,
    clones,
    combinations,
    snapshot,
    through_a_file,
    train,
)

STEPS = 500
CHANCE = 4
"""The drift, in standard errors, that chance exceeds once in some 6,000 tries."""
KERNELS = [target for target in FAST_TARGETS if target.backend != "portable"]
GRADIENTS = ["normal", "heavy tails", "10x column", "30x column"]
WEIGHTS = [
    (FP32, "nearest"),
    *((d, r) for d in (BF16, FP16) for r in ("stochastic", "compensated")),
]


@cache
def data(kind, device):
    """Return gradients that all dtypes hold exactly."""
    return gradients(kind, STEPS).bfloat16().half().float().to(device)


def beside_fp32(name, case, **options):
    options = {**case, **options}
    target, kind, (dtype, rounding) = (options.pop(key) for key in ("target", "kind", "weights"))
    grads, options["backend"] = data(kind, target.device), target.backend
    ours = steps_of(name, grads, dtype, weight_rounding=rounding, **options)
    options.pop("state_bits", None)
    return compare(ours, steps_of(name, grads, **options))


@combinations(
    target=KERNELS,
    state_bits=[32, 16, 8, 4],
    weights=WEIGHTS,
    betas=[(0.9, 0.999), (0.9, 0.95), (0.5, 0.9), (0.0, 0.99)],
    kind=GRADIENTS,
)
def test_adam_has_no_drift_and_the_mean_step_of_fp32(case):
    found, again = (beside_fp32("Adam", case, seed=seed) for seed in (0, 1))
    # Pooled, a real drift is 1.4 times as many standard errors, and chance no more.
    assert abs(found.drift + again.drift) / math.sqrt(2) < CHANCE
    assert found.mean == pytest.approx(1, abs=0.05)
    if case["weights"][0] == FP32 and case["state_bits"] > 4:
        assert found.size == pytest.approx(1, abs=0.05)


@combinations(target=KERNELS, state_bits=[16, 8, 4], weights=WEIGHTS[:3], kind=GRADIENTS)
def test_amsgrad_has_no_drift_and_its_mean_step_is_short_only_at_4_bits(case):
    found = beside_fp32("Adam", case, amsgrad=True)
    assert abs(found.drift) < CHANCE
    assert (0.8 if case["state_bits"] == 4 else 0.95) < found.mean < 1.05


@combinations(
    target=KERNELS, state_bits=[32, 16, 8, 4], weights=WEIGHTS, momentum=[0, 0.9], kind=GRADIENTS
)
def test_sgd_has_no_drift_and_the_mean_step_of_fp32(case):
    found = beside_fp32("SGD", case)
    assert abs(found.drift) < CHANCE
    assert found.mean == pytest.approx(1, abs=0.05)


@combinations(target=KERNELS, state_bits=[32, 16, 8, 4], weights=WEIGHTS[:3], kind=GRADIENTS)
def test_lion_has_no_drift_and_its_steps_keep_their_size(case):
    found = beside_fp32("Lion", case)
    assert abs(found.drift) < CHANCE
    assert found.size == pytest.approx(1, abs=0.05)
    # The share of the signs that agree, less the share that do not.
    assert found.mean > {32: 0.95, 16: 0.95, 8: 0.88, 4: 0.45}[case["state_bits"]]


@combinations(target=KERNELS, weights=WEIGHTS[1:], betas=[(0.9, 0.999), (0.5, 0.9)], kind=GRADIENTS)
def test_micro_adam_with_16_bit_weights_has_no_drift_and_the_mean_step_of_fp32(case):
    found = beside_fp32("MicroAdam", case)
    assert abs(found.drift) < CHANCE
    assert found.mean == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("target", KERNELS, ids=str)
@pytest.mark.parametrize("kind", GRADIENTS[:3])
def test_micro_adams_error_has_no_drift(target, kind):
    """No fp32 form of it exists, but a run on negated gradients must be its mirror image."""
    grads = gradients(kind, 3000).to(target.device)
    steps, mirrored = (steps_of("MicroAdam", g, backend=target.backend) for g in (grads, -grads))
    assert abs(compare(steps, -mirrored).drift) < 3


def test_the_portable_backend_has_no_drift_at_4_bits():
    case = {"target": PORTABLE, "kind": "normal", "weights": WEIGHTS[1], "state_bits": 4}
    assert abs(beside_fp32("Adam", case, betas=(0.9, 0.95)).drift) < CHANCE


@pytest.mark.parametrize("target", KERNELS, ids=str)
def test_twenty_thousand_steps_at_4_bits_leave_the_mean_weight_near_zero(target):
    weight = Parameter(torch.zeros(128, 64, device=target.device))
    optimizer = surestep.Adam([weight], betas=(0.9, 0.95), state_bits=4, backend=target.backend)
    weight.grad = torch.empty_like(weight)
    for _ in range(20_000):
        weight.grad.normal_()
        optimizer.step()
    assert abs(weight.mean()) < CHANCE * weight.std() / math.sqrt(weight.numel())


@pytest.mark.parametrize(
    ("kind", "mean", "size"),
    [("normal", 1.0, 1.05), ("10x column", 1.0, 1.13), ("100x column", 0.89, 1.6)],
)
def test_the_documented_limits_of_4_bits_hold(kind, mean, size):
    grads = gradients(kind, 2000)
    exact = steps_of("Adam", grads)
    runs = [compare(steps_of("Adam", grads, state_bits=4, seed=seed), exact) for seed in range(3)]
    assert (sum(r.mean for r in runs) / 3, sum(r.size for r in runs) / 3) == pytest.approx(
        (mean, size), abs=0.03
    )


def at_step(optimizer, count):
    train(optimizer, steps=1)
    for entry in optimizer.state.values():
        entry["step"].fill_(count)
    return optimizer


@pytest.mark.parametrize("name", ["AdamW", "Lion", "SGD", "MicroAdam"])
@pytest.mark.parametrize("count", [counter.EXACT - 5, counter.EXACT, 2**40, counter.LARGEST])
def test_rounding_noise_goes_on_past_2_to_the_24_steps(fast_target, name, count):
    weight = Parameter(torch.ones(SHAPE, dtype=BF16, device=fast_target.device))
    optimizer = getattr(surestep, name)([weight], lr=1e-3, backend=fast_target.backend)
    at_step(optimizer, count).param_groups[0]["weight_decay"] = 0.5
    for key, value in optimizer.state[weight].items():
        value.mul_(key == "step")
    weight.data.fill_(1)
    weight.grad.zero_()
    for _ in range(100):
        optimizer.step()
    # With frozen noise, most weights would stay at 1 and the others would fall at every step.
    assert weight.float().mean().item() == pytest.approx(0.9995**100, abs=1e-3)
    assert 0.85 < weight.min() <= weight.max() < 1


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_counter_takes_each_fp32_number_in_turn_and_resumes(target):
    weights = [Parameter(torch.ones(70, dtype=BF16, device=target.device))]
    optimizer = at_step(surestep.MicroAdam(weights, m=3, backend=target.backend), counter.EXACT - 1)
    counts, turns = [], []
    for step in range(4):
        [entry] = optimizer.state.values()
        before = entry["values"].clone()
        train(optimizer, steps=1, start=step + 1)
        counts.append(entry["step"].item() - counter.EXACT)
        turns.append((entry["values"] != before).view(3, -1).any(1).nonzero().item())
    assert (counts, turns) == ([0, 2, 4, 6], [0, 1, 2, 0])
    resumed = surestep.MicroAdam(clones(weights), m=3, backend=target.backend)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, resumed, steps=1)
    assert_identical(snapshot(resumed), snapshot(optimizer))
    assert at_step(resumed, counter.LARGEST).step() is None
    assert snapshot(resumed)[0]["step"] == counter.EXACT
