"""A kernel that is wrong, or cannot be built, never touches a weight."""

from functools import cache

import pytest
import torch
from torch.nn import Parameter
from torch.torch_version import TorchVersion

import surestep
from surestep import backends
from tests.support import (
    FP32,
    INTERPRETER,
    TARGETS,
    assert_identical,
    refused,
    run_python,
    set_gradients,
    snapshot,
    train,
    variant,
)

if INTERPRETER not in TARGETS:
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

import triton
import triton.language as tl

from surestep.backends.triton import driver, kernel, noise


@triton.jit
def miscounts(home, exists, advances):
    tl.store(home, tl.load(home) + 1)
    return tl.load(home).to(tl.int32) + 5


@triton.jit
def does_not_compile(home, exists, advances):
    return tl.no_such_function(home)


@pytest.fixture(autouse=True)
def auto_means_triton(monkeypatch):
    monkeypatch.setitem(backends._FASTEST, "cpu", "triton")
    monkeypatch.setattr(backends, "choose", cache(backends.choose.__wrapped__))
    monkeypatch.setattr(kernel, "load", cache(kernel.load.__wrapped__))


@pytest.mark.parametrize(
    ("broken", "reason"),
    [(miscounts, "disagrees.* differs in"), (does_not_compile, "failed to compile")],
)
def test_auto_warns_once_and_uses_portable_and_triton_raises(setup, monkeypatch, broken, reason):
    monkeypatch.setattr(driver, "_count_step", broken)
    auto, portable, named = (
        setup.build(setup.params(shapes=[(4096,)]), backend=name)
        for name in ("auto", "portable", "triton")
    )
    with pytest.warns(surestep.FallbackWarning, match=reason) as caught:
        train(auto, portable)
    assert len(caught) == 1
    assert_identical(snapshot(auto), snapshot(portable))
    set_gradients(named, 0)
    with refused(named, RuntimeError, reason):
        named.step()


def test_wrong_noise_is_caught(monkeypatch):
    monkeypatch.setattr(noise, "MIX_1", tl.constexpr(12345))
    with pytest.raises(RuntimeError, match="disagrees"):
        train(surestep.Adam([Parameter(torch.ones(4096))], state_bits=8, backend="triton"))


def test_a_missing_c_compiler_is_named(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(kernel, "_is_interpreted", lambda _: False)
    monkeypatch.setattr(kernel.self_check, "require_agreement", fail)
    monkeypatch.setattr(kernel.self_check, "require_portable", lambda *_: None)
    assert (
        "install gcc or clang"
        in backends.choose("auto", variant(FP32, 32), torch.device("cuda"), True).reason
    )


def test_an_old_triton_gets_a_message_that_names_the_upgrade(monkeypatch):
    monkeypatch.setattr(kernel, "VERSION", TorchVersion("3.0.0"))
    with pytest.warns(surestep.FallbackWarning, match="3.0.0 is too old.*upgrade to torch 2.5"):
        train(surestep.Adam([Parameter(torch.ones(5))]))


def test_cpu_tensors_need_the_interpreter():
    script = "import torch, surestep\np = torch.ones(3, requires_grad=True)\n"
    script += "print(surestep.describe(surestep.Adam([p], backend='triton')))"
    assert "TRITON_INTERPRET=1" in run_python("-c", script, TRITON_INTERPRET="0")
