"""Try a backend on scratch input beside torch ops on the CPU, before it touches real weights."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from surestep.backends import comparison, portable
from surestep.backends.contract import (
    STEP,
    Hyper,
    Kernel,
    Span,
    UnavailableError,
    Variant,
)
from surestep.backends.devices import widest_float
from surestep.rules.copying import Decode, Encode

FAILED = "disagrees with the portable backend"

# A whole tile and a partial one.
_SPAN = Span(length=2048 + 165, group=0, noise_key=12345, noise_block=7, is_last=True)
_NORM_LENGTH = 8192 + 165
_GRAD_SCALE_AND_SIGN = 0.79, -1.0


def require_agreement(kernel: Kernel, variant: Variant, device: torch.device, name: str) -> None:
    """Raise UnavailableError unless the kernel agrees. `name` is that of its compiler."""
    if difference := _compare_step(kernel, variant, device) or _compare_norm(
        kernel, variant, device
    ):
        raise UnavailableError(
            f"the {name} kernel {FAILED} on {device} ({difference}); try another version of "
            f"{name}, and please report it"
        )


def require_portable(variant: Variant, device: torch.device) -> None:
    """Raise UnavailableError unless torch's ops give on this device what they give on the CPU."""
    before, hyper = _probe(variant), _hyper(variant).to(widest_float(device))
    try:
        actual = _portable_step(variant, {k: v.to(device) for k, v in before.items()}, hyper)
        expected = _portable_step(variant, before, hyper)
        problem = comparison.first_difference(actual, expected, variant.precision)
    except NotImplementedError as error:
        problem = f"an op is missing: {error}"
    if problem:
        raise UnavailableError(
            f"torch's ops on {device} do not give the CPU's results for {variant.format.name} "
            f"state ({problem}). Upgrade torch, or use another format or the CPU, and please "
            "report it."
        )


def _hyper(variant: Variant) -> Tensor:
    values = comparison.probe_values(type(variant.rule)).values()
    return torch.tensor([[*_GRAD_SCALE_AND_SIGN, *values]], dtype=torch.float64, device="cpu")


def _portable_step(variant: Variant, before: dict[str, Tensor], hyper: Tensor) -> dict[str, Tensor]:
    """Return flat tensors as they are after one step, on their device."""
    arrays, step, blocks = {}, before["step"], -(-_SPAN.length // variant.format.block)
    for stream in variant.streams.values():
        flat = before[stream.key]
        padding = flat.new_zeros(blocks * stream.per_block - len(flat))
        arrays[stream.key] = torch.cat([flat, padding]).view(blocks, -1)
    taken = portable.Update(variant, hyper.to(step.device), step, may_skip=True)
    arrays |= taken.apply(portable.SpanTable(variant.format, [_SPAN], [0], step.device), arrays)
    after = {k: x.reshape(-1)[: len(before[k])] for k, x in arrays.items()}
    return after | {"step": taken.counters()}


def _probe(variant: Variant) -> dict[str, Tensor]:
    """Return a weight, a gradient and a state that has taken some steps, flat and on the CPU."""
    generator, block = torch.Generator().manual_seed(0), variant.format.block
    tensors = {
        s.key: torch.zeros(s.length(_SPAN.length, block), dtype=s.real_dtype, device="cpu")
        for s in variant.streams.values()
    }
    tensors["step"] = torch.zeros(1, dtype=torch.float32, device="cpu")
    warming = variant
    if isinstance(variant.rule, Decode):  # Which would leave the state at zero.
        warming = replace(variant, rule=Encode(variant.rule.signed))
    for step in range(comparison.WARM_STEPS + 1):
        if step:
            tensors = _portable_step(warming, tensors, _hyper(variant))
        random = torch.empty(2, _SPAN.length, dtype=torch.float32, device="cpu")
        weight, grad = random.normal_(generator=generator)
        tensors["weight"].copy_(comparison.probe_weights(weight))
        tensors["grad"].copy_(grad)
    return tensors


def _compare_step(kernel: Kernel, variant: Variant, device: torch.device) -> str | None:
    """Take one step with each from the same state, and return what differs, if anything."""
    before, hyper = _probe(variant), _hyper(variant)
    expected = _portable_step(variant, before, hyper)
    actual = {key: tensor.to(device, copy=True) for key, tensor in before.items()}
    keys = {column: stream.key for column, stream in variant.streams.items()} | {STEP: "step"}
    addresses = np.array([[actual[keys[column]].data_ptr() for column in sorted(keys)]], np.int64)
    # The last hyperparameter comes as a tensor, to try that route too.
    last = hyper.shape[1] - 1
    remote = hyper[0, last].to(device, copy=True)
    hyper[0, last] = 0.0
    kernel.bind([_SPAN])(addresses, Hyper(hyper.numpy(), {(0, last): remote}))
    return comparison.first_difference(actual, expected, variant.precision)


def _compare_norm(kernel: Kernel, variant: Variant, device: torch.device) -> str | None:
    grad = torch.linspace(-2, 1, _NORM_LENGTH, dtype=variant.grad_dtype, device="cpu")
    on_device = grad.to(device)
    measure = kernel.bind_norm([_SPAN._replace(length=_NORM_LENGTH)])
    actual = measure(np.array([on_device.data_ptr()], np.int64)).cpu()
    is_right = actual.isclose(grad.double().square().sum(), rtol=1e-9)
    return None if is_right else "the gradient's norm is wrong"
