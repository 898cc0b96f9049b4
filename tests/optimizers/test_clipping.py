"""`max_grad_norm`, in one process."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn import Parameter
from torch.nn.utils import clip_grad_norm_

import surestep
from tests.support import (
    BF16,
    FP16,
    FP32,
    INTERPRETER,
    LAYOUTS,
    QUICK_PAIRS,
    all_params,
    assert_follows,
    assert_identical,
    clones,
    gradient,
    laid_out,
    refused,
    set_gradients,
    snapshot,
    train,
)


def true_norm(params):
    parts = [p.grad.cpu().to(torch.complex128).flatten() for p in params if p.grad is not None]
    return torch.cat(parts).norm().item()


@pytest.mark.parametrize("limit", [0.01, 100.0, 1e6])
@pytest.mark.parametrize("maximize", [False, True])
def test_it_matches_clipping_and_then_torchs_step(target, limit, maximize):
    # The L2 term must join after the clipping, and a large eps lets the scale show in the weights.
    options = {"lr": 0.05, "weight_decay": 0.001, "eps": 0.01, "maximize": maximize}
    params = [Parameter(torch.randn(s, device=target.device)) for s in ((67, 65), (33,), (0,))]
    ours = surestep.Adam(
        [{"params": [p]} for p in params], backend=target.backend, max_grad_norm=limit, **options
    )
    theirs = torch.optim.Adam(clones(params), foreach=False, **options)
    for step in range(3):
        train(ours, steps=1, start=step)
        set_gradients(theirs, step)
        assert_identical([p.grad for p in params], [p.grad for p in all_params(theirs)])
        torch.testing.assert_close(ours.grad_norm, clip_grad_norm_(all_params(theirs), limit))
        theirs.step()
    assert_follows(ours, theirs)
    assert ours.skipped_steps == 0


def test_every_format_takes_the_step_of_the_scaled_gradient(setup, target):
    """The norm is 2^10 and the limit 2^7, so the scaled gradient is exact in every dtype."""
    clipped = setup.build(setup.params(target), target, max_grad_norm=128)
    plain = setup.build(setup.params(target), target)
    for step in range(1 if target == INTERPRETER else 2):
        # The gradient's bits enter the rounding noise, so each step starts from the same state.
        plain.load_state_dict(dict(clipped.state_dict()))
        for ours, theirs in zip(all_params(clipped), all_params(plain)):
            theirs.data.copy_(ours)
            ours.grad = torch.zeros_like(ours)
            if ours.numel() > 4096:
                ours.grad.view(-1)[:4096] = 16 * gradient(ours, step).view(-1)[:4096].sign()
            theirs.grad = ours.grad / 8
        clipped.step()
        plain.step()
        assert clipped.grad_norm == 1024
        for ours, theirs in zip(all_params(clipped), all_params(plain)):
            place = 0 if setup.dtype == FP32 else torch.finfo(setup.dtype).eps
            torch.testing.assert_close(ours, theirs, rtol=place, atol=0)
            # Each is rounded without bias, so their sizes agree far better than their elements.
            for key in plain.state[theirs].keys() - {"weight_residual"}:
                pair = clipped.state[ours][key], plain.state[theirs][key]
                torch.testing.assert_close(*(x.float().norm() for x in pair), rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, torch.float64, torch.complex64], ids=str)
def test_the_norm_is_right_in_every_layout_and_length(target, dtype):
    shapes = [(2, 3, 5, 7)] * len(LAYOUTS) + [(), (0,), (31,), (32,), (8192 + 33,), (5, 4)]
    params = [Parameter(torch.ones(s, dtype=dtype, device=target.device)) for s in shapes]
    optimizer = surestep.AdamW(params, backend=target.backend, max_grad_norm=math.inf)
    for step in range(2):
        set_gradients(optimizer, step)
        for param, layout in zip(params, LAYOUTS):
            param.grad = laid_out(param.grad, layout)
        params[-1].grad = params[-1].grad[0].expand(5, 4)
        params[-3].grad = params[-3].grad.conj()
        optimizer.step()
        is_wide = dtype == torch.float64
        assert optimizer.grad_norm.dtype == (dtype if is_wide else FP32)
        tolerance = 1e-14 if is_wide else 2**-23
        assert optimizer.grad_norm.item() == pytest.approx(true_norm(params), rel=tolerance)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_norm_whose_square_is_out_of_fp32s_range_is_still_found(target, size):
    weight = Parameter(torch.zeros(100, device=target.device))
    optimizer = surestep.Adam([weight], backend=target.backend, max_grad_norm=1.0)
    weight.grad = torch.full_like(weight, size)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(10 * size, rel=1e-6, abs=0)
    average = optimizer.state[weight]["exp_avg"][0].item()
    assert average == pytest.approx(0.1 * min(size, 0.1), rel=1e-5, abs=0)


@pytest.mark.parametrize(("poison", "warm"), [(math.nan, 0), (math.inf, 1), (math.nan, 1)])
@pytest.mark.parametrize(("setup", "target"), QUICK_PAIRS, ids=str)
def test_a_non_finite_norm_skips_the_whole_step(setup, target, poison, warm):
    def build():
        first, second = setup.params(target)
        params = [first, Parameter(laid_out(second.detach(), "every_second"))]
        return setup.build([{"params": [p]} for p in params], target, max_grad_norm=1.0)

    hit, spared = build(), build()
    train(hit, spared, steps=warm)
    for count in (1, 2):
        set_gradients(hit, 0)
        all_params(hit)[count - 1].grad.view(-1)[-1] = poison
        hit.step()
        assert (hit.skipped_steps, hit.grad_norm.isfinite().item()) == (count, False)
        assert_identical(snapshot(hit), snapshot(spared))
    train(hit, spared, steps=1, start=warm)
    assert_identical(snapshot(hit), snapshot(spared))
    assert hit.skipped_steps == 2


def test_the_norm_covers_every_dtype_and_backend_and_only_present_gradients():
    params = [Parameter(torch.ones(5000, dtype=dtype)) for dtype in (FP32, BF16, FP32, FP32)]
    groups = [
        {"params": params[:2], "state_bits": 8},
        {"params": params[2:], "backend": "portable"},
    ]
    optimizer = surestep.AdamW(groups, max_grad_norm=1.0)
    assert optimizer.grad_norm is None
    norms = []
    for missing in (0, 3, 0):
        set_gradients(optimizer, len(norms))
        params[missing].grad = None
        optimizer.step()
        norms.append((optimizer.grad_norm, true_norm(params)))
    assert [kept.item() for kept, _ in norms] == pytest.approx([true for _, true in norms])
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.grad_norm == 0


def test_the_norm_does_not_depend_on_the_number_of_threads(set_threads):
    weight = Parameter(torch.ones(10**6, dtype=torch.float64))
    optimizer, norms = surestep.Adam([weight], max_grad_norm=1.0), set()
    for count in (1, 2, 5):
        set_threads(count)
        train(optimizer, steps=1)
        norms.add(optimizer.grad_norm.item())
    assert len(norms) == 1


def test_the_limit_may_change_and_may_be_a_tensor():
    weight = Parameter(torch.zeros(4))
    optimizer = surestep.Adam([weight], betas=(0.0, 0.5))
    weight.grad, tensor = torch.full((4,), 8.0), torch.tensor([2.0])

    def applied(limit):
        optimizer.max_grad_norm = limit
        optimizer.step()
        return optimizer.state[weight]["exp_avg"].norm().item()

    assert [applied(limit) for limit in (4, tensor, None)] == pytest.approx([4, 2, 16])
    assert optimizer.grad_norm is None
    optimizer.max_grad_norm = tensor
    tensor.fill_(-1)
    with refused(optimizer, ValueError, "Invalid max_grad_norm"):
        optimizer.step()


def test_it_is_copied_with_the_optimizer_and_stays_out_of_checkpoints(setup):
    optimizer = setup.build(setup.params(), max_grad_norm=0.5)
    set_gradients(optimizer, 0)
    all_params(optimizer)[1].grad[0] = math.inf
    optimizer.step()
    copies = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    train(optimizer, *copies)
    for other in copies:
        assert (other.max_grad_norm, other.skipped_steps) == (0.5, 1)
        assert_identical(snapshot(other), snapshot(optimizer))
    plain = setup.build(setup.params())
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]
    optimizer.load_state_dict(plain.state_dict())
    assert optimizer.max_grad_norm == 0.5


def test_it_clips_the_unscaled_gradient_under_a_grad_scaler():
    weight, scaler = Parameter(torch.zeros(4)), torch.amp.GradScaler("cpu")
    optimizer = surestep.Adam([weight], max_grad_norm=1.0)
    scaler.scale(3 * weight.sum()).backward()
    scaler.step(optimizer)
    assert optimizer.grad_norm == 6


@pytest.mark.parametrize("limit", [-1.0, math.nan, True, "one", torch.ones(2), 1j])
def test_a_bad_limit_is_refused(setup, limit):
    with pytest.raises(ValueError, match="Invalid max_grad_norm"):
        setup.build(setup.params(), max_grad_norm=limit)


@pytest.mark.parametrize(("own", "groups"), [(None, 1.0), (1.0, 1.0), (1.0, None)])
def test_a_limit_in_a_group_is_refused(setup, own, groups):
    message = "cannot be set in a parameter group"
    with pytest.raises(ValueError, match=message):
        setup.build([{"params": setup.params(), "max_grad_norm": groups}], max_grad_norm=own)
    optimizer = setup.build(setup.params(), max_grad_norm=own)
    train(optimizer, steps=1)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["max_grad_norm"] = groups
    with refused(optimizer, ValueError, message):
        optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["max_grad_norm"] = groups
    with refused(optimizer, ValueError, message):
        optimizer.step()


@pytest.mark.filterwarnings("error::UserWarning")
def test_ten_skipped_steps_in_a_row_warn_once_and_name_the_parameter(fast_target):
    params = [Parameter(torch.ones(5, device=fast_target.device)) for _ in range(2)]
    groups = [{"params": params, "param_names": ["good", "bad"]}]
    optimizer = surestep.AdamW(groups, max_grad_norm=1.0, backend=fast_target.backend)

    def steps(count, value):
        for _ in range(count):
            params[0].grad, params[1].grad = (torch.full_like(params[0], x) for x in (1, value))
            optimizer.step()
            optimizer.grad_norm.item()

    for count, value in ((9, math.nan), (1, 1.0), (9, math.inf)):
        steps(count, value)
    with pytest.warns(UserWarning, match="10 steps in a row.*'bad' is not finite") as caught:
        steps(15, math.nan)
    assert (len(caught), optimizer.skipped_steps) == (1, 33)


@pytest.mark.parametrize("group", ["pp", 1, [0, 1]])
def test_a_norm_group_must_be_a_process_group(group):
    with pytest.raises(ValueError, match="Invalid grad_norm_group"):
        surestep.AdamW([Parameter(torch.ones(1))], max_grad_norm=1.0, grad_norm_group=group)
    with pytest.raises(ValueError, match="grad_norm_group cannot be set in a parameter group"):
        surestep.AdamW([{"params": [Parameter(torch.ones(1))], "grad_norm_group": group}])
