"""`grad_bits=8`."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from torch import nn

import surestep
from surestep.step.gradients import CodedGradient
from tests.support import (
    BF16,
    FP16,
    FP32,
    INTERPRETER,
    all_params,
    assert_identical,
    clones,
    gradient,
    laid_out,
    refused,
    snapshot,
    through_a_file,
)


def backward(params, step=0):
    """Give them their usual test gradients, through autograd."""
    grads = [gradient(param, step, index) for index, param in enumerate(params)]
    torch.autograd.backward([param * 1 for param in params], grads)


def weights(device="cpu", dtype=FP32, shapes=((67, 65), (33,))):
    return [nn.Parameter(gradient(torch.empty(s), 99).to(device, dtype)) for s in shapes]


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


KINDS = {
    "adamw": (surestep.AdamW, FP32, {"max_grad_norm": 1.0}),
    "adamw4": (surestep.AdamW, BF16, {"state_bits": 4}),
    "sgd8": (surestep.SGD, FP16, {"state_bits": 8, "momentum": 0.9}),
    "muon": (surestep.Muon, FP32, {"max_grad_norm": 1.0}),
    "prodigy": (surestep.Prodigy, FP32, {"slice_p": 11}),
    "adafactor": (surestep.Adafactor, BF16, {}),
}


@pytest.mark.parametrize("layout", ["dense", "transposed", "every_second"])
@pytest.mark.parametrize("name", KINDS)
def test_the_step_reads_the_codes_as_their_values(name, layout, target):
    (kind, dtype, options), shapes = KINDS[name], [(67, 65), (3, 11)]
    if target == INTERPRETER and layout != "dense":
        pytest.skip("slow")
    runs = [weights(target.device, dtype, shapes) for _ in "ab"]
    for param in runs[0] + runs[1]:
        param.data = laid_out(param.data, layout)
    ours, plain = (
        kind(params, grad_bits=bits, backend=target.backend, **options)
        for params, bits in zip(runs, (8, None))
    )
    for step in range(2):
        ours.zero_grad()
        backward(runs[0], step), backward(runs[0], step + 5)
        grad = runs[0][0].grad
        is_coded = isinstance(grad, CodedGradient)
        assert is_coded != (layout == "transposed" and name in ("prodigy", "adafactor"))
        for twin, param in zip(runs[1], runs[0]):
            twin.grad = param.grad.clone()
        if is_coded and dtype != FP32:  # Whose clone would be rounded.
            if not hasattr(grad, "grad_dtype"):
                pytest.skip("needs Tensor.grad_dtype")
            exact = torch.cat([x for _, x in grad.encoding.decode(grad.packed, 0, grad.numel())])
            runs[1][0].grad_dtype = None
            runs[1][0].grad = exact.as_strided(grad.shape, grad.stride())
        ours.step(), plain.step()
    torch.testing.assert_close(*runs, **({} if dtype != FP32 else {"rtol": 1e-6, "atol": 1e-6}))
    assert "scratch" not in surestep.describe(ours).parameters[0].note or layout != "dense"


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_16_micro_batches_are_within_3_percent_in_just_over_a_byte(dtype, fast_target):
    [param] = params = weights(fast_target.device, dtype, [(256, 256)])
    optimizer = surestep.AdamW(params, grad_bits=8, backend=fast_target.backend)
    parts = torch.randn(16, 256, 256).to(param)
    for part in parts:
        (param * 1).backward(part)
    assert error(param.grad, parts.double().sum(0)) < 0.03
    assert (param.grad.dtype, param.grad.packed.nbytes) == (dtype, 256 * 256 * 17 // 16)
    optimizer.zero_grad()
    assert param.grad is None


def test_backends_encode_alike(target):
    grads = []
    for device, backend in ((target.device, target.backend), ("cpu", "portable")):
        optimizer = surestep.SGD(params := weights(device, BF16), grad_bits=8, backend=backend)
        backward(params), backward(params, 1)
        grads.append(all_params(optimizer)[0].grad.clone().cpu())
    assert (grads[0] != grads[1]).float().mean() < 0.002
    assert error(*grads) < 0.002


def test_a_constant_gradient_beside_an_outlier_is_right_on_average(fast_target):
    param = nn.Parameter(torch.zeros(64, 64, device=fast_target.device))
    optimizer = surestep.SGD([param], lr=1 / 300, grad_bits=8, backend=fast_target.backend)
    grad = torch.full_like(param, 2e-5)
    grad[:, 0] = 1
    for _ in range(300):
        (param * 1).backward(grad)
        optimizer.step(), optimizer.zero_grad()
    assert -param[:, 1:].mean().item() == pytest.approx(2e-5, rel=0.02)
    assert -param[:, 1:].max().item() > 1e-5


def test_an_embedding_row_that_one_micro_batch_sees_keeps_its_gradient():
    table = nn.Embedding(100, 96)
    optimizer = surestep.AdamW(table.parameters(), weight_decay=0, grad_bits=8)
    before = table.weight.detach().clone()
    (1e-6 * table(torch.tensor([50])).square().sum()).backward()
    for _ in range(15):
        table(torch.arange(10)).square().sum().backward()
    assert error(table.weight.grad[50], 2e-6 * before[50]) < 0.015
    optimizer.step()
    assert (table.weight != before).any(1).nonzero().view(-1).tolist() == [*range(10), 50]


def unscale(params):
    scaler = torch.amp.GradScaler(params[0].device.type, init_scale=4.0)
    scaler.scale(params[0].sum())
    scaler.unscale_(torch.optim.SGD(params))


def set_data(params):
    params[0].grad.data = params[0].grad.data.abs()


EXACT = {
    "clip": lambda ps: nn.utils.clip_grad_norm_(ps, 1.0),
    "clip by lists": lambda ps: torch._foreach_mul_([p.grad for p in ps], torch.tensor(0.3)),
    "clip to the largest": lambda ps: nn.utils.clip_grad_norm_(ps, 1.0, math.inf),
    "norms": lambda ps: torch.stack(torch._foreach_norm([p.grad for p in ps])),
    "log": lambda ps: ps[0].grad.data.norm(2) + ps[0].grad.view(-1)[7:99].abs().mean(),
    "join": lambda ps: torch.cat([p.grad.detach().flatten() for p in ps]).cpu(),
    "divide": lambda ps: ps[0].grad.div_(-3).sum(),
    "zero": lambda ps: torch.optim.SGD(ps).zero_grad(set_to_none=False),
    "copy": lambda ps: [copy.deepcopy(ps[0].grad), pickle.loads(pickle.dumps(ps[0].grad))],
    "cast": lambda ps: nn.ParameterList(ps).double()[0].grad.clone(),
    "torch's step": lambda ps: torch.optim.AdamW(ps, foreach=True).step() or ps[0].detach(),
}
ROUNDED = {
    "clip values": lambda ps: nn.utils.clip_grad_value_(ps, 0.5),
    "a row": lambda ps: ps[0].grad[5].fill_(2) is None,
    "a mask": lambda ps: ps[0].grad.mul_(ps[0] > 0) is None,
    "add": lambda ps: ps[0].grad.add_(ps[0].detach(), alpha=-0.5) is None,
    "itself": lambda ps: ps[0].grad.add_(ps[0].grad) is None,
    "data": set_data,
    "unscale": unscale,
    "a graph": lambda ps: ps[0].square().sum().backward(create_graph=True),
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("use", EXACT | ROUNDED)
def test_what_a_loop_does_with_a_gradient_is_right(use, fast_target):
    params = weights(fast_target.device)
    optimizer = surestep.SGD(params, lr=1.0, grad_bits=8, backend=fast_target.backend)
    backward(params)
    for twin, param in zip(twins := clones(params), params):
        twin.grad = param.grad.clone()
    torch.testing.assert_close(*map((EXACT | ROUNDED)[use], (params, twins)))
    limit = 1e-6 if use in EXACT else 0.015
    assert (params[0].grad - twins[0].grad).norm() <= limit * twins[0].grad.norm()
    expected = (params[0] - params[0].grad).detach()
    optimizer.step()
    torch.testing.assert_close(params[0].detach(), expected)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_step_with_a_non_finite_micro_batch_is_skipped(bad, target):
    params = weights(target.device, BF16)
    optimizer = surestep.AdamW(params, grad_bits=8, max_grad_norm=1, backend=target.backend)
    backward(params), optimizer.step(), optimizer.zero_grad()
    (params[0][3, 4] * bad).backward()
    backward(params, 1)
    before = snapshot(optimizer)
    assert not nn.utils.clip_grad_norm_(params, math.inf).isfinite()
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_resumed_run_and_a_copied_one_go_on_bit_for_bit(set_to_none):
    def train(optimizer, steps):
        for step in steps:
            for part in range(3):
                backward(all_params(optimizer), 3 * step + part)
            optimizer.step(), optimizer.zero_grad(set_to_none)
        return snapshot(optimizer)

    unbroken = surestep.AdamW(weights(dtype=BF16), grad_bits="8", state_bits=8)
    train(unbroken, range(2))
    resumed = surestep.AdamW(clones(all_params(unbroken)), grad_bits=8, state_bits=8)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    copied = pickle.loads(pickle.dumps(unbroken))
    first, *others = (train(each, range(2, 4)) for each in (unbroken, resumed, copied))
    assert_identical(others, [first] * 2)


def test_hooks_follow_the_groups_and_go_with_the_optimizer():
    params = weights(shapes=[(64, 64)] * 3)

    def coded():
        optimizer.zero_grad() if optimizer else [setattr(p, "grad", None) for p in params]
        backward([param for param in params if param.requires_grad])
        return [isinstance(param.grad, CodedGradient) for param in params]

    params[1].requires_grad_(False)
    optimizer = surestep.AdamW(params[:2], grad_bits=8)
    optimizer.add_param_group({"params": params[2:], "grad_bits": None})
    assert coded() == [True, False, False]
    params[1].requires_grad_(True)
    optimizer.param_groups[1]["grad_bits"] = 8
    optimizer.step()
    assert coded() == [True, True, True]
    optimizer = None
    gc.collect()
    assert coded() == [False] * 3
    assert not params[0]._post_accumulate_grad_hooks


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="Invalid grad_bits"):
        surestep.AdamW(weights(), grad_bits=4)
    with pytest.raises(ValueError, match="cannot read 8-bit gradients"):
        surestep.MicroAdam([{"params": weights(), "grad_bits": 8}])
    optimizer = surestep.AdamW(params := weights(), grad_bits=8)
    with refused(optimizer, ValueError, "grad_bits and step_in_backward"):
        surestep.step_in_backward(optimizer)
    backward(params)
    with refused(optimizer, NotImplementedError, "data_ptr"):
        params[0].grad.data_ptr()


def is_coded(param):
    backward([param])
    return isinstance(param.grad, CodedGradient)


def test_parameters_that_a_wrapper_replaces_are_freed_and_the_new_ones_are_hooked():
    optimizer = surestep.AdamW(weights(), grad_bits=8)
    old = weakref.ref(all_params(optimizer)[0])
    optimizer.param_groups[0]["params"] = params = weights()
    gc.collect()
    assert old() is None
    optimizer.zero_grad()
    assert is_coded(params[0])
    optimizer.zero_grad()
    torch.utils.swap_tensors(params[0], weights(dtype=BF16)[0])
    optimizer.zero_grad()
    assert is_coded(params[0])


def test_a_newer_optimizer_gets_plain_gradients_and_an_older_one_may_go_on():
    older = surestep.AdamW(params := weights(), grad_bits=8)
    newer = surestep.MicroAdam(params)
    assert not is_coded(params[0])
    newer.step(), older.step(), older.zero_grad()
    assert is_coded(params[0])
    with refused(newer, RuntimeError, "encoded for another optimizer"):
        newer.step()


def test_a_layer_that_only_step_parameter_updates_is_hooked_once_it_is_unfrozen():
    param = weights()[0].requires_grad_(False)
    optimizer = surestep.AdamW([param], grad_bits=8)
    assert not is_coded(param.requires_grad_(True))
    optimizer.step_parameter(param)
    param.grad = None
    assert is_coded(param)
