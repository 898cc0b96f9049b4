import errno
import sys
import warnings
from functools import cache

import pytest
import torch
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

import surestep
from surestep import backends
from surestep.backends.llvm import counter, kernel
from surestep.backends.llvm.simd import I32
from tests.support import (
    assert_follows,
    assert_identical,
    clones,
    refused,
    run_python,
    set_gradients,
    snapshot,
    train,
)


@pytest.fixture(
    params=["could not be imported.*pip install llvmlite", "failed to compile.*no target"]
)
def reason(request, monkeypatch):
    """Break the CPU backend, and return the reason that should be given."""

    def fail(*_):
        raise RuntimeError("no target")

    if "imported" in request.param:
        monkeypatch.setitem(sys.modules, "surestep.backends.llvm.kernel", None)
    else:
        monkeypatch.setattr(kernel, "load", fail)
    backends.choose.cache_clear()
    yield request.param
    backends.choose.cache_clear()


def test_auto_falls_back_with_one_warning_that_gives_the_reason(reason):
    params = [Parameter(torch.randn(5)), Parameter(torch.randn(5).double())]
    ours, theirs = surestep.Adam(params), torch.optim.Adam(clones(params))
    with pytest.warns(surestep.FallbackWarning, match=reason) as caught:
        train(ours, theirs)
    assert len(caught) == 1
    assert_follows(ours, theirs)
    row = surestep.describe(ours).parameters[0]
    assert row.backend == "portable"
    assert row.note in str(caught[0].message)


def test_a_named_backend_raises_instead(reason):
    optimizer = surestep.Adam([Parameter(torch.randn(5))], backend="llvm")
    set_gradients(optimizer, 0)
    with refused(optimizer, RuntimeError, f"backend='llvm' cannot be used.*{reason}"):
        optimizer.step()


def test_choosing_portable_is_silent():
    optimizer = surestep.Adam([{"params": [Parameter(torch.randn(5))], "backend": "portable"}])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(optimizer)
    assert surestep.describe(optimizer).parameters[0].backend == "portable"


def test_a_subclass_that_hides_its_memory_never_reaches_a_kernel():
    param = Parameter(TwoTensor(torch.ones(5), torch.ones(5)))
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="subclass hides the memory"):
        surestep.Adam([param], backend="llvm").step()


def test_llvmlite_and_triton_are_imported_on_first_use():
    script = "import sys, surestep; print({'llvmlite', 'triton'} & sys.modules.keys())"
    assert run_python("-c", script) == "set()\n"


def test_the_cpu_backend_has_one_name():
    with pytest.raises(ValueError, match=r"Invalid backend: 'numba'.*'llvm'"):
        surestep.Adam([torch.ones(3, requires_grad=True)], backend="numba")


@pytest.fixture
def no_kernels_yet(monkeypatch):
    monkeypatch.setattr(backends, "choose", cache(backends.choose.__wrapped__))
    monkeypatch.setattr(kernel, "load", cache(kernel.load.__wrapped__))


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.cuda.OutOfMemoryError("CUDA out of memory"),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
    ids=repr,
)
def test_a_passing_lack_of_memory_is_raised_and_not_remembered(no_kernels_yet, monkeypatch, error):
    def fail(*_):
        raise error

    optimizer = surestep.Adam([Parameter(torch.ones(5))])
    with monkeypatch.context() as patch, refused(optimizer, type(error), None):
        patch.setattr(kernel, "Compiled", fail)
        train(optimizer)
    train(optimizer)
    assert surestep.describe(optimizer).parameters[0].backend == "llvm"


def test_a_cpu_kernel_that_is_wrong_never_touches_a_weight(setup, no_kernels_yet, monkeypatch):
    monkeypatch.setattr(counter, "next_step", lambda count: count.to(I32) + 2)
    auto, portable, named = (
        setup.build(setup.params(shapes=[(4096,)]), backend=name)
        for name in ("auto", "portable", "llvm")
    )
    with pytest.warns(surestep.FallbackWarning, match="disagrees with the portable"):
        train(auto, portable)
    assert_identical(snapshot(auto), snapshot(portable))
    with refused(named, RuntimeError, "disagrees with the portable"):
        train(named)
