"""The cases in which 16-bit weights and quantised state usually go wrong."""

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.rules.adam import RATIO_LIMIT
from tests.support import (
    BF16,
    FP16,
    FP32,
    all_params,
    assert_identical,
    gradient,
    nan_with_every_bit_set,
    needs_torch,
    set_gradients,
    snapshot,
    train,
)

BITS = [32, 16, 8, 4]
SIZE = 4096


def run(optimizer, gradients):
    """Step through the gradients, and return each step's change of the weights."""
    [param], changes = all_params(optimizer), []
    for grad in gradients:
        before, param.grad = param.detach().float().clone(), grad.to(param)
        optimizer.step()
        changes.append(param.detach() - before)
    return torch.stack(changes).cpu()


def beside_torch(gradients, target, bits, **options):
    """Return our steps and fp32 Adam's, in units of lr."""
    options = {"lr": 1e-3, **options}
    zeros = torch.zeros_like(gradients[0], device=target.device)
    ours = surestep.Adam([Parameter(zeros)], state_bits=bits, backend=target.backend, **options)
    theirs = torch.optim.Adam([Parameter(zeros.clone())], **options)
    return run(ours, gradients) * 1e3, run(theirs, gradients) * 1e3


@pytest.mark.parametrize(
    "optimizer", [surestep.AdamW, surestep.MicroAdam, surestep.Lion, surestep.SGD]
)
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("rounding", ["stochastic", "compensated", "nearest"])
def test_small_decay_adds_up_unless_rounding_is_to_nearest(fast_target, optimizer, dtype, rounding):
    param = Parameter(torch.ones(SIZE, dtype=dtype, device=fast_target.device))
    options = {"weight_rounding": rounding, "backend": fast_target.backend}
    run(optimizer([param], lr=1e-3, weight_decay=0.1, **options), [torch.zeros(SIZE)] * 200)
    expected = 1.0 if rounding == "nearest" else 0.9999**200
    # Compensated weights all show the same nearest value, so their mean is within half a place.
    allowed = {"stochastic": 5e-4, "compensated": torch.finfo(dtype).eps / 4, "nearest": 0}
    assert abs(param.float().mean() - expected) <= allowed[rounding]


@pytest.mark.parametrize(("dtype", "start"), [(BF16, 1.5), (FP16, 1.5), (FP16, 0.0)])
def test_compensation_loses_no_update_below_its_own_resolution(fast_target, dtype, start):
    place = torch.finfo(dtype).eps if start else 2.0**-24
    param = Parameter(torch.full((SIZE,), start, dtype=dtype, device=fast_target.device))
    options = {"weight_rounding": "compensated", "backend": fast_target.backend, "state_bits": 32}
    optimizer = surestep.Adam([param], lr=place / 1024, **options)
    run(optimizer, [-torch.ones(SIZE)] * 256)
    residual = optimizer.state_dict()["state"][0]["weight_residual"]
    assert (param == start).all()
    assert residual.float().mean() == pytest.approx(0.25, rel=0.01)
    assert optimizer.state[param]["weight_residual"].nbytes == SIZE


@pytest.mark.parametrize("bits", BITS)
def test_the_second_moment_falls_with_the_gradients(fast_target, bits):
    # Half of each block stays loud, so the quiet half cannot fall by the block's scale alone.
    size = 4 * SIZE
    quiet, param = torch.arange(size) % 2 == 1, Parameter(torch.zeros(size).to(fast_target.device))
    optimizer = surestep.Adam([param], state_bits=bits, backend=fast_target.backend)
    run(optimizer, torch.randn(1, size).sign())
    optimizer.state[param] = {
        "step": 10**4,
        "exp_avg": 0 * param.data,
        "exp_avg_sq": 0 * param.data + 1,
    }
    run(optimizer, torch.randn(800, size).sign() * torch.where(quiet, 0.1, 1.0))
    v = optimizer.state_dict()["state"][0]["exp_avg_sq"].float().cpu()
    expected = 0.01 + 0.99 * 0.999**800
    assert v[quiet].mean() == pytest.approx(expected, rel=0.1 if bits == 4 else 0.02)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_an_outlier_causes_no_long_step_in_its_block(fast_target, bits, amsgrad):
    gradients = torch.randn(150, SIZE)
    gradients[[0, 100], ::128] *= 10_000
    gradients[:, 64::128] *= 10_000
    ours, _ = beside_torch(gradients, fast_target, bits, amsgrad=amsgrad)
    assert ours.abs().max() <= (RATIO_LIMIT if bits == 4 else 1.5)


@pytest.mark.parametrize("bits", BITS)
def test_rarely_seen_rows_move_as_in_fp32_and_unseen_ones_not_at_all(fast_target, bits):
    gradients = torch.randn(200, 128, 40) * (torch.rand(200, 128, 1) < 0.02)
    gradients[:, ::8] = 0
    ours, theirs = beside_torch(gradients, fast_target, bits)
    assert (ours[:, ::8] == 0).all()
    assert ours.abs().max() <= (RATIO_LIMIT if bits == 4 else 1.5 * theirs.abs().max())
    error = (ours.sum(0) - theirs.sum(0)).norm() / theirs.sum(0).norm()
    assert error <= {32: 1e-5, 16: 0.02, 8: 0.15, 4: 0.6}[bits]


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**-40, 2.0**40])
def test_precision_does_not_depend_on_the_size_of_the_gradients(fast_target, bits, scale):
    gradients = torch.randn(10, SIZE)
    runs = [beside_torch(gradients * x, fast_target, bits, eps=0.0) for x in (scale, 1)]
    if bits == 32:
        assert_identical(runs[0][0], runs[1][0])
    # Narrow state rounds on other noise, since that depends on the gradients' bits.
    error, expected = ((ours - theirs).norm().item() for ours, theirs in runs)
    assert error == pytest.approx(expected, rel=0.05)


def test_a_step_with_zero_lr_and_gradients_changes_no_bit(setup, target):
    params = setup.params(target)
    params[0].data[0, :3] = torch.tensor([0.0, -0.0, 1e-7])
    before = [param.detach().clone() for param in params]
    for param in params:
        param.grad = torch.zeros_like(param)
    setup.build(params, target, lr=0.0).step()
    assert_identical(
        [p.detach().view(torch.uint8) for p in params], [b.view(torch.uint8) for b in before]
    )


@pytest.mark.parametrize("bad", ["inf", "-inf", "nan", "-nan"])
def test_a_non_finite_gradient_shows_in_the_weights_and_stays_in_the_state(setup, target, bad):
    [param] = setup.params(target, [(SIZE,)])
    optimizer = setup.build([param], target)
    set_gradients(optimizer, 0)
    param.grad[70] = float(bad) if "inf" in bad else nan_with_every_bit_set(param.dtype, "-" in bad)
    optimizer.step()
    assert param.isfinite().logical_not().nonzero().tolist() == [[70]]
    if setup.name.startswith("invented") and "inf" in bad:
        return  # It clips the gradient that its state takes.
    param.data[70] = 1.0
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, steps=1)
    assert not param[70].isfinite()
    assert param[:64].isfinite().all()
    assert param[128:].isfinite().all()


def test_noise_depends_on_the_seed_and_not_on_threads_or_the_global_generator(setup, set_threads):
    def result(seed, threads):
        set_threads(threads)
        torch.manual_seed(threads)
        before = torch.get_rng_state()
        optimizer = setup.build(setup.params(shapes=[(300, 701), (70,)]), seed=seed)
        train(optimizer)
        assert torch.equal(torch.get_rng_state(), before)
        return snapshot(optimizer)

    assert_identical([result(0, 2), result(0, 5)], [result(0, 1)] * 2)
    is_rounded = setup.name != "adam32"
    assert torch.equal(result(0, 1)[0]["weight"], result(1, 1)[0]["weight"]) != is_rounded


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_edit_of_a_weight_is_never_undone(target, rounding, dtype):
    param = Parameter(torch.randn(300, device=target.device).to(dtype))
    optimizer = surestep.Adam([param], weight_rounding=rounding, backend=target.backend)
    train(optimizer)
    edited = torch.tensor([0.0, 3.0, -torch.inf]).repeat(100).to(param)
    param.data.copy_(edited)
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, steps=1)
    assert torch.equal(param, edited)


@needs_torch("2.10")
def test_dtypes_of_weights_and_gradients_mix_in_one_group(target):
    pairs = [(w, g) for w in (FP32, BF16, FP16) for g in (FP32, BF16, FP16)]
    params = [Parameter(torch.randn(70).to(target.device, dtype)) for dtype, _ in pairs]
    twins = [Parameter(param.detach().float().clone()) for param in params]
    for param, twin, (_, dtype) in zip(params, twins, pairs):
        param.grad_dtype = None
        param.grad = gradient(twin, 0).to(dtype)
        twin.grad = param.grad.float()
    surestep.AdamW(params, lr=0.1, eps=0.5, backend=target.backend).step()
    torch.optim.AdamW(twins, lr=0.1, eps=0.5).step()
    for param, twin in zip(params, twins):
        torch.testing.assert_close(
            param.float(), twin, rtol=torch.finfo(param.dtype).eps, atol=2e-7
        )
