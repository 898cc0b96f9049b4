"""8-bit gradients, single steps and averages on real ranks."""

import pytest
import torch
from torch import nn

import surestep
from surestep.sharding import shards
from surestep.step.gradients import CodedGradient
from tests.backward.test_step_parameter import fuse
from tests.distributed.wrappers import (
    RANKS,
    assert_same_on_every_rank,
    batch,
    build,
    data_ranks,
    fit,
    local_state,
    new_model,
    whole,
    whole_weights,
    wrap,
)
from tests.support import BF16, SETUPS, Setup, assert_identical


def accumulate_and_clip(wrapper):
    runs, views = [], wrapper == "ddp-views"
    wrapper = "ddp" if views else wrapper
    for bits in (8, None):
        model, optimizer = build(Setup("", surestep.SGD), wrapper, lr=1.0, grad_bits=bits)
        if views:
            model = nn.parallel.DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
            optimizer = surestep.SGD(model.parameters(), lr=1.0, grad_bits=bits)
        start = whole_weights(model)
        for step in range(2):
            optimizer.zero_grad()
            for part in range(3):
                model(batch(3 * step + part, data_ranks(wrapper)[0])).backward()
            first = shards.local(next(model.parameters()).grad)
            assert views or wrapper == "zero" or isinstance(first, CodedGradient) == bool(bits)
            if "tp" not in wrapper:  # Where torch cannot clip a mix of meshes.
                assert whole(nn.utils.clip_grad_norm_(model.parameters(), 0.01)) > 0.01
            else:
                optimizer.max_grad_norm = 0.01
            optimizer.step()
        runs.append([new - old for new, old in zip(whole_weights(model), start)])
    assert_same_on_every_rank(runs[0])
    assert all((ours - plain).norm() < 0.025 * plain.norm() for ours, plain in zip(*runs))


@pytest.mark.parametrize("wrapper", ["fsdp2", "hsdp", "ddp", "ddp-views", "fsdp2-tp", "zero"])
def test_8_bit_gradients_accumulate_and_clip_under_each_wrapper(ranks, wrapper):
    ranks(RANKS[wrapper.removesuffix("-views")], accumulate_and_clip, wrapper)


def refuse_fsdp1():
    for wrapper in ("fsdp1", "fsdp1-orig"):
        with pytest.raises(ValueError, match="grad_bits cannot be used under FSDP1"):
            build(SETUPS[0], wrapper, grad_bits=8)


def test_8_bit_gradients_are_refused_under_fsdp1(ranks):
    ranks(2, refuse_fsdp1)


def single_steps_and_an_average():
    ordinary, fused = (build(SETUPS[1], "fsdp2") for _ in "ab")
    fuse(fused[1])
    ema = surestep.EMA(fused[0].parameters(), decay=0.9)
    plain = surestep.EMA(alone := list(new_model(BF16).parameters()), decay=0.9)
    for step in range(4):
        for run in (ordinary, fused):
            fit(*run, "fsdp2", steps=1, start=step)
        for param, weight in zip(alone, whole_weights(fused[0])):
            param.data.copy_(weight)
        ema.step(fused[0].parameters()), plain.step(alone)
    assert_identical(local_state(fused[1]), local_state(ordinary[1]))
    saved, expected = ema.state_dict(), plain.state_dict()
    torch.testing.assert_close(
        list(map(whole, saved["shadow_params"])), expected["shadow_params"], rtol=2e-4, atol=1e-5
    )

    model = wrap(new_model(BF16), "fsdp2")
    for source in (saved, expected):
        (resumed := surestep.EMA(model)).load_state_dict(source)
        again = resumed.state_dict()["shadow_params"]
        assert_identical(*(list(map(whole, each)) for each in (again, source["shadow_params"])))
    before = whole_weights(model)
    resumed.store(model), resumed.copy_to(model)
    assert_identical(whole_weights(model), plain.shadow_params)
    with torch.no_grad():
        model(batch(0, 0).to(BF16))
    with pytest.raises(ValueError, match="reshard"):
        resumed.restore(model)
    model.reshard()
    resumed.restore(model)
    assert_identical(whole_weights(model), before)


def test_step_parameter_and_ema_work_under_fsdp2(ranks):
    ranks(3, single_steps_and_an_average)
