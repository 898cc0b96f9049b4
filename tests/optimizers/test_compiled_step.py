import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.optim import lr_scheduler

import surestep
from tests.support import assert_follows, assert_identical, set_gradients, snapshot

SCHEDULES = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 20),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 / (1 + t)),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 4),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("by_hand", [False, True])
def test_compiled_one_by_one_convolutions(by_hand):
    model = nn.Sequential(*(nn.Conv2d(width, 128, 1) for width in (3, 128, 128, 128)))
    twin = copy.deepcopy(model)
    ours = surestep.Adam(model.parameters(), fused=True)
    theirs = torch.optim.Adam(twin.parameters(), foreach=False)
    compiled = torch.compile(model)
    for _ in range(3):
        ours.zero_grad()
        compiled(torch.randn(2, 3, 8, 8)).square().mean().backward()
        for param, other in zip(model.parameters(), twin.parameters()):
            other.grad = param.grad.clone()
            if by_hand and param.shape == (128, 128, 1, 1):
                param.grad = param.grad.as_strided(param.shape, (128, 1, 128, 128))
        ours.step()
        theirs.step()
    assert_follows(ours, theirs)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("as_lr", [float, torch.tensor])
def test_a_compiled_step_equals_eager_and_never_recompiles(setup, schedule, as_lr):
    eager, inside = (setup.build(setup.params(), lr=as_lr(0.05)) for _ in range(2))
    schedules = [SCHEDULES[schedule](optimizer) for optimizer in (eager, inside)]

    @torch.compile(backend=CompileCounter())
    def step(x):
        inside.step()
        return x + 1

    for index in range(12):
        set_gradients(eager, index)
        set_gradients(inside, index)
        eager.step()
        with torch._dynamo.config.patch(error_on_recompile=index > 1):
            step(torch.ones(1))
        for each in schedules:
            each.step()
    assert_identical(snapshot(inside), snapshot(eager))


def test_the_step_method_itself_can_be_compiled(setup):
    eager, inside = (setup.build(setup.params()) for _ in range(2))
    for optimizer, step in ((eager, eager.step), (inside, torch.compile(inside.step))):
        set_gradients(optimizer, 0)
        step()
    assert_identical(snapshot(inside), snapshot(eager))


def test_fullgraph_is_refused_before_anything_changes(setup):
    optimizer = setup.build(setup.params())
    set_gradients(optimizer, 0)
    before = snapshot(optimizer)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda: optimizer.step(), fullgraph=True, backend="eager")()
    assert_identical(snapshot(optimizer), before)
