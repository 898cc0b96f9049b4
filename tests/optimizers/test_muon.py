"""Muon in one process, beside a plain loop and torch's class."""

import copy
import inspect
import math
import pickle

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.rules.muon import Iteration
from surestep.step.matrices import newton_schulz, passes, waves
from tests.rules.plain_muon import PlainMuon, orthogonal
from tests.support import (
    BF16,
    FAST_TARGETS,
    FP16,
    FP32,
    LAYOUTS,
    TARGETS,
    all_params,
    assert_guards_intact,
    assert_identical,
    clones,
    combinations,
    gradient,
    laid_out,
    last_passes,
    needs_torch,
    refused,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)

needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
SHAPES = [(67, 65), (20, 70), (70, 20), (20, 70), (1, 9), (0, 4)]
FP64 = torch.float64
TORCHS = (3.4445, -4.775, 2.0315), 5, 1e-7


def weights(shapes=SHAPES, dtype=FP32, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [Parameter((torch.randn(s, generator=generator) / 8).to(device, dtype)) for s in shapes]


def error(ours, theirs, start):
    """Return the largest distance between two runs' weights, relative to how far they moved."""
    vectors = [[param.detach().cpu().double() for param in each] for each in (ours, theirs, start)]
    return max(((a - b).norm() / (b - c).norm()).item() for a, b, c in zip(*vectors) if c.numel())


def tolerance(target, dtype=FP32):
    """On a GPU the products are in 16 bits."""
    return 1e-11 if dtype == FP64 else 1e-4 if target.device == "cpu" else 0.05


def assert_follows_the_plain_loop(params, target, limit=None, steps=3, **options):
    start, maths = clones(params), {k: v for k, v in options.items() if k != "state_bits"}
    reference = PlainMuon(clones(params), **{"lr": 0.1, **maths})
    train(
        surestep.Muon(params, backend=target.backend, **{"lr": 0.1, **options}),
        reference,
        steps=steps,
    )
    limit = max(limit or 0, tolerance(target, params[0].dtype))
    assert error(params, all_params(reference), start) < limit


@combinations(
    target=TARGETS,
    dtype=[FP32, FP64],
    momentum=[0.0, 0.5],
    nesterov=[True, False],
    weight_decay=[0.0, 2.0],
)
def test_the_kernels_follow_the_plain_loop(case):
    assert_case_follows_the_plain_loop(case)


@combinations(
    target=FAST_TARGETS,
    dtype=[FP32, FP64],
    adjust_lr_fn=[None, "original", "match_rms_adamw", "spectral_unclamped"],
    ns_steps=[0, 1, 4, 5],
    ns_coefficients=[(3.4445, -4.775, 2.0315), (2, -1.5, 0.5)],
    eps=[1e-7, 1000.0],
    momentum=[0.0, 0.5],
    nesterov=[True, False],
)
def test_the_iteration_follows_the_plain_loop(case):
    assert_case_follows_the_plain_loop(case)


def assert_case_follows_the_plain_loop(case):
    options = dict(case)
    target, dtype = options.pop("target"), options.pop("dtype")
    # A large eps makes the update tiny, and the rounding of larger weights would hide it.
    params = [Parameter(param.detach() / 1024) for param in weights(SHAPES, dtype, target.device)]
    assert_follows_the_plain_loop(params, target, **options)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"matrices": "flattened"}, [(24, 5, 3, 3), (40, 2, 3), (24, 45)]),
        ({"matrices": "stacked"}, [(3, 24, 10), (2, 2, 24, 10), (24, 10), (0, 3, 3)]),
        ({"matrices": "transposed"}, [(10, 40), (40, 10)]),
        ({"split_rows": (16, 4, 4)}, [(24, 20), (24, 6)]),
        ({"split_rows": [20, 10], "matrices": "transposed"}, [(12, 30)]),
        ({"split_rows": (5, 5), "matrices": "stacked"}, [(3, 10, 12)]),
        ({"split_rows": (3, 7), "matrices": "flattened"}, [(10, 4, 3)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", ["dense", "transposed", "channels_last"])
def test_a_group_says_what_its_matrices_are(fast_target, options, shapes, layout):
    params = [
        Parameter(laid_out(p.detach(), layout)) for p in weights(shapes, device=fast_target.device)
    ]
    assert_follows_the_plain_loop(params, fast_target, **options)


@combinations(target=FAST_TARGETS, weight=LAYOUTS, grad=LAYOUTS, bits=[32, 8])
def test_strides_change_nothing_but_rounding(case):
    target, bits = case["target"], case["bits"]
    [dense] = weights([(67, 65)], device=target.device)
    start, param = clones([dense]), Parameter(laid_out(dense.detach(), case["weight"]))
    for each, layout in ((dense, "dense"), (param, case["grad"])):
        each.grad = laid_out(gradient(each, 0), layout)
        surestep.Muon([each], lr=0.1, state_bits=bits, backend=target.backend).step()
    assert error([param], [dense], start) < tolerance(target)
    assert_guards_intact(param)
    assert_identical(param.grad, dense.grad)


@pytest.mark.parametrize(("bits", "limit"), [(16, 0.01), (8, 0.08), (4, 0.35)])
def test_narrow_momentum_stays_near(target, bits, limit):
    params = weights([(40, 130)], device=target.device)
    assert_follows_the_plain_loop(params, target, limit, state_bits=bits)


def test_8_bit_state_takes_1_02_bytes_an_element():
    optimizer = surestep.Muon(weights([(256, 512)], BF16), state_bits=8)
    assert surestep.describe(optimizer).state_bytes / 2**17 == pytest.approx(1.016, abs=1e-3)


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
@pytest.mark.parametrize("shape", [(256, 256), (256, 1024), (900, 200), (515, 1100)])
@pytest.mark.parametrize("decay", [0, 1])
def test_products_of_any_dtype_give_the_iterations_result(dtype, shape, decay, monkeypatch):
    """In 16 bits torch's own iteration is off by 1 to 3%, and by more for a steeper spectrum."""
    monkeypatch.setattr(newton_schulz, "product_dtype", lambda _: dtype)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    u = left * torch.arange(1.0, min(shape) + 1) ** -decay @ right
    iteration = Iteration(TORCHS[:1] * 5, 1e-7)
    expected = orthogonal(u.double(), *TORCHS)
    newton_schulz.orthogonalise(u[None], iteration, 1.0)
    assert (u - expected).norm() < {FP32: 1e-4, BF16: 0.07, FP16: 0.01}[dtype] * expected.norm()


@needs_torch("2.9")
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["nvidia", "amd"])
@pytest.mark.parametrize(
    "shape", [(4, 1024), (8, 1024), (512, 16), (32, 1024), (128, 512), (64, 64)]
)
@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1, 100])
def test_the_gpus_iteration_is_as_exact_as_torchs(dtype, shape, noise, monkeypatch):
    from torch.optim._muon import _zeropower_via_newtonschulz

    monkeypatch.setattr(newton_schulz, "fastest_dtype", lambda _: dtype)
    iteration, (rows, columns) = Iteration(TORCHS[:1] * 5, 1e-7), shape
    low_rank = torch.randn(12, rows, 2) @ torch.randn(12, 2, columns)
    ours = (low_rank + noise * torch.randn(12, *shape)).bfloat16()
    exact = torch.stack([orthogonal(u.double(), *TORCHS) for u in ours])
    theirs = torch.stack([_zeropower_via_newtonschulz(u.clone(), *TORCHS) for u in ours])
    newton_schulz.orthogonalise(ours, iteration, 1.0)
    is_torchs_arithmetic = dtype == BF16 and min(shape) >= 128
    assert (ours - exact).norm() < (1.03 if is_torchs_arithmetic else 0.5) * (theirs - exact).norm()
    assert torch.linalg.matrix_norm(ours.float(), 2).max() < 1.21


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
@pytest.mark.parametrize("steps", [5, 20])
def test_a_gradient_of_low_rank_never_gives_a_long_step(dtype, steps, monkeypatch):
    monkeypatch.setattr(newton_schulz, "product_dtype", lambda _: dtype)
    ranks = [torch.randn(128, rank) @ torch.randn(rank, 512) for rank in (1, 2, 8, 64)]
    stack = torch.stack([*ranks, torch.ones(128, 512), torch.zeros(128, 512)])
    newton_schulz.orthogonalise(stack, Iteration(TORCHS[:1] * steps, 1e-7), 1.0)
    assert torch.linalg.matrix_norm(stack, 2).max() < 1.22
    assert not stack[-1].any()


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_small_updates_and_decay_add_up_in_16_bits(fast_target, dtype, rounding):
    param = Parameter(torch.ones(64, 64, dtype=dtype, device=fast_target.device))
    options = {"lr": 2e-4, "weight_decay": 0.5, "adjust_lr_fn": "match_rms_adamw"}
    ours = surestep.Muon([param], weight_rounding=rounding, backend=fast_target.backend, **options)
    reference = PlainMuon([exact := Parameter(param.detach().double())], **options)
    param.grad = gradient(param, 0)
    exact.grad = param.grad.double()
    for _ in range(200):
        ours.step()
        reference.step()
    moved, expected = ((each.detach().double() - 1).flatten() for each in (param, exact))
    assert (moved @ expected / (expected @ expected)).item() == pytest.approx(1, abs=0.02)


@needs_torchs
def test_it_has_torchs_arguments_defaults_and_keys():
    ours, theirs = (inspect.signature(m.Muon).parameters.values() for m in (surestep, torch.optim))
    assert [(p.name, p.default) for p in ours][: len(theirs)] == [
        (p.name, p.default) for p in theirs
    ]
    groups = [m.Muon(weights()).state_dict()["param_groups"] for m in (surestep, torch.optim)]
    assert groups[0] == groups[1]


@needs_torchs
@pytest.mark.parametrize("bits", [32, 8])
def test_a_run_moves_to_torch_and_back(bits):
    params = weights([(40, 130), (130, 40)])
    start, options = clones(params), {"lr": 0.1, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"}
    unbroken, moving = torch.optim.Muon(clones(params), **options), surestep.Muon(params, **options)
    for leg, build in enumerate(
        [torch.optim.Muon, lambda p: surestep.Muon(p, state_bits=bits)] * 2
    ):
        train(unbroken, moving, start=3 * leg)
        saved, moving = through_a_file(moving.state_dict()), build(params)
        moving.load_state_dict(saved)
    # torch's products are in bf16.
    assert error(params, all_params(unbroken), start) < (0.02 if bits == 32 else 0.05)


@combinations(
    target=TARGETS,
    dtype=[FP32, BF16],
    state_bits=[32, 16, 8, 4],
    weight_rounding=["stochastic", "compensated"],
    compact_checkpoints=[False, True],
)
def test_a_resumed_run_and_a_pickled_one_go_on_bit_for_bit(case):
    options = {"lr": 0.1, "matrices": "stacked", **case}
    target, dtype = options.pop("target"), options.pop("dtype")
    params = weights([(3, 24, 64), (5, 7)], dtype, target.device)
    train(unbroken := surestep.Muon(params, backend=target.backend, **options), steps=2)
    resumed = surestep.Muon(clones(params), backend=target.backend, **options)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    copied = pickle.loads(pickle.dumps(unbroken))
    train(unbroken, resumed, copied, steps=1, start=2)
    assert_identical([snapshot(resumed), snapshot(copied)], [snapshot(unbroken)] * 2)
    assert {entry["step"].item() for entry in unbroken.state.values()} == {3}


@pytest.fixture
def small_waves(monkeypatch):
    def shrink():
        monkeypatch.setattr(waves, "WAVE_BYTES", 8000)
        passes.shares.cache_clear()

    yield shrink
    passes.shares.cache_clear()


@pytest.mark.parametrize("shape", [(9, 16, 36), (70, 7, 11), (4, 2, 16, 36)])
@pytest.mark.parametrize("layout", ["dense", "inset"])
def test_a_stack_that_is_cut_into_waves_keeps_its_state_and_its_noise(
    target, shape, layout, small_waves
):
    runs = []
    for prepare in (lambda: None, small_waves):
        prepare()
        params = [
            Parameter(laid_out(p.detach(), layout))
            for p in weights([shape, (9, 5)], BF16, target.device)
        ]
        options = {"state_bits": 4, "weight_rounding": "compensated", "backend": target.backend}
        # With no iteration, the size of a batch cannot change a product's rounding.
        train(
            optimizer := surestep.Muon(params, matrices="stacked", ns_steps=0, **options), steps=2
        )
        runs.append(snapshot(optimizer))
    assert len(last_passes(optimizer)[0].waves) > 1
    assert_identical(*runs)


def test_clipping_is_torchs_and_an_overflow_skips_the_step(target):
    params = weights(device=target.device)
    start, reference = clones(params), PlainMuon(clones(params), lr=0.1)
    ours = surestep.Muon(params, lr=0.1, max_grad_norm=2.0, backend=target.backend)
    for step in range(3):
        set_gradients(ours, step)
        set_gradients(reference, step)
        torch.nn.utils.clip_grad_norm_(all_params(reference), 2.0)
        ours.step()
        reference.step()
    assert error(params, all_params(reference), start) < tolerance(target)
    before, params[1].grad[0, 0] = snapshot(ours), math.inf
    ours.step()
    assert_identical((snapshot(ours), ours.skipped_steps), (before, 1))


def test_a_nan_shows_in_its_own_matrix_alone(fast_target):
    [param] = weights([(3, 8, 8)], device=fast_target.device)
    param.grad = torch.ones_like(param)
    param.grad[1, 0, 0] = math.nan
    surestep.Muon([param], matrices="stacked", backend=fast_target.backend).step()
    assert param.isnan().flatten(1).float().mean(1).tolist() == [0, 1, 0]


def test_tensor_hyperparameters_schedules_and_missing_gradients(fast_target):
    params, lr = weights(device=fast_target.device), torch.tensor(0.125, device=fast_target.device)
    start, reference = clones(params), PlainMuon(clones(params), lr=0.125, momentum=0.5)
    ours = surestep.Muon(params, lr=lr, momentum=torch.tensor(0.5), backend=fast_target.backend)
    for step in range(4):
        for optimizer in (ours, reference):
            set_gradients(optimizer, step)
            all_params(optimizer)[step].grad = None
            optimizer.step()
            optimizer.param_groups[0]["ns_steps"] = step + 2
        lr /= 2
        reference.param_groups[0]["lr"] /= 2
    assert error(params, all_params(reference), start) < tolerance(fast_target)


def test_autocast_and_compiling_the_step_change_nothing():
    plain, other = (surestep.Muon(weights(), lr=0.1) for _ in range(2))
    train(plain, steps=1)
    set_gradients(other, 0)
    with torch.autocast("cpu"):
        torch.compile(other.step, backend="eager")()
    assert_identical(snapshot(other), snapshot(plain))


def test_an_edit_of_the_momentum_takes_effect():
    edited, fresh = (surestep.Muon(weights([(67, 65)]), lr=0.1, state_bits=8) for _ in range(2))
    train(edited)
    [param], start = all_params(edited), clones(all_params(fresh))
    edited.state[param]["momentum_buffer"].zero_()
    param.data.copy_(start[0])
    train(edited, fresh, steps=1)
    assert_identical(param, all_params(fresh)[0])


@pytest.mark.parametrize(
    ("shape", "options", "match"),
    [
        ((5,), {}, "only matrices.*MuonAdamW"),
        ((), {"matrices": "flattened"}, "only matrices"),
        ((2, 3, 4), {}, "matrices='flattened'.*matrices='stacked'"),
        ((2, 3, 4), {"matrices": "transposed"}, "matrices='flattened'"),
        ((6, 4), {"split_rows": (2, 2)}, "6 rows.*adds up to 4"),
        ((6, 4), {"split_rows": 3}, "Invalid split_rows"),
        ((6, 4), {"split_rows": (6, 0)}, "Invalid split_rows"),
        ((6, 4), {"matrices": "batched"}, "Invalid matrices"),
        ((6, 4), {"ns_steps": 100}, "Invalid ns_steps"),
        ((6, 4), {"ns_steps": 2.5}, "Invalid ns_steps"),
        ((6, 4), {"ns_coefficients": (1, 2)}, "Invalid ns_coefficients"),
        ((6, 4), {"ns_coefficients": (1, 2, math.nan)}, "Invalid ns_coefficients"),
        ((6, 4), {"ns_coefficients": (1, 2, 1e39)}, "Invalid ns_coefficients"),
        ((6, 4), {"eps": 1e39}, "Invalid epsilon"),
        ((6, 4), {"adjust_lr_fn": "rms"}, "Invalid adjust_lr_fn"),
        ((6, 4), {"eps": -1.0}, "Invalid epsilon"),
        ((6, 4), {"momentum": -0.1}, "Invalid momentum"),
    ],
)
def test_a_mistake_is_refused_with_the_fix_whenever_it_is_made(shape, options, match):
    param = Parameter(torch.ones(shape))
    with pytest.raises(ValueError, match=match):
        surestep.Muon([param], **options)
    train(optimizer := surestep.Muon(weights()))
    with pytest.raises(ValueError, match=match):
        optimizer.add_param_group({"params": [param], **options})
    assert len(optimizer.param_groups) == 1
    optimizer.add_param_group({"params": weights([(6, 4)])})
    optimizer.param_groups[1].update(params=[param], **options)
    with refused(optimizer, (ValueError, RuntimeError), match):
        train(optimizer)


def test_complex_weights_and_stepping_in_backward_are_refused():
    with pytest.raises(ValueError, match="complex"):
        surestep.Muon(weights(dtype=torch.complex64))
    with pytest.raises(ValueError, match="cannot be used with Muon"):
        surestep.step_in_backward(surestep.Muon(weights()))


@pytest.mark.parametrize(
    "other", [lambda p: surestep.SGD(p, momentum=0.9), surestep.AdamW, surestep.Lion]
)
def test_another_optimizers_checkpoint_is_refused_both_ways(other):
    pair = surestep.Muon(weights()), other(weights())
    train(*pair)
    for saver, loader in (pair, pair[::-1]):
        with refused(loader, ValueError, "another optimizer's"):
            loader.load_state_dict(saver.state_dict())


def test_the_options_of_a_group_survive_a_copy_and_a_load_and_stay_out_of_its_keys():
    optimizer = surestep.Muon(
        [{"params": weights([(2, 6, 4)]), "matrices": "stacked", "split_rows": (3, 3)}]
    )
    assert optimizer.param_groups[0].keys() == {"params", *optimizer.defaults}
    other = copy.deepcopy(optimizer)
    other.load_state_dict(other.state_dict())
    train(optimizer, other)
    assert_identical(snapshot(other), snapshot(optimizer))


def test_small_and_large_matrices_share_a_step_though_their_formats_differ(fast_target):
    def build(shapes):
        params = [Parameter(torch.ones(shape, device=fast_target.device)) for shape in shapes]
        return surestep.Muon(params, state_bits=8, backend=fast_target.backend)

    both, alone = build([(64, 64), (8, 8)]), build([(64, 64)])
    train(both, alone)
    assert_identical(snapshot(both)[0], snapshot(alone)[0])


@pytest.mark.parametrize(
    "change", [torch.Tensor.double, lambda w: w[:4], lambda w: w.T.contiguous().T]
)
def test_a_refused_step_with_a_changed_weight_leaves_no_trace_in_later_steps(change):
    def run(is_disturbed):
        torch.manual_seed(0)
        params = [Parameter(torch.randn(8, 12)) for _ in range(3)]
        grads = [torch.randn(8, 12) for _ in params]
        optimizer = surestep.Muon(params)
        for param, grad in zip(params, grads):
            param.grad = grad
        optimizer.step()
        params[2].grad = None
        if is_disturbed:
            weight, params[0].data = params[0].data, change(params[0].data)
            params[1].grad = grads[1].to_sparse()
            with pytest.raises(RuntimeError):
                optimizer.step()
            params[0].data, params[1].grad = weight, grads[1]
        optimizer.step()
        return params

    assert_identical(run(True), run(False))
