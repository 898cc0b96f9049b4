"""Saving and resuming through torch's own APIs."""

import copy
import dataclasses

import pytest
import torch
from torch import distributed

import surestep
from surestep.sharding import shards
from tests.distributed import wrappers
from tests.distributed.wrappers import RANKS, build, fit, grid, local_state, whole, whole_weights
from tests.support import (
    BF16,
    ELEMENTWISE_SETUPS,
    FP32,
    SETUPS,
    Setup,
    assert_identical,
    combinations,
    compact,
)

MICRO = SETUPS[-1]
MODES = {
    "sharded": {},
    "full": {"full_state_dict": True},
    "flattened": {"flatten_optimizer_state_dict": True},
}


def get(model, optimizer, mode):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    options = StateDictOptions(**MODES[mode])
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options)))


def save(model, optimizer, folder, mode):
    from torch.distributed import checkpoint

    state = get(model, optimizer, mode)
    if mode != "full":
        checkpoint.save(state, checkpoint_id=folder)
    elif distributed.get_rank() == 0:
        torch.save(state, folder / "full.pt")
    distributed.barrier()


def load(model, optimizer, folder, mode, partial=False):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict

    if mode == "full":
        state = torch.load(folder / "full.pt", weights_only=True)
        if type(optimizer) is torch.optim.SGD:  # As docs/distributed.md says.
            for entry in state["optimizer"]["state"].values():
                del entry["step"]
    else:
        state = get(model, optimizer, mode)
        planner = checkpoint.DefaultLoadPlanner(allow_partial_load=partial)
        checkpoint.load(state, checkpoint_id=folder, planner=planner)
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **parts, options=StateDictOptions(**MODES[mode]))


def assert_both_go_on_alike(unbroken, resumed, wrapper):
    assert_identical(local_state(resumed[1]), local_state(unbroken[1]))
    for model, optimizer in (unbroken, resumed):
        fit(model, optimizer, wrapper, steps=2, start=3)
    assert_identical(local_state(resumed[1]), local_state(unbroken[1]))


def resume(setup, wrapper, mode, folder, device="cpu"):
    unbroken, resumed = build(setup, wrapper, device), build(setup, wrapper, device, lr=0.5)
    fit(*unbroken, wrapper)
    save(*unbroken, folder, mode)
    load(*resumed, folder, mode)
    assert_both_go_on_alike(unbroken, resumed, wrapper)


@combinations(wrapper=["ddp", "tp", "fsdp2", "hsdp", "fsdp2-tp"], setup=SETUPS, mode=list(MODES))
def test_resume_on_the_same_layout_is_bit_for_bit(ranks, case, tmp_path):
    ranks(RANKS[case["wrapper"]], resume, case["setup"], case["wrapper"], case["mode"], tmp_path)


def saved_on_its_own_mesh(setup):
    for _ in range(2):  # The second mesh equals the first, but has other process groups.
        grid.cache_clear()
        model, optimizer = build(setup, "hsdp", "cpu")
        fit(model, optimizer, "hsdp", steps=1)
        saved = [v for entry in optimizer.state_dict()["state"].values() for v in entry.values()]
        meshes = {id(value.device_mesh) for value in saved if hasattr(value, "device_mesh")}
        assert meshes == {id(param.device_mesh) for param in model.parameters()}


@pytest.mark.parametrize("setup", SETUPS[2:4], ids=str)
def test_saved_state_stays_on_its_parameters_mesh_also_for_an_empty_shard(ranks, setup):
    ranks(4, saved_on_its_own_mesh, setup)


@pytest.mark.parametrize("mode", MODES)
def test_micro_adam_resumes_under_fsdp2_in_every_mode(ranks, mode, tmp_path):
    ranks(3, resume, MICRO, "fsdp2", mode, tmp_path)


@pytest.mark.parametrize("setup", ELEMENTWISE_SETUPS, ids=str)
@pytest.mark.parametrize("mode", ["sharded", "full"])
@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp1-orig"])
def test_resume_under_fsdp1_is_bit_for_bit(ranks, wrapper, mode, setup, tmp_path):
    ranks(3, resume, setup, wrapper, mode, tmp_path)


def resume_by_broadcast(setup, wrapper):
    from torch.distributed.checkpoint import state_dict as helpers

    unbroken, resumed = build(setup, wrapper), build(setup, wrapper)
    fit(*unbroken, wrapper)
    whole = copy.deepcopy(get(*unbroken, "full"))
    options = helpers.StateDictOptions(full_state_dict=True)
    helpers.set_model_state_dict(resumed[0], whole["model"], options=options)
    options.broadcast_from_rank0, saved = True, {} if distributed.get_rank() else whole["optimizer"]
    helpers.set_optimizer_state_dict(*resumed, saved, options=options)
    assert_both_go_on_alike(unbroken, resumed, wrapper)


@pytest.mark.parametrize("setup", [SETUPS[3], MICRO, compact(MICRO)], ids=str)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_full_state_dict_is_broadcast_from_rank_0(ranks, wrapper, setup):
    ranks(RANKS[wrapper], resume_by_broadcast, setup, wrapper)


def fsdp1_state(model, optimizer):
    from torch.distributed import fsdp

    config = fsdp.FullOptimStateDictConfig(offload_to_cpu=False, rank0_only=False)
    wrapper = fsdp.FullyShardedDataParallel
    wrapper.set_state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, None, config)
    return copy.deepcopy((model.state_dict(), wrapper.optim_state_dict(model, optimizer)))


def resume_by_optim_state_dict(setup, wrapper):
    unbroken, resumed = build(setup, wrapper), build(setup, wrapper)
    fit(*unbroken, wrapper)
    weights, state = fsdp1_state(*unbroken)
    resumed[0].load_state_dict(weights)
    resumed[1].load_state_dict(type(resumed[0]).optim_state_dict_to_load(*resumed, state))
    assert_both_go_on_alike(unbroken, resumed, wrapper)


@pytest.mark.parametrize("setup", ELEMENTWISE_SETUPS, ids=str)
@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp1-orig"])
def test_resume_through_fsdp1s_optim_state_dict(ranks, wrapper, setup):
    ranks(3, resume_by_optim_state_dict, setup, wrapper)


def resume_zero(setup):
    unbroken, resumed = build(setup, "zero"), build(setup, "zero")
    fit(*unbroken, "zero")
    unbroken[1].consolidate_state_dict()
    state = [unbroken[1].state_dict() if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(state)
    resumed[0].load_state_dict(unbroken[0].state_dict())
    resumed[1].load_state_dict(copy.deepcopy(state[0]))
    for model, optimizer in (unbroken, resumed):
        fit(model, optimizer, "zero", steps=2, start=3)
    assert_identical(local_state(resumed[1]), local_state(unbroken[1]))


def test_resume_under_zero_redundancy_optimizer(ranks, setup):
    # On three ranks DDP's own sums change with its buckets, which it rebuilds after a step.
    ranks(2, resume_zero, setup)


def fit_on_six_batches(model, optimizer, start):
    """Take three steps whose gradients do not depend on the number of ranks."""
    rank, size = distributed.get_rank(), distributed.get_world_size()
    for step in range(start, start + 3):
        optimizer.zero_grad()
        x = torch.cat([wrappers.batch(step, index) for index in range(rank, 6, size)])
        model(x.to(next(model.parameters()).dtype)).backward()
        optimizer.step()


def whole_moments(model, optimizer):
    state = get(model, optimizer, "full")["optimizer"]["state"]
    return {name: {k: whole(v).float() for k, v in entry.items()} for name, entry in state.items()}


def start_run(setup, wrapper, mode, folder):
    model, optimizer = build(setup, wrapper)
    fit_on_six_batches(model, optimizer, 0)
    save(model, optimizer, folder, mode)
    moments, start = whole_moments(model, optimizer), whole_weights(model)
    fit_on_six_batches(model, optimizer, 3)
    facts = moments, start, whole_weights(model)
    if distributed.get_rank() == 0:
        torch.save(facts, folder / "expected.pt")


def continue_run(setup, wrapper, mode, folder, error, partial=False):
    """Check the loaded moments, and then the next steps, to a relative `error`."""
    model, optimizer = build(setup, wrapper, lr=0.5)
    load(model, optimizer, folder, mode, partial)
    moments, start, end = torch.load(folder / "expected.pt")
    loaded = whole_moments(model, optimizer)
    for name, entry in moments.items():
        assert "step" not in entry or loaded[name].get("step", 3) == 3
        for key in entry.keys() - {"step", "weight_residual"}:
            assert (loaded[name][key] - entry[key]).norm() <= error * entry[key].norm()
    fit_on_six_batches(model, optimizer, 3)
    start, end, ours = (
        torch.nn.utils.parameters_to_vector(each).float()
        for each in (start, end, whole_weights(model))
    )
    rounding = 2 * torch.finfo(setup.dtype).eps * end.norm()
    assert (ours - end).norm() <= (setup.step_error(2 * error) + 1e-4) * (
        end - start
    ).norm() + rounding


ERRORS = {None: 0, 8: 0.04, 4: 0.15}


@pytest.mark.parametrize("setup", ELEMENTWISE_SETUPS, ids=str)
@pytest.mark.parametrize(
    ("wrapper", "mode"), [*(("fsdp2", mode) for mode in MODES), ("fsdp1-orig", "full")]
)
def test_a_checkpoint_of_two_ranks_goes_on_on_one_and_three(ranks, wrapper, mode, setup, tmp_path):
    ranks(2, start_run, setup, wrapper, mode, tmp_path)
    for size in (1, 3):
        error = ERRORS[setup.options.get("state_bits")]
        ranks(size, continue_run, setup, wrapper, mode, tmp_path, error)


@dataclasses.dataclass(frozen=True)
class TorchSetup(Setup):
    def build(self, params, backend, **options):
        del options["eps"]
        return self.optimizer(params, weight_decay=0.1, **self.options, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bits", [None, 8])
def test_a_run_moves_from_torch_adamw_and_back(ranks, mode, bits, tmp_path_factory):
    theirs = TorchSetup("torch", torch.optim.AdamW, FP32, {"eps": 1e-4})
    ours = Setup("ours", surestep.AdamW, FP32, {"state_bits": bits})
    for source, destination in ((theirs, ours), (ours, theirs)):
        folder = tmp_path_factory.mktemp("move")
        ranks(2, start_run, source, "fsdp2", mode, folder)
        ranks(2, continue_run, destination, "fsdp2", mode, folder, ERRORS[bits])


def test_torchs_checkpoint_loads_into_compensated_weights_as_a_partial_load(ranks, tmp_path):
    ours = Setup("ours", surestep.AdamW, BF16, {"weight_rounding": "compensated"})
    ranks(
        2,
        start_run,
        TorchSetup("torch", torch.optim.AdamW, BF16, {"eps": 1e-4}),
        "fsdp2",
        "sharded",
        tmp_path,
    )
    ranks(2, continue_run, ours, "fsdp2", "sharded", tmp_path, 0, True)


@pytest.mark.parametrize("mode", MODES)
def test_a_run_moves_from_torch_sgd_and_back(ranks, mode, tmp_path_factory):
    """torch saves no step count, so its distributed checkpoint is a partial one here."""
    options = {"momentum": 0.9, "dampening": 0.5}
    theirs = TorchSetup("torch", torch.optim.SGD, FP32, options)
    ours = Setup("ours", surestep.SGD, FP32, options)
    for source, destination in ((theirs, ours), (ours, theirs)):
        folder = tmp_path_factory.mktemp("move")
        ranks(2, start_run, source, "fsdp2", mode, folder)
        ranks(2, continue_run, destination, "fsdp2", mode, folder, 0, destination is ours)


def per_rank(setup, wrapper):
    unbroken, resumed = build(setup, wrapper), build(setup, wrapper)
    fit(*unbroken, wrapper)
    resumed[0].load_state_dict(unbroken[0].state_dict())
    resumed[1].load_state_dict(copy.deepcopy(unbroken[1].state_dict()))
    assert_both_go_on_alike(unbroken, resumed, wrapper)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp1-orig", "fsdp2"])
def test_each_ranks_own_state_dict_resumes(ranks, wrapper, setup):
    ranks(3, per_rank, setup, wrapper)


def hold_with_a_wrappers_key(setup, wrapper):
    model, optimizer = build(setup, wrapper)
    fit(model, optimizer, wrapper)
    held = optimizer.state_dict()
    then, before = copy.deepcopy(held), local_state(optimizer)
    fit(model, optimizer, wrapper, steps=1, start=3)
    now = local_state(optimizer)
    optimizer.load_state_dict(held)
    is_live = local_state(optimizer)[0]["step"] == 4
    for entry, expected in zip(local_state(optimizer), now if is_live else before):
        assert_identical(entry | {"weight": 0}, expected | {"weight": 0})

    optimizer.load_state_dict(then)
    param = next(iter(optimizer.state))
    optimizer.state[param]["slow_weight"] = param.detach().clone()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_identical(whole(optimizer.state[param]["slow_weight"]), whole(param))


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_a_held_state_dict_is_of_one_moment_and_keeps_a_wrappers_key(ranks, wrapper, setup):
    ranks(3, hold_with_a_wrappers_key, setup, wrapper)


def swap_state_dicts(setup, wrapper, as_local_tensors):
    model, optimizer = build(setup, wrapper)
    fit(model, optimizer, wrapper)
    state, states = optimizer.state_dict(), [None, None]
    if as_local_tensors:
        entries = state["state"].items()
        state["state"] = {i: {k: shards.local(v) for k, v in e.items()} for i, e in entries}
    distributed.all_gather_object(states, state)
    with pytest.raises(ValueError, match=r"another (rank's )?shard|whole parameter's"):
        optimizer.load_state_dict(states[1 - distributed.get_rank()])


@pytest.mark.parametrize(
    ("wrapper", "as_local_tensors"),
    [("fsdp1", False), ("fsdp1-orig", False), ("fsdp2", False), ("fsdp2", True)],
)
def test_another_ranks_state_is_refused(ranks, setup, wrapper, as_local_tensors):
    ranks(2, swap_state_dicts, setup, wrapper, as_local_tensors)


def refuse_resharding(folder, mode):
    from torch.distributed.checkpoint import CheckpointException

    errors = (ValueError, CheckpointException)
    with pytest.raises(errors, match=r"cannot be resharded|Size mismatch"):
        load(*build(MICRO, "fsdp2"), folder, mode)


def start_micro_adam(folder, mode):
    fit(*(run := build(MICRO, "fsdp2")), "fsdp2")
    save(*run, folder, mode)


@pytest.mark.parametrize("mode", MODES)
def test_micro_adam_refuses_another_number_of_ranks(ranks, mode, tmp_path):
    ranks(2, start_micro_adam, tmp_path, mode)
    for size in (1, 3):
        ranks(size, refuse_resharding, tmp_path, mode)


def gather_micro_adam(wrapper):
    fit(*(run := build(MICRO, wrapper)), wrapper)
    # In torch 2.6, one of FSDP1's assertions has no message.
    with pytest.raises((RuntimeError, AssertionError), match=r"type|size|^$"):
        fsdp1_state(*run)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp1-orig"])
def test_fsdp1_cannot_gather_micro_adams_state(ranks, wrapper):
    ranks(2, gather_micro_adam, wrapper)


def fill_a_sharded_copy():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    param = torch.nn.Parameter(
        distribute_tensor(torch.ones(64, 64), init_device_mesh("cpu", (2,)), [Shard(0)])
    )
    param.grad = torch.ones_like(param)
    optimizer = surestep.AdamW([param], state_bits=8)
    for write in (lambda x: x.mul_(1), lambda x: x.to_local().mul_(1)):
        optimizer.step()
        write((saved := optimizer.state_dict())["state"][0]["exp_avg"])
        with pytest.raises(RuntimeError, match="load_state_dict"):
            optimizer.step()
        optimizer.load_state_dict(saved)


def test_a_write_into_a_sharded_copy_is_noticed(ranks):
    ranks(2, fill_a_sharded_copy)
