"""Sums over rows, columns, tensors and the optimizer, beside plain torch."""

import pytest
import torch

import surestep
from tests.rules.every_sum import EverySum, PlainEverySum
from tests.rules.problem import Run
from tests.support import BF16, FP32, INTERPRETER, TARGETS, combinations, laid_out, use_small_chunks

SHAPES = {
    "small": [
        (67, 65),
        (67, 65),
        (3, 5, 7),
        (33,),
        (4, 2, 3, 3),
        (),
        (1, 70),
        (70, 1),
        (0, 3),
        (3, 0),
    ],
    "long": [(2, 9001), (1100, 5), (2, 600, 70), (70_001,)],
}


def runs(target, shapes, make=EverySum, **options):
    ours = Run(make, device=target.device, shapes=shapes, backend=target.backend, **options)
    return ours.train(2 if target == INTERPRETER else 4), Run(PlainEverySum, shapes=shapes).train(
        ours.count
    )


@pytest.mark.parametrize("shapes", SHAPES)
def test_every_sum_is_right_on_every_shape(target, shapes):
    ours, plain = runs(target, SHAPES[shapes])
    torch.testing.assert_close(ours.weights(), plain.weights(), rtol=1e-5, atol=1e-6)
    assert float(ours.optimizer.param_groups[0]["energy"]) == pytest.approx(
        plain.optimizer.param_groups[0]["energy"]
    )


@pytest.mark.parametrize("layout", ["dense", "transposed", "inset"])
def test_chunks_may_end_anywhere_in_a_row(fast_target, layout, monkeypatch):
    def strided(params, **options):
        for param in params:
            param.data = laid_out(param.data, layout)
        return EverySum(params, **options)

    use_small_chunks(monkeypatch)
    ours, plain = runs(fast_target, [(67, 65), (5, 31, 37), (5, 31, 37), (2, 3001)], strided)
    torch.testing.assert_close(ours.weights(), plain.weights(), rtol=1e-5, atol=1e-6)


@combinations(target=TARGETS, bits=[16, 8, 4], dtype=[FP32, BF16])
def test_sums_read_narrow_slots_and_compensated_weights(case):
    options = {"dtype": case["dtype"], "state_bits": case["bits"], "weight_rounding": "compensated"}
    ours, _ = runs(case["target"], [(67, 65)], **options)
    [param], [entry] = ours.params, ours.optimizer.state.values()
    before = {key: value.clone().double() for key, value in entry.items()}
    weight = surestep.fp32_state_dict(torch.nn.ParameterList([param]), ours.optimizer)["0"]
    ours.train(1)
    rows = before["rows"] / 2 + (param.grad.double() * weight + before["momentum"]).mean(-1)
    torch.testing.assert_close(entry["rows"].double(), rows, rtol=1e-5, atol=1e-6)


def test_fp64_weights_are_summed_in_fp64(target):
    ours = Run(EverySum, torch.float64, target.device, backend=target.backend).train(2)
    assert ours.error(Run(PlainEverySum, torch.float64).train(2)) < 1e-13


def test_the_padding_of_codes_that_are_never_zero_is_left_out(target):
    @surestep.rules.optimizer(
        surestep.rules.Slot("v", signed=False), surestep.rules.Slot("sum", shape="tensor")
    )
    def Keeper(w, g, s, t, lr=0.0):
        s.sum, s.v = surestep.rules.tensor_sum(s.v), 1e6 * (abs(g) > -1)
        return w

    run = Run(Keeper, device=target.device, shapes=[(4097,)], state_bits=4, backend=target.backend)
    [entry] = run.train(2).optimizer.state.values()
    assert entry["sum"].item() == pytest.approx(entry["v"].double().sum().item(), rel=2e-4)
