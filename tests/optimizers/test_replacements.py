"""Prodigy, Adafactor and AdamWScheduleFree beside the packages that they replace."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep import Adafactor, AdamWScheduleFree, Prodigy
from tests.rules.problem import SHAPES, Run
from tests.support import (
    BF16,
    FP16,
    FP32,
    INTERPRETER,
    assert_identical,
    laid_out,
    refused,
    snapshot,
    through_a_file,
)

PACKAGES = {
    Prodigy: "prodigyopt",
    Adafactor: "transformers.optimization",
    AdamWScheduleFree: "schedulefree",
}
MANUAL = {"lr": 1e-2, "relative_step": False}
OPTIONS = [
    (Prodigy, {}),
    (Prodigy, {"slice_p": 11, "weight_decay": 0.1}),
    (Prodigy, {"betas": (0.0, 0.99), "use_bias_correction": True, "d0": 1e-5, "eps": 0.1}),
    (Prodigy, {"lr": 0.5, "safeguard_warmup": True, "decouple": False, "weight_decay": 0.1}),
    (Prodigy, {"beta3": 0.9, "d_coef": 2.0, "growth_rate": 1.2, "slice_p": 100}),
    (Adafactor, {}),
    (Adafactor, {**MANUAL, "beta1": 0.9, "weight_decay": 0.5, "clip_threshold": 0.5}),
    (Adafactor, {**MANUAL, "scale_parameter": False, "decay_rate": -0.5, "eps": (0.1, 1e-3)}),
    (Adafactor, {"warmup_init": True, "eps": (1e-30, 100.0)}),
    (AdamWScheduleFree, {}),
    (AdamWScheduleFree, {"weight_decay": 0.5, "warmup_steps": 9, "r": 0.5, "weight_lr_power": 1.0}),
    (AdamWScheduleFree, {"betas": (0.5, 0.9), "eps": 0.1, "foreach": False}),
]
STATEFUL = [OPTIONS[index] for index in (0, 1, 6, 10)]


def cases(options):
    names = [f"{kind.__name__}{OPTIONS.index((kind, each))}" for kind, each in options]
    return pytest.mark.parametrize(("kind", "options"), options, ids=names)


def theirs(kind):
    return getattr(pytest.importorskip(PACKAGES[kind]), kind.__name__)


@pytest.mark.parametrize("kind", PACKAGES)
def test_arguments_and_group_keys_are_the_packages(kind):
    ours, package = (
        [(p.name, p.default) for p in inspect.signature(k).parameters.values()]
        for k in (kind, theirs(kind))
    )
    assert ours[: len(package)] == package
    runs = [Run(each).train(2).optimizer for each in (kind, theirs(kind))]
    assert runs[0].param_groups[0].keys() == runs[1].param_groups[0].keys()
    for key, value in runs[1].param_groups[0].items():
        expected = pytest.approx(value, rel=1e-3) if isinstance(value, float) else value
        assert key == "params" or runs[0].param_groups[0][key] == expected, key


@cases(OPTIONS)
def test_it_follows_its_package(kind, options, target):
    steps = 3 if target == INTERPRETER else 30
    ours = Run(kind, device=target.device, backend=target.backend, **options).train(steps)
    assert ours.error(Run(theirs(kind), **options).train(steps)) < 1e-4


@cases(OPTIONS)
def test_a_run_moves_to_the_package_and_back(kind, options):
    unbroken, moving = (Run(theirs(kind), **options).train(10) for _ in range(2))
    for following in (kind, theirs(kind), kind):
        saved = through_a_file(moving.optimizer.state_dict())
        moving = Run(following, **options).take_over(moving, saved).train(6)
        assert moving.error(unbroken.train(6)) < 1e-4


def test_prodigyopts_checkpoint_of_a_weight_that_started_at_zero_loads():
    for every in (1, 11):
        package = Run(theirs(Prodigy), size=0, slice_p=every).train(9)
        ours = Run(Prodigy, size=0).take_over(
            package, through_a_file(package.optimizer.state_dict())
        )
        assert ours.train(9).error(package.train(9)) < 1e-4


@pytest.mark.parametrize("kind", PACKAGES)
def test_another_optimizers_checkpoint_is_refused(kind):
    run = Run(kind).train(1)
    for other in {*PACKAGES, torch.optim.AdamW} - {kind}:
        with refused(run.optimizer, ValueError, "another optimizer's|'eps' is a"):
            run.optimizer.load_state_dict(Run(other).train(1).optimizer.state_dict())


@cases(STATEFUL)
@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (FP32, {}),
        (BF16, {"state_bits": 8, "compact_checkpoints": True}),
        (FP16, {"state_bits": 4, "weight_rounding": "compensated"}),
    ],
    ids=["32", "8-compact", "4-compensated"],
)
def test_a_resumed_run_and_a_pickled_one_go_on_bit_for_bit(kind, options, dtype, form, fast_target):
    how = {"dtype": dtype, "device": fast_target.device, "backend": fast_target.backend} | form
    unbroken = Run(kind, **how, **options).train(3)
    saved, copied = (
        through_a_file(unbroken.optimizer.state_dict()),
        pickle.loads(pickle.dumps(unbroken)),
    )
    resumed = Run(kind, **how).take_over(unbroken, saved)
    runs = [snapshot(each.train(3).optimizer) for each in (unbroken, resumed, copied)]
    assert_identical(runs[1:], runs[:1] * 2)


@cases(STATEFUL)
@pytest.mark.parametrize("layout", ["transposed", "every_second", "misaligned"])
def test_strides_do_not_change_the_result(kind, options, layout, fast_target):
    how = {"device": fast_target.device, "backend": fast_target.backend, **options}

    def strided(params, **given):
        for param in params:
            param.data = laid_out(param.data, layout)
        return kind(params, **given)

    assert Run(strided, **how).train(8).error(Run(kind, **how).train(8)) < 1e-6


@cases(STATEFUL)
def test_bits_depend_neither_on_threads_nor_on_the_order_of_parameters(kind, options, set_threads):
    runs = []
    for threads, order in ((1, 1), (3, -1)):
        set_threads(threads)
        make = lambda params, order=order: kind(params[::order], **options)  # noqa: E731
        runs.append(Run(make, shapes=[(700, 301), (9, 40, 301), (5000,)]).train(4).weights())
    assert_identical(*runs)


@cases(STATEFUL)
def test_clipping_is_torchs_and_an_overflow_changes_nothing(kind, options, fast_target):
    how = {"device": fast_target.device, "backend": fast_target.backend, **options}
    ours, by_hand = Run(kind, max_grad_norm=1.0, **how).train(8), Run(kind, **how)
    for _ in range(8):
        by_hand.backward()
        torch.nn.utils.clip_grad_norm_(by_hand.params, 1.0)
        by_hand.optimizer.step()
    assert ours.error(by_hand) < 1e-4
    before = copy.deepcopy(ours.optimizer.state_dict()), ours.weights()
    ours.params[1].grad[0, 0, 0] = torch.inf
    ours.optimizer.step()
    assert_identical(
        (ours.optimizer.state_dict()["state"], ours.weights()), (before[0]["state"], before[1])
    )
    assert ours.optimizer.state_dict()["param_groups"] == before[0]["param_groups"]


@cases(STATEFUL)
def test_missing_gradients_and_groups_follow_the_package(kind, options):
    def grouped(make):
        return lambda params: make(
            [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.3}], **options
        )

    runs = Run(grouped(kind)), Run(grouped(theirs(kind)))
    for run in runs:
        for step in range(20):
            run.backward()
            for param in run.params[step % 3 :: 3] if step < 15 else ():
                param.grad = None
            run.optimizer.step()
    assert runs[0].error(runs[1]) < 1e-4


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Adafactor, {"lr": 1e-5, "relative_step": False, "scale_parameter": False}),
        (AdamWScheduleFree, {"lr": 1e-5}),
        (Prodigy, {"d0": 1e-5, "growth_rate": 1.0}),
    ],
)
def test_bf16_weights_make_fp32s_progress_at_a_small_lr(kind, options, bits):
    how = {"shapes": [(128, 128), (4096,)], "size": 0.5, **options}
    exact, narrow = Run(kind, **how), Run(kind, BF16, state_bits=bits, **how)
    assert 0.9 < narrow.train(300).progress() / exact.train(300).progress() < 1.1
    for run in (exact, narrow):
        getattr(run.optimizer, "eval", bool)()
    assert narrow.progress() > 0.9 * exact.progress()


@pytest.mark.parametrize(
    "form", [{}, {"state_bits": 8, "slice_p": 11}, {"weight_rounding": "compensated"}]
)
def test_prodigys_estimate_grows_with_bf16_weights_when_it_does_with_fp32(form):
    def steps_to_grow(run):
        return next(n for n in range(200) if run.train(1).optimizer.param_groups[0]["d"] > 1e-3)

    how = {"shapes": [(512, 512)], "size": 0.5}
    assert (
        abs(steps_to_grow(Run(Prodigy, BF16, **how, **form)) - steps_to_grow(Run(Prodigy, **how)))
        <= 2
    )


def test_prodigys_small_form_takes_under_3_bytes_a_parameter():
    run = Run(Prodigy, BF16, shapes=[(256, 256)], state_bits=8, slice_p=11)
    report = surestep.describe(run.train(1).optimizer)
    tensors = [getattr(x, "packed", x) for x in run.optimizer.state[run.params[0]].values()]
    assert sum(x.nbytes for x in tensors) == report.state_bytes < 3 * report.numel


def test_prodigy_counts_no_step_until_a_gradient_and_an_lr_are_not_zero():
    run = Run(Prodigy, weight_decay=0.5)
    [group] = run.optimizer.param_groups
    for lr, scale in ((1.0, 0), (0.0, 1)):
        run.backward()
        group["lr"] = lr
        for param in run.params:
            param.grad *= scale
        run.optimizer.step()
    assert_identical(run.weights(), run.start)
    assert (group["k"], group["d"]) == (0, 1e-6)


def test_a_group_that_joins_prodigy_later_shares_its_estimate():
    run = Run(lambda params: Prodigy(params[:1])).train(15)
    run.optimizer.add_param_group({"params": run.params[1:]})
    first, second = run.train(1).optimizer.param_groups
    assert (second["d"], second["k"]) == (first["d"], 16)
    assert first["d"] > 1e-4


def test_transformers_adafactor_schedule_reads_the_step_size():
    schedule = pytest.importorskip("transformers.optimization").AdafactorSchedule
    runs = Run(Adafactor), Run(theirs(Adafactor))
    schedules = [schedule(run.optimizer) for run in runs]
    for run, each in zip(runs * 2, schedules * 2):
        run.train(1), each.step()
    assert schedules[0].get_last_lr() == pytest.approx(
        [float(x) for x in schedules[1].get_last_lr()]
    )


@pytest.mark.parametrize(
    ("kind", "options", "match"),
    [
        (Adafactor, {"lr": 0.1}, "relative_step=False"),
        (Adafactor, {"relative_step": "false"}, "needs an lr"),
        (Adafactor, {**MANUAL, "warmup_init": True}, "needs relative_step"),
        (Prodigy, {"d0": 0}, "Invalid d0"),
        (Prodigy, {"slice_p": 0}, "Invalid slice_p"),
        (Prodigy, {"betas": (1.0, 0.9)}, "Invalid beta"),
        (AdamWScheduleFree, {"betas": (0, 0.9)}, "Invalid betas"),
    ],
)
def test_bad_arguments_are_refused(kind, options, match):
    with pytest.raises(ValueError, match=match):
        Run(kind, **options)


def test_values_from_a_config_give_the_clean_result():
    text = {
        "slice_p": "11",
        "beta3": "None",
        "decouple": "False",
        "weight_decay": "0.1",
        "d0": "1e-5",
    }
    clean = {"slice_p": 11, "decouple": False, "weight_decay": 0.1, "d0": 1e-5}
    assert_identical(*(Run(Prodigy, **each).train(5).weights() for each in (text, clean)))


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
def test_eval_gives_the_average_and_train_restores_every_weight(dtype, fast_target):
    run = Run(AdamWScheduleFree, dtype, fast_target.device, backend=fast_target.backend).train(20)
    before = snapshot(run.optimizer)
    run.optimizer.eval()
    run.optimizer.eval()
    (package := Run(theirs(AdamWScheduleFree)).train(20)).optimizer.eval()
    assert run.error(package) < (1e-4 if dtype == FP32 else 0.1)
    with refused(run.optimizer, RuntimeError, "in eval mode"):
        run.train(1)
    saved = through_a_file(run.optimizer.state_dict())
    resumed = Run(AdamWScheduleFree, dtype, fast_target.device).take_over(run, saved)
    for each in (run, resumed):
        each.optimizer.train()
        assert_identical(snapshot(each.optimizer), before)


def test_checkpoints_of_eval_mode_move_both_ways_and_an_edit_in_that_mode_stands():
    ours, package = (Run(kind).train(9) for kind in (AdamWScheduleFree, theirs(AdamWScheduleFree)))
    for run in (ours, package):
        run.optimizer.eval()
        run.params[0].data[0] = 5
    swapped = [
        Run(type(other.optimizer)).take_over(run, through_a_file(run.optimizer.state_dict()))
        for run, other in ((ours, package), (package, ours))
    ]
    for run in (package, ours, *swapped):
        run.optimizer.train()
        assert run.train(3).error(package) < 1e-4


@cases(STATEFUL[2:])
def test_stepping_in_backward_equals_ordinary_steps(kind, options):
    plain, hooked = Run(kind, **options), Run(kind, **options)
    surestep.step_in_backward(hooked.optimizer)
    for _ in range(4):
        plain.train(1)
        sum((p * q.grad).sum() for p, q in zip(hooked.params, plain.params)).backward()
        hooked.optimizer.step()
        hooked.optimizer.zero_grad()
    assert_identical(snapshot(hooked.optimizer), snapshot(plain.optimizer))


def test_what_cannot_work_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="Prodigy, which needs a sum over all gradients"):
        surestep.step_in_backward(Run(Prodigy, shapes=SHAPES[:1]).optimizer)
    with pytest.raises(ValueError, match="Adafactor cannot be used with complex"):
        Adafactor([Parameter(torch.ones(2, 2, dtype=torch.complex64))])
