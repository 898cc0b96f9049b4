"""Adam and AdamW behave as torch's plain loop does."""

import copy
import inspect
import itertools
import pickle

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.support import (
    TARGETS,
    all_params,
    assert_follows,
    assert_identical,
    clones,
    combinations,
    needs_torch,
    set_gradients,
    snapshot,
    train,
)

NAMES = ["Adam", "AdamW"]


def pair(name, params, backend="auto", **options):
    reference = getattr(torch.optim, name)(clones(params), **{**options, "foreach": False})
    return getattr(surestep, name)(params, backend=backend, **options), reference


@needs_torch("2.7")
@pytest.mark.parametrize("name", [*NAMES, "SGD"])
def test_arguments_are_torchs(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert arguments(surestep)[: len(arguments(torch.optim))] == arguments(torch.optim)


@pytest.mark.parametrize("name", NAMES)
def test_defaults_and_keys_are_torchs(name):
    params = [Parameter(torch.ones(3))]
    ours = getattr(surestep, name)([{"params": params, "seed": 1}], amsgrad=True, state_bits=32)
    theirs = getattr(torch.optim, name)(clones(params), amsgrad=True)
    train(ours, theirs)
    assert isinstance(ours, torch.optim.Optimizer)
    assert ours.defaults == theirs.defaults
    assert ours.param_groups[0].keys() == theirs.param_groups[0].keys()
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@combinations(
    target=TARGETS,
    name=NAMES,
    dtype=[torch.complex64, torch.complex128],
    amsgrad=[False, True],
    maximize=[False, True],
    weight_decay=[0.0, 0.5],
    betas=[(0.9, 0.999), (0.0, 0.0), (0.3, 0.5)],
    eps=[1e-8, 0.1],
)
def test_every_option_follows_torch_with_complex_weights(case):
    options = dict(case)
    target, name, dtype = (options.pop(key) for key in ("target", "name", "dtype"))
    shapes = [(), (0,), (1,), (5, 13), (130,)]
    params = [Parameter(torch.randn(shape, dtype=dtype).to(target.device)) for shape in shapes]
    ours, theirs = pair(name, params, target.backend, lr=0.1, **options)
    train(ours, theirs, steps=5)
    assert_follows(ours, theirs)
    assert [ours.state[p]["step"].item() for p in params] == [5] * len(params)


@pytest.mark.parametrize("name", [*NAMES, "SGD"])
def test_the_inputs_of_torchs_optim_db(name, target):
    database = pytest.importorskip("torch.testing._internal.common_optimizers").optim_db
    [info] = [info for info in database if info.optim_cls is getattr(torch.optim, name)]
    inputs = info.optim_inputs_func(device=target.device)
    assert len(inputs) > 3
    for each in inputs:
        params = [Parameter(torch.randn(4, 5, device=target.device))]
        plain = {**copy.deepcopy(each.kwargs), "foreach": False}
        plain.pop("capturable", None)
        theirs = info.optim_cls(clones(params), **plain)
        ours = getattr(surestep, name)(params, backend=target.backend, **each.kwargs)
        train(ours, theirs)
        assert_follows(ours, theirs)


def test_decoupled_weight_decay_makes_adam_adamw(target):
    params = [Parameter(torch.randn(70, device=target.device))]
    theirs = torch.optim.AdamW(clones(params), lr=0.1, weight_decay=0.5, foreach=False)
    ours = surestep.Adam(
        params, lr=0.1, weight_decay=0.5, decoupled_weight_decay=True, backend=target.backend
    )
    train(ours, theirs)
    assert_follows(ours, theirs)


def test_torchs_implementation_flags_change_nothing():
    results = []
    for foreach, fused, capturable in itertools.product([None, False, True], repeat=3):
        flags = {"foreach": foreach, "fused": fused, "capturable": capturable}
        optimizer = surestep.Adam([Parameter(torch.ones(70))], lr=torch.tensor(0.1), **flags)
        train(optimizer)
        optimizer.param_groups[0].update({key: not value for key, value in flags.items()})
        train(optimizer)
        results.append(snapshot(optimizer))
    assert_identical(results, results[:1] * len(results))


def test_each_parameter_counts_its_own_steps(target):
    params = [Parameter(torch.randn(70, device=target.device)) for _ in range(4)]
    ours, theirs = pair("AdamW", params, target.backend, lr=0.1)
    for step in range(6):
        for optimizer in (ours, theirs):
            set_gradients(optimizer, step)
            for index, param in enumerate(all_params(optimizer)):
                if index == 3 or step % (index + 1):
                    param.grad = None
            optimizer.step()
    assert_follows(ours, theirs)
    assert [ours.state[p]["step"].item() for p in params[:3]] == [6, 3, 2]
    assert params[3] not in ours.state


def test_an_infinite_weight_stays_infinite(target):
    params = [Parameter(torch.tensor([1.0, -torch.inf], device=target.device))]
    ours, theirs = pair("Adam", params, target.backend)
    train(ours, theirs)
    assert_follows(ours, theirs)


def test_amsgrad_can_be_switched_off_and_on():
    ours, theirs = pair(
        "Adam", [Parameter(torch.randn(70))], lr=0.1, betas=(0.5, 0.5), amsgrad=True
    )
    for start, amsgrad in enumerate([True, False, True]):
        ours.param_groups[0]["amsgrad"] = theirs.param_groups[0]["amsgrad"] = amsgrad
        train(ours, theirs, start=3 * start)
    assert_follows(ours, theirs)


def test_the_closure_runs_once_with_gradients_and_hooks_surround_it(setup):
    [param] = setup.params(shapes=[(5,)])
    optimizer, calls, before = setup.build([param]), [], param.clone()
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        param.sum().backward()
        return 7.0

    with torch.no_grad():
        assert optimizer.step(closure) == 7.0
    assert calls == ["pre", "closure", "post"]
    assert not torch.equal(param, before)
    assert optimizer.step() is None


@needs_torch("2.6")
def test_named_parameters_keep_their_names(setup):
    optimizer = setup.build(torch.nn.Linear(2, 2).named_parameters())
    train(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_keeps_every_option_and_is_independent(setup, duplicate):
    first, second = setup.params()
    groups = [{"params": [first], "seed": 5}, {"params": [second], "backend": "portable"}]
    original = setup.build(groups, lr=torch.tensor(0.05))
    train(original)
    twin = duplicate(original)
    train(original, twin, start=3)
    assert_identical(snapshot(twin), snapshot(original))
    assert str(surestep.describe(twin)) == str(surestep.describe(original))


def test_options_follow_their_group_when_groups_are_edited():
    params = [Parameter(torch.ones(4096)) for _ in range(3)]
    optimizer = surestep.AdamW(
        [{"params": [p], "state_bits": b} for p, b in zip(params, (8, 4, 16))]
    )

    def formats():
        train(optimizer, steps=1)
        return [row.format for row in surestep.describe(optimizer).parameters]

    assert formats() == ["8-bit", "4-bit", "bf16"]
    del optimizer.param_groups[0]
    assert formats() == ["4-bit", "bf16"]
    optimizer.param_groups = [dict(group) for group in reversed(optimizer.param_groups)]
    assert formats() == ["bf16", "4-bit"]
    optimizer.param_groups[0]["state_bits"] = 32
    assert formats() == ["fp32", "4-bit"]
    assert "state_bits" not in optimizer.param_groups[0]
    assert optimizer.state[params[2]]["exp_avg"].dtype == torch.float32
    assert optimizer.state[params[2]]["step"] == 4


def test_the_callers_groups_can_be_used_again():
    groups = [{"params": [Parameter(torch.ones(4096))], "state_bits": 8}]
    reports = [surestep.describe(surestep.AdamW(groups)) for _ in range(2)]
    assert [report.parameters[0].format for report in reports] == ["8-bit", "8-bit"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torchs_global_modes_change_no_step_and_no_load(setup, fast_target, dtype):
    expected, actual = (setup.build(setup.params(fast_target), fast_target) for _ in range(2))
    train(expected, steps=2)
    set_gradients(actual, 0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu", dtype):
            actual.step()
            actual.load_state_dict(actual.state_dict())
    finally:
        torch.set_default_dtype(torch.float32)
    train(actual, steps=1, start=1)
    assert_identical(snapshot(actual), snapshot(expected))
