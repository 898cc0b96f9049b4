"""Run the code of docs/trainers.md on a tiny language model, and record what it does."""

import math
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from surestep.sharding import shards
from tests.support import ROOT, all_params, reset_accelerate

# What every recipe on the page asks for.
LR, DECAY, CLIP, ACCUMULATED, EPOCHS = 2e-3, 0.1, 0.5, 2, 3
STEPS_PER_EPOCH = 2
STEPS = EPOCHS * STEPS_PER_EPOCH


def code_under(heading):
    page = (ROOT / "docs" / "trainers.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (code,) = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    return code


@dataclass(frozen=True)
class Recipe:
    """Edits are (old, new) pairs of text."""

    name: str
    headings: tuple
    packages: tuple
    first_checkpoint: str
    on_cpu: tuple
    no_autocast: tuple

    def __str__(self):
        return self.name


_TRAINER = {
    "first_checkpoint": f"run/checkpoint-{STEPS_PER_EPOCH}",
    "on_cpu": ("TrainingArguments(", "TrainingArguments(use_cpu=True, "),
    "no_autocast": ("bf16=True", "bf16=False"),
}
TRAINER = Recipe("trainer", ("Hugging Face Trainer",), ("accelerate",), **_TRAINER)
LORA = Recipe("lora", ("PEFT LoRA", *TRAINER.headings), ("accelerate", "peft"), **_TRAINER)
ACCELERATE = Recipe(
    "accelerate",
    ("Accelerate",),
    ("accelerate",),
    first_checkpoint="run/epoch-1",
    on_cpu=("Accelerator(", "Accelerator(cpu=True, "),
    no_autocast=('"bf16"', '"no"'),
)
LIGHTNING = Recipe(
    "lightning",
    ("Lightning",),
    ("lightning",),
    first_checkpoint="run/epoch=0.ckpt",
    on_cpu=("Trainer(", 'Trainer(accelerator="cpu", '),
    no_autocast=('"bf16-mixed"', '"32-true"'),
)
TRL = Recipe(
    "trl",
    ("TRL",),
    ("accelerate", "trl"),
    **_TRAINER | {"on_cpu": ("SFTConfig(", "SFTConfig(use_cpu=True, ")},
)
DEEPSPEED = Recipe(
    "deepspeed",
    ("DeepSpeed",),
    ("deepspeed",),
    first_checkpoint="run/epoch-1",
    on_cpu=("config=config", "config=config, dist_init_required=False"),
    no_autocast=('"enabled": True', '"enabled": False'),
)
RECIPES = [TRAINER, LORA, ACCELERATE, LIGHTNING]

_NO_BITS = ("state_bits=8", "**{}")
# MicroAdam moves few weights in a step, and SGD moves them little, so they need a larger lr.
LRS = {"micro": 0.02, "sgd8": 0.15}
OPTIMIZERS = {
    "adamw32": [_NO_BITS],
    "adamw8": [],
    "lion8": [("surestep.AdamW", "surestep.Lion")],
    "sgd8": [
        ("surestep.AdamW", "surestep.SGD"),
        ("state_bits=8", "momentum=0.9, state_bits=8"),
        ("2e-3", str(LRS["sgd8"])),
    ],
    "micro": [_NO_BITS, ("surestep.AdamW", "surestep.MicroAdam"), ("2e-3", str(LRS["micro"]))],
}
MUON = ("surestep.AdamW", "surestep.MuonAdamW")
USE = "surestep.use(trainer, surestep.AdamW, state_bits=8)"


def with_torchs_adamw(recipe):
    if USE in "".join(map(code_under, recipe.headings)):
        return trainers_own("adamw_torch")
    return [("state_bits=8", "foreach=False"), ("surestep.AdamW", "torch.optim.AdamW")]


def trainers_own(name):
    return [(USE, "pass"), ("report_to=", f"optim={name!r}, report_to=")]


def new_model():
    """Return a Llama whose matrices, and half of whose embedding, are large enough to quantise."""
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=72,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


# Each row counts upwards from its own start.
TOKENS = (torch.arange(4 * ACCUMULATED * STEPS_PER_EPOCH)[:, None] + torch.arange(8)) % 12


@torch.no_grad()
def loss_of(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss.item()


@dataclass
class Run:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer = None
    names: dict = field(default_factory=dict)
    logit_dtypes: list = field(default_factory=list)
    """One for each forward pass."""
    lrs: list = field(default_factory=list)
    """For each step, every group's."""
    gradient_norms: list = field(default_factory=list)

    def record_forward(self, module, inputs, output):
        self.logit_dtypes.append(output.dtype)

    def record_step(self, optimizer, args, kwargs):
        self.optimizer = optimizer
        self.lrs.append([group["lr"] for group in optimizer.param_groups])
        gradients = [shards.local(p.grad) for p in all_params(optimizer) if p.grad is not None]
        self.gradient_norms.append(math.hypot(*(g.double().norm().item() for g in gradients)))

    @property
    def weights(self):
        return self.model.state_dict()


def run(recipe, edits, checkpoint=None, model=None, **names):
    """Execute the recipe in the current directory, after making the edits."""
    for package in recipe.packages:
        pytest.importorskip(package)
    code = "".join(map(code_under, recipe.headings))
    for old, new in [recipe.on_cpu, *edits]:
        assert code.count(old) == 1, f"the recipe should have {old!r} once"
        code = code.replace(old, new)

    result = Run(model or new_model())
    dataset = [{"input_ids": row, "labels": row} for row in TOKENS]
    result.names.update(model=result.model, dataset=dataset, checkpoint=checkpoint, torch=torch)
    result.names.update(names)
    with ExitStack() as stack:
        # The trainers keep their settings in the environment and in singletons.
        stack.enter_context(mock.patch.dict(os.environ))
        stack.callback(reset_accelerate)
        stack.enter_context(result.model.lm_head.register_forward_hook(result.record_forward))
        stack.enter_context(register_optimizer_step_post_hook(result.record_step))
        exec(code, result.names)
    return result
