"""Each private name of torch's still does what surestep relies on."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from surestep import _torch_private as private
from surestep.backends.llvm import threads
from tests.support import needs_torch


def test_the_guard_tells_every_difference_but_the_address():
    tensor = torch.ones(4, 4, dtype=torch.complex64)
    matches = partial(private.matches, private.metadata_guard([tensor]))
    assert matches(tensor.clone())
    others = [tensor[:2], tensor.t(), tensor.to(torch.complex128), tensor.to("meta"), None]
    others += [
        tensor.conj(),
        torch._neg_view(tensor),
        tensor.to_sparse(),
        torch.nn.Parameter(tensor),
    ]
    assert [matches(other) for other in others] == [False] * len(others)


def test_a_storage_can_be_made_on_memory_that_it_does_not_own():
    owner = torch.arange(4, dtype=torch.uint8)
    storage = private.storage_at(owner.data_ptr() + 1, owner.device, 2)
    storage.mark = 1
    view = owner.new_empty(0).set_(storage)
    del storage
    assert (view.tolist(), view.untyped_storage().mark) == ([1, 2], 1)


def test_the_foreach_copy_reaches_every_tensor():
    targets = [torch.zeros(2), torch.zeros(2, 2).t()]
    private.copy_all(targets, [torch.ones(2), torch.ones(2, 2)])
    assert [target.sum().item() for target in targets] == [2, 4]


def test_an_ops_schema_tells_what_it_writes():
    a, b, aten = "a", "b", torch.ops.aten
    assert private.written_arguments(aten.add_.Tensor, (a, b), {}) == [a]
    assert private.written_arguments(aten.add.out, (a, a), {"out": b}) == [b]
    assert private.written_arguments(aten.view.default, (a, [1]), {}) == []


def test_a_hook_knows_that_it_is_in_a_backward_pass_and_can_act_at_its_end():
    weight, seen = torch.ones(1, requires_grad=True), [private.backward_pass() is not None]

    def hook(_):
        private.after_backward(lambda: seen.append(weight.grad.item()))
        seen.append(private.backward_pass() is not None)

    weight.register_hook(hook)
    (3 * weight).backward()
    assert seen == [False, True, 3]


def test_the_version_counts_writes_through_an_alias():
    tensor = torch.zeros(())
    before = private.version(tensor)
    tensor.detach().fill_(0)
    assert private.version(tensor) > before


@pytest.mark.skipif(sys.platform != "linux", reason="other builds have other OpenMP libraries")
def test_torchs_openmp_team_is_found():
    assert "OpenMP" in threads.describe()


def test_the_settings_for_blocks_nest_and_restore_what_they_found():
    config = pytest.importorskip("torch._dynamo").config
    for limit in (5, 6):
        with config.patch(cache_size_limit=limit):
            with private.settings_for_blocks(), private.settings_for_blocks():
                assert config.cache_size_limit == config.accumulated_cache_size_limit == 2**30
                assert not config.skip_nnmodule_hook_guards
            assert config.cache_size_limit == limit


def test_callers_are_told_by_their_module():
    assert private.is_called_by(__name__, "no.such.module") == (__name__ in sys.modules)
    assert not private.is_called_by("json")


def test_bf16_products_are_chosen_only_where_the_cpu_has_them():
    flags = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else "avx512_bf16"
    assert private.cpu_multiplies_bfloat16() <= bool({"avx512_bf16", "bf16"} & {*flags.split()})


@pytest.mark.parametrize("has_them", [False, True])
def test_on_arm_torchs_own_test_decides_on_bf16_products(monkeypatch, has_them):
    monkeypatch.setattr(private.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", bool, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_them, False)
    assert private.cpu_multiplies_bfloat16() == has_them


def test_a_disabled_function_is_told_from_others():
    functions = [torch.compiler.disable(lambda: None), lambda: None]
    assert list(map(private.is_hidden_from_dynamo, functions)) == [True, False]


@needs_torch("2.6")
def test_data_parallel_looks_its_copying_method_up_on_the_instance():
    module, replica = torch.nn.ReLU(), torch.nn.ReLU()
    assert getattr(module, private.REPLICATE)() is not module
    vars(module)[private.REPLICATE] = lambda: replica
    assert torch.nn.parallel.replicate(module, [0], detach=True) == [replica]


@needs_torch("2.6")
def test_the_chosen_backend_has_the_options_applied():
    inductor = private.chosen_backend({"mode": "reduce-overhead"})
    assert (inductor.compiler_name, inductor.config) == ("inductor", {"triton.cudagraphs": True})
    custom = private.chosen_backend({"backend": lambda *_, options: options, "options": {"a": 1}})
    assert custom(None, []) == {"a": 1}


@needs_torch("2.6")
def test_a_backend_learns_which_function_its_graph_holds_whole():
    names = []

    def backend(graph, _):
        names.append(private.function_compiled_whole())
        return graph

    def whole(x):
        return x + 1

    def broken(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y

    for function in (whole, broken):
        torch.compile(function, backend=backend)(torch.ones(1))
    assert names == ["whole", None]
