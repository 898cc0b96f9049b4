import json
import platform
import re
import sys
from functools import cache

import pytest
import torch

from surestep import backends
from surestep.backends import comparison, self_check
from surestep.backends.llvm import codecs, kernel, ops
from surestep.cli import checks, toolchain
from surestep.cli.main import main
from surestep.state.formats import MIN_QUANTISED
from tests.support import BF16, FP32, INTERPRETER, TARGETS, run_python

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
needs_interpreter = pytest.mark.skipif(INTERPRETER not in TARGETS, reason="needs the interpreter")
CASES = checks.cases()


@pytest.fixture
def doctor(capsys):
    def run(*arguments):
        status = main(["doctor", "--device=cpu", *arguments])
        output = capsys.readouterr().out
        return status, json.loads(output) if "--json" in arguments else " ".join(output.split())

    return run


@pytest.fixture
def two_cases(monkeypatch):
    """Keep to AdamW's 32-bit and 8-bit state, and forget the kernels that the test builds."""
    plain = [c for c in CASES if (c.optimizer, c.dtype) == ("AdamW", "fp32")]
    kept = [c for c in plain if c.options in ({"state_bits": 32}, {"state_bits": 8})]
    monkeypatch.setattr(checks, "cases", lambda: kept)
    monkeypatch.setattr(backends, "choose", cache(backends.choose.__wrapped__))
    monkeypatch.setattr(kernel, "load", cache(kernel.load.__wrapped__))


def test_a_healthy_cpu_passes_every_check_on_its_kernels(doctor):
    status, findings = doctor("--json")
    [cpu] = findings["devices"]
    assert [(c["status"], c["backend"]) for c in cpu["checks"]] == [("ok", "llvm")] * len(CASES)
    assert (status, findings["ok"]) == (0, True)
    assert findings["llvm"].keys() == {"version", "problem", "vector_bits", "cpu_runs_its_code"}
    assert findings["versions"]["torch"] == torch.__version__
    assert findings["threads"]["count"] == torch.get_num_threads()


def test_the_cases_reach_every_format_with_every_dtype_and_rounding():
    reached = {}
    for case in CASES:
        reached.setdefault((case.optimizer, case.state), set()).update((case.dtype, case.rounding))
    narrow = {"fp32", "bf16", "fp16", "stochastic", "compensated", "nearest"}
    for name in ("Adam", "AdamW", "Lion", "Muon", "SGD"):
        assert "fp64" in reached[name, "64-bit"]
        assert all(reached[name, f"{bits}-bit"] >= narrow for bits in (32, 16, 8, 4))
    assert reached["MicroAdam", "window"] >= narrow
    assert torch.Size(checks.SHAPE).numel() >= MIN_QUANTISED


def test_the_report_gives_the_machine_and_the_verdict(doctor, two_cases):
    status, text = doctor()
    assert status == 0
    for fact in (f"torch {torch.__version__}", "backend llvm: the fastest", "threads", "vectors"):
        assert fact in text
    assert text.endswith("AdamW ok: 32-bit, 8-bit All 2 checks agree with the portable backend.")


@pytest.mark.parametrize("first_use_check", [True, False])
def test_a_wrong_kernel_fails_and_is_named(doctor, two_cases, monkeypatch, first_use_check):
    monkeypatch.setitem(ops.OPS, "multiply_add", lambda a, b, c: a * b * 1.001 + c)
    if not first_use_check:
        monkeypatch.setattr(self_check, "require_agreement", lambda *_: None)
    status, text = doctor()
    assert status == 1
    assert re.search("AdamW, 8-bit, fp32: .*'weight' differs", text)
    assert "2 of 2 checks failed" in text


def test_a_kernel_with_right_weights_and_wrong_state_fails(doctor, two_cases, monkeypatch):
    for codec in (codecs.Signed8, codecs.Unsigned8):
        monkeypatch.setattr(codec, "write", staticmethod(lambda *_: None))
    status, findings = doctor("--json")
    wide, coded = findings["devices"][0]["checks"]
    assert (status, findings["ok"], wide["status"], coded["status"]) == (1, False, "ok", "mismatch")
    assert "'exp_avg' differs" in coded["detail"]


def test_a_step_that_raises_fails_with_its_error(doctor, two_cases, monkeypatch):
    def fail(*_):
        raise OSError("out of [bold]threads")

    monkeypatch.setattr(self_check, "require_agreement", lambda *_: None)
    monkeypatch.setattr(kernel.Launch, "__call__", fail)
    status, text = doctor()
    assert status == 1
    assert "(and 1 more): OSError: out of [bold]threads" in text


@needs_interpreter
def test_a_triton_kernel_that_fails_its_self_check_is_a_mismatch(doctor, two_cases, monkeypatch):
    import triton.language as tl

    from surestep.backends.triton import kernel, noise

    monkeypatch.setitem(backends._FASTEST, "cpu", "triton")
    monkeypatch.setattr(kernel, "load", cache(kernel.load.__wrapped__))
    monkeypatch.setattr(noise, "MIX_1", tl.constexpr(12345))
    status, findings = doctor("--json")
    outcomes = [(check["status"], check["backend"]) for check in findings["devices"][0]["checks"]]
    assert (status, outcomes) == (1, [("ok", "triton"), ("mismatch", "portable")])


def test_missing_llvmlite_and_broken_triton_are_reported_and_not_passed(tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so is damaged')")
    script = f"""
import sys
import torch._dynamo  # torch itself does not survive this Triton.
for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
    del sys.modules[name]
sys.path.insert(0, {str(tmp_path)!r})
sys.modules["llvmlite"] = None
from surestep.cli.main import main
sys.exit(main(["doctor", "--device=cpu"]))
"""
    text = " ".join(run_python("-c", script).split())
    assert "llvmlite not installed" in text
    assert "Triton unusable (OSError: libtriton.so is damaged)" in text
    assert "backend portable: llvmlite could not be imported" in text
    assert f"{len(CASES)} of {len(CASES)} checks fell back" in text
    assert " ok" not in text


@needs_interpreter
def test_a_missing_c_compiler_is_reported_with_the_fix(doctor, two_cases, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "C compiler none found. Triton needs one on a GPU: install gcc" in doctor()[1]
    monkeypatch.setenv("CC", sys.executable)
    assert toolchain.triton().c_compiler == sys.executable


@x86
@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"SURESTEP_CPU_NAME": "generic"}, 128),
        ({"SURESTEP_CPU_NAME": "x86-64", "SURESTEP_CPU_FEATURES": "+avx512f,+avx512vl"}, 512),
    ],
)
def test_the_vector_width_follows_the_environment(settings, bits):
    script = "from surestep.cli import toolchain; print(toolchain.llvm().vector_bits)"
    assert run_python("-c", script, **settings) == f"{bits}\n"


@x86
def test_the_vector_width_is_that_of_a_real_kernel():
    # To LLVM, FMA implies AVX.
    script = """
import re, torch, surestep
from surestep.backends.llvm import kernel
from surestep.cli import toolchain

class Printed(kernel.Compiled):
    def __init__(self, emit):
        super().__init__(emit)
        print(max(re.findall("sqrtps.*%([xyz])mm", self.assembly()), default=""))

kernel.Compiled = Printed
surestep.describe(surestep.Adam([torch.ones(3, requires_grad=True)]))
print(toolchain.llvm().vector_bits)
"""
    register, bits = run_python("-c", script, SURESTEP_CPU_FEATURES="-avx,+fma").split()
    assert int(bits) == {"x": 128, "y": 256, "z": 512}[register]


@x86
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs AVX2")
def test_code_for_a_wider_cpu_is_reported_and_not_run(doctor, two_cases, monkeypatch):
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"avx": False})
    status, text = doctor()
    assert status == 1
    assert "Unset SURESTEP_CPU_NAME" in text


@pytest.mark.parametrize(
    ("key", "dtype", "count", "error", "agrees"),
    [
        ("weight", FP32, 1000, 2**-22, True),
        ("weight", FP32, 1, 1e-5, False),
        ("weight", BF16, 10, 2**-7, True),
        ("weight", BF16, 11, 2**-7, False),
        ("weight", BF16, 1, 2**-6, False),
        ("weight", BF16, 1, float("nan"), False),
        ("exp_avg", torch.uint8, 11, 1, False),
    ],
)
def test_only_differences_of_rounding_are_allowed(key, dtype, count, error, agrees):
    expected, actual = torch.ones(1000, dtype=dtype), torch.ones(1000, dtype=dtype)
    actual[:count] += error
    assert (comparison.first_difference({key: actual}, {key: expected}, FP32) is None) == agrees


def test_an_unknown_device_is_a_usage_error_that_lists_the_known(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--device=abacus"])
    assert "Use one of: cpu" in capsys.readouterr().err


def test_progress_goes_to_a_terminals_stderr_and_leaves_the_json_whole(
    two_cases, capsys, monkeypatch
):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["doctor", "--device=cpu", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["ok"]
    assert "cpu: AdamW, 8-bit" in output.err
