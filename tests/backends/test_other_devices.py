"""The portable backend on devices such as Apple's GPUs, with CPU tensors standing in."""

from functools import cache

import pytest
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from surestep import backends
from surestep.planning import aliases
from surestep.rules.lion import Lion
from surestep.state import layout
from tests.support import BF16, FP16, FP32, PORTABLE, micro_variant, train, variant

MPS = torch.device("mps")
VARIANTS = [
    variant(FP32, 32),
    variant(BF16, 16, "stochastic"),
    variant(FP16, 8, "compensated"),
    variant(BF16, 4, "stochastic", rule=Lion()),
    micro_variant(BF16, "stochastic", 256),
]


@pytest.fixture
def faults(monkeypatch):
    """Return the functions, by name, that replace torch's for tensors that have gone to MPS."""
    replacements, move = {}, Tensor.to

    class Moved(Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            function = replacements.get(function.__name__, function)
            return super().__torch_function__(function, types, args, kwargs)

    def to(tensor, *args, **kwargs):
        return (
            tensor.clone().as_subclass(Moved) if args == (MPS,) else move(tensor, *args, **kwargs)
        )

    monkeypatch.setattr(Tensor, "to", to)
    monkeypatch.setattr(backends, "choose", cache(backends.choose.__wrapped__))
    return replacements


def missing(*_):
    raise NotImplementedError("'aten::__rshift__.Scalar' is not implemented for the MPS device")


@pytest.mark.parametrize("kind", VARIANTS, ids=lambda kind: kind.format.name)
def test_a_device_with_right_ops_and_no_fp64_passes(faults, kind):
    assert backends.choose("auto", kind, MPS, True).name == "portable"


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize(
    ("kind", "op", "fault", "message"),
    [
        (VARIANTS[0], "sqrt", torch.square, "'weight' differs"),
        (VARIANTS[3], "__rshift__", lambda x, n: x >> (n + 1), "differs"),
        (VARIANTS[1], "__rshift__", missing, "an op is missing.*rshift.*Upgrade torch"),
        (VARIANTS[4], "topk", lambda x, k: x.to(torch.int16).topk(k), "differs"),
    ],
)
def test_a_device_with_a_wrong_op_is_refused(faults, backend, kind, op, fault, message):
    faults[op] = fault
    with pytest.raises(RuntimeError, match=f"on mps do not give the CPU's results.*{message}"):
        backends.choose(backend, kind, MPS, True)


def test_steps_and_saves_avoid_the_ops_that_apples_gpus_got_wrong(setup):
    used = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if args and isinstance(args[0], Tensor):
                used.add((op.__name__, args[0].dtype))
            return op(*args, **(kwargs or {}))

    optimizer = setup.build(setup.params(), PORTABLE)
    with Recorder():
        train(optimizer, steps=1)
        optimizer.load_state_dict(optimizer.state_dict())
    assert used
    assert {dtype for name, dtype in used if "shift" in name} <= {torch.int32}
    assert {dtype for name, dtype in used if "topk" in name or "sort" in name} <= {torch.int32}


def test_where_pointers_are_handles_only_tensors_of_one_storage_are_aliases(monkeypatch):
    buffer = torch.zeros(600)
    tensors = [torch.zeros(400), buffer[:400], torch.zeros(400), buffer[200:500], buffer[500:]]
    monkeypatch.setattr(layout, "_ADDRESSED", ())
    monkeypatch.setattr(Tensor, "data_ptr", lambda tensor: 4096 + 4 * tensor.storage_offset())
    assert list(aliases._clusters(tensors)) == [[1, 3]]


def test_two_storages_over_the_same_memory_are_aliases_on_the_cpu():
    memory = torch.ones(600).numpy()
    params = [Parameter(torch.from_numpy(part)) for part in (memory[:400], memory[200:])]
    for param in params:
        param.grad = torch.ones_like(param)
    surestep.SGD(params, lr=0.25, backend="portable").step()
    assert memory[[0, 300, 599]].tolist() == [0.75, 0.5, 0.75]
