"""Each kind of kernel compiles for real GPUs, with no GPU here."""

import json
import os

import pytest

from tests.support import HAS_TRITON, run_python

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton 3.3")


def built(target, cache, *names):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    return json.loads(
        run_python("-m", "tests.backends.triton.build", target, *names, **environment)
    )


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_every_kind_compiles(target, tmp_path):
    kernels = built(target, tmp_path)
    assert len(kernels) == 13
    assert all(facts["size"] > 0 for facts in kernels.values())


def test_sm_90_code_has_16_byte_accesses_and_no_spills(tmp_path):
    # The bytes that one element reads and writes in arrays that have an entry for each element.
    traffic = {
        "fp64": (32, 24),
        "fp32": (16, 12),
        "bf16 16-bit": (8, 6),
        "fp16 32-bit nearest": (14, 10),
        "fp32 8-bit amsgrad": (11, 7),
        "bf16 8-bit": (6, 4),
        "bf16 4-bit": (4, 2),
        "fp16 4-bit compensated amsgrad": (5, 3),
        "lion bf16 4-bit": (4, 2),
        "sgd bf16": (4, 2),
        "invented fp32 8-bit": (11, 7),
        "micro fp32": (8, 4),
        "micro bf16 compensated": (5, 3),
    }
    quick = ["fp32", "bf16 16-bit", "bf16 4-bit", "sgd bf16", "invented fp32 8-bit", "micro fp32"]
    names = traffic if os.environ.get("SURESTEP_TEST_ALL") else quick
    for name, facts in built("sm_90", tmp_path, *names).items():
        assert (facts["STACK"], facts["LOCAL"], facts["clobbered"]) == (0, 0, []), name
        # A thread has 16 elements, so each of those bytes is one 16-byte access.
        assert facts["ld"]["16"] >= traffic[name][0], name
        assert facts["st"]["16"] >= traffic[name][1], name
        # Its 4-bit codes are 8 bytes, and nothing is stored in less.
        assert facts["st"].keys() <= {"8", "16"}, name
