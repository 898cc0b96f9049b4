"""Muon on real ranks."""

import copy
import math
import pickle
from collections import Counter
from functools import cache
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.nn import Parameter

import surestep
from surestep.backends.contract import Hyper
from surestep.rules.declarations import GRAD_SCALE
from surestep.rules.muon import Iteration, Muon
from surestep.sharding import shards
from surestep.sharding.boxes import pieces
from surestep.step.matrices import newton_schulz, passes, waves
from tests.distributed.test_checkpoints import MODES, fit_on_six_batches, load, save
from tests.distributed.wrappers import (
    RANKS,
    assert_same_on_every_rank,
    fit,
    local_state,
    new_model,
    whole,
    whole_weights,
    wrap,
)
from tests.rules.plain_muon import PlainMuon
from tests.support import BF16, FP32, assert_identical, combinations, gradient

FP64 = torch.float64


@cache
def mesh_of(*sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", sizes, mesh_dim_names=tuple("012"[: len(sizes)]))


def spread(value, mesh, dims):
    """`dims` has the tensor's dimension that each of the mesh's shards, or None."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    return distribute_tensor(value, mesh, [Replicate() if d is None else Shard(d) for d in dims])


def set_gradients(params, step):
    from torch.distributed.tensor import distribute_tensor

    for index, param in enumerate(params):
        grad = gradient(torch.empty(param.shape, dtype=param.dtype), step, index)
        is_sharded = shards.is_dtensor(param)
        param.grad = (
            distribute_tensor(grad, param.device_mesh, param.placements) if is_sharded else grad
        )


GROUPS = [
    ({}, [(7, 12), (12, 7), (7, 12), (1, 9), (9, 1), (2, 2)]),
    ({"matrices": "flattened"}, [(5, 3, 2, 2)]),
    ({"matrices": "stacked"}, [(5, 8, 8), (1, 6, 4), (131, 3, 5), (3, 2, 4, 6)]),
    ({"split_rows": (6, 2, 3)}, [(11, 5)]),
    ({"matrices": "stacked", "split_rows": (2, 5)}, [(3, 7, 4)]),
    ({"matrices": "transposed", "split_rows": (4, 5)}, [(6, 9)]),
]
TODAYS = {"ns_coefficients": "polar_express", "normuon_beta": 0.9, "cautious_decay": True}
GROUPS += [(options | TODAYS, shapes) for options, shapes in GROUPS]


def laid_out_on(sizes, dims):
    """Return what shards a value, and the `replica_group`, which is the first of `sizes` if any."""
    if len(dims) == len(sizes):
        return lambda value: spread(value, mesh_of(*sizes), dims), None
    mesh = mesh_of(*sizes)
    return lambda value: spread(value, mesh["1"], dims) if dims else value, mesh["0"]


def follow_the_plain_loop(sizes, dims, backend, wave_bytes):
    (shard, replicas), runs = laid_out_on(sizes, dims), []
    passes.shares.cache_clear()
    for place in (shard, lambda value: value):
        groups = [
            {"params": [Parameter(place(gradient(torch.empty(s, dtype=FP64), 9))) for s in shapes]}
            | options
            for options, shapes in GROUPS
        ]
        groups.append({"params": [Parameter(torch.ones(3, 4, dtype=FP64))]})
        optimizer = (
            PlainMuon(groups, lr=0.1)
            if runs
            else surestep.Muon(groups, lr=0.1, backend=backend, replica_group=replicas)
        )
        params = [param for group in optimizer.param_groups for param in group["params"]]
        with mock.patch.object(waves, "WAVE_BYTES", wave_bytes):
            for step in range(3):
                set_gradients(params, step)
                optimizer.step()
        assert runs or {entry["step"].item() for entry in optimizer.state.values()} == {3}
        runs.append(list(map(whole, params)))
    passes.shares.cache_clear()
    torch.testing.assert_close(*runs, rtol=1e-9, atol=1e-9)
    assert_same_on_every_rank(runs[0])


LAYOUTS = [
    ((1,), (0,)),
    ((3,), (0,)),
    ((3,), (1,)),
    ((2,), (None,)),
    ((2, 2), (None, 0)),
    ((2, 2), (0, 1)),
    ((2, 2), (0, 0)),
    ((2, 2), (1, None)),
    ((3,), ()),
    ((2, 2), (0,)),
]


@combinations(layout=LAYOUTS, backend=["llvm", "portable"], wave_bytes=[waves.WAVE_BYTES, 1200])
def test_any_placement_with_uneven_and_empty_shards_follows_the_plain_loop(ranks, case):
    sizes, dims = case["layout"]
    ranks(math.prod(sizes), follow_the_plain_loop, sizes, dims, case["backend"], case["wave_bytes"])


def share_out(sizes, dims, shape, collectives):
    (shard, replicas), sizes_seen = laid_out_on(sizes, dims), []
    params = [Parameter(shard(torch.ones(shape))) for _ in range(24 // math.prod(shape[:-2]))]
    optimizer = surestep.Muon(params, matrices="stacked", replica_group=replicas)
    set_gradients(params, 0)
    real = newton_schulz.orthogonalise

    def recording(stack, *how):
        sizes_seen.append(stack.shape)
        real(stack, *how)

    with (
        mock.patch.object(newton_schulz, "orthogonalise", recording),
        mock.patch.object(
            distributed, "all_to_all_single", wraps=distributed.all_to_all_single
        ) as calls,
    ):
        optimizer.step()
    assert sizes_seen == [(24 // distributed.get_world_size(), *shape[-2:])]
    assert optimizer.state[params[0]]["momentum_buffer"].shape == shards.local(params[0]).shape
    assert calls.call_count == collectives


@pytest.mark.parametrize(
    ("sizes", "dims", "shape", "collectives"),
    [
        ((3,), (0,), (16, 40), 2),
        ((2, 2), (None, 0), (16, 40), 3),
        ((2, 2), (0, 1), (16, 40), 4),
        ((3,), (0,), (6, 16, 40), 0),
        ((3,), (2,), (6, 16, 40), 2),
        ((2,), (), (16, 40), 1),
        ((3,), (), (16, 40), 0),
    ],
    ids=["fsdp2", "hsdp", "fsdp2 and tp", "whole experts", "experts under tp", "ddp", "broadcasts"],
)
def test_each_matrix_has_one_owner_and_each_rank_as_many(ranks, sizes, dims, shape, collectives):
    ranks(math.prod(sizes), share_out, sizes, dims, shape, collectives)


def test_the_work_of_unlike_matrices_is_shared_out_evenly():
    rule = Muon(True, Iteration(((3, -4, 2),), 0), "original", None, None)
    shapes = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    sources = tuple(
        waves.Source(
            rule,
            s,
            tuple(((i,), (run, range(s[1]))) for i, run in enumerate(pieces(range(s[0]), 8))),
            False,
        )
        for s in shapes * 32
    )
    found = waves.sorted_into_waves(sources, waves.capacity(sources, 2))
    slowest = total = 0
    for wave in found:
        work = Counter()
        for item, owner in wave.owners.items():
            work[owner] += item.cost
        slowest, total = slowest + max(work.values()), total + work.total()
    assert slowest < 1.05 * total / 8
    assert len(found) < 20


@pytest.mark.parametrize("sizes", [(8, 1), (4, 2)], ids=["ddp", "hsdp"])
def test_replicas_all_have_work_though_one_matrix_fills_a_ranks_scratch(sizes):
    rule = Muon(True, Iteration(((3, -4, 2),), 0), "original", None, None)
    runs = list(enumerate(pieces(range(8192), sizes[1])))
    held = tuple(((r, i), (run, range(8192))) for r in range(sizes[0]) for i, run in runs)
    sources = (waves.Source(rule, (8192, 8192), held, False),) * 16
    found = waves.sorted_into_waves(sources, waves.capacity(sources, 2))
    assert [len({*wave.owners.values()}) for wave in found] == [8, 8]


def miss_gradients(clip):
    mesh, rank = mesh_of(3), distributed.get_rank()
    params = [Parameter(spread(torch.ones(6, 8), mesh, (0,))) for _ in range(4)]
    optimizer = surestep.Muon(params, lr=0.1, max_grad_norm=clip, normuon_beta=0.9)
    for step, missing in enumerate([[], [0], [rank], range(4) if rank else [], range(4), []]):
        set_gradients(params, step)
        for index in missing:
            params[index].grad = None
        before = [shards.local(param).clone() for param in params]
        optimizer.step()
        moved = [not torch.equal(shards.local(p), old) for p, old in zip(params, before)]
        assert moved == [index not in missing for index in range(4)]
    if clip:
        before = local_state(optimizer)
        shards.local(params[0].grad)[0] = math.nan if rank == 1 else 0
        optimizer.step()
        assert_identical(local_state(optimizer), before)
    assert all(whole(param).isfinite().all() for param in params)


@pytest.mark.parametrize("clip", [None, 1.0])
def test_a_missing_gradient_on_any_rank_hangs_none(ranks, clip):
    ranks(3, miss_gradients, clip)


def skip_unawares():
    """Rank 1 acts as a GPU does in a steady step, and leaves the skipping to its kernels."""
    mesh, is_gpu = mesh_of(2), distributed.get_rank() == 1
    params = [Parameter(spread(torch.ones(6, 8), mesh, (0,))) for _ in range(2)]
    optimizer = surestep.Muon(params, max_grad_norm=1.0, backend="portable", normuon_beta=0.9)
    set_gradients(params, 0)
    optimizer.step()
    before = local_state(optimizer)
    shards.local(params[0].grad)[0] = math.nan

    def scaled(hyper, scale):
        return Hyper(hyper.values, {(0, GRAD_SCALE): scale})

    if is_gpu:
        optimizer._planner._plans[0].uses_cpu = False
    scale = optimizer._clipper.scale
    unread = type("Unread", (torch.Tensor,), {"is_cpu": not is_gpu})
    optimizer._clipper.scale = lambda *given: scale(*given).as_subclass(unread)
    with mock.patch.object(Hyper, "scaled", lambda h, x: scaled(h, torch.tensor(x.item()))):
        optimizer.step()
    assert_identical(local_state(optimizer), before)
    assert all(whole(param).isfinite().all() for param in params)


def test_a_rank_that_knows_of_a_skip_exchanges_matrices_with_one_that_does_not(ranks):
    ranks(2, skip_unawares)


OPTIONS = {"eps": 1e-4, "adamw_lr": 0.003, **TODAYS}


def build(wrapper, dtype=FP32, **options):
    model = wrap(new_model(dtype), wrapper)
    options["replica_group"] = distributed.group.WORLD
    return model, surestep.MuonAdamW(model, **{"lr": 0.01, **OPTIONS, **options})


def follow_an_unsharded_run(wrapper):
    model, optimizer = build(wrapper, FP64, max_grad_norm=0.01)
    reference = surestep.MuonAdamW(plain := new_model(FP64), lr=0.01, max_grad_norm=0.01, **OPTIONS)
    for step in range(3):
        fit(model, optimizer, wrapper, steps=1, start=step)
        for ours, theirs in zip(model.parameters(), plain.parameters()):
            theirs.grad = whole(ours.grad)
        reference.step()
    torch.testing.assert_close(whole_weights(model), whole_weights(plain), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "hsdp", "tp", "fsdp2-tp"])
def test_under_each_wrapper_it_follows_an_unsharded_run(ranks, wrapper):
    ranks(RANKS[wrapper], follow_an_unsharded_run, wrapper)


def resume(wrapper, mode, compact, folder):
    options = {"state_bits": 8, "weight_rounding": "compensated", "compact_checkpoints": compact}
    unbroken, resumed = build(wrapper, BF16, **options), build(wrapper, BF16, lr=0.5, **options)
    fit(*unbroken, wrapper)
    save(*unbroken, folder, mode)
    load(*resumed, folder, mode)
    for run in (unbroken, resumed):
        fit(*run, wrapper, steps=2, start=3)
    assert_identical(local_state(resumed[1]), local_state(unbroken[1]))
    if wrapper == "ddp":
        assert_same_on_every_rank(local_state(resumed[1]))


@combinations(wrapper=["ddp", "fsdp2", "fsdp2-tp"], mode=list(MODES), compact=[False, True])
def test_resume_is_bit_for_bit_and_so_are_replicas(ranks, case, tmp_path):
    ranks(RANKS[case["wrapper"]], resume, *case.values(), tmp_path)


def go_on(folder, is_first):
    model, optimizer = build("fsdp2", FP64)
    if is_first:
        fit_on_six_batches(model, optimizer, 0)
        save(model, optimizer, folder, "sharded")
    else:
        load(model, optimizer, folder, "sharded")
    fit_on_six_batches(model, optimizer, 3)
    weights = whole_weights(model)
    if not is_first:
        # The model's loss is in fp32.
        torch.testing.assert_close(weights, torch.load(folder / "end.pt"), rtol=0, atol=1e-5)
    elif distributed.get_rank() == 0:
        torch.save(weights, folder / "end.pt")


def test_a_checkpoint_of_two_ranks_goes_on_on_three(ranks, tmp_path):
    ranks(2, go_on, tmp_path, True)
    ranks(3, go_on, tmp_path, False)


def copy_and_pickle():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, optimizer = build("ddp")
    assert copy.deepcopy(optimizer).replica_group is distributed.group.WORLD
    fit(model, optimizer, "ddp", steps=1)
    restored = pickle.loads(pickle.dumps(optimizer))
    with pytest.raises(RuntimeError, match="replica_group again"):
        restored.step()
    restored.replica_group = None
    restored.step()
    with pytest.raises(ValueError, match="replica_group cannot be used under ZeroRedundancy"):
        ZeroRedundancyOptimizer(
            [Parameter(torch.ones(2, 2)) for _ in "ab"], surestep.Muon, replica_group=mesh_of(2)
        )


def test_a_replica_group_is_shared_by_a_copy_and_asked_for_after_a_pickle(ranks):
    ranks(2, copy_and_pickle)


def refuse_flat_parameters(wrapper):
    model = wrap(new_model(), wrapper)
    for make in (surestep.MuonAdamW, lambda model: surestep.Muon(model.parameters())):
        with pytest.raises(ValueError, match="under FSDP1, which flattens"):
            make(model)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp1-orig"])
def test_fsdp1_is_refused(ranks, wrapper):
    ranks(2, refuse_flat_parameters, wrapper)
