"""One step of each optimizer and format with `backend="auto"`, beside the portable backend."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

import surestep
from surestep.backends import comparison, self_check
from surestep.core.elementwise import ElementwiseOptimizer
from surestep.core.optimizer import FusedOptimizer
from surestep.state.coded import stored_tensors
from surestep.state.formats import RESIDUAL

Status = Literal["ok", "fallback", "unsupported", "mismatch", "error"]
FAILURES: tuple[Status, ...] = ("mismatch", "error")

# Large enough to be quantised. Its last, partial block is more than the share that may differ.
SHAPE = (33, 157)

_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_ROUNDINGS = ("stochastic", "compensated", "nearest")
# Muon's products may be in bf16, so its weights are compared by the length of the step. These
# options make that about 0.5 an element, far above a 16-bit weight's rounding.
_LONG_STEPS = {"lr": 2.5, "weight_decay": 0.125, "adjust_lr_fn": "match_rms_adamw"}
_MUON_ERROR = 0.05


@dataclass(frozen=True)
class Check:
    optimizer: str
    state: str
    weights: str
    status: Status
    backend: str | None = None
    reason: str | None = None
    """Why `auto` fell back, if it did."""
    detail: str | None = None
    """What went wrong, if anything did."""


@dataclass(frozen=True)
class Case:
    kind: Any
    state: str
    dtype: str
    rounding: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    remark: str = ""

    @property
    def optimizer(self) -> str:
        return str(self.kind.__name__)

    def result(self, status: Status, **facts: str | None) -> Check:
        weights = " ".join(filter(None, (self.dtype, self.rounding, self.remark)))
        return Check(self.optimizer, self.state, weights, status, **facts)

    def build(self, weight: Tensor, backend: str) -> Optimizer:
        group: dict[str, Any] = {}
        for declared, value in comparison.probe_values(self.kind._rule_type).items():
            if declared not in self.kind._settable():
                continue
            key = declared.key
            group[key] = value if declared.index is None else (*group.get(key, ()), value)
        group |= _LONG_STEPS if self.kind is surestep.Muon else {}
        rounding = {"weight_rounding": self.rounding} if self.rounding else {}
        optimizer: Optimizer = self.kind(
            [{"params": [weight], **group, **self.options, **rounding}], backend=backend
        )
        getattr(optimizer, "train", bool)()
        return optimizer


def _across_weights(kind: type, state: str, turn: int, **options: Any) -> list[Case]:
    halves = [(("bf16", "fp16")[(turn + i) % 2], each) for i, each in enumerate(_ROUNDINGS)]
    return [Case(kind, state, *pair, options) for pair in [("fp32", None), *halves]]


def cases_of(kind: type[FusedOptimizer]) -> list[Case]:
    """Return each format with every dtype and every rounding, though not with every pair of them.

    Most of a check's time is the compiling of its kernel.
    """
    if not issubclass(kind, ElementwiseOptimizer):
        return [Case(kind, "window", "fp64"), *_across_weights(kind, "window", 0)]
    found = [Case(kind, "64-bit", "fp64")]
    for turn, bits in enumerate((32, 16, 8, 4)):
        found += _across_weights(kind, f"{bits}-bit", turn, state_bits=bits)
        for variant in kind._doctor_variants:
            words = [key if value is True else f"{key}={value}" for key, value in variant.items()]
            options = {"state_bits": bits, "maximize": True, **variant}
            found.append(
                Case(kind, f"{bits}-bit", "fp32", None, options, f"with {', '.join(words)}")
            )
    return found


def cases() -> list[Case]:
    """Return the cases of every optimizer that the package exports."""
    public = [getattr(surestep, name) for name in sorted(surestep.__all__)]
    kinds = [each for each in public if isinstance(each, type) and issubclass(each, FusedOptimizer)]
    # MuonAdamW has no kernels but Muon's and AdamW's.
    return [case for kind in kinds if not kind._takes_model for case in cases_of(kind)]


def _step_both(case: Case, device: torch.device) -> tuple[Optimizer, Optimizer]:
    """Return `auto` on the device and portable on the CPU, one step on from the same state."""
    generator = torch.Generator().manual_seed(0)

    def random() -> Tensor:
        values = torch.randn(SHAPE, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(_DTYPES[case.dtype])

    weight = Parameter(comparison.probe_weights(random()))
    reference = case.build(weight, "portable")
    for _ in range(comparison.WARM_STEPS):
        weight.grad = random()
        reference.step()

    weight.data.copy_(comparison.probe_weights(random()))
    twin = Parameter(weight.detach().to(device, copy=True))
    tried, saved = case.build(twin, "auto"), reference.state_dict()
    weight.grad = random()
    twin.grad = weight.grad.to(device, copy=True)
    for optimizer in (tried, reference):
        optimizer.load_state_dict(saved)
        optimizer.step()
    return tried, reference


def _tensors(optimizer: Optimizer) -> dict[str, Tensor]:
    [(weight, state)] = optimizer.state.items()
    return {"weight": weight, "grad": weight.grad, **stored_tensors(state)}


def _judge(case: Case, device: torch.device) -> Check:
    if device.type == "mps" and case.dtype == "fp64":
        return case.result("unsupported", detail="Apple GPUs have no fp64")
    tried, reference = _step_both(case, device)
    [row] = surestep.describe(tried).parameters
    fell_back = row.backend == "portable"
    choice = {"backend": row.backend, "reason": row.note if fell_back else None}
    if self_check.FAILED in row.note:
        return case.result("mismatch", detail=f"its first-use check failed: {row.note}", **choice)
    # Not by the weight's dtype: MicroAdam works out its direction in fp32, even for fp64 weights.
    precision = torch.float64 if case.state == "64-bit" else torch.float32
    actual, expected = _tensors(tried), _tensors(reference)
    if case.kind is surestep.Muon:
        expected.pop(RESIDUAL, None)
        error = actual["weight"].detach().cpu().double() - expected.pop("weight").detach().double()
        if not (size := error.square().mean().sqrt()) < _MUON_ERROR:
            return case.result("mismatch", detail=f"the weights are off by {size:.2g}", **choice)
    if found := comparison.first_difference(actual, expected, precision):
        return case.result("mismatch", detail=found, **choice)
    return case.result("fallback" if fell_back else "ok", **choice)


def run(case: Case, device: torch.device) -> Check:
    """Run one case. What goes wrong is in the result, and is not raised."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", surestep.FallbackWarning)
            return _judge(case, device)
    except Exception as error:
        return case.result("error", detail=f"{type(error).__name__}: {error}")
