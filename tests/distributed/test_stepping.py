import dataclasses

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

import surestep
from surestep.sharding import shards
from surestep.state.coded import stored_tensors
from tests.distributed import wrappers
from tests.distributed.wrappers import RANKS, batch, build, fit, new_model, whole, whole_weights
from tests.support import (
    BF16,
    ELEMENTWISE_SETUPS,
    FP32,
    SETUPS,
    Setup,
    all_params,
    assert_identical,
    gradient,
    train,
)


def fit_unsharded(model, optimizer, count, steps=3, start=0, after_step=lambda: None):
    for step in range(start, start + steps):
        optimizer.zero_grad()
        (sum(model(batch(step, index)) for index in range(count)) / count).backward()
        optimizer.step()
        after_step()


def train_under(wrapper, setup):
    model, optimizer = build(setup, wrapper)
    inner, before = getattr(optimizer, "optim", optimizer), whole_weights(model)
    fit(model, optimizer, wrapper)
    after = whole_weights(model)
    wrappers.assert_same_on_every_rank(after)
    assert all(not torch.equal(old, new) for old, new in zip(before, after))
    for param, row in zip(all_params(inner), surestep.describe(inner).parameters):
        assert (row.backend, row.numel) == ("llvm", shards.local(param).numel())
        live = [
            value.nbytes
            for key, value in stored_tensors(inner.state[param]).items()
            if key != "shard"
        ]
        assert sum(live) == row.state_bytes or not row.numel

    # With fp32 weights there is a reference: the plain loop's unsharded run, and for MicroAdam,
    # whose blocks are the shard's own, its own run on plain copies of the shards.
    model, optimizer = build(setup := dataclasses.replace(setup, dtype=FP32), wrapper)
    if setup.optimizer is surestep.MicroAdam:
        params = list(model.parameters())
        copies = [nn.Parameter(shards.local(param).detach().clone()) for param in params]
        plain = setup.build(copies, lr=0.01, eps=1e-4)
        for step in range(3):
            wrappers.backward(model, wrapper, step)
            for copy, param in zip(copies, params):
                copy.grad = None if param.grad is None else shards.local(param.grad)
            plain.step()
            optimizer.step()
        assert_identical([shards.local(param).detach() for param in params], copies)
        return
    fit(model, optimizer, wrapper)
    theirs = setup.reference((reference := new_model()).parameters(), lr=0.01, eps=1e-4)
    fit_unsharded(reference, theirs, wrappers.data_ranks(wrapper)[1])
    start, ours, expected = (
        nn.utils.parameters_to_vector(whole_weights(each))
        for each in (new_model(), model, reference)
    )
    allowed = {None: 1e-4, 8: 0.03, 4: 0.15}[setup.options.get("state_bits")]
    assert (ours - expected).norm() <= setup.step_error(allowed) * (expected - start).norm()


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("wrapper", RANKS)
def test_the_kernel_runs_on_local_shards_and_replicas_stay_identical(ranks, wrapper, setup):
    ranks(RANKS[wrapper], train_under, wrapper, setup)


def same_bits(setup):
    from torch.distributed.tensor import distribute_tensor

    model, sharded = build(setup, "fsdp2")
    plain = setup.build(new_model(setup.dtype).parameters(), lr=0.01, eps=1e-4)
    for step in range(4):
        for index, param in enumerate(all_params(sharded)):
            grad = gradient(all_params(plain)[index], step, index)
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements)
        sharded.step()
    train(plain, steps=4)
    ours, expected = whole_weights(model), [param.detach() for param in all_params(plain)]
    assert_identical(ours[0], expected[0])
    formats = [[row.format for row in surestep.describe(o).parameters] for o in (sharded, plain)]
    assert formats[0] == formats[1]
    for actual, other, start in zip(ours, expected, new_model().parameters()):
        rounding = 4 * torch.finfo(setup.dtype).eps * other.float().norm()
        quantisation = {None: 0.01, 8: 0.05, 4: 0.4}[setup.options.get("state_bits")]
        # SGD's steps are not of the size of lr.
        is_sgd = setup.optimizer is surestep.SGD
        moved = (other - start).norm() if is_sgd else 4 * 0.01 * other.numel() ** 0.5
        assert (actual - other).float().norm() <= rounding + quantisation * moved


@pytest.mark.parametrize(
    "setup",
    [*ELEMENTWISE_SETUPS, Setup("adamw4-bf16", surestep.AdamW, BF16, {"state_bits": 4})],
    ids=str,
)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_aligned_shards_give_the_same_bits_on_any_number_of_ranks(ranks, size, setup):
    ranks(size, same_bits, setup)


def mixed_group(setup):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = [(line, [Shard(0)]), (square, [Replicate(), Shard(0)]), (line, [Replicate()]), None]
    values = setup.params(shapes=[(5, 1024)] * 4)

    def placed(tensor, layout):
        return tensor.clone() if layout is None else distribute_tensor(tensor.clone(), *layout)

    params = [nn.Parameter(placed(v.detach(), layout)) for v, layout in zip(values, layouts)]
    flags = {"fused": True} if hasattr(torch.optim, setup.optimizer.__name__) else {}
    sharded, plain = setup.build(params, **flags), setup.build(values)
    for step in range(3):
        for index, (param, layout) in enumerate(zip(params, layouts)):
            param.grad = placed(gradient(values[index], step, index), layout)
        if step == 1:
            part = gradient(values[0], step) * (distributed.get_rank() == 2)
            params[0].grad = DTensor.from_local(part, line, [Partial()])
        versions = [param._version for param in params]
        with CommDebugMode() as collectives:
            sharded.step()
        assert collectives.get_total_counts() == (step == 1)
        assert params[0].grad.placements[0].is_partial() == (step == 1)
        assert all(param._version > old for param, old in zip(params, versions))
    train(plain)
    assert_identical(list(map(whole, params)), [value.detach() for value in values])

    sharded.zero_grad(set_to_none=False)
    assert not any(shards.local(param.grad).any() for param in params)
    params[1].grad = distribute_tensor(values[1].grad, line, [Shard(0)])
    before = wrappers.local_state(sharded)
    with pytest.raises(RuntimeError, match="same device mesh"):
        sharded.step()
    assert_identical(wrappers.local_state(sharded), before)


def test_one_group_mixes_meshes_and_only_a_partial_gradient_needs_a_collective(ranks, setup):
    ranks(4, mixed_group, setup)


def compiled_and_scaled():
    model = wrappers.wrap(new_model(), "fsdp2")
    ours = surestep.AdamW(model.parameters(), lr=torch.tensor(0.01), eps=1e-4, fused=True)
    schedule, scaler = (
        torch.optim.lr_scheduler.ExponentialLR(ours, 0.5),
        torch.amp.GradScaler("cpu"),
    )

    @torch.compile
    def step():
        scaler.step(ours)

    for index in range(4):
        ours.zero_grad()
        scaler.scale(model(batch(index, distributed.get_rank()))).backward()
        step()
        scaler.update()
        schedule.step()

    reference = new_model()
    theirs = torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-4, foreach=False)
    after_step = torch.optim.lr_scheduler.ExponentialLR(theirs, 0.5).step
    fit_unsharded(reference, theirs, 2, steps=4, after_step=after_step)
    torch.testing.assert_close(whole_weights(model), whole_weights(reference))


def test_fsdp2_with_a_tensor_lr_a_scheduler_and_a_compiled_scaler_step(ranks):
    ranks(2, compiled_and_scaled)


def overflow_on_one_rank(setup):
    from torch.distributed import fsdp
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    model = wrappers.wrap(
        new_model(),
        "fsdp1-orig",
        device_mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")),
        sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD,
        mixed_precision=fsdp.MixedPrecision(torch.float16, torch.float16),
    )
    optimizer, scaler = setup.build(model.parameters()), ShardedGradScaler("cpu", init_scale=64.0)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model(batch(step, distributed.get_rank()))).backward()
        if step == 1 and distributed.get_rank() == 3:
            next(p.grad for p in model.parameters() if p.grad is not None)[0] = torch.inf
        before = wrappers.local_state(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if step == 1:
            assert_identical(wrappers.local_state(optimizer), before)
    assert {entry["step"].item() for entry in wrappers.local_state(optimizer)} == {2}
    assert scaler.get_scale() == 32
    wrappers.assert_same_on_every_rank(whole_weights(model))


def test_under_fsdp1_hybrid_shard_an_overflow_on_one_rank_skips_the_step_on_all(ranks, setup):
    ranks(4, overflow_on_one_rank, setup)


def average_state():
    optimizer = surestep.AdamW([param := nn.Parameter(torch.ones(64, 64))], state_bits=8)
    param.grad = torch.full_like(param, 10.0 * 2 ** distributed.get_rank())
    optimizer.step()
    distributed.all_reduce(moment := optimizer.state[param]["exp_avg"])
    assert moment.mean().item() == pytest.approx(3, rel=0.01)
    distributed.broadcast(optimizer.state[param]["exp_avg_sq"], 0)
    wrappers.assert_same_on_every_rank(optimizer.state[param]["exp_avg_sq"].clone())


def test_a_collective_writes_to_compressed_state(ranks):
    ranks(2, average_state)


def private_names():
    from surestep import _torch_private as private

    weight = wrappers.wrap(new_model(), "fsdp2").up.weight
    assert private.local_tensor(weight).data_ptr() == weight.to_local().data_ptr()
    assert private.distribution(weight) == (weight.device_mesh, weight.placements)
    assert not private.is_fsdp1_shard(weight)
    for wrapper in ("fsdp1", "fsdp1-orig"):
        assert all(map(private.is_fsdp1_shard, wrappers.wrap(new_model(), wrapper).parameters()))


def test_torchs_private_names_for_shards_still_mean_the_same(ranks):
    ranks(2, private_names)
