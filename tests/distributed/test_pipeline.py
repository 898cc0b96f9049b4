"""Stages of a pipeline share one norm."""

import copy
import math
import pickle

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

import surestep
from tests.distributed import wrappers
from tests.support import gradient, refused


def on_two_stages():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    whole[1].weight.data *= 20
    rank, x, y = distributed.get_rank(), torch.randn(4, 8), torch.randn(4, 8)
    part, loss = copy.deepcopy(whole[rank]), nn.MSELoss()
    schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, loss)
    optimizer = surestep.SGD(
        part.parameters(), 0.1, max_grad_norm=0.5, grad_norm_group=distributed.group.WORLD
    )
    reference = torch.optim.SGD(whole.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        reference.zero_grad()
        schedule.step(target=y) if rank else schedule.step(x)
        optimizer.step()
        # From 2.7 the schedule takes the mean of the micro-batches' gradients, and not their sum.
        (loss(whole(x), y) * (1 if torch.__version__ >= "2.7" else 2)).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
        reference.step()
        assert norm > 0.5
        torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(part.state_dict(), whole[rank].state_dict())

    part.weight.grad[0, 0] = math.nan if rank else 0
    optimizer.step()
    assert optimizer.skipped_steps == 1
    torch.testing.assert_close(part.state_dict(), whole[rank].state_dict())

    # A stage with no gradient at all still joins in.
    if rank:
        optimizer.zero_grad()
    optimizer.step()
    wrappers.assert_same_on_every_rank(optimizer.grad_norm)

    assert copy.deepcopy(optimizer).grad_norm_group is distributed.group.WORLD
    restored = pickle.loads(pickle.dumps(optimizer))
    with refused(restored, RuntimeError, "Set optimizer.grad_norm_group again"):
        restored.step()
    restored.grad_norm_group = distributed.group.WORLD
    restored.step()


def test_two_stages_clip_and_skip_as_the_whole_model_does(ranks):
    ranks(2, on_two_stages)


def on_sharded_stages():
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    grads = [gradient(torch.ones(5, 7), 0, stage) for stage in range(2)]
    param = nn.Parameter(distribute_tensor(torch.ones(5, 7), mesh["dp"], [Shard(0)]))
    param.grad = distribute_tensor(grads[mesh.get_local_rank("pp")], mesh["dp"], [Shard(0)])
    optimizer = surestep.AdamW([param], max_grad_norm=1.0, grad_norm_group=mesh["pp"])
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, torch.stack(grads).norm())
    optimizer.grad_norm_group = distributed.group.WORLD
    with pytest.raises(ValueError, match="would count more than once"):
        optimizer.step()


def test_sharded_stages_count_each_shard_once(ranks):
    ranks(4, on_sharded_stages)
