"""A shallow copy of a compiled block runs compiled, on its own weights."""

import copy
import importlib
import io
import pickle
import pickletools

import pytest
import torch
from torch import nn

import surestep
from surestep.compile import blocks
from tests.compile.test_blocks import Block, Decorated, Recorder, stack
from tests.support import needs_torch

pytestmark = needs_torch("2.6")


@pytest.fixture
def replicate(monkeypatch):
    """Torch's own `replicate`, with a broadcast that needs no GPU and scales by the device."""
    module = importlib.import_module("torch.nn.parallel.replicate")

    def broadcast(tensors, devices, detach=False):
        return [[tensor * (2 + device) for tensor in tensors] for device in devices]

    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)
    return module.replicate


def with_another_layer(block, layer):
    twin = copy.copy(block)
    twin._modules = {**block._modules, "down": layer}
    return twin


@pytest.mark.parametrize(
    ("kind", "reload"), [(Decorated, lambda m: m), (Block, copy.deepcopy), (Block, copy.copy)]
)
def test_a_shallow_copy_uses_its_own_weights(kind, reload):
    model, backend, layer, x = nn.Sequential(kind()), Recorder(), nn.Linear(4, 4), torch.ones(4)
    original, expected = model(x), with_another_layer(model[0], layer)(x)
    twin = with_another_layer(reload(surestep.compile_blocks(model, backend=backend)[0]), layer)
    with backend.expect(graphs=1, runs=3):
        outputs = twin(x), twin.forward(x), model(x)
    torch.testing.assert_close(outputs, (expected, expected, original))
    gradients = (torch.autograd.grad(y.sum(), layer.weight) for y in (outputs[0], expected))
    torch.testing.assert_close(*gradients)
    assert type(twin) is kind


def test_replicas_use_their_own_weights_and_share_graphs_from_step_to_step(replicate):
    model = nn.Sequential(Block(5), Block(6, breaks=True), nn.Linear(4, 4))
    eager, backend = copy.deepcopy(model), Recorder()
    surestep.compile_blocks(model, backend=backend)

    def step(network, x):
        outputs = torch.stack([replica(x) for replica in replicate(network, [0, 1])])
        return outputs, torch.autograd.grad(outputs.sum(), list(network.parameters()))

    # The second batch size makes the graphs dynamic.
    for size, graphs in ((2, 4), (2, 0), (3, 4), (7, 0)):
        x = torch.randn(size, 4)
        with backend.expect(graphs, runs=8):
            torch.testing.assert_close(step(model, x), step(eager, x))
    report = surestep.describe_blocks(model)
    assert (report.not_called, report.eager, report.split) == ([], [], ["1"])


def test_compiling_again_mends_a_copy_that_was_made_by_hand():
    model, x = surestep.compile_blocks(stack([4]), backend="eager"), torch.ones(4)
    twin = nn.Sequential(Block.__new__(Block))
    vars(twin[0]).update(vars(model[0]), _modules={"up": nn.Tanh(), "down": nn.Identity()})
    assert surestep.describe_blocks(twin).blocks == {}
    surestep.compile_blocks(twin, backend="eager")
    torch.testing.assert_close(twin(x), x + 2 * x.tanh().tanh())


class Stored:
    """Pickles as an instance of `kind` with this state."""

    def __init__(self, kind, state):
        self.kind, self.state = kind, state

    def __reduce__(self):
        return object.__new__, (self.kind,), self.state


def test_a_block_in_the_pickle_format_of_0_2_loads_runs_and_can_be_copied():
    block, layer, x = Block(), nn.Linear(4, 4), torch.ones(4)
    expected = block(x), with_another_layer(block, layer)(x)
    compiler = blocks._Compiler({"backend": "eager"})
    assert compiler.__reduce__() == (blocks._Compiler, ({"backend": "eager"},))
    state = {"__self__": block, "compiler": compiler, "custom": None, "_compiled": None}
    vars(block)["forward"] = Stored(blocks._CompiledForward, state)
    loaded = pickle.loads(pickle.dumps(block))
    torch.testing.assert_close((loaded(x), with_another_layer(loaded, layer)(x)), expected)
    report = surestep.describe_blocks(loaded)
    assert (report.blocks, report.not_called) == ({"": "Block"}, [])


def test_a_pickle_names_nothing_of_surestep_but_the_two_classes():
    model = surestep.compile_blocks(stack([4]), backend="eager")
    model(torch.ones(4))
    pickle.dump(model, file := io.BytesIO(), protocol=2)
    names = {name for op, name, _ in pickletools.genops(file.getvalue()) if op.name == "GLOBAL"}
    ours = {name.split()[1] for name in names if name.startswith("surestep")}
    assert ours == {"_CompiledForward", "_Compiler"}
