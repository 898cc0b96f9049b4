"""Try a kernel on scratch input beside the portable backend, before it touches real weights."""

import numpy as np
import torch
from torch import Tensor

from surestep.backends import comparison, portable
from surestep.backends.contract import STEP, Hyper, Kernel, Span, UnavailableError, Variant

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


def _compare_step(kernel: Kernel, variant: Variant, device: torch.device) -> str | None:
    """Take one step with each from the same state, and return what differs, if anything."""
    block, generator = variant.format.block, torch.Generator().manual_seed(0)
    values = comparison.probe_values(type(variant.rule)).values()
    blocks, hyper = -(-_SPAN.length // block), np.array([[*_GRAD_SCALE_AND_SIGN, *values]])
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

    after: dict[str, Tensor] = {}
    for step in range(comparison.WARM_STEPS + 1):
        arrays = padded({**after, "weight": comparison.probe_weights(random()), "grad": random()})
        before = {key: array.view(-1)[: lengths[key]].clone() for key, array in arrays.items()}
        counts = torch.tensor([step], dtype=torch.float32, device="cpu")
        portable.update(variant, [_SPAN], arrays, counts, torch.from_numpy(hyper))
        after = {
            key: array.reshape(-1)[: lengths[key]].to(before[key].dtype)
            for key, array in arrays.items()
        }
    after["step"] = counts + 1

    actual = {key: tensor.to(device) for key, tensor in (before | {"step": counts}).items()}
    keys = {column: stream.key for column, stream in variant.streams.items()} | {STEP: "step"}
    addresses = np.array([[actual[keys[column]].data_ptr() for column in sorted(keys)]], np.int64)
    # The last hyperparameter comes as a tensor, to try that route too.
    last = hyper.shape[1] - 1
    remote = torch.tensor(hyper[0, last], dtype=torch.float64, device=device)
    hyper[0, last] = 0.0
    kernel.bind([_SPAN])(addresses, Hyper(hyper, {(0, last): remote}))
    return comparison.first_difference(actual, after, variant.precision)


def _compare_norm(kernel: Kernel, variant: Variant, device: torch.device) -> str | None:
    grad = torch.linspace(-2, 1, _NORM_LENGTH, dtype=variant.grad_dtype, device="cpu")
    on_device = grad.to(device)
    measure = kernel.bind_norm([_SPAN._replace(length=_NORM_LENGTH)])
    actual = measure(np.array([on_device.data_ptr()], np.int64)).cpu()
    is_right = actual.isclose(grad.double().square().sum(), rtol=1e-9)
    return None if is_right else "the gradient's norm is wrong"
