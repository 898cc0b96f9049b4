"""Wrappers that libraries set on a block's instance run outside its graph, whenever they came."""

import copy
import functools
import inspect
from itertools import product
from types import MethodType

import pytest
import torch
from torch import nn

import surestep
from tests.compile.test_blocks import Block, Decorated, Recorder, stack
from tests.support import needs_torch

pytestmark = needs_torch("2.6")
TOKENS = torch.arange(12).view(2, 6)


class OpCounter:
    """A backend that counts the ops which its graphs run."""

    def __init__(self):
        self.ops = 0

    def __call__(self, graph, _):
        ops = sum(node.op.startswith("call") for node in graph.graph.nodes)

        def run(*inputs):
            self.ops += ops
            return graph(*inputs)

        return run


def qwen_step(order, reentrant=None):
    """Return the ops that ran in graphs in the forward pass, the report, and the numbers."""
    transformers, accelerate = map(pytest.importorskip, ("transformers", "accelerate"))
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, **heads)).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    backend = OpCounter()
    changes = {
        "hook": lambda: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True),
        "compile": lambda: surestep.compile_blocks(model, backend=backend),
    }
    for name in order:
        changes[name]()
    loss, ops = model(TOKENS, labels=TOKENS, use_cache=False).loss, backend.ops
    loss.backward()
    return ops, surestep.describe_blocks(model), (loss, [p.grad for p in model.parameters()])


@functools.cache
def ops_without_checkpointing():
    return qwen_step(["hook", "compile"])[0]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(
    ("order", "reentrant"),
    [(["hook", "compile"], False), (["hook", "compile"], True), (["compile", "hook"], False)],
)
def test_a_dispatched_and_checkpointed_qwen_compiles_every_op(order, reentrant):
    ops, report, numbers = qwen_step(order, reentrant)
    assert ops == ops_without_checkpointing() > 3 * 50
    assert (len(report.blocks), report.eager, report.split, report.not_called) == (3, [], [], [])
    torch.testing.assert_close(numbers, qwen_step(["hook"], reentrant)[2], rtol=0, atol=0)


def accelerate_hook(block):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    hooks.add_hook_to_module(block, Doubling())
    return lambda: hooks.remove_hook_from_module(block)


def diffusers_hook(block):
    hooks = pytest.importorskip("diffusers.hooks")

    class Doubling(hooks.ModelHook):
        def new_forward(self, module, x):
            return 2 * self.fn_ref.original_forward(x)

    registry = hooks.HookRegistry.check_if_exists_or_initialize(block)
    registry.register_hook(Doubling(), "doubling")
    return lambda: registry.remove_hook("doubling")


def closure(block):
    inner = block.forward
    block.forward = functools.wraps(inner)(lambda x: 2 * inner(x))


def default_argument(block):
    block.forward = functools.wraps(block.forward)(lambda x, inner=block.forward: 2 * inner(x))


def partial_argument(block):
    wrapper = functools.partial(lambda inner, x: 2 * inner(x), block.forward)
    block.forward = functools.update_wrapper(wrapper, block.forward)


def method(block):
    inner = block.forward
    block.forward = MethodType(functools.wraps(inner)(lambda self, x: 2 * inner(x)), block)


def two_hooks(block):
    accelerate_hook(block)
    closure(block)


def output_and_gradients(model):
    output = model(torch.arange(12.0).view(3, 4))
    return output, torch.autograd.grad(output.sum(), list(model.parameters()))


LIBRARIES = [accelerate_hook, diffusers_hook]
OTHERS = [default_argument, partial_argument, method, two_hooks]


@pytest.mark.parametrize(
    ("hook", "hook_first"), [*product(LIBRARIES, [True, False]), *product(OTHERS, [True])]
)
def test_a_hook_runs_and_keeps_a_checkpointing_decorator_out_of_the_graph(hook, hook_first):
    model, backend = nn.Sequential(Decorated(breaks=True)), Recorder()
    hook((eager := copy.deepcopy(model))[0])
    changes = [lambda: hook(model[0]), lambda: surestep.compile_blocks(model, backend=backend)]
    for change in changes[:: 1 if hook_first else -1]:
        change()
    with backend.expect(graphs=2, runs=4):
        torch.testing.assert_close(output_and_gradients(model), output_and_gradients(eager))
    assert inspect.signature(model[0].forward) == inspect.signature(eager[0].forward)
    assert surestep.describe_blocks(model).split == ["0"]


@pytest.mark.parametrize("compile_first", [True, False])
@pytest.mark.parametrize("hook", LIBRARIES)
def test_a_block_is_compiled_once_its_hook_is_removed(hook, compile_first):
    model, backend = nn.Sequential(Decorated(breaks=True)), Recorder()
    expected = output_and_gradients(model)
    changes = [hook(model[0]), lambda: surestep.compile_blocks(model, backend=backend)]
    for change in changes[:: -1 if compile_first else 1]:
        change()
    with backend.expect(graphs=2, runs=4):
        torch.testing.assert_close(output_and_gradients(model), expected)


def test_new_options_and_larger_blocks_apply_beneath_hooks():
    model, first, second, third = stack([4]), Recorder(), Recorder(), Recorder()
    accelerate_hook(model[0].up)
    expected = output_and_gradients(model)
    for blocks, backend, runs in ((nn.Linear, first, 2), (nn.Linear, second, 2), (Block, third, 1)):
        surestep.compile_blocks(model, blocks, backend=backend, fullgraph=True)
        torch.testing.assert_close(output_and_gradients(model), expected)
        assert backend.runs == runs
    assert surestep.describe_blocks(model).blocks == {"0": "Block"}


def test_a_deep_copy_of_a_hooked_block_is_compiled_and_uses_its_own_weights():
    model, backend, x = stack([4]), Recorder(), torch.ones(4)
    accelerate_hook(model[0])
    twin = copy.deepcopy(surestep.compile_blocks(model, backend=backend))
    for param in twin.parameters():
        param.data.zero_()
    with backend.expect(graphs=1, runs=1):
        assert torch.equal(twin(x), 2 * x)


def test_a_replacement_that_only_borrows_the_signature_is_compiled_itself():
    model, backend = stack([4]), Recorder()
    model[0].forward = functools.wraps(model[0].forward)(lambda x: x + 1)
    with backend.expect(graphs=1, runs=1):
        assert surestep.compile_blocks(model, backend=backend)(torch.ones(1)).item() == 2
