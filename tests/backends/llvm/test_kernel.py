import json
import os
import platform
import re
from itertools import product

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep import backends, rules
from surestep.backends.llvm import compiler, driver, kernel, threads
from tests.support import (
    ROOT,
    assert_identical,
    last_passes,
    run_python,
    snapshot,
    train,
    variant,
)

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")


def recorded_launches(monkeypatch):
    counts, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda *args: (counts.append(args[2]), run(*args)))
    return counts


def test_many_groups_take_one_launch_on_torchs_number_of_threads(monkeypatch, set_threads):
    params = [Parameter(torch.ones(8192)) for _ in range(448)]
    groups = [{"params": params[i::224], "lr": torch.tensor(i / 1e4)} for i in range(224)]
    train(optimizer := surestep.AdamW(groups), steps=1)
    counts = recorded_launches(monkeypatch)
    for count in (1, 3):
        set_threads(count)
        train(optimizer, steps=1)
    assert counts == [1, 3]


def test_the_thread_pool_gives_the_same_bits_as_openmp(setup, monkeypatch, set_threads):
    set_threads(3)
    openmp, pool = (setup.build(setup.params(shapes=[(500, 301)])) for _ in range(2))
    train(openmp)
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    train(pool)
    assert_identical(snapshot(pool), snapshot(openmp))


@x86
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs AVX2")
def test_the_kernels_are_vectorised(setup):
    optimizer = setup.build(setup.params(shapes=[(4096,)]))
    train(optimizer, steps=1)
    [only] = last_passes(optimizer)
    assembly = only.members[0].routes[0].choice.kernel.compiled.assembly()
    divides = setup.optimizer not in (surestep.Lion, surestep.SGD)
    for instruction in ("vsqrtps", "vdivps", "vmulps") if divides else ("vmulps",):
        assert re.search(rf"{instruction}.*%[yz]mm", assembly)


def test_fp16_is_converted_by_the_cpus_own_instructions():
    if not compiler.converts_fp16():
        pytest.skip("this CPU has none")
    assembly = kernel.load(variant(torch.float16, 16), torch.device("cpu")).compiled.assembly()
    assert re.search("vcvtph2ps|fcvtl", assembly)
    assert re.search("vcvtps2ph|fcvtn", assembly)


AVX2 = {"SURESTEP_CPU_NAME": "haswell", "SURESTEP_CPU_FEATURES": "+avx2"}
AVX512 = {"SURESTEP_CPU_NAME": "skylake-avx512", "SURESTEP_CPU_FEATURES": "+avx512bw"}
SSE2 = {"SURESTEP_CPU_NAME": "x86-64", "SURESTEP_CPU_FEATURES": ""}


@x86
@pytest.mark.parametrize(("cpu", "register"), [(SSE2, "xmm"), (AVX2, "ymm"), (AVX512, "zmm")])
def test_the_kernels_fill_the_registers_of_each_cpu(cpu, register):
    for name, assembly in json.loads(run_python("-m", "tests.backends.llvm.build", **cpu)).items():
        assert max(re.findall(r"%([xyz]mm)", assembly)) == register, name
        assert re.search(rf"sqrtps.*%{register}", assembly), name
        assert re.search(rf"divps.*%{register}", assembly), name
        # A vector that is taken apart lane by lane would have dozens.
        assert len(re.findall(r"pextr|pinsr", assembly)) < 16, name


@x86
@pytest.mark.parametrize("cpu", [SSE2, AVX2], ids=["sse2", "avx2"])
def test_the_kernels_are_right_on_a_narrower_cpu(cpu):
    if cpu is AVX2 and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("AVX2 is not narrower than this CPU")
    tests, options = ROOT / "tests/backends/test_agreement.py", {"SURESTEP_TEST_ALL": "", **cpu}
    assert " passed" in run_python("-m", "pytest", "-q", tests, "-k", "llvm and adam", **options)


@x86
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs AVX2")
def test_switching_off_a_feature_switches_off_those_that_build_on_it():
    script = """import torch, surestep
param = torch.zeros(5000)
param.grad = torch.ones(5000)
for bits in (8, 4):
    surestep.Adam([param], lr=1, state_bits=bits, backend="llvm").step()
print(param.round().unique())"""
    features = "+avx2,+fma,+avx512bw,-avx512f"
    assert "[-2.]" in run_python("-c", script, SURESTEP_CPU_FEATURES=features)


def never(_):
    return False


def test_the_order_of_the_lanes_changes_no_bit(setup, monkeypatch):
    results = []
    for avx512, is_narrow in product([False, True], [driver.is_narrow, never]):
        monkeypatch.setattr(driver, "has_avx512", lambda answer=avx512: answer)
        monkeypatch.setattr(driver, "is_narrow", is_narrow)
        monkeypatch.setattr(backends, "choose", backends.choose.__wrapped__)
        monkeypatch.setattr(kernel, "load", kernel.load.__wrapped__)
        train(optimizer := setup.build(setup.params(shapes=[(67, 65)])))
        results.append(snapshot(optimizer))
        monkeypatch.undo()
    for other in results[1:]:
        assert_identical(other, results[0])


def test_compiling_writes_no_file(tmp_path):
    script = (
        "import torch, surestep\np = torch.ones(3, requires_grad=True)\np.grad = p.detach() * 2\n"
    )
    script += "surestep.Adam([p], lr=0.5, backend='llvm').step()\nprint(round(p.sum().item(), 5))"
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path))
    assert run_python("-c", script, **folders) == "1.5\n"
    assert not os.listdir(tmp_path)


def test_a_huge_gradient_counts_as_zero_anywhere_in_a_tile_and_a_nan_spoils_its_block():
    for dtype, bits in product([torch.float32, torch.bfloat16], [8, 4]):
        check_extreme_gradients(dtype, bits)


def check_extreme_gradients(dtype, bits):
    size = 9 * 512 + 3 * 64 + 5

    def stepped(place, value):
        param = Parameter(torch.ones(size, dtype=dtype))
        optimizer = surestep.AdamW([param], lr=0.125, state_bits=bits, backend="llvm")
        param.grad = torch.ones_like(param)
        param.grad[place] = value
        given = param.grad.clone()
        optimizer.step()
        assert torch.equal(param.grad.view(torch.uint8), given.view(torch.uint8))
        return param.detach().float(), optimizer.state[param]["exp_avg"].float()

    all_ones = torch.full((dtype.itemsize,), 255, dtype=torch.uint8).view(dtype)[0]
    for place in (0, 33, 511, 512, size - 6, size - 1):
        for actual, expected in zip(stepped(place, -(2.0**62)), stepped(place, 0)):
            torch.testing.assert_close(actual, expected, rtol=2**-3, atol=0)
        assert stepped(place, 2.0**61)[1][place] > 2.0**57
        for value in (all_ones, -torch.inf):
            weights, momentum = stepped(place, value)
            assert (~weights.isfinite()).nonzero().flatten().tolist() == [place]
            assert torch.equal(momentum.isnan(), torch.arange(size) // 64 == place // 64)


def test_a_nan_with_all_bits_set_spoils_what_a_sum_passes_it_on_to():
    @rules.optimizer(rules.Slot("m"))
    def Normalised(w, g, s, t, lr=1e-2):
        s.m = 0.9 * s.m + g / rules.sqrt(rules.mean(g**2) + g**2 + 1)
        return w - lr * s.m

    param = Parameter(torch.ones(8192))
    param.grad = torch.ones_like(param)
    param.grad[:1].view(torch.uint8).fill_(255)
    (optimizer := Normalised([param], state_bits=8, backend="llvm")).step()
    assert optimizer.state[param]["m"].float().isnan().all()
