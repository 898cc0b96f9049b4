"""The portable backend on devices such as Apple's GPUs, with CPU tensors standing in."""

import sys
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from surestep import backends
from surestep.backends import devices
from surestep.backends.contract import Hyper
from surestep.rules.lion import Lion
from surestep.state import layout
from surestep.step import aliases
from tests.support import (
    BF16,
    FP16,
    FP32,
    PORTABLE,
    all_params,
    micro_variant,
    run_python,
    train,
    variant,
)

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


@pytest.mark.parametrize("has_fp64", [False, True])
def test_an_intel_gpu_gets_fp64_only_if_it_has_it(monkeypatch, has_fp64):
    properties = SimpleNamespace(has_fp64=has_fp64)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: properties)
    widest = devices.widest_float.__wrapped__(torch.device("xpu"))
    assert widest == (torch.float64 if has_fp64 else FP32)


def test_without_fp64_a_clipped_step_makes_no_such_tensor(setup, monkeypatch):
    class NoDoubles(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, op
            return result

    on_device = Hyper.on_device
    for module in [m for name, m in sys.modules.items() if name.startswith("surestep")]:
        if hasattr(module, "widest_float"):
            monkeypatch.setattr(module, "widest_float", lambda _: FP32)
    monkeypatch.setattr(Hyper, "on_device", lambda h, _, rows: on_device(h, Elsewhere(), rows))
    monkeypatch.setattr(torch, "empty", partial(on_the_cpu, torch.empty))
    narrow = setup.build(setup.params(), PORTABLE, max_grad_norm=1.0)
    with NoDoubles():
        train(narrow, steps=1)
    monkeypatch.undo()
    train(wide := setup.build(setup.params(), PORTABLE, max_grad_norm=1.0), steps=1)
    torch.testing.assert_close(all_params(narrow), all_params(wide))


class Elsewhere:
    type = "xpu"


def on_the_cpu(make, *args, device=None, **options):
    return make(*args, **options)


@pytest.mark.parametrize(
    ("platform", "hip", "advice"),
    [
        ("linux", None, "`pip install triton`"),
        ("linux", "7.0", "ROCm index"),
        ("win32", None, "`pip install triton-windows`"),
        ("darwin", None, "no Triton for macOS"),
    ],
)
def test_the_advice_on_triton_suits_the_platform(monkeypatch, platform, hip, advice):
    monkeypatch.setitem(sys.modules, "surestep.backends.triton.kernel", None)
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(RuntimeError, match=advice):
        backends.choose.__wrapped__("triton", VARIANTS[0], torch.device("cuda"), True)


WITHOUT_EXECUTABLE_MEMORY = """
import ctypes, warnings, torch, surestep
from surestep.cli import toolchain
SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    print("unsupported")
    raise SystemExit
weight = torch.nn.Parameter(torch.ones(64, 64))
weight.grad = torch.ones(64, 64)
with warnings.catch_warnings(record=True) as caught:
    surestep.Adam([weight], lr=0.25, state_bits=8).step()
print(weight.mean().item(), caught[-1].message, toolchain.llvm().problem, sep="\\n")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses prctl")
def test_where_memory_may_not_be_made_executable_a_step_falls_back():
    lines = run_python("-c", WITHOUT_EXECUTABLE_MEMORY).splitlines()
    if lines == ["unsupported"]:
        pytest.skip("needs Linux 6.3")
    assert float(lines[0]) == pytest.approx(0.75)
    assert ["MemoryDenyWriteExecute=no" in line for line in lines[1:]] == [True, True]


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
