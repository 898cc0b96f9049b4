import copy
import functools
import inspect
import pickle
from contextlib import contextmanager

import pytest
import torch
from torch import distributed, nn

import surestep
from examples import unet
from examples.unet import Residual, Stage, UNet, denoising_loss
from surestep.compile.discovery import find_blocks
from tests.distributed.wrappers import assert_same_on_every_rank, whole_weights
from tests.support import needs_torch

pytestmark = needs_torch("2.6")
STAGES, DISTINCT = 11, 10


class Recorder:
    """A backend that counts its graphs and their runs."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.symbolic = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        self.symbolic += any(isinstance(value, torch.SymInt) for value in inputs)

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run

    @contextmanager
    def expect(self, graphs, runs):
        before = self.graphs, self.runs
        yield
        assert (self.graphs - before[0], self.runs - before[1]) == (graphs, runs)


class Block(nn.Module):
    def __init__(self, hidden=4, breaks=False):
        super().__init__()
        self.up, self.down, self.breaks = nn.Linear(4, hidden), nn.Linear(hidden, 4), breaks

    def forward(self, x, *, scale=2.0):
        y = self.up(x).tanh()
        if self.breaks:
            torch._dynamo.graph_break()
        return x + scale * self.down(y)


def stack(hiddens, **options):
    return nn.Sequential(*(Block(hidden, **options) for hidden in hiddens))


def loss_and_gradients(model):
    torch.manual_seed(1)
    loss = denoising_loss(model)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("dynamic", [None, False])
def test_one_static_graph_for_each_distinct_stage_and_eagers_numbers(dynamic):
    model, backend = UNet(), Recorder()
    expected = loss_and_gradients(model)
    assert surestep.compile_blocks(model, backend=backend, dynamic=dynamic) is model
    for graphs in (DISTINCT, 0):
        with backend.expect(graphs, runs=STAGES):
            torch.testing.assert_close(loss_and_gradients(model), expected)
    assert backend.symbolic == 0


def test_inductor_gives_eagers_loss_and_gradients():
    torch.compiler.reset()
    model, x = stack([5, 5]), torch.randn(3, 4, requires_grad=True)
    results = [
        (loss := each(x).square().sum(), torch.autograd.grad(loss, list(each.parameters())))
        for each in (copy.deepcopy(model), surestep.compile_blocks(model))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("breaks", [False, True])
def test_neither_many_kinds_nor_batch_sizes_nor_graph_breaks_push_a_block_to_eager(dynamic, breaks):
    for hiddens, sizes in ((range(2, 13), [3, 3]), ([5, 5], range(1, 12))):
        model, backend = stack(hiddens, breaks=breaks), Recorder()
        eager = copy.deepcopy(model)
        surestep.compile_blocks(model, backend=backend, dynamic=dynamic)
        for size in sizes:
            x, backend.runs = torch.randn(size, 4, requires_grad=True), 0
            torch.testing.assert_close(model(x), eager(x))
            assert backend.runs == len(model) * (1 + breaks)
        shapes = len(set(sizes)) if dynamic is False else min(len(set(sizes)), 2)
        assert backend.graphs == len(set(hiddens)) * shapes * (1 + breaks)


@pytest.mark.parametrize("compile_first", [False, True])
def test_with_activation_checkpointing(compile_first):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

    model, backend = stack(range(2, 13)), Recorder()
    eager, x = copy.deepcopy(model), torch.randn(3, 4, requires_grad=True)
    changes = [
        lambda: checkpoint_wrapper.apply_activation_checkpointing(
            model, check_fn=lambda module: isinstance(module, Block)
        ),
        lambda: surestep.compile_blocks(model, backend=backend),
    ]
    for change in changes[:: -1 if compile_first else 1]:
        change()
    with backend.expect(graphs=11, runs=22):
        torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (model, eager)))


def test_the_model_looks_the_same_from_outside():
    model, calls = stack([4, 5]), []
    model[0].register_forward_hook(lambda *_: calls.append("hook"))
    config = torch._dynamo.config

    def looks():
        limits = config.cache_size_limit, config.accumulated_cache_size_limit
        return list(model.state_dict()), inspect.signature(model[0].forward), repr(model), limits

    before = looks()
    surestep.compile_blocks(model, backend=Recorder())(torch.ones(4))
    assert looks() == before
    assert calls == ["hook"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_compiled_and_uses_its_own_weights(duplicate):
    torch.compiler.reset()
    model, x = surestep.compile_blocks(stack([4]), backend="eager"), torch.ones(4)
    expected, twin = model(x), duplicate(model)
    for param in twin.parameters():
        param.data.zero_()
    with surestep.watch_compiles(quiet=True) as report:
        assert torch.equal(twin(x.expand(2, 4)), x.expand(2, 4))
    assert [function.compiles for function in report.functions] == [1]
    assert torch.equal(model(x), expected)


def test_calling_it_twice_is_harmless_and_new_options_apply():
    model, first, second, x = stack([4, 5]), Recorder(), Recorder(), torch.ones(4)
    for backend, graphs in ((first, 2), (first, 0), (second, 2)):
        with backend.expect(graphs, runs=2):
            surestep.compile_blocks(model, backend=backend)(x)


def test_hooks_inside_one_of_several_identical_blocks_run():
    model, x = stack([4, 4, 4]), torch.ones(4)
    eager = copy.deepcopy(model)
    surestep.compile_blocks(model, backend=Recorder())
    for index in (1, 2):
        for each in (model, eager):
            each[index].up.register_forward_hook(lambda module, inputs, output: output + 10)
        torch.testing.assert_close(model(x), eager(x))


def test_larger_blocks_replace_those_inside_them():
    model, backend = stack([4, 5]), Recorder()
    surestep.compile_blocks(model, nn.Linear, backend=backend)
    surestep.compile_blocks(model, Block, backend=backend, fullgraph=True)
    with backend.expect(graphs=2, runs=2):
        model(torch.ones(4))


@needs_torch("2.7")
def test_exporting_sees_plain_blocks_and_leaves_them_compiled():
    model, backend, x = stack([4, 5]), Recorder(), torch.ones(4)
    exported = torch.export.export(surestep.compile_blocks(model, backend=backend), (x,))
    with backend.expect(graphs=2, runs=2):
        torch.testing.assert_close(model(x), exported.module()(x))


def test_a_nested_tensor_reaches_its_block():
    model = surestep.compile_blocks(nn.Sequential(nn.ReLU()), backend=Recorder())
    output = model(torch.nested.nested_tensor([-torch.ones(2), torch.ones(3)]))
    assert [part.tolist() for part in output.unbind()] == [[0, 0], [1, 1, 1]]


def test_a_leftover_compile_around_the_blocks_does_no_harm():
    model, backend = stack(range(2, 13)), Recorder()
    expected = model(x := torch.ones(4))
    surestep.compile_blocks(model, backend=backend).compile(backend="eager")
    for graphs in (11, 0):
        with backend.expect(graphs, runs=11):
            torch.testing.assert_close(model(x), expected)


def test_torchs_own_modules_and_a_patched_forward_are_compiled():
    layers = [nn.TransformerEncoderLayer(4, 1, 2 + i, dropout=0.0) for i in range(10)]
    model, backend = nn.Sequential(*layers, Block()), Recorder()
    model[-1].forward = lambda x: x + 1
    expected = model(x := torch.randn(3, 2, 4))
    with backend.expect(graphs=11, runs=11):
        torch.testing.assert_close(surestep.compile_blocks(model, backend=backend)(x), expected)


@pytest.mark.parametrize(
    ("blocks", "count"),
    [
        (None, STAGES),
        (Stage, STAGES),
        ([Residual, unet.Attention], STAGES + 6),
        ({Stage, Residual}, STAGES),
        (lambda module: getattr(module, "cross", False), 3),
    ],
)
def test_blocks_are_found_or_named(blocks, count):
    assert len(find_blocks(UNet(), blocks)) == count


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"blocks": nn.LSTM}, ValueError, "found no block.*blocks=MyBlock.*Block, Linear"),
        ({}, ValueError, "found no block"),
        ({"blocks": "Linear"}, TypeError, "a module class"),
        ({"blocks": nn.Linear, "no_such_option": 1}, TypeError, "no_such_option"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(options, error, message):
    model = Block()
    with pytest.raises(error, match=message):
        surestep.compile_blocks(model, **options)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_hugging_face_transformers_layers_share_one_graph():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_embd=16, n_layer=10, n_head=2, vocab_size=32, use_cache=False
    )
    model, backend = transformers.GPT2LMHeadModel(config).eval(), Recorder()
    tokens = torch.randint(32, (2, 6))
    expected = model(tokens, labels=tokens).loss
    surestep.compile_blocks(model, backend=backend)
    with backend.expect(graphs=1, runs=10):
        torch.testing.assert_close(model(tokens, labels=tokens).loss, expected)
    # With a cache each layer reads an entry of its own, so they are no longer identical.
    with surestep.watch_compiles(quiet=True) as report:
        torch.testing.assert_close(model(tokens, labels=tokens, use_cache=True).loss, expected)
    [function] = report.functions
    assert (function.compiles, function.causes["cache"], function.hit_limit) == (10, 9, False)


def fsdp1(model, use_orig_params=True):
    from torch.distributed import fsdp
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    return fsdp.FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        device_mesh=distributed.device_mesh.init_device_mesh(
            "cpu", (1, 2), mesh_dim_names=("a", "b")
        ),
        sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD,
        auto_wrap_policy=ModuleWrapPolicy({nn.Sequential}),
        mixed_precision=fsdp.MixedPrecision(torch.float16, torch.float16),
        use_orig_params=use_orig_params,
    )


WRAPPERS = {"fsdp1": fsdp1, "fsdp2": unet.shard, "ddp": nn.parallel.DistributedDataParallel}


def trained(wrapper, before=lambda model: model, after=lambda model: model, on_step=lambda: None):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    torch.manual_seed(0)
    model = after(WRAPPERS[wrapper](before(UNet())))
    optimizer = surestep.Adam(model.parameters(), eps=1e-3)
    scaler, losses = ShardedGradScaler("cpu", 64.0, enabled=wrapper == "fsdp1"), []
    torch.manual_seed(1 + distributed.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(denoising_loss(model))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
        on_step()
    assert {entry["step"].item() for entry in optimizer.state.values()} == {3}
    return losses, whole_weights(model)


def ours_leaves_none_eager(wrapper, when):
    backend, counts = Recorder(), []
    results = trained(
        wrapper,
        **{when: lambda model: surestep.compile_blocks(model, backend=backend)},
        on_step=lambda: counts.append((backend.graphs, backend.runs)),
    )
    assert counts == [(DISTINCT, STAGES * step) for step in (1, 2, 3)]
    assert_same_on_every_rank(results[1])
    torch.testing.assert_close(results, trained(wrapper))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_under_each_wrapper_no_stage_is_eager_and_training_equals_eager(ranks, wrapper, when):
    ranks(2, ours_leaves_none_eager, wrapper, when)


def plain_leaves_some_eager(wrapper):
    def compile_whole(model):
        model.compile(backend=Recorder(), dynamic=False)
        return model

    with surestep.watch_compiles(quiet=True) as report:
        trained(wrapper, before=compile_whole)
    assert "compile_blocks" in repr(report), report
    assert "pad to" not in repr(report), report
    assert len([name for f in report.functions for name in f.eager_modules]) >= 2, report
    stuck = [function for function in report.functions if function.hit_limit]
    assert any("unet.py" in f.location and f.compiles == 8 for f in stuck), report


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_plain_compile_leaves_stages_eager_under_fsdp(ranks, wrapper):
    ranks(2, plain_leaves_some_eager, wrapper)


def hidden_parameters():
    with pytest.warns(UserWarning, match="use_orig_params=False"):
        surestep.compile_blocks(fsdp1(UNet(), use_orig_params=False))
    model = fsdp1(surestep.compile_blocks(UNet()), use_orig_params=False)
    with pytest.warns(UserWarning, match="use_orig_params=False"):
        denoising_loss(model).backward()


def test_fsdp1_without_original_parameters_gets_a_message(ranks):
    ranks(2, hidden_parameters)


def test_the_report_leaves_out_embeddings_and_a_small_share_gets_a_warning(recwarn):
    model = nn.Sequential(nn.Embedding(1000, 4), Block(4), nn.Linear(4, 24), nn.LazyLinear(2))
    assert surestep.describe_blocks(model).blocks == {}
    with pytest.warns(UserWarning, match=r"(?s)under half.*1 Block.*25%.*2\.weight.*blocks="):
        surestep.compile_blocks(model, Block)
    report = surestep.describe_blocks(model)
    assert (report.blocks, report.numel, report.share) == ({"1": "Block"}, 160, 0.25)
    assert report.outside == {"2.weight": 96, "2.bias": 24}
    recwarn.clear()
    assert surestep.describe_blocks(surestep.compile_blocks(model, nn.Linear)).share == 1
    assert not recwarn


def checkpointed(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return torch.utils.checkpoint.checkpoint(forward, self, x, use_reentrant=False)

    return wrapper


class Decorated(Block):
    forward = checkpointed(Block.forward)


def test_a_graph_break_under_a_checkpointing_decorator_leaves_the_block_compiled():
    model, backend = nn.Sequential(Decorated(breaks=True), Decorated(breaks=True)), Recorder()
    eager, x = copy.deepcopy(model), torch.randn(3, 4, requires_grad=True)
    surestep.compile_blocks(model, backend=backend)
    with backend.expect(graphs=2, runs=8):
        torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (model, eager)))


def with_defaults(forward):
    """Reads the function at each call, as some of transformers' decorators do."""

    @functools.wraps(forward)
    def wrapper(self, x):
        assert forward.__code__.co_varnames[:2] == ("self", "x")
        assert "scale" in inspect.signature(forward).parameters
        return forward.__get__(self)(x, **forward.__kwdefaults__)

    return wrapper


def test_a_decorator_still_sees_the_function_that_it_wraps():
    class Inspected(Block):
        forward = with_defaults(Block.forward)

    model, backend, x = nn.Sequential(Inspected()), Recorder(), torch.randn(3, 4)
    expected = model(x)
    with backend.expect(graphs=1, runs=1):
        torch.testing.assert_close(surestep.compile_blocks(model, backend=backend)(x), expected)


@pytest.mark.parametrize("error", [NotImplementedError, AttributeError])
def test_a_model_may_raise_when_asked_for_its_head(error):
    class Headless(nn.Sequential):
        def get_output_embeddings(self):
            raise error

    model = Headless(Block(), Block())
    assert surestep.describe_blocks(surestep.compile_blocks(model)).share == 1
    assert surestep.MuonAdamW(model).param_groups[0]["algorithm"] == "muon"


def test_the_report_leaves_out_what_is_switched_off_and_lists_what_has_not_run():
    class Eager(Block):
        forward = torch.compiler.disable(Block.forward)

    model = surestep.compile_blocks(nn.Sequential(Block(), Block(), Eager()), backend="eager")
    model[0](torch.ones(4))
    report = surestep.describe_blocks(model)
    assert (list(report.blocks), report.not_called) == (["0", "1"], ["1"])
    assert "1 of those modules" in repr(report)
    assert surestep.describe_blocks(surestep.compile_blocks(model, disable=True)).share == 0
