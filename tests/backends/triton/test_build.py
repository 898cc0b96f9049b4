"""Each kind of kernel compiles for real GPUs, with no GPU here. See `make triton-check`."""

import json
import os
import shutil

import pytest

from tests.support import ROOT, TRITON, run_python

pytestmark = pytest.mark.skipif(TRITON < "3.1", reason="needs Triton 3.1")
EVERY_KIND = os.environ.get("SURESTEP_TEST_ALL")
LINKER = os.environ.get("TRITON_HIP_LLD_PATH") or shutil.which("ld.lld-19") or ""

# The 16-byte loads and stores that a thread of 16 elements needs for the widest of its arrays.
WIDE_ACCESSES = {
    "fp64": (32, 24),
    "fp32": (16, 12),
    "bf16 16-bit": (8, 6),
    "fp16 32-bit nearest": (12, 8),
    "fp32 8-bit amsgrad": (8, 4),
    "bf16 8-bit": (4, 2),
    "bf16 4-bit": (4, 2),
    "fp16 4-bit compensated amsgrad": (4, 2),
    "lion bf16 4-bit": (4, 2),
    "lion fp32": (12, 8),
    "sgd fp32 4-bit": (8, 4),
    "sgd bf16": (4, 2),
    "muon momentum 8-bit": (2, 2),
    "muon descent fp32": (4, 4),
    "decode 8-bit": (0, 2),
    "encode 4-bit": (2, 0),
    "invented fp32 8-bit": (8, 4),
    "micro fp32": (8, 4),
    "micro bf16 long ring": (4, 2),
    "micro fp64": (16, 8),
    "micro bf16 compensated": (4, 2),
}
QUICK = ["fp32", "bf16 8-bit", "bf16 4-bit", "sgd bf16", "micro fp32"]


def built(target, cache, *names, **environment):
    environment |= {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    return json.loads(
        run_python("-m", "tests.backends.triton.build", target, *names, **environment)
    )


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_120", "gfx942"])
def test_the_kernels_compile(target, tmp_path):
    if target == "sm_120" and TRITON < "3.3":
        pytest.skip("this Triton is older than that GPU")
    if target == "gfx942" and TRITON < "3.5" and not LINKER:
        pytest.skip("this Triton needs LLVM's linker for that GPU: install lld-19")
    names = [] if EVERY_KIND else ["bf16 4-bit", "norm"]
    kernels = built(target, tmp_path, *names, TRITON_HIP_LLD_PATH=LINKER)
    assert kernels.keys() >= {*(names or WIDE_ACCESSES)}
    assert all(facts["size"] > 0 and not facts.get("clobbered") for facts in kernels.values())


def test_sm_90_code_has_16_byte_accesses_and_keeps_its_tile_in_registers(tmp_path):
    for name, facts in built("sm_90", tmp_path, *(WIDE_ACCESSES if EVERY_KIND else QUICK)).items():
        assert facts["clobbered"] == [], name
        assert facts["LDG"] >= WIDE_ACCESSES[name][0], name
        assert facts["STG"] >= WIDE_ACCESSES[name][1], name
        if not name.startswith("micro"):
            assert facts["spilled"] == 0, name
            assert facts["shared-memory stores"] == 0 or TRITON < "3.3", name


def test_kernels_with_sums_keep_their_tile_in_registers(tmp_path):
    names = ["prodigy 4-bit 0", "adafactor fp32 0", "adafactor fp32 2"]
    for name, facts in built("sm_90", tmp_path, *names).items():
        assert (facts["clobbered"], facts["spilled"]) == ([], 0), name


def test_the_disk_cache_never_serves_a_kernel_of_other_source(tmp_path):
    shutil.copytree(ROOT / "src/surestep", tmp_path / "surestep")
    path = os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])
    before = built("sm_90", tmp_path / "cache", "micro fp32", PYTHONPATH=path)
    # MicroAdam's kernel reads these as `tables.NAME`, which Triton does not hash.
    tables = tmp_path / "surestep/backends/triton/tables.py"
    tables.write_text(tables.read_text() + "NOISE_KEY, NOISE_BLOCK = NOISE_BLOCK, NOISE_KEY\n")
    after = built("sm_90", tmp_path / "cache", "micro fp32", PYTHONPATH=path)
    assert after["micro fp32"]["digest"] != before["micro fp32"]["digest"]


def test_the_fast_path_is_the_one_with_the_wide_accesses():
    from benchmarks.instructions import fast_path

    listing = ["@P0 EXIT", "@P1 BRA 0x40", "LDG.E R0", "EXIT", "LDG.E.128 R0"]
    listing += ["@!P2 BRA 0x70", "CALL.REL.NOINC 0x90", "STG.E.128 [R0]", "EXIT", "RET"]
    code = {16 * index: text for index, text in enumerate(listing)}
    assert fast_path(code) == [listing[index] for index in (0, 1, 4, 5, 7, 8)]
    with pytest.raises(ValueError, match="loop"):
        fast_path(code | {16 * 5: "@P2 BRA 0x40", 16 * 6: "NOP"})
