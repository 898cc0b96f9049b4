"""Steps, saves and loads need little memory beyond the state."""

import pytest
import torch
from torch.nn import Parameter

import surestep
from benchmarks.resident import STATUS, peak_bytes, resident_bytes
from tests.support import LLVM, PORTABLE, run_python, train

pytestmark = pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's peak memory")


def extra_megabytes(action):
    """Return the peak of resident memory during `action`, over what it leaves behind."""
    before, results = resident_bytes(), []
    peak = peak_bytes(lambda: results.append(action()))
    return (peak - max(before, resident_bytes())) / 2**20


@pytest.mark.parametrize(("target", "staged"), [(LLVM, False), (LLVM, True), (PORTABLE, False)])
def test_a_step_has_no_full_size_temporary(setup, target, staged):
    train(setup.build(setup.params(), target), steps=1)
    param = Parameter(torch.ones(4096, 6144, dtype=setup.dtype))
    param.grad = torch.ones(6144, 4096, dtype=setup.dtype).t() if staged else torch.ones_like(param)
    optimizer = setup.build([param], target)
    assert extra_megabytes(optimizer.step) < 32
    assert extra_megabytes(optimizer.step) < 32


@pytest.mark.parametrize("shapes", [[(512, 2048)] * 80, [(900, 96, 1024)]], ids=["many", "stacked"])
def test_muons_scratch_is_bounded_for_a_model_larger_than_it(shapes):
    params = [Parameter(torch.ones(shape, dtype=torch.bfloat16)) for shape in shapes]
    for param in params:
        param.grad = param.detach()
    optimizer = surestep.Muon(params, matrices="stacked", state_bits=4, ns_steps=0)
    assert extra_megabytes(optimizer.step) < 128


def test_saving_and_loading_have_no_full_size_temporary(setup):
    param = Parameter(torch.ones(4096, 6144, dtype=setup.dtype))
    param.grad = torch.ones_like(param)
    optimizer, other = setup.build([param]), setup.build([param])
    optimizer.step()
    assert extra_megabytes(optimizer.state_dict) < 32
    saved = optimizer.state_dict()
    assert extra_megabytes(lambda: other.load_state_dict(saved)) < 32


def test_stepping_in_backward_trains_in_3_2_bytes_a_parameter():
    # Small chunks in glibc's thread cache keep freed gradients from merging. On torch 2.16 that
    # adds up to 0.3 bytes a parameter, at random, to a backward pass with no optimizer at all.
    no_cache = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    output = run_python("-m", "benchmarks.memory", "--only=in_backward", **no_cache)
    assert 3 < float(output.split()[-1]) <= 3.2
