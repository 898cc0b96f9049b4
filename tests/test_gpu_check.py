"""A rehearsal of `make gpu-check` on the CPU, so that no typo wastes minutes on a GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import INTERPRETER, ROOT, TARGETS, run_python


@pytest.mark.skipif(INTERPRETER not in TARGETS, reason="needs Triton's interpreter")
def test_both_parts_run_and_the_report_is_whole(tmp_path):
    file = tmp_path / "report.json"
    command = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}", f"REPORT={file}"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "MAKE"))}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "1 passed" in result.stdout

    report = json.loads(file.read_text())
    figures = {
        "steps": {"device_ms", "device_over_torch_fused", "device_over_floor"},
        "training": {"validation_loss", "tokens_per_s", "peak_mb"},
        "host": {"host_ms"},
        "in_backward": {"in_backward_ms", "over_ordinary"},
        "muon": {"step_ms"},
        "peers": {"optimizer"},
        "sweep": {"warps", "device_ms"},
    }
    for section, keys in figures.items():
        assert report[section], section
        assert all(keys <= row.keys() for row in report[section]), section
    assert max(row["validation_loss"] for row in report["training"]) < 6


def test_a_failure_is_printed_before_the_run_ends(tmp_path):
    (file := tmp_path / "test_cut_short.py").write_text(
        "import os\ndef test_first(): assert 1 + 1 == 3\ndef test_second(): os._exit(0)\n"
    )
    output = run_python("-m", "pytest", "-p", "tests.instant", file, PYTEST_XDIST_WORKER="")
    assert "assert (1 + 1) == 3" in output
