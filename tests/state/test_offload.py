"""`offload_state`. Nothing here waits by itself between a step and what follows it."""

import gc

import pytest
import torch

import surestep
from surestep.state import offload
from tests.backends.triton.test_gpu import GPU, no_waits
from tests.backward.test_grad_bits import backward
from tests.support import (
    BF16,
    ELEMENTWISE_SETUPS,
    Setup,
    all_params,
    assert_identical,
    needs_gpu,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)
from tests.tools.test_ema import follow, values, weights


def pair(setup, **options):
    return [setup.build(setup.params(GPU), GPU, offload_state=x, **options) for x in (True, False)]


def places(optimizer):
    entries = optimizer.state.values()
    return {offload.is_offloaded(x) for e in entries for x in e.values() if x.is_cuda and x.dim()}


def test_it_changes_nothing_on_a_cpu(setup):
    runs = [setup.build(setup.params(), offload_state=x) for x in ("true", False)]
    train(*runs)
    assert_identical(*map(snapshot, runs))


@pytest.mark.parametrize(
    ("device", "system", "release"),
    [("xpu", "Linux", ""), ("cuda", "Windows", ""), ("cuda", "Linux", "6.6-microsoft-standard")],
)
def test_it_is_refused_where_it_may_not_work(device, system, release, monkeypatch):
    monkeypatch.setattr(offload.platform, "system", lambda: system)
    monkeypatch.setattr(offload.platform, "release", lambda: release)
    with pytest.raises(ValueError, match="offload_state cannot be used on"):
        offload.require(True, torch.device(device))


@needs_gpu
def test_on_a_gpu_it_gives_the_same_bits_through_edits_saves_and_loads(setup):
    runs = pair(setup, max_grad_norm=1.0)
    train(*runs)
    assert_identical(*map(snapshot, runs))
    for run in runs:
        train(run, steps=1)
        saved = through_a_file(run.state_dict())
        train(run, steps=1)
        run.load_state_dict(saved)
        assert places(run) == {run is runs[0]}
        train(run, steps=1)
        for key, value in run.state[all_params(run)[0]].items():
            if key in ("exp_avg", "momentum_buffer", "values"):
                value[3:9] = 0
        train(run, steps=1)
        set_gradients(run, 0)
        with no_waits():
            run.step()
    assert_identical(*map(snapshot, runs))
    assert list(map(places, runs)) == [{True}, {False}]


@needs_gpu
@pytest.mark.parametrize("kind", [surestep.Prodigy, surestep.AdamWScheduleFree, surestep.Muon])
def test_on_a_gpu_other_rules_and_8_bit_gradients_give_the_same_bits(kind):
    setup, runs = Setup("", kind, BF16), []
    for is_offloaded in (True, False):
        params = setup.params(GPU, [(67, 65), (3, 5)])
        runs.append(kind(params, state_bits=8, grad_bits=8, offload_state=is_offloaded))
        getattr(runs[-1], "train", bool)()
        for step in range(2):
            backward(params, step), backward(params, step + 2)
            runs[-1].step(), runs[-1].zero_grad()
    assert_identical(*map(snapshot, runs))
    assert places(runs[0]) == {True}


@needs_gpu
def test_on_a_gpu_it_takes_the_states_size_of_host_memory_and_can_be_switched():
    setup = Setup("", surestep.AdamW, BF16, {"state_bits": 8})
    params = setup.params(GPU, [(300, 129), (64, 65), (33,), (0,)])
    set_gradients(optimizer := setup.build(params, GPU, offload_state=True), 0)
    train(setup.build(setup.params(GPU), GPU), steps=1)
    gc.collect()
    before, size = torch.cuda.memory_allocated(), surestep.describe(optimizer).state_bytes
    optimizer.step()
    assert torch.cuda.memory_allocated() - before < 0.15 * size
    slab = optimizer.state[params[0]]["exp_avg"].untyped_storage().surestep_slab
    assert 0.99 * size < slab.nbytes < 1.01 * size
    for is_offloaded in (False, True):
        optimizer.param_groups[0]["offload_state"] = is_offloaded
        train(optimizer, steps=1)
        assert offload.is_offloaded(optimizer.state[params[0]]["exp_avg"]) == is_offloaded


@needs_gpu
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_on_a_gpu_state_may_be_freed_while_its_step_is_queued(device, monkeypatch):
    if int(device[-1]) >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    released, release = [], offload._release
    gc.collect()
    monkeypatch.setattr(offload, "_release", lambda *how: released.append(release(*how)))
    runs = pair(ELEMENTWISE_SETUPS[0])
    for run in runs:
        for param in all_params(run):
            param.data = param.data.to(device)
        train(run)
        with torch.cuda.stream(side := torch.cuda.Stream(device)):
            side.wait_stream(torch.cuda.default_stream(device))
            run.step()
        assert len(released) == (run is runs[1])
        run.state.clear()
        side.synchronize()
    assert len(released) == 1
    assert_identical(*map(all_params, runs))


@needs_gpu
def test_on_a_gpu_an_offloaded_average_has_the_same_bits():
    params = weights(BF16, "cuda")
    runs = [surestep.EMA(params, offload_state=x) for x in (True, False)]
    follow(params, *runs, steps=range(4))
    runs[0].load_state_dict(runs[0].state_dict())
    follow(params, *runs, steps=range(4, 6))
    assert_identical(*map(values, runs))
    shadow = runs[0].shadow_params[0]
    assert all(map(offload.is_offloaded, [shadow, runs[0]._state[shadow]["weight_residual"]]))
