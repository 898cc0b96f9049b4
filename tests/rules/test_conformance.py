"""Every rule in the table, beside an implementation that shares no code with it."""

import copy

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.cli import checks
from tests.rules.invented import TwoSpeed
from tests.support import (
    BF16,
    FP16,
    FP32,
    INTERPRETER,
    KINDS,
    TARGETS,
    Setup,
    all_params,
    assert_follows,
    assert_identical,
    cases_for,
    clones,
    gradient,
    nan_with_every_bit_set,
    refused,
    through_a_file,
    train,
)

each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


@cases_for(KINDS, lambda k: {"target": TARGETS, "dtype": [FP32, torch.float64], **k.axes})
def test_every_option_follows_the_reference(kind, case):
    options = {"lr": 0.1, **case}
    target, dtype = options.pop("target"), options.pop("dtype")
    shapes = [(), (0,), (1,), (5, 13), (130,)]
    params = [Parameter(torch.randn(shape, dtype=dtype).to(target.device)) for shape in shapes]
    # Through a group, as the constructors refuse some combinations that a step can meet.
    theirs = kind.plain([{"params": clones(params), **options}])
    ours = kind.optimizer([{"params": params, **options}], backend=target.backend)
    train(ours, theirs, steps=2 if target == INTERPRETER else 5)
    assert_follows(ours, theirs)
    for param, twin in zip(params, all_params(theirs)):
        for key, expected in theirs.state[twin].items():
            if expected is not None:
                torch.testing.assert_close(ours.state[param][key], expected, check_device=False)


@each_kind
@pytest.mark.parametrize(("bits", "error"), [(16, 0.002), (8, 0.04), (4, 0.2)])
def test_narrow_state_follows_the_reference_to_its_precision(kind, fast_target, bits, error):
    # A few elements make up most of a second moment's norm. With fewer, it would be down to luck.
    params = [Parameter(torch.zeros(667, 165, device=fast_target.device))]
    theirs = kind.plain(clones(params), **kind.stateful)
    ours = kind.optimizer(params, state_bits=bits, backend=fast_target.backend, **kind.stateful)
    train(ours, theirs, steps=2)
    [(twin, expected)] = theirs.state.items()
    for key in expected.keys() - {"step"}:
        assert (ours.state[params[0]][key] - expected[key]).norm() <= 2 * error * expected[
            key
        ].norm()
    assert (params[0] - twin).norm() <= Setup("", kind.optimizer).step_error(
        2 * error
    ) * twin.norm()


@each_kind
def test_a_run_moves_to_the_reference_and_back(kind):
    params, options = [Parameter(torch.randn(9, 8))], {"lr": 0.1, "weight_decay": 0.5}
    unbroken = kind.plain(clones(params), **options, **kind.stateful)
    moving = kind.plain(params, **options, **kind.stateful)
    for leg, following in enumerate([kind.optimizer, kind.plain, kind.optimizer, kind.optimizer]):
        train(unbroken, moving, start=3 * leg)
        saved, moving = through_a_file(moving.state_dict()), following(params)
        moving.load_state_dict(saved)
    assert_follows(moving, unbroken)


OTHERS = [
    *(getattr(torch.optim, name) for name in ("NAdam", "Adamax", "RMSprop", "Adagrad", "ASGD")),
    surestep.MicroAdam,
]


@each_kind
def test_any_other_optimizers_checkpoint_is_refused(kind):
    def trained(build, **options):
        train(optimizer := build([Parameter(torch.ones(70))], **options))
        return optimizer

    ours = trained(kind.optimizer, **kind.stateful)
    unrelated = [k for k in KINDS if k.optimizer._rule_type is not kind.optimizer._rule_type]
    for other in [*map(trained, OTHERS), *(trained(k.plain, **k.stateful) for k in unrelated)]:
        with refused(ours, ValueError, "nothing was changed"):
            ours.load_state_dict(other.state_dict())


@cases_for(
    KINDS,
    lambda _: {
        "target": TARGETS,
        "state_bits": [32, 16, 8, 4],
        "dtypes": [(FP32, FP32), (BF16, BF16), (FP16, FP16), (BF16, FP32)],
    },
)
def test_a_non_finite_gradient_never_gives_a_finite_weight(kind, case):
    target, (dtype, grad_dtype) = case["target"], case["dtypes"]
    if dtype != grad_dtype and not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("this torch has no gradients of another dtype")
    param = Parameter(torch.ones(4096 + 64, dtype=dtype, device=target.device))
    options = {"state_bits": case["state_bits"], "backend": target.backend, **kind.stateful}
    param.grad_dtype = None
    param.grad = gradient(param, 0).to(grad_dtype)
    nans = [nan_with_every_bit_set(grad_dtype, sign) for sign in (0, 1)]
    places = [70, 200, 300, 4100]
    for place, value in zip(places, [torch.inf, -torch.inf, *nans]):
        param.grad[place] = value
    kind.optimizer([param], **options).step()
    assert param.isfinite().logical_not().nonzero().flatten().tolist() == places


@pytest.mark.parametrize("bits", [8, 4])
def test_padding_does_not_distort_the_scale_of_the_last_block(target, bits):
    param = Parameter(torch.zeros(4096 + 5, device=target.device))
    optimizer = TwoSpeed([param], offset=1.0, state_bits=bits, backend=target.backend)
    param.grad = torch.full_like(param, 1 + 2**-20)
    optimizer.step()
    for key, expected in (("fast", 0.5 * 2**-20), ("power", 0.01 * 2**-40)):
        assert optimizer.state[param][key][-5:].tolist() == pytest.approx([expected] * 5, rel=0.07)


def test_the_doctor_and_describe_know_a_new_rule():
    results = [checks.run(case, torch.device("cpu")) for case in checks.cases_of(TwoSpeed)[::3]]
    assert {(check.status, check.optimizer) for check in results} == {("ok", "TwoSpeed")}
    report = surestep.describe(TwoSpeed([Parameter(torch.ones(4096))], state_bits=8))
    assert (report.parameters[0].format, report.state_bytes) == ("8-bit", 4 + 3 * (4096 + 64))


@each_kind
def test_each_declared_hyperparameter_is_checked_and_may_be_a_tensor(kind, target):
    setup = Setup("", kind.optimizer, options=kind.stateful)
    tensors, numbers = {}, {}
    for index, declared in enumerate(kind.optimizer._rule_type.hyperparameters):
        for group, value in ((tensors, torch.tensor(0.5)), (numbers, (index + 1) / 16)):
            is_single = declared.index is None
            group[declared.key] = value if is_single else (*group.get(declared.key, ()), value)
    actual = setup.build(setup.params(target), target, **tensors)
    expected = setup.build(setup.params(target), target, **numbers)
    cells = [x for value in tensors.values() for x in (value if type(value) is tuple else [value])]
    for index, cell in enumerate(cells):
        cell.fill_(torch.inf)
        with refused(actual, ValueError, "Invalid"):
            train(actual, steps=1)
        cell.fill_((index + 1) / 16)
    train(actual, expected, steps=2)
    assert_identical(all_params(actual), all_params(expected))
    actual.load_state_dict(copy.deepcopy(expected.state_dict()))
    cells[0].fill_(0)
    train(actual, steps=1)
    assert_identical(all_params(actual), all_params(expected))
