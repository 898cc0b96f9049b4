"""Weights that are tensor subclasses: the kernel, the portable backend, or a refusal by name."""

import pytest
import torch
from torch import nn
from torch.nn import Parameter
from torch.utils._pytree import tree_map_only

import surestep
from tests.support import all_params, assert_identical, clones, set_gradients, snapshot


class Wrapper(torch.Tensor):
    """Holds one plain tensor, and stands for `factor` times it."""

    @staticmethod
    def __new__(cls, inner, factor=1):
        return torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype
        )

    def __init__(self, inner, factor=1):
        self.inner, self.factor = inner, factor

    def __tensor_flatten__(self):
        return ["inner"], self.factor

    @staticmethod
    def __tensor_unflatten__(tensors, factor, *_):
        return Wrapper(tensors["inner"], factor)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        first, aten = args[0], torch.ops.aten
        if op is aten._foreach_copy_.default:
            return [target.copy_(source) for target, source in zip(*args[:2])] and None
        if isinstance(first, Wrapper) and (op.is_view or op is aten.clone.default):
            return Wrapper(op(first.inner, *args[1:], **kwargs or {}), first.factor)
        args, kwargs = tree_map_only(Wrapper, lambda x: x.inner * x.factor, (args, kwargs or {}))
        result = op(*args, **kwargs)
        if isinstance(first, Wrapper) and op._schema.is_mutable:
            first.inner.copy_(result / first.factor)
        return result


def step(optimizer, plain, index):
    set_gradients(plain, index)
    for param, source in zip(all_params(optimizer), all_params(plain)):
        param.grad = source.grad
    optimizer.step()
    plain.step()


def test_a_wrapper_around_one_plain_tensor_gets_the_kernel(setup):
    plain = setup.build(params := setup.params(), max_grad_norm=1.0)
    wrapped = setup.build(
        [Parameter(Wrapper(p.detach().clone())) for p in params], max_grad_norm=1.0
    )
    version = all_params(wrapped)[0]._version
    for index in range(2):
        step(wrapped, plain, index)
    assert_identical([param.inner for param in all_params(wrapped)], [p.detach() for p in params])
    assert {row.backend for row in surestep.describe(wrapped).parameters} == {"llvm"}
    assert all_params(wrapped)[0]._version > version


def test_a_wrapper_that_changes_its_tensors_meaning_goes_through_its_own_ops():
    plain = surestep.AdamW(params := [Parameter(torch.randn(70))], backend="portable")
    wrapped = surestep.AdamW([weight := Parameter(Wrapper(params[0].detach() / 2, factor=2))])
    with pytest.warns(surestep.FallbackWarning, match="subclass hides the memory"):
        step(wrapped, plain, 0)
    assert_identical(weight.inner * 2, params[0].detach())


def test_torchaos_float8_all_gather_weights_get_the_kernel():
    float8 = pytest.importorskip("torchao.float8", exc_type=Exception)
    model = nn.Sequential(nn.Linear(64, 64, bias=False))
    plain = surestep.AdamW(params := clones(model.parameters()), state_bits=8)
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    float8.convert_to_float8_training(model, config=config)
    wrapped = surestep.AdamW(model.parameters(), state_bits=8, backend="llvm")
    step(wrapped, plain, 0)
    model[0].weight._precomputed_scale = torch.tensor(2.0)
    step(wrapped, plain, 1)
    assert_identical(model[0].weight._tensor, params[0].detach())


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_torchaos_int8_training_weights_are_refused_by_name_before_any_change(backend):
    training = pytest.importorskip("torchao.prototype.quantized_training", exc_type=Exception)
    int8 = training.Int8QuantizedTrainingLinearWeight.from_float(torch.randn(64, 64))
    params = [Parameter(torch.ones(5)), Parameter(int8)]
    optimizer = surestep.AdamW(params, backend=backend)
    for param in params:
        param.grad = torch.ones(param.shape)
    before = int8.dequantize()
    with pytest.raises(RuntimeError, match="parameter 1 of group 0 is a Int8QuantizedTraining"):
        optimizer.step()
    assert_identical([params[0].detach(), params[1].dequantize()], [torch.ones(5), before])
    assert snapshot(optimizer)[0].keys() == {"weight"}
