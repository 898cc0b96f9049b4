"""The recipes of docs/trainers.md, in the real trainers."""

import ast
import math
import pkgutil
import re
import shlex
from contextlib import nullcontext

import pytest
import torch
from omegaconf import OmegaConf

import surestep
from surestep.state.coded import stored_tensors
from tests.support import BF16, FP16, ROOT, all_params, assert_follows, assert_identical, snapshot
from tests.trainers.recipes import (
    ACCELERATE,
    ACCUMULATED,
    CLIP,
    DECAY,
    LIGHTNING,
    LORA,
    LR,
    LRS,
    OPTIMIZERS,
    RECIPES,
    STEPS,
    STEPS_PER_EPOCH,
    TRAINER,
    TRL,
    code_under,
    loss_of,
    new_model,
    run,
    with_torchs_adamw,
)

each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=str)
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)
MATRIX_STATE = {
    "adamw32": ("exp_avg", torch.float32),
    "adamw8": ("exp_avg", torch.uint8),
    "lion8": ("exp_avg", torch.uint8),
    "sgd8": ("momentum_buffer", torch.uint8),
    "micro": ("error", torch.uint8),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cosine(peak):
    return [peak * (1 + math.cos(math.pi * step / STEPS)) / 2 for step in range(STEPS)]


def assert_lrs(result, expected):
    for lrs_of_one_group in zip(*result.lrs, strict=True):
        assert list(lrs_of_one_group) == pytest.approx(expected)


def formats(optimizer):
    return {row.name: row.format for row in surestep.describe(optimizer).parameters}


@each_recipe
@each_optimizer
def test_a_recipe_trains_with_autocast_accumulation_clipping_and_a_schedule(recipe, optimizer):
    result = run(recipe, OPTIMIZERS[optimizer])
    assert result.logit_dtypes == [BF16] * (STEPS * ACCUMULATED)
    # Only a gradient that was clipped has exactly this norm.
    assert result.gradient_norms == pytest.approx([CLIP] * STEPS, rel=1e-5)
    assert_lrs(result, cosine(LRS.get(optimizer, LR)))
    assert [group["weight_decay"] for group in result.optimizer.param_groups] == [DECAY, 0]
    key, dtype = MATRIX_STATE[optimizer]
    states = [
        stored_tensors(result.optimizer.state[p])
        for p in all_params(result.optimizer)
        if p.dim() == 2
    ]
    assert {(state[key].dtype, state["step"].item()) for state in states} == {(dtype, STEPS)}
    assert loss_of(result.model) < loss_of(new_model()) - 0.1


@each_recipe
@each_optimizer
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(recipe, optimizer):
    unbroken = run(recipe, OPTIMIZERS[optimizer])
    resumed = run(recipe, OPTIMIZERS[optimizer], recipe.first_checkpoint)
    assert resumed.lrs == unbroken.lrs[STEPS_PER_EPOCH:]
    assert_identical(resumed.weights, unbroken.weights)
    assert_identical(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))


@each_recipe
def test_32_bit_adamw_follows_torchs_in_the_same_trainer(recipe):
    # Autocast would turn a difference in a weight's last bit into one in bf16's.
    ours = run(recipe, [recipe.no_autocast, *OPTIMIZERS["adamw32"]])
    theirs = run(recipe, [recipe.no_autocast, *with_torchs_adamw(recipe)])
    assert (type(ours.optimizer), type(theirs.optimizer)) == (surestep.AdamW, torch.optim.AdamW)
    assert_follows(ours.optimizer, theirs.optimizer)


def test_the_trainer_recipe_honours_the_training_arguments():
    others = "learning_rate=0.007, adam_beta1=0.8, adam_beta2=0.95, adam_epsilon=1e-6"
    result = run(TRAINER, [("learning_rate=2e-3", others)])
    assert_lrs(result, cosine(0.007))
    assert {(g["betas"], g["eps"]) for g in result.optimizer.param_groups} == {((0.8, 0.95), 1e-6)}


def test_the_trainer_takes_param_groups_and_resumes_with_them():
    groups = "params=surestep.param_groups(model, args.weight_decay, embedding_bits=32)"
    edits = [("state_bits=8", f"state_bits=8, {groups}")]
    unbroken, resumed = run(TRAINER, edits), run(TRAINER, edits, TRAINER.first_checkpoint)
    assert_lrs(unbroken, cosine(LR))
    assert_identical(resumed.weights, unbroken.weights)
    assert formats(resumed.optimizer)["model.embed_tokens.weight"] == "fp32"
    assert formats(resumed.optimizer)["model.layers.0.mlp.up_proj.weight"] == "8-bit"


def test_the_trl_recipe_trains_and_resumes():
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.models.WordLevel({str(token): token for token in range(80)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="79"
    )
    unbroken = run(TRL, [], tokenizer=tokenizer)
    assert_lrs(unbroken, cosine(LR))
    assert "8-bit" in formats(unbroken.optimizer).values()
    assert loss_of(unbroken.model) < loss_of(new_model()) - 0.1
    resumed = run(TRL, [], TRL.first_checkpoint, tokenizer=tokenizer)
    assert_identical(resumed.weights, unbroken.weights)


def test_the_dotted_path_recipes_build_an_optimizer():
    page = (ROOT / "docs" / "trainers.md").read_text()
    _, path, _, *pairs = shlex.split(re.search(r"--optimizer_type .*", page)[0])
    flags = {key: ast.literal_eval(text) for key, text in (pair.split("=") for pair in pairs)}
    config = OmegaConf.create(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    for name, options in [(path, {"lr": 1e-3, **flags}), (config.pop("_target_"), config)]:
        optimizer = pkgutil.resolve_name(name)([torch.nn.Parameter(torch.ones(4096))], **options)
        assert list(formats(optimizer).values()) == ["8-bit"]


def test_lora_trains_the_adapters_and_leaves_the_base_alone():
    result = run(LORA, [])
    base = {k.replace(".base_layer", ""): v for k, v in result.weights.items() if "lora_" not in k}
    assert_identical(base, new_model().state_dict())
    adapters = [param for name, param in result.model.named_parameters() if "lora_" in name]
    assert set(result.optimizer.state) == set(adapters)
    assert all(param.any() for param in adapters)


@each_optimizer
def test_lightning_skips_an_fp16_overflow_and_resumes_after_it(optimizer):
    plugin = 'MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024.0))'
    edits = [('precision="bf16-mixed"', f"plugins=[lightning.pytorch.plugins.{plugin}]")]
    edits += OPTIMIZERS[optimizer]
    model, factors = new_model(), iter([math.inf])
    model.lm_head.weight.register_hook(lambda gradient: gradient * next(factors, 1))
    unbroken = run(LIGHTNING, edits, model=model)
    assert set(unbroken.logit_dtypes) == {FP16}
    assert unbroken.names["trainer"].scaler.get_scale() == 512
    assert unbroken.gradient_norms == pytest.approx([CLIP] * (STEPS - 1), rel=1e-5)
    assert loss_of(model) < loss_of(new_model()) - 0.1
    assert_identical(run(LIGHTNING, edits, LIGHTNING.first_checkpoint).weights, unbroken.weights)


def test_the_param_groups_example_keeps_the_embedding_in_fp32():
    names = {"model": new_model()}
    exec(code_under("param_groups"), names)
    for name, form in formats(names["optimizer"]).items():
        assert form == ("4-bit" if "_proj" in name else "fp32")


ACCUMULATION = {
    TRAINER: "gradient_accumulation_steps",
    ACCELERATE: "gradient_accumulation_steps",
    LIGHTNING: "accumulate_grad_batches",
}
# Accelerate's and Lightning's are given the trainer's wrapper.
IN_BACKWARD = {
    TRAINER: (
        "trainer.train(",
        "surestep.step_in_backward(trainer.create_optimizer())\ntrainer.train(",
    ),
    ACCELERATE: ("done = 0", "handle = surestep.step_in_backward(optimizer)\ndone = 0"),
    LIGHTNING: (
        "    def training_step",
        "    def on_train_start(self):\n"
        "        surestep.step_in_backward(self.optimizers())\n\n"
        "    def training_step",
    ),
}
NO_CLIPPING = {
    TRAINER: ("=0.5", "=0, logging_steps=2"),
    ACCELERATE: ("accelerator.clip_grad_norm_(model.parameters(), 0.5)", "pass"),
    LIGHTNING: ("=0.5", "=0"),
}


def no_accumulation(recipe):
    return f"{ACCUMULATION[recipe]}=2", f"{ACCUMULATION[recipe]}=1"


def assert_refused_before_any_update(recipe, edits, match):
    model = new_model()
    with pytest.raises((ValueError, RuntimeError), match=f"{match}.*No weight has been updated"):
        run(recipe, [IN_BACKWARD[recipe], *edits], model=model)
    assert_identical(model.state_dict(), new_model().state_dict())


@pytest.mark.parametrize("recipe", IN_BACKWARD, ids=str)
def test_stepping_in_backward_refuses_the_trainers_clipping(recipe):
    assert_refused_before_any_update(recipe, [no_accumulation(recipe)], "trainer that clips")


@pytest.mark.parametrize("recipe", IN_BACKWARD, ids=str)
def test_stepping_in_backward_refuses_the_trainers_accumulation_by_its_name(recipe):
    assert_refused_before_any_update(recipe, [NO_CLIPPING[recipe]], f"{ACCUMULATION[recipe]}=1")


@pytest.mark.parametrize("recipe", IN_BACKWARD, ids=str)
def test_stepping_in_backward_works_once_both_are_off(recipe):
    edits = [no_accumulation(recipe), NO_CLIPPING[recipe]]
    result, plain = run(recipe, [IN_BACKWARD[recipe], *edits]), run(recipe, edits)
    assert result.gradient_norms == pytest.approx(plain.gradient_norms, rel=1e-5)
    assert_identical(result.weights, plain.weights)
    if recipe is TRAINER:  # Whose logged norm comes from clipping to infinity.
        logs = [each.names["trainer"].state.log_history for each in (result, plain)]
        assert logs[0][0]["grad_norm"] == logs[1][0]["grad_norm"] > 0


def test_accumulation_that_lightning_starts_later_is_refused_in_that_step():
    later = "callbacks=[lightning.pytorch.callbacks.GradientAccumulationScheduler({1: 2}), "
    edits = [no_accumulation(LIGHTNING), NO_CLIPPING[LIGHTNING], IN_BACKWARD[LIGHTNING]]
    with pytest.raises(RuntimeError, match=r"accumulate_grad_batches=1.*already been updated"):
        run(LIGHTNING, [*edits, ("callbacks=[", later)])


def test_accelerate_may_accumulate_if_the_loop_pauses():
    pausing = (
        "with accelerator.accumulate(model):",
        "with accelerator.accumulate(model), "
        "nullcontext() if accelerator.sync_gradients else handle.pause():",
    )
    edits = [NO_CLIPPING[ACCELERATE]]
    result = run(ACCELERATE, [*edits, IN_BACKWARD[ACCELERATE], pausing], nullcontext=nullcontext)
    assert_identical(result.weights, run(ACCELERATE, edits).weights)


def test_describe_and_the_export_see_through_the_trainers_wrappers():
    accelerated, lit = run(ACCELERATE, []), run(LIGHTNING, [])
    wrappers = accelerated.names["optimizer"], lit.names["trainer"].lightning_module.optimizers()
    for result, wrapper in zip((accelerated, lit), wrappers):
        assert wrapper is not result.optimizer
        assert surestep.describe(wrapper) == surestep.describe(result.optimizer)
        assert_identical(surestep.fp32_state_dict(result.model, wrapper), result.weights)
