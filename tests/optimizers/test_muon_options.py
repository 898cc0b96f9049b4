"""Polar Express, NorMuon, cautious decay and AdamW's own lr."""

import math
import pickle

import pytest
import torch
from torch import nn

import surestep
from surestep.rules.muon import POLAR_EXPRESS, POLAR_MARGIN, Iteration
from surestep.step.matrices import newton_schulz
from tests.distributed.test_muon import GROUPS, TODAYS
from tests.rules.plain_muon import PlainMuon, orthogonal
from tests.support import (
    BF16,
    FP16,
    FP32,
    all_params,
    assert_identical,
    clones,
    gradient,
    laid_out,
    refused,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)

FP64 = torch.float64
QUINTIC = [(4.0848, -6.8946, 2.9270), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037)]


def groups(dtype=FP64, device="cpu", layout="dense", **options):
    def weight(shape):
        return nn.Parameter(laid_out(gradient(torch.empty(shape), 9).to(device, dtype), layout))

    plain = [(own, shapes) for own, shapes in GROUPS if "normuon_beta" not in own]
    return [{"params": list(map(weight, shapes)), **own, **options} for own, shapes in plain]


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize(
    "options",
    [
        {"ns_coefficients": QUINTIC},
        {"ns_coefficients": "polar_express"},
        {"ns_coefficients": "polar_express", "ns_steps": 8},
        {"ns_coefficients": "polar_express", "ns_steps": 2},
        {"normuon_beta": 0.95},
        {"cautious_decay": True, "weight_decay": 2.0},
        TODAYS | {"normuon_beta": 0.0, "adjust_lr_fn": "match_rms_adamw"},
    ],
)
def test_each_option_follows_the_plain_loop(options, layout, fast_target):
    where = groups(FP64, fast_target.device, layout)
    ours = surestep.Muon(where, lr=0.1, backend=fast_target.backend, **options)
    train(ours, plain := PlainMuon(groups(), lr=0.1, **options), steps=4)
    actual, expected = all_params(ours), all_params(plain)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, check_device=False)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["nvidia", "amd and cpu"])
@pytest.mark.parametrize("steps", [5, 9])
@pytest.mark.parametrize(
    "shape", [(1, 300), (4, 1024), (512, 16), (64, 64), (128, 128), (128, 512), (700, 160)]
)
def test_polar_express_is_stable_in_16_bits(dtype, steps, shape, monkeypatch):
    monkeypatch.setattr(newton_schulz, "fastest_dtype", lambda _: dtype)
    (rows, columns), noises = shape, (0, 0.001, 0.03, 1, 100)
    low = [torch.randn(rows, rank) @ torch.randn(rank, columns) for rank in (1, 1, 1, 2, 3, 8)]
    alike = [torch.ones(shape) * scale for scale in (1, 1.3, 1.7)]
    stack = torch.stack(
        [x + n * torch.randn(shape) for x in low + alike for n in noises]
    ).bfloat16()
    exact = orthogonal(stack[-1].double(), "polar_express", steps, 1e-7)
    table = (POLAR_EXPRESS + POLAR_EXPRESS[-1:] * 9)[:steps]
    newton_schulz.orthogonalise(stack, Iteration(table, 1e-7, POLAR_MARGIN), 1.0)
    assert torch.linalg.matrix_norm(stack.float(), 2).max() < 1.2
    assert (stack[-1] - exact).norm() < 0.05 * exact.norm()


def test_normuon_leaves_a_zero_matrix_zero_and_a_skipped_step_leaves_no_trace(fast_target):
    weight = nn.Parameter(torch.zeros(3, 4, device=fast_target.device))
    optimizer = surestep.Muon(
        [weight], eps=0, max_grad_norm=1, backend=fast_target.backend, **TODAYS
    )
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert not weight.any()
    train(optimizer)
    before, weight.grad[0, 0] = snapshot(optimizer), math.nan
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


def model(dtype=FP32):
    torch.manual_seed(0)
    hidden = nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)
    return nn.Sequential(nn.Embedding(70, 64), *hidden, nn.Linear(64, 70)).to(dtype)


@pytest.mark.parametrize("compact", [False, True])
def test_a_resumed_run_and_a_pickled_one_go_on_bit_for_bit(compact):
    options = TODAYS | {"adamw_lr": 0.002, "state_bits": 8, "compact_checkpoints": compact}
    nets = model(BF16), model(BF16)
    unbroken, resumed = (surestep.MuonAdamW(net, lr=0.01, **options) for net in nets)
    train(unbroken, steps=9)
    nets[1].load_state_dict(nets[0].state_dict())
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    train(unbroken, resumed, copied := pickle.loads(pickle.dumps(unbroken)), start=9)
    assert_identical([snapshot(resumed), snapshot(copied)], [snapshot(unbroken)] * 2)


def test_normuon_can_be_switched_on_and_off_and_a_load_says_so():
    plain, normed = (surestep.Muon(groups(), normuon_beta=beta) for beta in (None, 0.9))
    train(plain, normed)
    saved = [through_a_file(each.state_dict()) for each in (plain, normed)]
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    for optimizer, other, own in ((plain, saved[1], saved[0]), (normed, saved[0], saved[1])):
        with pytest.warns(UserWarning, match="normuon_beta from"):
            optimizer.load_state_dict(other)
        train(optimizer)
        assert optimizer.state_dict()["state"][0].keys() == own["state"][0].keys()
    normed.param_groups[0]["normuon_beta"] = None
    train(normed)
    assert "row_second_moment" not in normed.state_dict()["state"][0]


@pytest.mark.filterwarnings("ignore:MuonAdamW found no")
@pytest.mark.parametrize("kind", [surestep.AdamW, surestep.Lion, surestep.MuonAdamW])
def test_cautious_decay_acts_only_where_the_update_agrees(kind, target):
    def build(**options):
        params = clones([gradient(torch.empty(70, device=target.device), 9)], FP64)
        groups = [{"params": params, "weight_decay": options.pop("weight_decay")}]
        groups[0] |= {"use_muon": False} if kind is surestep.MuonAdamW else {}
        return kind(groups, lr=0.1, backend=target.backend, **options), params[0]

    (ours, weight), (undecayed, twin) = (
        build(weight_decay=2.0, cautious_decay="true"),
        build(weight_decay=0.0),
    )
    for step in range(3):
        before = weight.detach().clone()
        twin.data.copy_(before)
        train(ours, undecayed, steps=1, start=step)
        agrees = (before - twin) * before >= 0
        assert 0 < agrees.sum() < 70
        torch.testing.assert_close(weight, twin - 0.2 * before * agrees, rtol=1e-12, atol=1e-12)
    assert ours.param_groups[0].keys() == undecayed.param_groups[0].keys()


def rates(optimizer):
    return {(group["algorithm"], float(group["lr"])) for group in optimizer.param_groups}


def test_adamw_lr_is_scheduled_and_reaches_later_and_unfrozen_layers():
    net = model()
    net[2].requires_grad_(False), net[0].requires_grad_(False)
    optimizer = surestep.MuonAdamW(net, lr=0.5, adamw_lr="0.125", weight_decay=0, embedding_bits=16)
    optimizer = pickle.loads(pickle.dumps(optimizer))
    count = len(optimizer.param_groups)
    assert count == len(surestep.MuonAdamW(net, embedding_bits=16).param_groups)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))], "param_names": ["new"]})
    assert rates(optimizer) == {("muon", 0.5), ("adamw", 0.125)}
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    assert rates(optimizer) == {("muon", 0.25), ("adamw", 0.0625)}
    others = [p for g in optimizer.param_groups if g["algorithm"] == "adamw" for p in g["params"]]
    before = clones(others)
    set_gradients(optimizer, 0)
    optimizer.step()
    assert len(others) == len([*net.parameters()]) - 2 + 1
    for param, old in zip(others, before):
        assert (param - old).abs().median().item() == pytest.approx(0.0625, rel=1e-3)


def test_values_from_a_config_give_the_clean_result():
    text = {"ns_coefficients": " Polar_Express", "normuon_beta": "0.9", "cautious_decay": "yes"}
    for pair in [(text, TODAYS), ({"ns_coefficients": str(QUINTIC)}, {"ns_coefficients": QUINTIC})]:
        train(*(runs := [surestep.Muon(groups(), **options) for options in pair]))
        assert_identical(*map(snapshot, runs))


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"ns_coefficients": "polar"}, "or 'polar_express'"),
        ({"ns_coefficients": [(1, 2, 3), (1, 2)]}, "three for each"),
        ({"ns_coefficients": QUINTIC, "ns_steps": 4}, "has 3 triples"),
        ({"normuon_beta": 1.0}, "Invalid normuon_beta"),
        ({"normuon_beta": True}, "Invalid normuon_beta"),
        ({"cautious_decay": "maybe"}, "Invalid cautious_decay"),
        ({"adamw_lr": -1}, "Invalid adamw_lr"),
        ({"replica_group": True}, "Invalid replica_group"),
    ],
)
def test_bad_values_are_refused(options, match):
    with pytest.raises(ValueError, match=match):
        surestep.MuonAdamW(model(), **options)


def test_cautious_decay_is_refused_beside_an_l2_penalty():
    train(optimizer := surestep.Adam(model().parameters()))
    optimizer.param_groups[0]["cautious_decay"] = True
    with refused(optimizer, ValueError, "needs decoupled decay"):
        optimizer.step()
