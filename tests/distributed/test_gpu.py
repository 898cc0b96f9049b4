"""Sharded state on one GPU. `make gpu-check` runs these."""

import pytest
import torch
from torch import distributed

import surestep
from tests.distributed import wrappers
from tests.distributed.test_checkpoints import MODES, resume
from tests.support import ADAM_SETUPS, assert_identical, needs_gpu

pytestmark = needs_gpu


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    torch.cuda.set_device(0)
    store = distributed.HashStore()
    distributed.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrapper", ["fsdp2", "ddp"])
def test_resume_is_bit_for_bit(setup, wrapper, mode, tmp_path):
    resume(setup, wrapper, mode, tmp_path, "cuda")


def test_stepping_in_backward_under_fsdp2_equals_ordinary_steps(setup):
    states = []
    for in_backward in (True, False):
        model = wrappers.wrap(wrappers.new_model(setup.dtype, "cuda"), "fsdp2")
        optimizer = setup.build(model.parameters(), backend="auto")
        if in_backward:
            surestep.step_in_backward(optimizer)
        for step in range(3):
            model(wrappers.batch(step, 0).to("cuda", setup.dtype)).backward()
            optimizer.step()
            optimizer.zero_grad()
        states.append(wrappers.local_state(optimizer))
    assert_identical(*states)


@pytest.mark.parametrize("setup", ADAM_SETUPS, ids=str)
def test_offloaded_shards_go_to_the_cpu_kernel_and_are_saved_from_there(setup):
    from torch.distributed.fsdp import CPUOffloadPolicy

    model = wrappers.new_model(setup.dtype, "cuda")
    wrappers.wrap(model, "fsdp2", offload_policy=CPUOffloadPolicy())
    optimizer = setup.build(model.parameters(), backend="auto")
    model(wrappers.batch(0, 0).to("cuda", setup.dtype)).backward()
    optimizer.step()
    assert {row.backend for row in surestep.describe(optimizer).parameters} == {"numba"}
    saved = optimizer.state_dict()
    assert saved["state"][0]["exp_avg"].to_local().is_cpu
    optimizer.load_state_dict(saved)
