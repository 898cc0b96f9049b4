"""Sharded state on one GPU. `make gpu-check` runs these."""

import os

import pytest
import torch
from torch import distributed

import surestep
from tests.backends.triton.test_gpu import no_waits
from tests.distributed import wrappers
from tests.distributed.test_checkpoints import MODES, load, resume, save
from tests.support import ADAM_SETUPS, BF16, assert_identical, needs_gpu

pytestmark = needs_gpu


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    torch.cuda.set_device(0)
    store = distributed.HashStore()
    backend = os.environ.get("SURESTEP_TEST_COLLECTIVES", "cpu:gloo,cuda:nccl")
    distributed.init_process_group(backend, store=store, rank=0, world_size=1)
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


def test_a_clipped_step_of_sharded_muon_never_waits():
    model = wrappers.wrap(wrappers.new_model(BF16, "cuda"), "fsdp2")
    matrices = [param for param in model.parameters() if param.dim() == 2]
    optimizer = surestep.Muon(matrices, max_grad_norm=1.0)
    model(wrappers.batch(0, 0).to("cuda", BF16)).backward()
    optimizer.step()
    with no_waits():
        optimizer.step()


def test_a_full_state_dict_of_offloaded_and_compensated_micro_adam_loads(tmp_path):
    from torch.distributed.fsdp import CPUOffloadPolicy

    runs = []
    for _ in range(2):
        model = wrappers.new_model(BF16, "cuda")
        wrappers.wrap(model, "fsdp2", offload_policy=CPUOffloadPolicy())
        runs.append((model, surestep.MicroAdam(model.parameters(), weight_rounding="compensated")))
    runs[0][0](wrappers.batch(0, 0).to("cuda", BF16)).backward()
    runs[0][1].step()
    save(*runs[0], tmp_path, "full")
    load(*runs[1], tmp_path, "full")
    assert_identical(*(wrappers.local_state(optimizer) for _, optimizer in runs))


@pytest.mark.parametrize("setup", ADAM_SETUPS, ids=str)
def test_offloaded_shards_go_to_the_cpu_kernel_and_are_saved_from_there(setup):
    from torch.distributed.fsdp import CPUOffloadPolicy

    model = wrappers.new_model(setup.dtype, "cuda")
    wrappers.wrap(model, "fsdp2", offload_policy=CPUOffloadPolicy())
    optimizer = setup.build(model.parameters(), backend="auto")
    model(wrappers.batch(0, 0).to("cuda", setup.dtype)).backward()
    optimizer.step()
    assert {row.backend for row in surestep.describe(optimizer).parameters} == {"llvm"}
    saved = optimizer.state_dict()
    assert saved["state"][0]["exp_avg"].to_local().is_cpu
    optimizer.load_state_dict(saved)
