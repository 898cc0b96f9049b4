"""The compact form, other libraries' checkpoints and the export, with sharded weights."""

import dataclasses
from importlib.util import find_spec

import pytest
import torch
from torch import distributed

import surestep
from surestep.sharding import shards
from tests.distributed.test_checkpoints import (
    ERRORS,
    MICRO,
    MODES,
    continue_run,
    get,
    load,
    per_rank,
    resume,
    resume_zero,
    save,
    start_run,
    swap_state_dicts,
)
from tests.distributed.wrappers import (
    RANKS,
    build,
    fit,
    local_state,
    new_model,
    whole,
    wrap,
)
from tests.support import BF16, SETUPS, Setup, assert_identical, combinations, compact, gradient

PLAIN_8, PLAIN_4 = SETUPS[2:4]
COMPACT_8, COMPACT_4 = map(compact, (PLAIN_8, PLAIN_4))
COMPACT = [COMPACT_8, COMPACT_4, compact(SETUPS[4]), compact(MICRO)]


@combinations(wrapper=["ddp", "tp", "fsdp2", "hsdp", "fsdp2-tp"], setup=COMPACT, mode=list(MODES))
def test_resume_on_the_same_layout_is_bit_for_bit(ranks, case, tmp_path):
    ranks(RANKS[case["wrapper"]], resume, case["setup"], case["wrapper"], case["mode"], tmp_path)


def test_resume_from_each_ranks_own_and_under_zero_redundancy_optimizer(ranks):
    ranks(3, per_rank, COMPACT_4, "fsdp2")
    ranks(2, resume_zero, COMPACT_4)
    ranks(2, swap_state_dicts, COMPACT_4, "fsdp2", False)


def load_the_same_bytes(setup, mode, folder):
    """The first layer has whole blocks in each row. The second has not, and is in torch's form."""
    model, optimizer = build(setup, "fsdp2")
    load(model, optimizer, folder, mode)
    state, expected = get(model, optimizer, "full")["optimizer"]["state"], folder / "expected.pt"
    assert state["up.weight"]["exp_avg"].dtype == torch.uint8
    assert state["down.weight"]["exp_avg"].dtype == BF16
    loaded = {key: value.float() for key, value in state["up.weight"].items()}
    assert_identical(loaded, torch.load(expected)[0]["up.weight"])


@pytest.mark.parametrize("setup", [COMPACT_8, COMPACT_4], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_of_two_ranks_goes_on_on_one_and_three(ranks, mode, setup, tmp_path):
    ranks(2, start_run, setup, "fsdp2", mode, tmp_path)
    for size in (1, 3):
        ranks(size, load_the_same_bytes, setup, mode, tmp_path)
        ranks(
            size, continue_run, setup, "fsdp2", mode, tmp_path, ERRORS[setup.options["state_bits"]]
        )


def sharded_layers(shapes, dtype=BF16, placement=0):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    values = [gradient(torch.empty(shape, dtype=dtype), 9) for shape in shapes]
    return [torch.nn.Parameter(distribute_tensor(v, mesh, [Shard(placement)])) for v in values]


def step(optimizer, number):
    from torch.distributed.tensor import distribute_tensor

    for param in optimizer.param_groups[0]["params"]:
        grad = gradient(torch.empty(param.shape, dtype=param.dtype), number)
        if shards.is_dtensor(param):
            grad = distribute_tensor(grad, param.device_mesh, param.placements)
        param.grad = grad
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step.
        optimizer.step()


def saved_bytes(setup, placement):
    shapes = [(1 + 2 * placement, 8192), (1025, 768), (64, 128, 3, 3)]
    params = sharded_layers(shapes, placement=placement)
    optimizer = setup.build(params, weight_rounding="compensated")
    step(optimizer, 0)
    saved, before = optimizer.state_dict(), local_state(optimizer)
    size = sum(shards.local(v).nbytes for entry in saved["state"].values() for v in entry.values())
    assert size < 1.02 * surestep.describe(optimizer).state_bytes
    optimizer.load_state_dict(saved)
    assert_identical(local_state(optimizer), before)


@pytest.mark.parametrize("setup", [COMPACT_4, compact(MICRO)], ids=str)
@pytest.mark.parametrize("placement", [0, 1])
def test_each_rank_saves_within_two_percent_of_its_state(ranks, setup, placement):
    ranks(2, saved_bytes, setup, placement)


def load_another_form(saver, loader, folder):
    from torch.distributed.checkpoint import CheckpointException

    fit(*(run := build(saver, "fsdp2")), "fsdp2")
    save(*run, folder, "sharded")
    model, optimizer = build(loader, "fsdp2")
    with pytest.raises(CheckpointException, match="Size mismatch"):
        load(model, optimizer, folder, "sharded", partial=True)
    # As docs/distributed.md says.
    [group], keys = optimizer.param_groups, {"state_bits": None, "compact_checkpoints": False}
    group.update({key: saver.options.get(key, default) for key, default in keys.items()})
    load(model, optimizer, folder, "sharded")
    assert_identical(
        get(model, optimizer, "full")["optimizer"]["state"], get(*run, "full")["optimizer"]["state"]
    )
    [group] = optimizer.param_groups
    group.update({key: loader.options.get(key, default) for key, default in keys.items()})
    fit(model, optimizer, "fsdp2", steps=1)


def with_options(setup, **options):
    return dataclasses.replace(setup, options=setup.options | options)


RESIDUAL_ALONE = Setup("", surestep.AdamW, BF16, {"weight_rounding": "compensated"})


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (PLAIN_8, COMPACT_8),
        (COMPACT_8, PLAIN_8),
        (COMPACT_4, with_options(COMPACT_4, state_bits=8)),
        (compact(RESIDUAL_ALONE), RESIDUAL_ALONE),
    ],
    ids=["to compact", "from compact", "other bits", "residual"],
)
def test_distributed_checkpoint_never_casts_one_form_to_another(ranks, saver, loader, tmp_path):
    ranks(2, load_another_form, saver, loader, tmp_path)


def load_a_full_one_in_torchs_form(folder):
    fit(*(run := build(PLAIN_4, "fsdp2")), "fsdp2")
    save(*run, folder, "full")
    load(*(resumed := build(COMPACT_4, "fsdp2")), folder, "full")
    assert_identical(local_state(resumed[1]), local_state(run[1]))


def test_a_full_state_dict_in_torchs_form_loads_with_the_option_on(ranks, tmp_path):
    ranks(3, load_a_full_one_in_torchs_form, tmp_path)


def unsharded_optimizer(source, params):
    if source == "compact":
        return surestep.AdamW(params, state_bits=8, compact_checkpoints=True)
    import bitsandbytes
    import torchao.optim

    return {"bitsandbytes": bitsandbytes.optim.AdamW8bit, "torchao": torchao.optim.AdamW4bit}[
        source
    ](params)


def load_whole_tensors(source, placement):
    sharded = sharded_layers([(67, 128), (128, 65), (5, 7)], torch.float32, placement)
    params = [torch.nn.Parameter(whole(param)) for param in sharded]
    step(old := unsharded_optimizer(source, params), 0)
    ours, reference = surestep.AdamW(sharded), surestep.AdamW(params)
    for optimizer in (ours, reference):
        optimizer.load_state_dict(old.state_dict())
    loaded = {i: {k: whole(v) for k, v in e.items()} for i, e in ours.state_dict()["state"].items()}
    assert_identical(loaded, reference.state_dict()["state"])


needs_peers = pytest.mark.skipif(
    not (find_spec("bitsandbytes") and find_spec("torchao")), reason="needs both peers"
)


@needs_peers
@pytest.mark.parametrize("source", ["compact", "bitsandbytes", "torchao"])
@pytest.mark.parametrize("placement", [0, 1])
def test_an_unsharded_runs_checkpoint_loads_into_shards(ranks, source, placement):
    ranks(3, load_whole_tensors, source, placement)


def load_torchaos_shards():
    params = sharded_layers([(128, 128), (5, 7)], torch.float32)
    step(old := unsharded_optimizer("torchao", params), 0)
    (ours := surestep.AdamW(params)).load_state_dict(old.state_dict())
    theirs = shards.local(old.state[params[0]]["exp_avg"])
    assert_identical(ours.state[params[0]]["exp_avg"], theirs.dequantize())


@needs_peers
def test_torchaos_sharded_state_loads_on_each_rank(ranks):
    ranks(2, load_torchaos_shards)


def under_fsdp1():
    model, optimizer = build(COMPACT_4, "fsdp1-orig")
    fit(model, optimizer, "fsdp1-orig")
    with pytest.warns(UserWarning, match="no effect under FSDP1"):
        assert "compact_version" not in optimizer.state_dict()["param_groups"][0]
    with pytest.raises(ValueError, match="FSDP1"):
        surestep.fp32_state_dict(model, optimizer)


def test_fsdp1_says_what_it_cannot_do(ranks):
    ranks(2, under_fsdp1)


def export(wrapper):
    model, reference = wrap(new_model(BF16), wrapper), new_model(BF16)
    exports = []
    for each in (model, reference):
        optimizer = surestep.SGD(each.parameters(), lr=2**-12, weight_rounding="compensated")
        for param in each.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        exports.append(surestep.fp32_state_dict(each, optimizer))
    for (name, value), param in zip(exports[0].items(), model.parameters(), strict=True):
        assert getattr(value, "placements", None) == getattr(param, "placements", None)
        # Shards that start inside a block round the residual on other noise.
        torch.testing.assert_close(whole(value), exports[1][name], rtol=2**-14, atol=0)
    assert not torch.equal(exports[1]["up.weight"], reference.up.weight.float())


@pytest.mark.parametrize("wrapper", ["fsdp2", "fsdp2-tp"])
def test_the_export_stays_sharded(ranks, wrapper):
    ranks(RANKS[wrapper], export, wrapper)
