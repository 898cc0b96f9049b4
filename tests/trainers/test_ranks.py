"""The recipes of docs/trainers.md on two real processes."""

import gc
import json
import os
import re
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.optim.optimizer import register_optimizer_step_post_hook

import surestep
from surestep.sharding import shards
from surestep.state.coded import stored_tensors
from tests.distributed.ranks import Ranks
from tests.distributed.wrappers import assert_same_on_every_rank, whole
from tests.support import ROOT, assert_identical, combinations, needs_torch
from tests.trainers import recipes
from tests.trainers.recipes import ACCELERATE, DEEPSPEED, TRAINER, loss_of, new_model

pytestmark = needs_torch("2.9")
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")

EMBEDDING = "model.embed_tokens.weight"
COMPACT = ("state_bits=8", "state_bits=8, compact_checkpoints=True")
HALF_BATCH = {
    TRAINER: ("batch_size=4", "batch_size=2"),
    ACCELERATE: ("batch_size=4", "batch_size=2"),
}


@pytest.fixture(scope="module")
def pool():
    """Processes of their own, since the trainers change much that is global."""
    yield (pool := Ranks(2))
    pool.stop()


@pytest.fixture
def on_two_ranks(pool, tmp_path):
    return lambda *call: pool.run(as_if_launched, tmp_path, *call)


def as_if_launched(folder, function, *arguments):
    rank = str(distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    os.chdir(folder)
    function(*arguments)


def with_plugin(kind, **attributes):
    """On a CPU, Accelerate runs DDP whatever it is asked for. This overrules it."""
    from accelerate.state import AcceleratorState

    start = AcceleratorState.__init__

    def started(self, *args, **kwargs):
        start(self, *args, **kwargs)
        vars(self).update(attributes, distributed_type=type(self.distributed_type)[kind])

    return mock.patch.object(AcceleratorState, "__init__", started)


def run_wrapped(recipe, wrapper, edits, checkpoint=None):
    edits = [HALF_BATCH[recipe], *edits]
    if recipe == ACCELERATE:  # On several processes, a resumed run shuffles in another way.
        edits.append(("shuffle=True", "shuffle=False"))
    if wrapper == "ddp":
        return recipes.run(recipe, edits, checkpoint)
    from accelerate import FullyShardedDataParallelPlugin

    options = {"auto_wrap_policy": "transformer_based_wrap", "cpu_ram_efficient_loading": False}
    kind = "FULL_STATE_DICT" if wrapper == "fsdp2-full" else "SHARDED_STATE_DICT"
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind, **options)
    with with_plugin("FSDP", fsdp_plugin=plugin):
        return recipes.run(recipe, edits, checkpoint)


def weights_of(result):
    return {name: whole(param) for name, param in result.model.named_parameters()}


def state_of(optimizer):
    return [stored_tensors(entry) for entry in optimizer.state.values()]


def assert_trained(weights):
    assert_same_on_every_rank(weights)
    model = new_model()
    model.load_state_dict(weights, strict=False)
    assert loss_of(model) < loss_of(new_model()) - 0.1


def train_and_resume(recipe, wrapper, compact, *edits):
    edits = [*edits, COMPACT] if compact else edits
    unbroken = run_wrapped(recipe, wrapper, edits)
    assert shards.is_dtensor(next(unbroken.model.parameters())) == (wrapper != "ddp")
    assert "8-bit" in {row.format for row in surestep.describe(unbroken.optimizer).parameters}
    assert_trained(weights_of(unbroken))
    distributed.barrier()
    resumed = run_wrapped(recipe, wrapper, edits, recipe.first_checkpoint)
    assert resumed.lrs[-4:] == unbroken.lrs[2:]
    assert_identical(weights_of(resumed), weights_of(unbroken))
    assert_identical(state_of(resumed.optimizer), state_of(unbroken.optimizer))


@combinations(
    recipe=[TRAINER, ACCELERATE], wrapper=["ddp", "fsdp2", "fsdp2-full"], compact=[False, True]
)
def test_a_trainer_trains_and_resumes_bit_for_bit(on_two_ranks, case):
    on_two_ranks(train_and_resume, *case.values())


def test_muon_adamw_trains_and_resumes_in_the_trainer_under_fsdp2(on_two_ranks):
    on_two_ranks(train_and_resume, TRAINER, "fsdp2", True, recipes.MUON)


def run_zero(stage, edits, checkpoint=None, recipe=DEEPSPEED, model=None):
    import deepspeed

    # Its collectives over shared memory would need a build.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    if recipe == DEEPSPEED:
        return recipes.run(recipe, [('"stage": 2', f'"stage": {stage}'), *edits], checkpoint, model)
    config = {
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": "auto"},
    }
    auto = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    config |= dict.fromkeys(auto, "auto")
    edits = [HALF_BATCH[recipe], ("report_to=", f"deepspeed={config}, report_to="), *edits]
    return recipes.run(recipe, edits, checkpoint, model)


def master_weights(result):
    from deepspeed.utils import safe_get_full_fp32_param

    return {name: safe_get_full_fp32_param(p) for name, p in result.model.named_parameters()}


def zero_trains_and_resumes(stage, recipe, compact):
    edits = [COMPACT] if compact else []
    if recipe == TRAINER:
        groups = "params=surestep.param_groups(model, 0.1, embedding_bits=32)"
        edits.append(("state_bits=8", f"state_bits=8, {groups}"))
    unbroken = run_zero(stage, edits, recipe=recipe)
    assert_trained(master_weights(unbroken))

    wrapper = unbroken.names.get("engine") or unbroken.names["trainer"].optimizer
    report = surestep.describe(wrapper)
    assert report == surestep.describe(unbroken.optimizer)
    rows = [(row.name, row.format, row.numel >= 4096) for row in report.parameters]
    assert rows[:2] == [("0 of group 0", "8-bit", True), ("0 of group 1", "fp32", False)], rows
    assert rows[2:] in ([("0 of group 2", "fp32", True)], [(EMBEDDING, "fp32", True)]), rows
    tensors = [tensor for entry in state_of(unbroken.optimizer) for tensor in entry.values()]
    assert report.state_bytes == sum(tensor.nbytes for tensor in tensors)

    resumed = run_zero(stage, edits, recipe.first_checkpoint, recipe)
    assert_identical(master_weights(resumed), master_weights(unbroken))
    assert_identical(state_of(resumed.optimizer), state_of(unbroken.optimizer))


@needs_deepspeed
@combinations(stage=[1, 2, 3], recipe=[DEEPSPEED, TRAINER], compact=[False, True])
def test_zero_trains_and_resumes_bit_for_bit(on_two_ranks, case):
    on_two_ranks(zero_trains_and_resumes, *case.values())


def zero_follows_torch(stage):
    edits = [DEEPSPEED.no_autocast, (", embedding_bits=32", "")]
    ours = run_zero(stage, [*edits, ("state_bits=8", "state_bits=32")])
    theirs = run_zero(stage, [*edits, *recipes.with_torchs_adamw(DEEPSPEED)])
    torch.testing.assert_close(master_weights(ours), master_weights(theirs), rtol=2e-6, atol=2e-6)


@needs_deepspeed
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_under_zero_32_bit_adamw_follows_torchs(on_two_ranks, stage):
    on_two_ranks(zero_follows_torch, stage)


def zero_refuses(stage):
    in_backward = "surestep.step_in_backward({})\n"
    cases = [
        (("state_bits=8", "max_grad_norm=1.0"), "set gradient_clipping"),
        (("state_bits=8", "grad_bits=8"), "grad_bits cannot be used under DeepSpeed"),
        (("surestep.AdamW(groups", "surestep.MuonAdamW(model"), "ZeRO, which flattens"),
        (("scheduler = ", in_backward.format("optimizer") + "scheduler = "), "under DeepSpeed"),
        (("done = 0", in_backward.format("engine") + "done = 0"), "under DeepSpeed"),
        (("done = 0", "surestep.fp32_state_dict(model, engine)\ndone = 0"), "zero_to_fp32"),
    ]
    for edit, match in cases:
        steps = []
        hook = register_optimizer_step_post_hook(lambda *a, steps=steps: steps.append(a))
        with hook, pytest.raises(ValueError, match=match):
            run_zero(stage, [edit])
        assert not steps
        gc.collect()


@needs_deepspeed
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_refuses_what_would_be_wrong_under_it(on_two_ranks, stage):
    on_two_ranks(zero_refuses, stage)


def zero_offloads():
    [text] = re.findall(r"```json\n(.*?)```", (ROOT / "docs/trainers.md").read_text(), re.DOTALL)
    edit = "groups = ", f"config |= {json.loads('{' + text + '}')}\ngroups = "
    offloaded, plain = run_zero(2, [edit]), run_zero(2, [])
    assert offloaded.names["engine"].optimizer.cpu_offload
    assert recipes.loss_of(offloaded.model) == pytest.approx(recipes.loss_of(plain.model), abs=0.02)


@needs_deepspeed
def test_the_offload_recipe_trains_as_without_offload(on_two_ranks):
    on_two_ranks(zero_offloads)
