"""The optimizers that the benchmarks compare: ours, torch's, and whichever peers are installed."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass(frozen=True)
class Contender:
    name: str
    path: str
    """The optimizer class, as "module:name"."""
    options: dict[str, Any] = field(default_factory=dict)
    on_local_tensors: bool = False
    """Whether it is given plain tensors in place of DTensors."""
    reference: str | None = None
    """The name of the usual implementation of the same rule, if that is not AdamW."""

    @property
    def package(self) -> str:
        return self.path.partition(":")[0].partition(".")[0]

    @property
    def is_installed(self) -> bool:
        if self.package == "torch":
            return hasattr(torch.optim, self.path.partition(":")[2])
        return importlib.util.find_spec(self.package) is not None

    def build(self, params: Any, **options: Any) -> Optimizer:
        module, _, name = self.path.partition(":")
        make: Callable[..., Optimizer] = getattr(importlib.import_module(module), name)
        optimizer = make(params, **(self.options | options))
        getattr(optimizer, "train", bool)()
        return optimizer

    def stepper(self, optimizer: Any, max_grad_norm: float | None) -> Callable[[], object]:
        """Return a function that takes a step, and clips as this optimizer's users would."""
        step: Callable[[], object] = optimizer.step
        if max_grad_norm is None:
            return step
        if self.package == "surestep":
            optimizer.max_grad_norm = max_grad_norm
            return step
        params = [param for group in optimizer.param_groups for param in group["params"]]
        return lambda: (torch.nn.utils.clip_grad_norm_(params, max_grad_norm), step())


BASELINE = Contender("torch fused", "torch.optim:AdamW", {"fused": True})
TORCH_DEFAULT = Contender("torch default", "torch.optim:AdamW")
PEERS = (
    Contender("DeepSpeed CPUAdam", "deepspeed.ops.adam:DeepSpeedCPUAdam"),
    Contender("bitsandbytes 8-bit", "bitsandbytes.optim:AdamW8bit"),
    Contender("torchao 8-bit", "torchao.optim:AdamW8bit"),
    Contender("torchao 4-bit", "torchao.optim:AdamW4bit"),
    Contender("optimi", "optimi:AdamW", {"lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-8}),
)


def adamw(bits: int) -> Contender:
    return Contender(f"surestep {bits}-bit", "surestep:AdamW", {"state_bits": bits})


PLAIN = Contender("surestep 32-bit, plain tensors", "surestep:AdamW", on_local_tensors=True)
MICRO_ADAM = Contender("surestep MicroAdam", "surestep:MicroAdam")
OURS = {
    torch.float32: (adamw(32), adamw(8), MICRO_ADAM),
    torch.bfloat16: (adamw(16), adamw(8), adamw(4)),
}
"""For each dtype of the weights. The first of each is the default format."""

LION_PYTORCH = Contender("lion-pytorch", "lion_pytorch:Lion")
TORCH_SGD = Contender("torch SGD fused", "torch.optim:SGD", {"momentum": 0.9, "fused": True})


def lion(bits: int) -> Contender:
    options = {"state_bits": bits}
    return Contender(
        f"surestep Lion {bits}-bit", "surestep:Lion", options, reference=LION_PYTORCH.name
    )


def sgd(bits: int) -> Contender:
    options = {"momentum": 0.9, "state_bits": bits}
    return Contender(f"surestep SGD {bits}-bit", "surestep:SGD", options, reference=TORCH_SGD.name)


LION_AND_SGD = {
    torch.float32: (lion(32), lion(8), sgd(32), sgd(8)),
    torch.bfloat16: (lion(16), lion(8), lion(4), sgd(16), sgd(8), sgd(4)),
}


TORCH_MUON = Contender("torch Muon", "torch.optim:Muon")


def muon(bits: int) -> Contender:
    options = {"state_bits": bits}
    return Contender(
        f"surestep Muon {bits}-bit", "surestep:Muon", options, reference=TORCH_MUON.name
    )


MUON = {torch.float32: (muon(32), muon(8)), torch.bfloat16: (muon(16), muon(8))}


_PACKAGES = (
    Contender("prodigyopt", "prodigyopt:Prodigy"),
    Contender("transformers Adafactor", "transformers.optimization:Adafactor"),
    Contender("schedulefree", "schedulefree:AdamWScheduleFree"),
)
REPLACED = {package.path.partition(":")[2]: package for package in _PACKAGES}
"""By the name that both classes have."""


def replacement(name: str, label: str = "", **options: Any) -> Contender:
    return Contender(
        f"surestep {name}{label}", f"surestep:{name}", options, reference=REPLACED[name].name
    )


def _bytes_of(value: object) -> int:
    if not isinstance(value, Tensor):
        return 0
    if hasattr(value, "__tensor_flatten__"):
        return sum(_bytes_of(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    return value.nbytes


def state_bytes(optimizer: Optimizer) -> int:
    """Return the bytes of the tensors in any optimizer's state, each counted once."""
    values = {id(value): value for entry in optimizer.state.values() for value in entry.values()}
    return sum(map(_bytes_of, values.values()))
