"""One step of each optimizer and format with `backend="auto"`, beside the portable backend."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

import surestep

Status = Literal["ok", "fallback", "unsupported", "mismatch", "error"]
FAILURES: tuple[Status, ...] = ("mismatch", "error")

# Large enough to be quantised. Its last, partial block is more than the share that may differ.
SHAPE = (33, 157)
_SHARE_ALLOWED = 0.01
"""Rounding is discontinuous, so one different last bit can change a code or a 16-bit value."""
_EPSILONS_ALLOWED = 16
"""For fp32 and fp64 values. The inputs are of order one, so it is absolute and relative."""
_WARM_STEPS = 2
# Each is large enough that a kernel which mishandles it is far outside the tolerance.
_HYPER = {"lr": 0.05, "betas": (0.75, 0.875), "eps": 0.01, "weight_decay": 0.25}
_FAILED_SELF_CHECK = "disagrees with the portable backend"

_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
_ROUNDINGS = ("stochastic", "compensated", "nearest")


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
    optimizer: str
    state: str
    dtype: str
    rounding: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def result(self, status: Status, **facts: str | None) -> Check:
        weights = f"{self.dtype} {self.rounding}" if self.rounding else self.dtype
        weights += " with amsgrad" * self.options.get("amsgrad", False)
        return Check(self.optimizer, self.state, weights, status, **facts)

    def build(self, weight: Tensor, backend: str) -> Optimizer:
        rounding = {"weight_rounding": self.rounding} if self.rounding else {}
        kind: type[Optimizer] = getattr(surestep, self.optimizer)
        options: dict[str, Any] = {**_HYPER, **self.options, **rounding, "backend": backend}
        return kind([weight], **options)


def cases() -> list[Case]:
    """Return each format with every dtype and every rounding, though not with every pair of them.

    Most of a check's time is the compiling of its kernel.
    """

    def across_weights(optimizer: str, state: str, turn: int, **options: Any) -> list[Case]:
        halves = [(("bf16", "fp16")[(turn + i) % 2], each) for i, each in enumerate(_ROUNDINGS)]
        return [Case(optimizer, state, *pair, options) for pair in [("fp32", None), *halves]]

    found = []
    for name in ("Adam", "AdamW"):
        found.append(Case(name, "64-bit", "fp64"))
        for turn, bits in enumerate((32, 16, 8, 4)):
            state, amsgrad = f"{bits}-bit", {"amsgrad": True, "maximize": True}
            found += across_weights(name, state, turn, state_bits=bits)
            found.append(Case(name, state, "fp32", None, {"state_bits": bits, **amsgrad}))
    found.append(Case("MicroAdam", "window", "fp64", None, {"alpha": 0.25}))
    return found + across_weights("MicroAdam", "window", 0, alpha=0.25)


def difference(key: str, actual: Tensor, expected: Tensor, precision: torch.dtype) -> str | None:
    """Say how two tensors differ, if it is by more than arithmetic in `precision` explains."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"'{key}' has the wrong dtype or shape"
    dtype, allowed = expected.dtype, 0.0
    actual, expected = actual.detach().cpu().double(), expected.detach().double()
    if dtype in (torch.float32, torch.float64):
        tolerance = _EPSILONS_ALLOWED * torch.finfo(precision).eps
        wrong = ~actual.isclose(expected, rtol=tolerance, atol=tolerance)
    else:
        # A residual's last place is only a few fp32 roundings, so it is often off by one.
        wrong = ~actual.isclose(expected, rtol=0, atol=1 if key == "weight_residual" else 0)
        is_far = key == "weight" and not actual.allclose(expected, torch.finfo(dtype).eps, 0)
        allowed = 0 if is_far else max(1, _SHARE_ALLOWED * wrong.numel())
    count = int(wrong.sum())
    return f"'{key}' differs in {count:,} of {wrong.numel():,} values" if count > allowed else None


def _step_both(case: Case, device: torch.device) -> tuple[Optimizer, Optimizer]:
    """Return `auto` on the device and portable on the CPU, one step on from the same state."""
    generator = torch.Generator().manual_seed(0)

    def random() -> Tensor:
        values = torch.randn(SHAPE, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(_DTYPES[case.dtype])

    # Away from zero, where a difference of one rounding would be many places of the result.
    start = random()
    weight = Parameter(start / 4 + start.sign())
    reference = case.build(weight, "portable")
    for _ in range(_WARM_STEPS):
        weight.grad = random()
        reference.step()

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
    return {"weight": weight, "grad": weight.grad, **state}


def _judge(case: Case, device: torch.device) -> Check:
    if device.type == "mps" and case.dtype == "fp64":
        return case.result("unsupported", detail="Apple GPUs have no fp64")
    tried, reference = _step_both(case, device)
    [row] = surestep.describe(tried).parameters
    fell_back = row.backend == "portable"
    choice = {"backend": row.backend, "reason": row.note if fell_back else None}
    if _FAILED_SELF_CHECK in row.note:
        return case.result("mismatch", detail="the kernel failed its own first check", **choice)
    actual = _tensors(tried)
    # Not by the weight's dtype: MicroAdam works out its direction in fp32, even for fp64 weights.
    precision = torch.float64 if case.state == "64-bit" else torch.float32
    for key, expected in _tensors(reference).items():
        if found := difference(key, actual[key], expected, precision):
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
