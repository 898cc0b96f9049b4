"""`describe_blocks` goes by what the last call of each block ran in graphs."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import surestep
from surestep.compile.runs import ReportingBackend
from tests.compile.test_blocks import Block, Recorder, stack
from tests.support import needs_torch

pytestmark = needs_torch("2.6")


class BreaksInACheckpoint(Block):
    def forward(self, x):
        return checkpoint(self.inner, x.sin(), use_reentrant=False)

    def inner(self, x):
        y = self.up(x)
        torch._dynamo.graph_break()
        return self.down(y)


class HidesItsWork(Block):
    def forward(self, x):
        return torch.compiler.disable(super().forward)(x.sin()).cos()


class SwitchedOff(Block):
    forward = torch.compiler.disable(Block.forward)


def switched_off_instance():
    block = Block()
    block.forward = torch.compiler.disable(block.forward)
    return block


@pytest.mark.parametrize(
    "make", [BreaksInACheckpoint, HidesItsWork, SwitchedOff, switched_off_instance]
)
def test_a_block_that_ran_mostly_eagerly_is_listed_and_not_counted(make):
    model, x = nn.Sequential(Block(), make()), torch.randn(4, 4)
    expected = model(x)
    torch.testing.assert_close(surestep.compile_blocks(model, backend=Recorder())(x), expected)
    report = surestep.describe_blocks(model)
    assert (report.blocks, report.eager, report.split) == ({"0": "Block"}, ["1"], [])
    assert (report.share, report.not_called) == (0.5, [])
    assert set(report.outside) == {f"1.{name}" for name, _ in model[1].named_parameters()}
    assert "eagerly, and so not counted: 1." in repr(report)


def test_the_report_follows_the_last_call():
    model = surestep.compile_blocks(stack([4] * 4), backend=Recorder())
    for stance, share in (("default", 1), ("force_eager", 0), ("default", 1)):
        with torch.compiler.set_stance(stance):
            model(torch.ones(4))
        report = surestep.describe_blocks(model)
        assert (report.share, "0, 1, 2 and 1 more" in repr(report)) == (share, not share)


def test_a_backend_whose_failure_is_suppressed_leaves_nothing_compiled():
    def backend(graph, inputs):
        raise NotImplementedError

    model = surestep.compile_blocks(stack([4]), backend=backend)
    with torch._dynamo.config.patch(suppress_errors=True):
        model(torch.ones(4))
    torch.compiler.reset()
    assert surestep.describe_blocks(model).eager == ["0"]


def test_a_block_in_one_graph_counts_whole_though_it_leaves_parameters_unused():
    model = stack([4])
    model[0].unused = nn.Linear(50, 50)
    surestep.compile_blocks(model, backend=Recorder())(torch.ones(4))
    report = surestep.describe_blocks(model)
    assert (report.share, report.eager, report.split) == (1, [], [])


@pytest.mark.parametrize("reentrant", [False, True])
def test_graph_breaks_are_listed_also_after_a_checkpoint_has_recomputed(reentrant):
    model = nn.Sequential(Block(), Block(breaks=True))
    surestep.compile_blocks(model, backend=Recorder())
    checkpoint(model, torch.ones(4, requires_grad=True), use_reentrant=reentrant).sum().backward()
    report = surestep.describe_blocks(model)
    assert (report.share, report.eager, report.split) == (1, [], ["1"])
    assert "Split by graph breaks: 1." in repr(report)


def test_weights_that_are_loaded_during_the_call_count():
    model = pytest.importorskip("accelerate").cpu_offload(stack([4]), "cpu")
    surestep.compile_blocks(model, backend=Recorder())(torch.ones(4))
    report = surestep.describe_blocks(model)
    assert (report.share, report.split) == (1, ["0"])


def test_a_backend_gets_its_options_and_is_reset():
    calls = []

    def backend(graph, inputs, **settings):
        calls.append(settings)
        return graph

    backend.reset = lambda: calls.append("reset")
    surestep.compile_blocks(stack([4]), backend=backend, mode="quick")(torch.ones(4))
    ReportingBackend({"backend": backend}).reset()
    assert calls == [{"mode": "quick"}, "reset"]
