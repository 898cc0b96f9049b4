"""What a portable step costs on a GPU. Sizes and scratch are scaled down alike, on any device."""

import weakref

import pytest
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import surestep
from surestep.backends import devices
from surestep.step import staging
from tests.support import (
    BF16,
    FP16,
    FP32,
    PORTABLE,
    SETUPS,
    TARGETS,
    Setup,
    assert_identical,
    set_gradients,
    snapshot,
    train,
)

SCALE = 256
WIDTH = 2048 // 16
LAYER = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH), *[(64,)] * 8]
BILLION = [(50304 // 16, WIDTH), *LAYER * 18]
"""A GPT of 1.0e9 parameters in 217 tensors."""
on_portable = pytest.mark.parametrize(
    "target", [t for t in TARGETS if t.backend == "portable"], ids=str
)


class Meter(TorchDispatchMode):
    """Counts kernels, with one for each tensor of a foreach op as on Apple's GPUs, and memory."""

    def __init__(self, limit=float("inf")):
        super().__init__()
        self.launches, self.peak, self.refusals, self._limit, self._held = 0, 0, 0, limit, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.is_view or op.__name__.startswith(("_record_function", "record_stream", "_unsafe_v")):
            return result
        self.launches += len(args[0]) if "foreach" in op.__name__ else "empty" not in op.__name__
        for tensor in [] if op._schema.is_mutable else tree_leaves(result):
            if isinstance(tensor, Tensor):
                storage = tensor.untyped_storage()
                self._held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, id(storage), None)
        if sum(self._held.values()) > self._limit:
            self.refusals += 1
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        self.peak = max(self.peak, sum(self._held.values()))
        return result


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    limit = staging.chunk_limit
    monkeypatch.setattr(staging, "chunk_limit", lambda _, *how: limit(torch.device("cuda"), *how))
    monkeypatch.setattr(staging, "_SCRATCH", staging._SCRATCH // SCALE)
    monkeypatch.setattr(staging, "SMALLEST_CHUNK", 1024)
    monkeypatch.setattr(devices, "free_bytes", lambda _: 2**40)


def measured(optimizer, **options):
    train(optimizer, steps=1)
    set_gradients(optimizer, 1)
    with Meter(**options) as meter:
        optimizer.step()
    return meter


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize(
    ("dtype", "bits", "most"), [(FP32, 32, 5_000), (BF16, 8, 30_000), (BF16, 4, 35_000)]
)
def test_a_billion_parameters_take_few_launches(dtype, bits, most, limit):
    params = [Parameter(torch.ones(shape, dtype=dtype)) for shape in BILLION]
    assert sum(param.numel() for param in params) * SCALE > 1e9
    optimizer = surestep.AdamW(params, state_bits=bits, max_grad_norm=limit, backend="portable")
    meter = measured(optimizer)
    assert meter.launches < most
    assert meter.peak * SCALE <= 512e6


OTHERS = [
    Setup("adamw4-amsgrad", surestep.AdamW, FP16, {"state_bits": 4, "amsgrad": True}),
    Setup("sgd", surestep.SGD),
    Setup("sgd-compensated", surestep.SGD, FP16, {"weight_rounding": "compensated"}),
    Setup("adam64", surestep.Adam, torch.float64),
    Setup("micro-dense", surestep.MicroAdam, FP32, {"m": 10, "k_init": 0.5}),
]


@pytest.mark.parametrize("free", [2**40, 200e6])
@pytest.mark.parametrize("setup", SETUPS + OTHERS, ids=str)
def test_scratch_is_at_most_512_mb_or_half_of_what_is_free(setup, free, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda _: free / SCALE)
    params = setup.params(PORTABLE, [(67, 65), (1500, 129), (33,)])
    meter = measured(setup.build(params, PORTABLE, max_grad_norm=1.0))
    assert meter.peak * SCALE <= min(512e6, free / 2)


@on_portable
def test_a_step_that_runs_out_of_memory_goes_on_in_smaller_chunks(setup, target):
    short, plain = (setup.build(setup.params(target, [(67, 65), (200, 129)]), target) for _ in "ab")
    meter = measured(short, limit=measured(plain).peak // 3)
    assert meter.refusals
    train(short, plain, steps=1, start=2)
    assert_identical(snapshot(short), snapshot(plain))
