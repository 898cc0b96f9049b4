"""Clipping inside the step, and stepping in the backward pass, under each wrapper."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

import surestep
from surestep.backward import buckets
from surestep.backward.spent import receipt_of
from surestep.sharding import shards
from tests.distributed import wrappers
from tests.distributed.wrappers import RANKS, build, fit, local_state, new_model, whole
from tests.support import SETUPS, Setup, assert_identical, gradient

ADAMW = Setup("adamw", surestep.AdamW)


def clip_under(wrapper, backend):
    model, optimizer = build(ADAMW, wrapper, max_grad_norm=0.01, backend=backend)
    plain = new_model()
    reference = torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-4, weight_decay=0.1)
    for step in range(3):
        wrappers.backward(model, wrapper, step)
        for param, sharded in zip(plain.parameters(), model.parameters()):
            param.grad = whole(sharded.grad)
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
        reference.step()
        optimizer.step()
        assert norm > 0.01
        torch.testing.assert_close(optimizer.grad_norm, norm)
        wrappers.assert_same_on_every_rank(optimizer.grad_norm)
    expected = [param.detach() for param in plain.parameters()]
    torch.testing.assert_close(wrappers.whole_weights(model), expected, rtol=2e-6, atol=2e-6)
    if wrapper == "ddp":
        return

    # The last rank alone has the NaN, be it in a shard, in a replica or in a plain tensor.
    before = local_state(optimizer)
    for count, param in enumerate([model.up.weight, model.down.bias, model.five.weight], 1):
        wrappers.backward(model, wrapper, 3)
        if distributed.get_rank() == distributed.get_world_size() - 1:
            shards.local(param.grad).view(-1)[0] = math.nan
        optimizer.step()
        assert optimizer.skipped_steps == count
    assert_identical(local_state(optimizer), before)


@pytest.mark.parametrize("backend", ["llvm", "portable"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "hsdp", "tp", "fsdp2-tp"])
def test_clipping_uses_the_global_norm_and_skips_on_every_rank(ranks, wrapper, backend):
    ranks(RANKS[wrapper], clip_under, wrapper, backend)


def clip_mixed_placements():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    homes = [(grid, [Replicate(), Shard(1)]), (grid["rows"], [Shard(0)])]
    homes += [(grid["columns"], [Replicate()]), (grid["columns"], [Shard(0)])]
    values = [gradient(torch.ones(5, 7), 0, index) for index in range(5)]
    params = [nn.Parameter(distribute_tensor(torch.ones(5, 7), *home)) for home in homes]
    for param, value, home in zip(params, values, homes):
        param.grad = distribute_tensor(value, *home)
    params[2].grad = DTensor.from_local(values[2] / 2, grid["columns"], [Partial()])
    params.append(nn.Parameter(torch.ones(5, 7)))
    params[-1].grad = values[-1]
    optimizer = surestep.MicroAdam(params, max_grad_norm=1.0)
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, torch.stack(values).norm())

    # A rank with no gradient at all still joins the others' collectives.
    if distributed.get_rank() == 3:
        optimizer.zero_grad()
    params[2].grad = None
    optimizer.step()
    wrappers.assert_same_on_every_rank(optimizer.grad_norm)


def test_each_shard_counts_once_on_any_mix_of_meshes(ranks):
    ranks(4, clip_mixed_placements)


def refuse_a_partial_view():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for wrapper, fix in (("fsdp1", "FSDP model's"), ("fsdp1-orig", "FSDP model's"), ("zero", "nn")):
        with pytest.raises(ValueError, match=f"{fix}.*clip_grad_norm_"):
            build(ADAMW, wrapper, max_grad_norm=1.0)
        model, optimizer = build(ADAMW, wrapper, max_grad_norm=None)
        fit(model, optimizer, wrapper, steps=1)
        with pytest.raises(ValueError, match=f"{fix}.*clip_grad_norm_"):
            getattr(optimizer, "optim", optimizer).max_grad_norm = 1.0
    hidden = functools.partial(surestep.AdamW, max_grad_norm=1.0)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(new_model().parameters(), hidden)

    early = hidden((model := new_model()).parameters())
    with pytest.raises(ValueError, match="FSDP1"):
        fit(wrappers.wrap(model, "fsdp1-orig"), early, "fsdp1-orig")
    assert not early.state


def test_clipping_by_a_local_norm_is_refused(ranks):
    ranks(3, refuse_a_partial_view)


@mock.patch.object(buckets, "capacity", mock.Mock(return_value=4096))
def step_in_backward_under(wrapper, setup):
    (model, optimizer), (plain_model, plain) = build(setup, wrapper), build(setup, wrapper)
    handle = surestep.step_in_backward(optimizer)
    model.to("cpu")
    for step in range(3):
        batch = wrappers.batch(step, wrappers.data_ranks(wrapper)[0]).to(setup.dtype)
        if step == 1:
            with handle.pause():
                model(-batch).backward()
            plain_model(-batch).backward()
        model(batch).backward()
        plain_model(batch).backward()
        assert all(receipt_of(param.grad) for param in model.parameters())
        if wrapper in ("fsdp2", "hsdp"):  # torch's clipping refuses a mix of meshes.
            norms = [
                nn.utils.clip_grad_norm_(m.parameters(), math.inf) for m in (model, plain_model)
            ]
            torch.testing.assert_close(*map(whole, norms))
        for each in (optimizer, plain):
            each.step()
            each.zero_grad(set_to_none=step != 1)
    assert_identical(local_state(optimizer), local_state(plain))
    model(batch).backward()
    with pytest.raises(ValueError, match="trainer that clips"):
        nn.utils.clip_grad_norm_(model.up.weight, 1e6)


@pytest.mark.parametrize(
    ("wrapper", "setup"),
    [*(("fsdp2", setup) for setup in SETUPS), ("hsdp", SETUPS[1]), ("fsdp2-tp", SETUPS[2])],
    ids=str,
)
def test_stepping_in_backward_equals_ordinary_steps(ranks, wrapper, setup):
    ranks(RANKS[wrapper], step_in_backward_under, wrapper, setup)


def refuse_late_reduction():
    from torch.distributed._composable import replicate

    for wrapper, name in (("ddp", "Distributed"), ("zero", "Distributed"), ("fsdp1", "FSDP1")):
        model, optimizer = build(ADAMW, wrapper)
        ours = getattr(optimizer, "optim", optimizer)
        with pytest.raises(ValueError, match=name):  # noqa: PT012
            surestep.step_in_backward(ours)
            fit(model, optimizer, wrapper)
        assert not ours.state
    for wrap in (nn.parallel.DistributedDataParallel, replicate):
        optimizer = ADAMW.build((model := new_model()).parameters())
        surestep.step_in_backward(optimizer)
        with pytest.raises(ValueError, match="DistributedDataParallel"):
            fit(wrap(model), optimizer, "ddp")
        assert not optimizer.state


def test_stepping_in_backward_is_refused_where_gradients_are_reduced_later(ranks):
    ranks(2, refuse_late_reduction)
