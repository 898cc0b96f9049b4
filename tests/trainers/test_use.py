"""`use`, in the real trainers, and the recipes for trainers that only take a class."""

import ast
import importlib
import os
import re
import shlex
from unittest import mock

import pytest
import torch

import surestep
from tests.support import ROOT, all_params, assert_identical
from tests.trainers.recipes import TOKENS, code_under, new_model

ARGUMENTS = {
    "output_dir": "run",
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "learning_rate": 0.01,
    "per_device_train_batch_size": 2,
    "max_steps": 4,
    "save_steps": 2,
}


@pytest.fixture(autouse=True)
def _own_folder_and_settings(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def with_lora(kind, **arguments):
    trl, peft, datasets, transformers = map(
        pytest.importorskip, ["trl", "peft", "datasets", "transformers"]
    )
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate("pesabcdfg")}, "p")
    (inner := tokenizers.Tokenizer(words)).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="p", eos_token="e"
    )
    row = (
        {"prompt": "a b ", "chosen": "c d ", "rejected": "f g "}
        if kind == "DPO"
        else {"text": "a b c d "}
    )
    args = getattr(trl, f"{kind}Config")(**ARGUMENTS, gradient_checkpointing=False)
    model = new_model()
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=args,
        train_dataset=datasets.Dataset.from_list([row] * 8),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=64, target_modules=["q_proj", "v_proj"]),
        **{key: make(args, model) for key, make in arguments.items()},
    )


def adapters(trainer):
    return {name: p.detach() for name, p in trainer.model.named_parameters() if "lora_B" in name}


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_trains_its_adapters_and_resumes(kind):
    unbroken, resumed = (surestep.use(with_lora(kind), state_bits=8) for _ in range(2))
    unbroken.train()
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    assert {row.format for row in surestep.describe(resumed.optimizer).parameters} == {"8-bit"}
    assert all(weight.abs().max() > 0.01 for weight in adapters(unbroken).values())
    assert_identical(adapters(resumed), adapters(unbroken))


@pytest.mark.parametrize("by_hand", [False, True])
def test_for_trainer_trains_adapters_that_came_after_its_groups(by_hand):
    def optimizer(args, model):
        groups = surestep.param_groups(model, embedding_bits=32)
        return surestep.for_trainer(
            args, **{"params": groups} if by_hand else {"embedding_bits": 32}
        )

    (trainer := with_lora("SFT", optimizer_cls_and_kwargs=optimizer)).train()
    assert all(weight.abs().max() > 0.01 for weight in adapters(trainer).values())


def plain_trainer(kind=None, **arguments):
    transformers = pytest.importorskip("transformers")
    args = transformers.TrainingArguments(**ARGUMENTS | arguments)
    dataset = [{"input_ids": row, "labels": row} for row in TOKENS]
    return (kind or transformers.Trainer)(new_model(), args, train_dataset=dataset)


@pytest.mark.parametrize("optimizer", [surestep.AdamW, surestep.MuonAdamW])
def test_optim_args_and_embedding_bits_reach_the_optimizer(optimizer):
    trainer = plain_trainer(
        optim="sgd", optim_args="state_bits=4, betas=(0.5, 0.75)", weight_decay=0.25
    )
    built = surestep.use(trainer, optimizer, embedding_bits=16).create_optimizer()
    formats = {p: r.format for p, r in zip(all_params(built), surestep.describe(built).parameters)}
    layer = trainer.model.model.layers[0].mlp.up_proj
    assert [formats[each.weight] for each in (trainer.model.lm_head, layer)] == ["bf16", "4-bit"]
    assert {(g["lr"], g["betas"]) for g in built.param_groups} == {(0.01, (0.5, 0.75))}
    assert sorted(group["weight_decay"] for group in built.param_groups) == [0, 0.25, 0.25]
    assert (trainer.args.optim, trainer.create_optimizer()) == ("sgd", built)


def test_8_bit_gradients_are_accumulated_clipped_and_logged_in_the_trainer():
    how = {"gradient_accumulation_steps": 2, "logging_steps": 1, "max_grad_norm": 0.1}
    plain = surestep.use(plain_trainer(**how))
    unbroken, resumed = (surestep.use(plain_trainer(**how, optim_args="grad_bits=8")) for _ in "ab")
    plain.train(), unbroken.train()
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())
    for key in ("loss", "grad_norm"):
        ours, theirs = ([e[key] for e in t.state.log_history[:4]] for t in (unbroken, plain))
        assert ours != theirs
        assert ours == pytest.approx(theirs, rel=0.02)


def test_a_subclass_keeps_the_groups_that_it_builds():
    class Own(pytest.importorskip("transformers").Trainer):
        def create_optimizer(self):
            first, *others = self.model.parameters()
            self.optimizer = torch.optim.AdamW([{"params": [first], "lr": 0.5}, {"params": others}])

    built = surestep.use(plain_trainer(Own), surestep.Lion).create_optimizer()
    assert [(g["lr"], g["betas"]) for g in built.param_groups] == [
        (0.5, (0.9, 0.99)),
        (0.001, (0.9, 0.99)),
    ]


def test_only_the_optimizer_clips():
    with pytest.warns(UserWarning, match="now off"):
        (trainer := surestep.use(plain_trainer(), max_grad_norm=1e-3)).train()
    assert trainer.optimizer.optimizer.grad_norm > 1


def test_a_trainer_that_has_an_optimizer_and_a_thing_that_is_none_are_refused():
    (trainer := plain_trainer()).create_optimizer()
    with pytest.raises(ValueError, match="has an optimizer already"):
        surestep.use(trainer)
    with pytest.raises(TypeError, match="Trainer first"):
        surestep.use(trainer.args)


@pytest.mark.parametrize("optimizer", [surestep.AdamW, surestep.MuonAdamW])
def test_sentence_transformers_trains_the_loss_and_keeps_its_rates(optimizer, tmp_path):
    library, transformers, datasets = map(
        pytest.importorskip, ["sentence_transformers", "transformers", "datasets"]
    )
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes)).save_pretrained(
        "bert"
    )
    words = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("bert")
    model = library.SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    loss = SoftmaxLoss(model, 16, 2)
    args = library.SentenceTransformerTrainingArguments(
        **ARGUMENTS | {"max_steps": 1, "save_strategy": "no"},
        learning_rate_mapping={"classifier": 0.25},
    )
    data = datasets.Dataset.from_dict({"first": ["a", "b"], "second": ["a", "a"], "label": [0, 0]})
    before = loss.classifier.bias.detach().clone()
    trainer = library.SentenceTransformerTrainer(model, args, train_dataset=data, loss=loss)
    surestep.use(trainer, optimizer).train()
    assert (loss.classifier.bias - before).tolist() == pytest.approx([0.25, -0.25], rel=1e-3)

    with pytest.raises(ValueError, match=r"Call surestep\.use"):
        surestep.for_trainer(args)
    args.learning_rate_mapping = {}
    with pytest.warns(UserWarning, match="loss's own weights"):
        surestep.for_trainer(args)


def assert_trains(model, optimizer, loss_of):
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(loss := loss_of(model))
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert "8-bit" in {row.format.split()[0] for row in surestep.describe(optimizer).parameters}


def test_the_timm_recipe():
    model = pytest.importorskip("timm").create_model("test_vit", img_size=32)
    exec(code_under("timm"), names := {"model": model})
    assert_trains(
        model, names["optimizer"], lambda m: (m(torch.ones(1, 3, 32, 32)) - 1).square().mean()
    )


def as_diffusers_does(params):
    exec(code_under("diffusers' scripts"), names := {})
    return names["optimizer_class"](
        params, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.01, eps=1e-8
    )


def as_sd_scripts_does(params):
    page = (ROOT / "docs/trainers.md").read_text()
    _, path, _, *settings = shlex.split(re.search("--optimizer_type .*", page)[0])
    options = {
        key: ast.literal_eval(value) for key, value in (each.split("=") for each in settings)
    }
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)(
        [{"params": params, "lr": 1e-3}], lr=1, **options
    )


@pytest.mark.parametrize("build", [as_diffusers_does, as_sd_scripts_does])
def test_the_recipes_for_diffusion_models(build):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = pytest.importorskip("diffusers").UNet2DModel(4, block_out_channels=[32], **blocks)
    assert_trains(
        unet,
        build(unet.parameters()),
        lambda m: m(torch.ones(1, 3, 4, 4), 1).sample.square().mean(),
    )


def trainer_of(kind, **arguments):
    args = pytest.importorskip("transformers").TrainingArguments(**ARGUMENTS)
    rows = [{"input_ids": row, "labels": row} for row in TOKENS.reshape(-1, TOKENS.shape[-1])[:8]]
    return kind(new_model(), args, train_dataset=rows, **arguments)


@pytest.mark.parametrize("kind", [surestep.AdamW, surestep.MuonAdamW])
def test_what_a_subclass_sets_stays_even_if_it_is_torchs_default(kind):
    class Tuned(pytest.importorskip("transformers").Trainer):
        def create_optimizer(self, model=None):
            head, *body = self.model.parameters()
            groups = [{"params": [head]}, {"params": body, "lr": 1e-5, "weight_decay": 0.3}]
            self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.2)

    groups = surestep.use(trainer_of(Tuned), kind).create_optimizer().param_groups
    found = {(group["lr"], group["weight_decay"], group["betas"]) for group in groups}
    assert found == {(1e-3, 0.2, (0.9, 0.95)), (1e-5, 0.3, (0.9, 0.95))}


def test_a_trainer_that_builds_an_optimizer_in_another_way_is_refused():
    trainer = surestep.use(trainer_of(pytest.importorskip("transformers").Trainer))
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    with pytest.raises(RuntimeError, match=r"use\(\) has no effect"):
        trainer.train()


def test_groups_that_were_edited_before_adapters_came_are_not_rebuilt_in_silence():
    def edited(args, model):
        groups = surestep.param_groups(model)
        groups[0]["weight_decay"] = 0.3
        return surestep.for_trainer(args, params=groups)

    with pytest.raises(ValueError, match="before adapters were added"):
        with_lora("SFT", optimizer_cls_and_kwargs=edited).create_optimizer()


def test_for_trainer_takes_groups_as_transformers_4_passes_them():
    args, model = pytest.importorskip("transformers").TrainingArguments(**ARGUMENTS), new_model()
    make, keywords = surestep.for_trainer(args, params=surestep.param_groups(model))
    assert type(make(keywords.pop("params"), **keywords)) is surestep.AdamW


REPLACEMENTS = [surestep.Prodigy, surestep.Adafactor, surestep.AdamWScheduleFree]


@pytest.mark.parametrize("kind", REPLACEMENTS)
def test_a_replacement_trains_and_resumes_in_the_trainer(kind):
    # Prodigy keeps its own lr of 1, where the TrainingArguments have their default.
    how = {"learning_rate": 5e-5} if kind is surestep.Prodigy else {}
    options = {"d0": 1e-3} if how else {}
    unbroken, resumed = (surestep.use(plain_trainer(**how), kind, **options) for _ in range(2))
    before = unbroken.model(TOKENS, labels=TOKENS).loss.item()
    unbroken.train()
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    assert unbroken.optimizer.param_groups[0]["initial_lr"] == (1 if how else 0.01)
    assert unbroken.model(TOKENS, labels=TOKENS).loss.item() < before - 0.01
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("kind", REPLACEMENTS)
def test_a_replacement_trains_a_diffusers_lora_in_bf16(kind):
    diffusers, peft, accelerate = map(pytest.importorskip, ["diffusers", "peft", "accelerate"])
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D"],
    }
    unet = diffusers.UNet2DConditionModel(
        4, block_out_channels=[32], layers_per_block=1, cross_attention_dim=8, **blocks
    )
    unet.requires_grad_(False).add_adapter(
        peft.LoraConfig(r=4, target_modules=["to_q", "to_v", "conv1"])
    )
    params = [param for param in unet.bfloat16().parameters() if param.requires_grad]
    manual = {"lr": 5e-3, "relative_step": False, "scale_parameter": False}
    options = {surestep.Adafactor: manual, surestep.Prodigy: {"d0": 1e-4}}.get(kind, {"lr": 5e-3})
    accelerator = accelerate.Accelerator(cpu=True)
    unet, optimizer = accelerator.prepare(unet, kind(params, **options))
    clean, noise, text = (
        torch.randn(shape).bfloat16() for shape in [(2, 4, 4, 4)] * 2 + [(2, 3, 8)]
    )
    noisy, losses = diffusers.DDPMScheduler().add_noise(clean, noise, torch.tensor(500)), []
    optimizer.train()
    for _ in range(15):
        losses.append((unet(noisy, 500, text).sample - noise).float().square().mean())
        accelerator.backward(losses[-1])
        accelerator.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]
