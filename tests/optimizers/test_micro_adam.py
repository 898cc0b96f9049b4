import copy
import inspect
import math

import pytest
import torch
from torch import nn

import surestep
from surestep.cli.contenders import state_bytes
from tests.support import BF16, FP16, FP32, TARGETS, combinations, gradient, refused, train

BLOCK = 1024


def read_state(entry, size, m, quant_block):
    """Return the error, and the ring as dense gradients, from the documented checkpoint format."""
    if not entry:
        return torch.zeros(size).double(), torch.zeros(m, size).double()
    packed = entry["error"].cpu().view(-1, 32)
    codes = torch.cat([packed % 16, packed // 16], dim=1).view(-1, quant_block).double()
    low, high = entry["error_bounds"].cpu().double().view(-1, 2).split(1, dim=1)
    blocks = math.ceil(size / BLOCK)
    indices, values = (entry[key].cpu().view(blocks, m, -1) for key in ("indices", "values"))
    ring = torch.zeros(blocks, m, BLOCK).double().scatter_add(2, indices.long(), values.double())
    return (low + codes * (high - low) / 15).flatten()[:size], ring.transpose(0, 1).flatten(1)[
        :, :size
    ]


def float64_step(w, g, error, ring, t, m, lr, k_init, alpha, betas, weight_decay, eps):
    """Return the new weight, the error before it is quantised, and the ring."""
    a, sparse = g + error, torch.zeros_like(g)
    for start in range(0, len(a), BLOCK):
        block = a[start : start + BLOCK].tolist()
        by_size = sorted(range(len(block)), key=lambda i, block=block: (-abs(block[i]), i))
        for i in by_size[: math.ceil(k_init * len(block))]:
            sparse[start + i], a[start + i] = block[i], 0
    ring = ring.clone()
    ring[(t - 1) % m] = sparse.bfloat16().double()
    b1, b2 = betas
    first = (1 - b1) / (1 - b1**t) * sum(b1**age * ring[(t - 1 - age) % m] for age in range(m))
    second = (
        (1 - b2) / (1 - b2**t) * sum(b2**age * ring[(t - 1 - age) % m] ** 2 for age in range(m))
    )
    w = w * (1 - lr * weight_decay) - lr * (first / (second.sqrt() + eps) + alpha * a)
    return w, (1 - alpha) * a, ring


@combinations(
    target=TARGETS,
    size=[5, 1024, 2500],
    quant_block_size=[32, 64, 100_000],
    alpha=[0.0, 0.25],
    window=[(4, 0.01), (2, 0.2)],
)
def test_each_step_agrees_with_float64_through_several_windows(case):
    target, size, (m, k_init) = case["target"], case["size"], case["window"]
    options = {"m": m, "lr": 0.1, "k_init": k_init, "alpha": case["alpha"]}
    options |= {"betas": (0.8, 0.95), "weight_decay": 0.3, "eps": 1e-3}
    param = nn.Parameter(torch.randn(size, device=target.device))
    optimizer = surestep.MicroAdam(
        [param], quant_block_size=case["quant_block_size"], backend=target.backend, **options
    )
    quant_block = min(case["quant_block_size"], BLOCK)
    for t in range(1, 2 * m + 3):
        param.grad = gradient(param, t)
        before = read_state(optimizer.state.get(param), size, m, quant_block)
        inputs = param.detach().cpu().double(), param.grad.cpu().double()
        w, error, ring = float64_step(*inputs, *before, t, **options)
        optimizer.step()
        new_error, new_ring = read_state(optimizer.state[param], size, m, quant_block)
        torch.testing.assert_close(param.cpu().double(), w, rtol=2e-6, atol=2e-6)
        assert torch.equal(new_ring, ring)
        for ours, exact in zip(new_error.split(quant_block), error.split(quant_block)):
            half_a_level, bound_rounding = (exact.max() - exact.min()) / 30, exact.abs().max() / 256
            assert (ours - exact).abs().max() <= half_a_level + bound_rounding


def test_the_arguments_are_in_the_originals_order():
    assert list(inspect.signature(surestep.MicroAdam).parameters) == [
        *("params", "m", "lr", "quant_block_size", "k_init", "alpha", "betas", "weight_decay"),
        *("eps", "weight_rounding", "seed", "backend", "max_grad_norm", "grad_norm_group"),
        *("compact_checkpoints", "offload_state"),
    ]


@pytest.mark.parametrize(("dtype", "autocast"), [(FP32, 0), (FP32, 1), (BF16, 0), (FP16, 0)])
def test_three_linear_layers_train(fast_target, dtype, autocast):
    device = fast_target.device
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))).to(device, dtype)
    options = {"m": 10, "lr": 1e-3, "quant_block_size": 100_000, "k_init": 0.01}
    optimizer = surestep.MicroAdam(model.parameters(), **options, backend=fast_target.backend)
    x, losses = torch.randn(2, 1024).to(device, dtype), []
    for _ in range(6):
        optimizer.zero_grad()
        with torch.autocast(device, enabled=bool(autocast)):
            loss = (model(x).float() - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    assert {v.device for e in optimizer.state.values() for v in e.values()} == {x.device}


def test_the_state_takes_under_095_bytes_a_parameter():
    model = nn.Linear(1024, 1024)
    train(optimizer := surestep.MicroAdam(model.parameters()), steps=1)
    assert state_bytes(optimizer) == surestep.describe(optimizer).state_bytes <= 0.95 * 1024 * 1025


@pytest.mark.parametrize("value", [0.0, -3.0, 1e-38])
@pytest.mark.parametrize("eps", [0.0, 1e-8])
def test_constant_blocks_give_no_nan_and_the_lowest_positions_win(target, value, eps):
    param = nn.Parameter(torch.zeros(1124, device=target.device))
    optimizer = surestep.MicroAdam([param], eps=eps, backend=target.backend)
    param.grad = torch.full_like(param, value)
    optimizer.step()
    indices = optimizer.state[param]["indices"].view(2, 10, 11)[:, 0].tolist()
    assert indices == [list(range(11)), [0] * 11]
    optimizer.step()
    assert param.isfinite().all()
    assert (param != 0).sum() == (24 if value == -3 else 0) or value == 1e-38


def test_more_non_finite_gradients_than_are_kept_all_show(target):
    param = nn.Parameter(torch.zeros(1024, device=target.device))
    optimizer = surestep.MicroAdam([param], backend=target.backend)
    param.grad = torch.ones_like(param)
    param.grad[:50] = torch.inf
    optimizer.step()
    assert param[:50].isnan().all()
    assert optimizer.state[param]["error_bounds"][:2].isnan().all()


@pytest.mark.parametrize(
    "options",
    [
        *({"m": value} for value in (0, 2.5, True)),
        *({"k_init": value} for value in (0, 1.5, "a few", math.nan)),
        *({"alpha": value} for value in (-1, 1, 1.5)),
        *({"quant_block_size": value} for value in (0, 8, 64.5)),
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"Invalid {next(iter(options))}"):
        surestep.MicroAdam([nn.Parameter(torch.ones(3))], **options)


def test_state_bits_in_a_group_is_refused():
    with pytest.raises(ValueError, match="one format"):
        surestep.MicroAdam([{"params": [nn.Parameter(torch.ones(3))], "state_bits": 8}])


def trained(kind=surestep.MicroAdam, **options):
    train(optimizer := kind([nn.Parameter(torch.ones(1100))], **options))
    return optimizer


def edited(edit):
    saved = copy.deepcopy(trained().state_dict())
    edit(saved)
    return saved


CHECKPOINTS = {
    "m=5": lambda: trained(m=5).state_dict(),
    "k_init=0.02": lambda: trained(k_init=0.02).state_dict(),
    "quant_block_size=32": lambda: trained(quant_block_size=32).state_dict(),
    "another optimizer": lambda: trained(torch.optim.AdamW).state_dict(),
    "version 2.*Upgrade": lambda: edited(lambda s: s["param_groups"][0].update(format_version=2)),
    "outside": lambda: edited(lambda s: s["state"][0]["indices"][:1].fill_(1024)),
    "outside their": lambda: edited(lambda s: s["state"][0]["indices"][:1].fill_(-1)),
    "outside their blocks": lambda: edited(lambda s: s["state"][0]["indices"][-1:].fill_(76)),
}


@pytest.mark.parametrize("message", CHECKPOINTS)
def test_a_checkpoint_that_does_not_fit_is_refused(message):
    optimizer = trained()
    with refused(optimizer, ValueError, message):
        optimizer.load_state_dict(CHECKPOINTS[message]())


def test_adam_refuses_its_checkpoint():
    with refused(optimizer := trained(surestep.Adam), ValueError, "MicroAdam's"):
        optimizer.load_state_dict(trained().state_dict())


def test_indices_that_are_edited_in_place_stay_in_bounds(target):
    param = nn.Parameter(torch.ones(1100, device=target.device))
    train(optimizer := surestep.MicroAdam([param], backend=target.backend), steps=1)
    optimizer.state[param]["indices"].copy_(torch.randint(-(2**15), 2**15, (220,)))
    train(optimizer, steps=1)
    assert param.isfinite().all()
