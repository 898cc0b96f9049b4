"""Try a kernel on scratch input beside the portable backend, before it touches real weights."""

import numpy as np
import torch
from torch import Tensor

from surestep.backends import portable
from surestep.backends.contract import GRAD, LR, STEP, Hyper, Kernel, Span, Variant
from surestep.state.formats import RESIDUAL, AdamFormat, MicroFormat

# A whole tile and a partial one, with every hyperparameter large enough to show.
_SPAN = Span(length=2048 + 165, group=0, noise_key=12345, noise_block=7, is_last=True)
# Adam maximizes, and takes half of its decay as L2 and half decoupled.
_HYPER = {
    AdamFormat: [0.25, 0.75, 0.875, 0.125, 0.5, 1.0, 0.5, 0.75],
    MicroFormat: [0.25, 0.75, 0.875, 0.125, 0.5, 0.25, 0.0, 0.75],
}
_NORM_LENGTH = 8192 + 165
_WARM_STEPS = 2
_MISMATCHES_ALLOWED = 0.01
"""Rounding is discontinuous, so one different last bit can change a code."""


def compare(kernel: Kernel, variant: Variant, device: torch.device) -> str | None:
    """Take one step with each from the same state, and return what differs, if anything."""
    block, generator = variant.format.block, torch.Generator().manual_seed(0)
    blocks, hyper = -(-_SPAN.length // block), np.array([_HYPER[type(variant.format)]])
    lengths = {
        stream.key: stream.length(_SPAN.length, block) for stream in variant.streams.values()
    }

    def padded(flat: dict[str, Tensor]) -> dict[str, Tensor]:
        arrays = {}
        for stream in variant.streams.values():
            array = torch.zeros(blocks, stream.per_block, dtype=stream.real_dtype, device="cpu")
            if stream.key in flat:
                array.view(-1)[: lengths[stream.key]] = flat[stream.key]
            arrays[stream.key] = array
        return arrays

    def random() -> Tensor:
        return torch.randn(_SPAN.length, generator=generator, dtype=torch.float32, device="cpu")

    after = {"weight": random()}
    for step in range(_WARM_STEPS + 1):
        arrays = padded({**after, "grad": random()})
        before = {key: array.view(-1)[: lengths[key]].clone() for key, array in arrays.items()}
        counts = torch.tensor([step], dtype=torch.float32, device="cpu")
        portable.update(variant, [_SPAN], arrays, counts, torch.from_numpy(hyper))
        after = {key: array.reshape(-1)[: lengths[key]] for key, array in arrays.items()}

    tensors = {column: before[s.key].to(device) for column, s in variant.streams.items()}
    tensors[STEP] = counts.to(device)
    addresses = np.array([[tensors[column].data_ptr() for column in sorted(tensors)]], np.int64)
    lr = torch.tensor(hyper[0, LR], dtype=torch.float32, device=device)
    hyper[0, LR] = 0.0
    kernel.bind([_SPAN])(addresses, Hyper(hyper, {(0, LR): lr}))

    if tensors[STEP].item() != _WARM_STEPS + 1:
        return "the step counter is wrong"
    for column, stream in variant.streams.items():
        actual, expected = tensors[column].cpu().double(), after[stream.key].double()
        slack = 1 if stream.key == RESIDUAL else 1e-5
        wrong = 1 - actual.isclose(expected, rtol=1e-5, atol=slack).double().mean().item()
        is_exact = column == GRAD or stream.real_dtype.itemsize >= 4
        if wrong > (0 if is_exact else max(_MISMATCHES_ALLOWED, 1.5 / len(actual))):
            return f"{wrong:.0%} of '{stream.key}' is wrong"
    return _compare_norm(kernel, variant, device)


def _compare_norm(kernel: Kernel, variant: Variant, device: torch.device) -> str | None:
    grad = torch.linspace(-2, 1, _NORM_LENGTH, device="cpu").to(variant.grad_dtype)
    on_device = grad.to(device)
    measure = kernel.bind_norm([_SPAN._replace(length=_NORM_LENGTH)])
    actual = measure(np.array([on_device.data_ptr()], np.int64)).cpu()
    is_right = actual.isclose(grad.double().square().sum(), rtol=1e-9)
    return None if is_right else "the gradient's norm is wrong"
