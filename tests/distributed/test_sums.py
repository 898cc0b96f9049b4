"""Rules with sums on real ranks."""

import pytest
import torch
from torch import distributed
from torch.nn import Parameter

import surestep
from surestep import Adafactor, AdamWScheduleFree, Prodigy
from tests.distributed.test_checkpoints import assert_both_go_on_alike, load, save
from tests.distributed.test_muon import mesh_of, spread
from tests.distributed.wrappers import (
    assert_same_on_every_rank,
    batch,
    fit,
    new_model,
    whole,
    whole_weights,
    wrap,
)
from tests.rules.every_sum import EverySum, PlainEverySum
from tests.support import BF16, FP32, assert_identical, gradient

KINDS = {
    "prodigy": (Prodigy, {"d0": 1e-4, "eps": 1e-4}),
    "prodigy-sliced": (Prodigy, {"d0": 1e-4, "eps": 1e-4, "slice_p": 11}),
    "adafactor": (Adafactor, {"beta1": 0.9, "eps": (1e-10, 1e-3)}),
    "schedule-free": (AdamWScheduleFree, {"eps": 1e-4}),
}


def follow_the_plain_loop(sizes, dims, backend):
    mesh, shapes = mesh_of(*sizes), [(7, 65), (7, 65), (1, 2), (2, 5, 3)]
    plain = [Parameter(gradient(torch.empty(shape), 9, i)) for i, shape in enumerate(shapes)]
    params = [Parameter(spread(param.detach().clone(), mesh, dims)) for param in plain]
    ours, reference = EverySum(params, backend=backend), PlainEverySum(plain)
    for step in range(4):
        for index, (param, twin) in enumerate(zip(params, plain)):
            twin.grad = None if index == step else gradient(twin, step, index)
            param.grad = None if index == step else spread(twin.grad, mesh, dims)
        ours.step(), reference.step()
    torch.testing.assert_close(list(map(whole, params)), [p.detach() for p in plain])
    assert_same_on_every_rank(ours.param_groups[0]["energy"])
    saved = ours.state_dict()
    for key in ("rows", "columns"):
        expected = reference.state[plain[3]][key].squeeze().float()
        torch.testing.assert_close(whole(saved["state"][3][key]), expected)
    ours.load_state_dict(saved)


@pytest.mark.parametrize(
    ("sizes", "dims", "backend"),
    [
        ((3,), (0,), "llvm"),
        ((3,), (0,), "portable"),
        ((3,), (1,), "llvm"),
        ((2, 2), (0, 1), "portable"),
        ((2, 2), (None, 0), "llvm"),
        ((2, 2), (1, 0), "llvm"),
    ],
    ids=str,
)
def test_any_placement_with_uneven_and_empty_shards_follows_the_plain_loop(
    ranks, sizes, dims, backend
):
    ranks(3 if len(sizes) == 1 else 4, follow_the_plain_loop, sizes, dims, backend)


def build(name, wrapper, dtype=FP32, **more):
    model, (kind, options) = new_model(dtype), KINDS[name]
    model = wrap(model, wrapper) if wrapper else model
    optimizer = kind(model.parameters(), **options, **more)
    getattr(optimizer, "train", bool)()
    return model, optimizer


def fit_on_one_batch(model, optimizer, steps):
    for step in steps:
        model.zero_grad()
        model(batch(step, 0)).backward()
        optimizer.step()


def assert_near(model, alone):
    ours, theirs, start = (
        torch.cat([w.flatten() for w in whole_weights(m)]) for m in (model, alone, new_model())
    )
    assert (ours - theirs).norm() < 1e-4 * (theirs - start).norm()


def agree_and_save(name, wrapper, folder):
    sharded, alone = build(name, wrapper), build(name, None)
    for run in (sharded, alone):
        fit_on_one_batch(*run, range(6))
    assert_near(sharded[0], alone[0])
    if folder:
        save(*sharded, folder, "sharded"), save(*sharded, folder, "full")


def go_on(name, folder):
    fit_on_one_batch(*(alone := build(name, None)), range(9))
    for wrapper, mode in (("fsdp2", "sharded"), ("fsdp2", "full"), (None, "full")):
        load(*(resumed := build(name, wrapper)), folder, mode)
        fit_on_one_batch(*resumed, range(6, 9))
        assert_near(resumed[0], alone[0])


def test_two_ranks_under_fsdp2_agree_with_one_process_and_reshard(ranks, tmp_path):
    for name in KINDS:
        (folder := tmp_path / name).mkdir()
        ranks(2, agree_and_save, name, "fsdp2", folder)
        ranks(3, go_on, name, folder)


def resume(name, wrapper, mode, folder):
    unbroken, resumed = (build(name, wrapper, BF16, state_bits=8, max_grad_norm=1.0) for _ in "ab")
    fit(*unbroken, wrapper)
    for _, optimizer in (unbroken, resumed):
        getattr(optimizer, "eval", bool)()
    save(*unbroken, folder, mode)
    load(*resumed, folder, mode)
    for _, optimizer in (unbroken, resumed):
        getattr(optimizer, "train", bool)()
    assert_both_go_on_alike(unbroken, resumed, wrapper)
    if wrapper == "ddp":
        assert_same_on_every_rank(whole_weights(resumed[0]))


@pytest.mark.parametrize(
    ("wrapper", "mode"), [("fsdp2", "sharded"), ("fsdp2", "full"), ("ddp", "flattened")]
)
def test_a_resume_is_bit_for_bit(ranks, wrapper, mode, tmp_path):
    for name in KINDS:
        (folder := tmp_path / name).mkdir()
        ranks(2, resume, name, wrapper, mode, folder)


def flat_buffers():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    agree_and_save("prodigy", "fsdp1-orig", None)
    with pytest.raises(ValueError, match="FSDP1, whose flat buffers hide"):
        build("adafactor", "fsdp1")
    with pytest.raises(ValueError, match="Prodigy cannot be used with ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(new_model().parameters(), Prodigy)
    with pytest.raises(ValueError, match="slice_p above 1"):
        build("prodigy-sliced", "tp")
    with pytest.raises(ValueError, match="sums across the ranks"):
        surestep.step_in_backward(build("adafactor", "fsdp2")[1])


def test_where_a_buffer_hides_what_a_rule_needs_it_is_refused(ranks):
    ranks(2, flat_buffers)


def stages():
    everyone = [Parameter(torch.ones(70) * rank) for rank in range(2)]
    own = Parameter(everyone[distributed.get_rank()].detach().clone())
    stage, alone = Prodigy([own], grad_norm_group=distributed.group.WORLD), Prodigy(everyone)
    for _ in range(9):
        for param in (own, *everyone):
            param.grad = param.detach() - 3
        stage.step(), alone.step()
    assert_identical(own, everyone[distributed.get_rank()])


def test_stages_of_a_pipeline_share_a_total(ranks):
    ranks(2, stages)
