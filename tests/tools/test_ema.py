import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import surestep
from tests.support import BF16, FP16, FP32, assert_identical, clones, through_a_file


def theirs():
    return pytest.importorskip("diffusers.training_utils").EMAModel


def weights(dtype=FP32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = [
        torch.randn(shape, generator=generator).bfloat16() for shape in [(70, 65), (3,), (4,)]
    ]
    params = [nn.Parameter(value.to(device, dtype)) for value in (values[0].T, *values[1:])]
    params[2].requires_grad_(False)
    return params


def follow(params, *averages, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in params:
            param.data += (0.02 * torch.randn(param.shape, generator=generator)).to(param)
        for each in averages:
            each.step(iter(params))


def values(average):
    return [x.cpu() for x in average.state_dict()["shadow_params"]]


def test_its_arguments_methods_and_keys_are_those_of_diffusers():
    ours, package = (
        [(p.name, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (surestep.EMA, theirs())
    )
    assert ours[:8] == package[:8]
    methods = {name for name in vars(theirs()) if not name.startswith("_")}
    assert methods - {*vars(surestep.EMA)} == {"from_pretrained", "save_pretrained"}
    assert surestep.EMA([]).state_dict() == theirs()([]).state_dict()


@pytest.mark.parametrize(
    "options",
    [{}, {"decay": 0.5, "update_after_step": 3}, {"use_ema_warmup": True, "min_decay": 0.6}],
)
def test_it_follows_diffusers_and_checkpoints_move_both_ways(options, target):
    params = weights(device=target.device)
    ours, package = (
        surestep.EMA(params, backend=target.backend, **options),
        theirs()(params, **options),
    )
    follow(params, ours, package, steps=range(8))
    swapped = surestep.EMA(params, backend=target.backend), theirs()(params)
    for each, source in zip(swapped, (package, ours)):
        each.load_state_dict(through_a_file(source.state_dict()))
    follow(params, ours, package, *swapped, steps=range(8, 10))
    for each in (ours, *swapped):
        torch.testing.assert_close(values(each), values(package))
        assert each.cur_decay_value == package.cur_decay_value


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("decay", [0.999, 0.9999])
def test_16_bit_weights_are_averaged_within_1_percent_in_3_bytes(dtype, decay):
    params = weights(dtype)
    start, ours = params[0].detach().double(), surestep.EMA(params, decay, min_decay=decay)
    exact, ours.optimization_step = start.clone(), 1
    for step in range(2000):
        follow(params, ours, steps=[step])
        exact.lerp_(params[0].detach().double(), 1 - decay)
    assert (values(ours)[0] - exact).norm() < 0.01 * (exact - start).norm()
    shadow = ours.shadow_params[0]
    assert shadow.nbytes + ours._state[shadow]["weight_residual"].nbytes == 3 * 70 * 65
    assert_identical(ours.shadow_params[2], params[2].detach())


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_a_resume_a_copy_a_move_and_a_round_trip_through_fp32_are_exact(dtype, fast_target):
    params, how = weights(dtype, fast_target.device), {"backend": fast_target.backend}
    unbroken, resumed = surestep.EMA(params, "0.9", **how), surestep.EMA(params, **how)
    for step in range(5):
        params[0].requires_grad_(step != 2)
        follow(params, unbroken, steps=[step])
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    others = [
        resumed,
        pickle.loads(pickle.dumps(unbroken)),
        *(copy.deepcopy(unbroken) for _ in "ab"),
    ]
    others[2].to("cpu"), others[2].to(fast_target.device)
    others[3].to(dtype=FP32), others[3].to(dtype=dtype)
    follow(params, unbroken, *others, steps=range(5, 8))
    assert_identical(list(map(values, others)), [values(unbroken)] * 4)


def test_evaluating_with_the_average_leaves_the_weights_as_they_were():
    ema = surestep.EMA(params := weights(BF16))
    follow(params, ema, steps=range(9))
    before, wide = clones(params), clones(params, FP32)
    ema.store(params), ema.copy_to(params), ema.copy_to(wide)
    assert_identical([params, wide], [ema.shadow_params, values(ema)])
    ema.restore(params)
    assert_identical(params, before)
    with pytest.raises(RuntimeError, match="store"):
        ema.restore(params)


def test_bad_input_changes_nothing():
    ema = surestep.EMA(params := weights(BF16))
    follow(params, ema, steps=range(3))
    before = copy.deepcopy(ema.state_dict())
    for call, match in [
        (lambda: ema.step(params[1:]), "do not have the shapes"),
        (lambda: ema.load_state_dict(before | {"decay": 2, "power": 1}), "Invalid decay"),
        (lambda: ema.load_state_dict({"power": 1, "shadow_params": params[::-1]}), "the shapes"),
        (lambda: surestep.EMA([{"params": params}]), "takes tensors"),
    ]:
        with pytest.raises(ValueError, match=match):
            call()
    assert_identical(ema.state_dict(), before)
