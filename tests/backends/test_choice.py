import sys
import warnings

import pytest
import torch
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

import surestep
from surestep import backends
from surestep.backends.numba import kernel
from tests.support import assert_follows, clones, refused, run_python, set_gradients, train


@pytest.fixture(params=["could not be imported.*pip install numba", "failed to compile.*no target"])
def reason(request, monkeypatch):
    """Break the Numba backend, and return the reason that should be given."""

    def fail(*_):
        raise RuntimeError("no target")

    if "imported" in request.param:
        monkeypatch.setitem(sys.modules, "surestep.backends.numba.kernel", None)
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
    optimizer = surestep.Adam([Parameter(torch.randn(5))], backend="numba")
    set_gradients(optimizer, 0)
    with refused(optimizer, RuntimeError, f"backend='numba' cannot be used.*{reason}"):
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
        surestep.Adam([param], backend="numba").step()


def test_numba_and_triton_are_imported_on_first_use():
    script = "import sys, surestep; print({'numba', 'triton'} & sys.modules.keys())"
    assert run_python("-c", script) == "set()\n"
