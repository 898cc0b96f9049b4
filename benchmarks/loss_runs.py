"""One training run of the loss benchmark, and the tasks and optimizers that it compares."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import surestep
from examples.tiny_gpt import CONTEXT, TinyGPT, python_source, sample
from surestep.cli.contenders import (
    BASELINE,
    LION_PYTORCH,
    PEERS,
    REPLACED,
    TORCH_MUON,
    Contender,
    adamw,
    lion,
    replacement,
    sgd,
    state_bytes,
)

FP32, BF16 = torch.float32, torch.bfloat16
_PEERS = {peer.name: peer for peer in PEERS}
_COMPENSATED = Contender("", "surestep:AdamW", {"weight_rounding": "compensated"})

REFERENCE, MICRO = "torch, fp32", "surestep MicroAdam, fp32"
BITSANDBYTES = "bitsandbytes 8-bit, fp32"
LION, SGD = "lion-pytorch, fp32", "torch SGD, fp32"
MUON, OUR_MUONS = (
    "torch Muon and AdamW, fp32",
    ("surestep MuonAdamW, fp32", "surestep MuonAdamW 8-bit, bf16"),
)
PRODIGY, ADAFACTOR, SCHEDULE_FREE = (f"{each.name}, fp32" for each in REPLACED.values())
_REPLACED = dict(zip(REPLACED, (PRODIGY, ADAFACTOR, SCHEDULE_FREE)))
_MANUAL = {"relative_step": False, "scale_parameter": False}
WEIGHT_DECAYS = {LION: 0.1, SGD: 1e-4} | dict.fromkeys((REFERENCE, MUON, *_REPLACED.values()), 0.01)
"""For each rule's reference. The others of that rule share its weight decay and its lr."""
SETUPS = {
    REFERENCE: (BASELINE, FP32),
    "surestep 16-bit, bf16": (adamw(16), BF16),
    "surestep 8-bit, fp32": (adamw(8), FP32),
    "surestep 8-bit, bf16": (adamw(8), BF16),
    "surestep 4-bit, bf16": (adamw(4), BF16),
    "surestep 16-bit compensated, bf16": (_COMPENSATED, BF16),
    "torch, bf16": (BASELINE, BF16),
    BITSANDBYTES: (_PEERS["bitsandbytes 8-bit"], FP32),
    "torchao 8-bit, fp32": (_PEERS["torchao 8-bit"], FP32),
    "torchao 4-bit, fp32": (_PEERS["torchao 4-bit"], FP32),
    "DeepSpeed CPUAdam, fp32": (_PEERS["DeepSpeed CPUAdam"], FP32),
    "optimi, fp32": (_PEERS["optimi"], FP32),
    "optimi, bf16": (_PEERS["optimi"], BF16),
    MICRO: (Contender("", "surestep:MicroAdam"), FP32),
    LION: (LION_PYTORCH, FP32),
    "surestep Lion 8-bit, bf16": (lion(8), BF16),
    SGD: (Contender("", "torch.optim:SGD", {"momentum": 0.9}), FP32),
    "surestep SGD 8-bit, bf16": (sgd(8), BF16),
    MUON: (TORCH_MUON, FP32),
    OUR_MUONS[0]: (Contender("", "surestep:MuonAdamW"), FP32),
    OUR_MUONS[1]: (Contender("", "surestep:MuonAdamW", {"state_bits": 8}), BF16),
    "surestep MuonAdamW 4-bit, bf16": (
        Contender("", "surestep:MuonAdamW", {"state_bits": 4}),
        BF16,
    ),
    PRODIGY: (REPLACED["Prodigy"], FP32),
    "surestep Prodigy 8-bit with slice_p=11, bf16": (
        replacement("Prodigy", state_bits=8, slice_p=11),
        BF16,
    ),
    ADAFACTOR: (replace(REPLACED["Adafactor"], options=_MANUAL), FP32),
    "surestep Adafactor, bf16": (replacement("Adafactor", **_MANUAL), BF16),
    SCHEDULE_FREE: (REPLACED["AdamWScheduleFree"], FP32),
    "surestep AdamWScheduleFree 8-bit, bf16": (
        replacement("AdamWScheduleFree", state_bits=8),
        BF16,
    ),
}
"""Each optimizer, with the dtype of the weights that it is given."""
_OPTIONS = {"ns_coefficients": "polar_express", "normuon_beta": 0.95}
MUON_OPTIONS = {
    OUR_MUONS[0]: {},
    **{f"MuonAdamW, {key}={value!r}": {key: value} for key, value in _OPTIONS.items()},
    "MuonAdamW, weight_decay=0.1": {"weight_decay": 0.1},
    "MuonAdamW, weight_decay=0.1, cautious_decay=True": {
        "weight_decay": 0.1,
        "cautious_decay": True,
    },
    "MuonAdamW, adamw_lr=0.02": {"adamw_lr": 0.02},
}
"""With fp32 weights. At the usual decay of 0.01, caution could change little."""
_EVERY = {s: (Contender("", "surestep:MuonAdamW"), FP32) for s in MUON_OPTIONS} | SETUPS


def reference_of(setup: str) -> str:
    for name, package in _REPLACED.items():
        if name in setup or setup == package:
            return package
    if "Muon" in setup:
        return MUON
    return LION if "lion" in setup.lower() else SGD if "SGD" in setup else REFERENCE


@dataclass(frozen=True)
class Task:
    title: str
    model: Callable[[], nn.Module]
    data: Callable[[], tuple[Tensor, Tensor]]
    rows: int
    length: int
    steps: int
    evaluations: int
    validation_batches: int
    lrs: dict[str, float]
    sweeps: dict[str, tuple[float, ...]]
    """Both are by reference. Its lr is the best of its sweep."""
    seeds: int
    also_swept: tuple[str, ...]
    """The setups that are tried at each lr of their reference's sweep."""
    close_lrs: tuple[float, ...] = ()
    """Around AdamW's, for every seed of AdamW and of bitsandbytes, whose steps are longer."""

    def lr(self, setup: str) -> float:
        return self.lrs[reference_of(setup)]


class _DistilGPT2(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        # It stays in eval mode, so no dropout blurs the comparison.
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, batch: Tensor) -> Tensor:
        return self.model(batch, labels=batch).loss


@cache
def _python_manual() -> tuple[Tensor, Tensor]:
    """Return tokens of the language reference that ships with Python, split by paragraph."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    # Topics repeat one another, so each paragraph is kept once.
    parts = (part for text in topics.values() for part in text.split("\n\n"))
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for part in parts))
    held = [[p for i, p in enumerate(paragraphs) if (i // 40 % 8 == 0) == h] for h in (0, 1)]
    train, validation = (tokenizer("\n".join(each), verbose=False)["input_ids"] for each in held)
    return torch.tensor(train), torch.tensor(validation)


TASKS = {
    "scratch": Task(
        "A 0.5M GPT from scratch",
        TinyGPT,
        python_source,
        rows=16,
        length=CONTEXT + 1,
        steps=800,
        evaluations=8,
        validation_batches=16,
        lrs={REFERENCE: 3e-3, LION: 3e-4, SGD: 0.1, MUON: 1e-2}
        | {PRODIGY: 1, ADAFACTOR: 3e-3, SCHEDULE_FREE: 1e-2},
        sweeps={
            REFERENCE: (3e-4, 1e-3, 3e-3, 1e-2),
            LION: (1e-4, 3e-4, 1e-3),
            SGD: (0.03, 0.1, 0.3),
            MUON: (3e-3, 1e-2, 3e-2),
            ADAFACTOR: (1e-3, 3e-3, 1e-2),
            SCHEDULE_FREE: (3e-3, 1e-2, 3e-2),
        },
        seeds=5,
        also_swept=(MICRO, *OUR_MUONS),
        close_lrs=(2.3e-3, 3e-3, 3.9e-3),
    ),
    "finetune": Task(
        "Fine-tuning distilgpt2",
        _DistilGPT2,
        _python_manual,
        rows=2,
        length=64,
        steps=60,
        evaluations=3,
        validation_batches=16,
        lrs={REFERENCE: 1e-4, LION: 3e-5, SGD: 3e-3, MUON: 3e-4}
        | {PRODIGY: 1, ADAFACTOR: 1e-4, SCHEDULE_FREE: 1e-4},
        sweeps={
            REFERENCE: (3e-5, 1e-4, 3e-4),
            LION: (1e-5, 3e-5),
            SGD: (1e-3, 3e-3),
            MUON: (1e-4, 3e-4, 1e-3),
            ADAFACTOR: (3e-5, 1e-4, 3e-4),
            SCHEDULE_FREE: (1e-4, 3e-4, 1e-3),
        },
        seeds=1,
        also_swept=(MICRO,),
    ),
}


def _optimizers(setup: str, holder: nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    contender, options = (
        _EVERY[setup][0],
        {"lr": lr, "weight_decay": WEIGHT_DECAYS[reference_of(setup)]},
    )
    options |= MUON_OPTIONS.get(setup, {})
    if setup != MUON:
        return [contender.build(holder if "MuonAdamW" in setup else holder.parameters(), **options)]
    # torch's two classes, with the groups that ours has.
    groups = defaultdict(list)
    for group in surestep.MuonAdamW(holder, **options).param_groups:
        groups[group["algorithm"]].append({key: group[key] for key in ("params", "weight_decay")})
    muon = contender.build(groups["muon"], lr=lr, adjust_lr_fn="match_rms_adamw")
    return [muon, BASELINE.build(groups["adamw"], lr=lr)]


def train(task: Task, setup: str, lr: float, seed: int) -> dict[str, object]:
    """Return the validation losses and the state's size.

    The forward and backward passes are always fp32, on the optimizer's weights widened, and the
    gradients are rounded to the weights' dtype. So runs differ in the optimizer alone.
    """
    dtype = _EVERY[setup][1]
    torch.manual_seed(seed)
    model, (tokens, held_out) = task.model(), task.data()
    holder = copy.deepcopy(model).to(dtype)
    params, weights = list(model.parameters()), list(holder.parameters())
    optimizers = _optimizers(setup, holder, lr)

    def factor(step: int) -> float:
        decay = 0.55 + 0.45 * math.cos(math.pi * step / task.steps)
        return min(
            10 * (step + 1) / task.steps, 1 if reference_of(setup) == SCHEDULE_FREE else decay
        )

    schedules = [torch.optim.lr_scheduler.LambdaLR(each, factor) for each in optimizers]
    fixed, batches = torch.Generator().manual_seed(1000), torch.Generator().manual_seed(seed)
    validation = [
        sample(held_out, task.rows, task.length, fixed) for _ in range(task.validation_batches)
    ]

    @torch.no_grad()
    def switch(mode: str) -> None:
        getattr(optimizers[0], mode, bool)()
        for param, weight in zip(params, weights):
            param.copy_(weight)

    losses = []
    for step in range(task.steps + 1):
        if step and step % (task.steps // task.evaluations) == 0:
            with torch.no_grad():
                switch("eval")
                losses.append(round(torch.stack(list(map(model, validation))).mean().item(), 4))
        switch("train")
        if step < task.steps:
            loss = model(sample(tokens, task.rows, task.length, batches))
            for weight, grad in zip(weights, torch.autograd.grad(loss, params)):
                weight.grad = grad.to(dtype)
            for each in [*optimizers, *schedules]:
                each.step()
    size = sum(map(state_bytes, optimizers)) / sum(weight.numel() for weight in weights)
    return {"losses": losses, "state_bytes": round(size, 2)}
