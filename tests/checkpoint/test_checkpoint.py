import copy

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.rules.declarations import Code
from tests.support import (
    BF16,
    ELEMENTWISE_SETUPS,
    FP16,
    FP32,
    KINDS,
    TARGETS,
    all_params,
    assert_follows,
    assert_identical,
    cases_for,
    clones,
    combinations,
    laid_out,
    refused,
    snapshot,
    through_a_file,
    train,
)


def local_values(optimizer):
    return [{key: x.clone() for key, x in entry.items()} for entry in optimizer.state.values()]


def assert_resumes(build, params):
    unbroken = build(params)
    train(unbroken, steps=2)
    resumed = build(clones(params))
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    is_fine = getattr(unbroken.state[params[0]].get("momentum_buffer"), "encoding", None)
    # That code has two forms of a block's values, and a load takes the one with the lower scale.
    view = local_values if is_fine and is_fine.code == Code.FINE else snapshot
    assert_identical(view(resumed), view(unbroken))
    train(unbroken, resumed, steps=2, start=2)
    assert_identical(snapshot(resumed), snapshot(unbroken))


@combinations(
    target=TARGETS,
    dtype=[FP32, BF16, FP16, torch.float64, torch.complex64],
    state_bits=[None, 32, 16, 8, 4],
    weight_rounding=["stochastic", "compensated", "nearest"],
    amsgrad=[False, True],
    layout=["dense", "transposed"],
)
def test_adam_resumes_bit_for_bit_with_the_same_codes(case):
    options = dict(case)
    target, dtype, layout = (options.pop(key) for key in ("target", "dtype", "layout"))
    values = [torch.randn(shape).to(target.device, dtype) for shape in [(67, 65), (3,), (0, 2)]]
    params = [Parameter(laid_out(value, layout)) for value in values]
    assert_resumes(lambda p: surestep.AdamW(p, 0.05, backend=target.backend, **options), params)


@cases_for(
    KINDS[2:],
    lambda _: {
        "target": TARGETS,
        "dtype": [FP32, BF16],
        "state_bits": [32, 16, 8, 4],
        "weight_rounding": ["stochastic", "compensated"],
    },
)
def test_every_other_rule_resumes_bit_for_bit_with_the_same_codes(kind, case):
    options = {"lr": 0.05, **kind.stateful, **case}
    target, dtype = options.pop("target"), options.pop("dtype")
    params = [Parameter(torch.randn(67, 65).to(target.device, dtype).t())]
    assert_resumes(lambda p: kind.optimizer(p, backend=target.backend, **options), params)


@combinations(
    target=TARGETS,
    dtype=[FP32, BF16, FP16],
    weight_rounding=["stochastic", "compensated"],
    layout=["dense", "transposed"],
)
def test_micro_adam_resumes_bit_for_bit_with_its_integers(case):
    target, options = case["target"], {"m": 3, "weight_rounding": case["weight_rounding"]}
    values = [torch.randn(shape).to(target.device, case["dtype"]) for shape in [(37, 35), (0,)]]
    params = [Parameter(laid_out(value, case["layout"])) for value in values]
    assert_resumes(lambda p: surestep.MicroAdam(p, backend=target.backend, **options), params)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("dtype", [FP32, torch.complex128])
def test_a_run_moves_to_torch_and_back(name, dtype):
    params = [Parameter(torch.randn(9, 8, dtype=dtype))]
    options = {"lr": 0.1, "weight_decay": 0.5, "amsgrad": True, "betas": (0.5, 0.7)}
    unbroken = getattr(torch.optim, name)(clones(params), **options)
    moving = getattr(surestep, name)(params, **options)
    for leg, module in enumerate([torch.optim, surestep, torch.optim]):
        train(unbroken, moving, start=3 * leg)
        saved = through_a_file(moving.state_dict())
        moving = getattr(module, name)(params)
        moving.load_state_dict(saved)
    assert_follows(moving, unbroken)


@pytest.mark.parametrize(("bits", "error"), [(32, 0), (16, 0.002), (8, 0.04), (4, 0.2)])
def test_torchs_checkpoint_loads_into_any_format_and_back(bits, error):
    params = [Parameter(torch.randn(67, 65))]
    theirs = torch.optim.AdamW(clones(params), lr=0.25, amsgrad=True)
    train(theirs)
    ours = surestep.AdamW(params, state_bits=bits, backend="portable")
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["lr"] == 0.25
    [row] = surestep.describe(ours).parameters
    assert (row.backend, row.state_bytes * 8 // (3 * 67 * 65)) == ("portable", bits)

    back = torch.optim.AdamW(clones(params))
    back.load_state_dict(through_a_file(ours.state_dict()))
    for key, expected in theirs.state_dict()["state"][0].items():
        assert (back.state_dict()["state"][0][key] - expected).norm() <= error * expected.norm()
    train(back)
    assert all_params(back)[0].isfinite().all()


@pytest.mark.parametrize("bits", [8, 4])
def test_compressed_state_is_saved_as_bf16_under_torchs_keys(bits):
    optimizer = surestep.AdamW([Parameter(torch.ones(67, 65))], state_bits=bits)
    train(optimizer)
    saved = {key: (v.dtype, v.shape) for key, v in optimizer.state_dict()["state"][0].items()}
    moment = BF16, (67, 65)
    assert saved == {"step": (FP32, ()), "exp_avg": moment, "exp_avg_sq": moment}


def test_state_larger_than_a_chunk_survives_a_round_trip(setup):
    optimizer = setup.build(setup.params(shapes=[(601, 1001)]))
    train(optimizer)
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_identical(snapshot(optimizer), before)


def test_loaded_state_is_the_optimizers_own(setup):
    source, copied = setup.build(setup.params()), setup.build(setup.params())
    train(source)
    before = snapshot(source)
    copied.load_state_dict(state_dict=source.state_dict())
    train(copied)
    assert_identical(snapshot(source), before)


def test_parameters_without_state_survive_and_train_later(setup):
    unbroken, resumed = setup.build(params := setup.params()), setup.build(setup.params())
    resumed.load_state_dict(unbroken.state_dict())
    params[0].grad = torch.ones_like(params[0])
    unbroken.step()
    all_params(resumed)[0].data.copy_(params[0])
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert len(resumed.state) == 1
    train(unbroken, resumed)
    assert_identical(snapshot(resumed), snapshot(unbroken))


def test_a_step_adopts_state_that_was_written_in_the_saved_form(setup):
    source = setup.build(params := setup.params())
    train(source)
    adopter = setup.build(clones(params))
    for param, entry in zip(all_params(adopter), source.state_dict()["state"].values()):
        adopter.state[param] = copy.deepcopy(entry)
    train(source, adopter, start=3)
    assert_identical(snapshot(adopter), snapshot(source))


def test_a_checkpoint_of_older_torch_loads():
    ours, theirs = (m.AdamW([Parameter(torch.ones(5))], lr=0.1) for m in (surestep, torch.optim))
    train(theirs)
    all_params(ours)[0].data.copy_(all_params(theirs)[0])
    saved = copy.deepcopy(theirs.state_dict())
    saved["state"][0]["step"] = 3
    kept = ("params", "lr", "betas", "eps", "weight_decay", "amsgrad")
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in kept}]
    ours.load_state_dict(saved)
    train(ours, theirs)
    assert_follows(ours, theirs)


def test_hooks_see_the_saved_form_on_the_way_out_and_the_live_one_after_a_load():
    optimizer, seen = surestep.Adam([param := Parameter(torch.ones(4096))], state_bits=8), []
    train(optimizer)

    def note(_, state_dict):
        seen.append(state_dict["state"][0]["exp_avg"].dtype)

    optimizer.register_state_dict_post_hook(note, prepend=True)
    optimizer.register_load_state_dict_pre_hook(note)
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(o.state[param]["exp_avg"].dtype)
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [BF16, BF16, FP32]


def last_key(saved):
    return list(saved["state"][1])[:3][-1]


DAMAGE = {
    "has shape": lambda s: s["state"][1].update({last_key(s): s["state"][1][last_key(s)][:-1]}),
    "are missing": lambda s: s["state"][1].pop(last_key(s)),
    "'step'.* are missing": lambda s: s["state"][1].pop("step"),
    "has dtype": lambda s: s["state"][1].update({last_key(s): s["state"][1][last_key(s)].long()}),
    "not a tensor": lambda s: s["state"][1].update({last_key(s): [1.0]}),
    "not a dict": lambda s: s["state"].update({1: 5}),
    "holds no data": lambda s: s["state"][1].update(slow_weight=torch.ones(33, device="meta")),
    "count of steps": lambda s: s["state"][1].update(step=torch.tensor(-1.0)),
    "none of its parameter groups": lambda s: s["state"].update({7: s["state"][1]}),
    "doesn't match": lambda s: s["param_groups"][0]["params"].pop(),
    "each parameter once": lambda s: s["param_groups"][0].update(params=[0, 0]),
    "another optimizer": lambda s: s["param_groups"][0].pop("weight_decay"),
    "Invalid learning rate": lambda s: s["param_groups"][0].update(lr=-1.0),
    "needs the keys": lambda s: s.pop("state"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_checkpoint_that_does_not_fit_is_refused(setup, message):
    if message.startswith("'step'") and not getattr(
        setup.optimizer._rule_type, "counts_steps", True
    ):
        pytest.skip("other implementations save no step")
    source, optimizer = setup.build(setup.params(), lr=0.5), setup.build(setup.params())
    train(source, optimizer)
    saved = copy.deepcopy(source.state_dict())
    DAMAGE[message](saved)
    with refused(optimizer, ValueError, f"nothing was changed.*{message}"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.05


@pytest.mark.parametrize("setup", ELEMENTWISE_SETUPS, ids=str)
def test_a_checkpoint_of_transposed_shapes_is_refused(setup):
    source = setup.build(setup.params(shapes=[(65, 67)]))
    optimizer = setup.build(setup.params(shapes=[(67, 65)]))
    train(source, optimizer)
    with refused(optimizer, ValueError, r"has shape \(65, 67\), where \(67, 65\)"):
        optimizer.load_state_dict(source.state_dict())


def test_a_run_moves_freely_between_the_backends(setup):
    optimizer = setup.build(setup.params(TARGETS[0]), TARGETS[0])
    for step, target in enumerate([*TARGETS[1:], TARGETS[0]]):
        train(optimizer, steps=1, start=step)
        before, saved = snapshot(optimizer), through_a_file(optimizer.state_dict())
        params = [Parameter(param.detach().to(target.device)) for param in all_params(optimizer)]
        optimizer = setup.build(params, target)
        optimizer.load_state_dict(saved)
        assert_identical(snapshot(optimizer), before)
