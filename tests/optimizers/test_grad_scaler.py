import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import surestep
from tests.support import (
    SETUPS,
    Setup,
    all_params,
    assert_follows,
    assert_identical,
    gradient,
    snapshot,
)


def scaled_step(optimizer, scaler, step, clip, overflow=False):
    params = all_params(optimizer)
    optimizer.zero_grad()
    loss = sum((p * gradient(p, step, i)).sum() for i, p in enumerate(params))
    scaler.scale(loss).backward()
    if overflow:
        params[-1].grad[0] = torch.inf
    if clip:
        scaler.unscale_(optimizer)
        clip_grad_norm_(params, 1.0)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("clip", [False, True])
def test_scaled_training_follows_torch(target, clip):
    source = Setup("", surestep.AdamW)
    ours = source.build(source.params(target), target, fused=True, eps=0.01)
    theirs = torch.optim.AdamW(
        source.params(target), 0.05, weight_decay=0.1, eps=0.01, foreach=False
    )
    for optimizer in (ours, theirs):
        scaler = torch.amp.GradScaler(target.device)
        for step in range(4):
            scaled_step(optimizer, scaler, step, clip, overflow=step == 1)
        assert scaler.get_scale() == 2**15
    assert_follows(ours, theirs)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_an_overflow_changes_nothing_and_the_scale_cancels(setup, clip):
    scaled, plain = (
        setup.build([p.float().detach().requires_grad_() for p in setup.params()]) for _ in range(2)
    )
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        scaled_step(scaled, scaler, step, clip)
        scaled_step(scaled, scaler, step, clip, overflow=True)
        scaled_step(plain, torch.amp.GradScaler("cpu", enabled=False), step, clip)
    assert_identical(snapshot(scaled), snapshot(plain))
