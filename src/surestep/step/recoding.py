"""Convert 8-bit and 4-bit state to and from floats with a fused kernel, on the state's device."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from surestep import backends
from surestep.backends.contract import (
    FallbackWarning,
    Hyper,
    Kernel,
    Span,
    UnavailableError,
    Variant,
)
from surestep.rules.copying import Copy, Decode, Encode
from surestep.state.encoding import Converter, Encoding, chunks
from surestep.state.formats import SlotFormat
from surestep.state.keeper import is_plain
from surestep.state.layout import read_run

SMALLEST = 2**14
"""Torch ops convert a smaller tensor in under a millisecond, which is not worth a compile."""
_CHUNK = 2**21
"""Elements that pass through scratch at a time, on their way to or from another device."""


@dataclass(frozen=True)
class KernelConverter(Converter):
    backend: str

    def decode(self, encoding: Encoding, packed: Tensor, flat: Tensor) -> None:
        kernel = self._kernel(Decode(encoding.code), encoding, packed, flat.dtype)
        if kernel is None:
            return super().decode(encoding, packed, flat)
        for start, stop in chunks(0, len(flat), _CHUNK):
            part = flat[start:stop]
            is_near = part.device == packed.device
            values = part if is_near else torch.empty_like(part, device=packed.device)
            _run(kernel, values, encoding.run(packed, start, stop))
            if not is_near:
                part.copy_(values)

    def encode(self, encoding: Encoding, packed: Tensor, values: Tensor) -> None:
        dtype = torch.bfloat16 if values.dtype == torch.bfloat16 else torch.float32
        rule = Encode(encoding.code)
        kernel = None if self.is_edit(values) else self._kernel(rule, encoding, packed, dtype)
        if kernel is None:
            return super().encode(encoding, packed, values)
        for start, stop in chunks(0, encoding.layout.numel, _CHUNK):
            part = read_run(values, encoding.layout, start, stop, packed.device, dtype)
            _run(kernel, part, encoding.run(packed, start, stop))

    def _kernel(
        self, rule: Copy, encoding: Encoding, packed: Tensor, dtype: torch.dtype
    ) -> Kernel | None:
        """Return the kernel, or None if torch ops are to do the work."""
        device = packed.device
        if (
            encoding.layout.numel < SMALLEST
            or self.backend == "portable"
            or device.type not in ("cpu", "cuda")
            or not is_plain(packed, torch.uint8, device)
            or (packed.shape, packed.stride()) != ((encoding.nbytes,), (1,))
        ):
            return None
        form = SlotFormat(False, False, encoding.bits, rule.slots)
        variant = Variant(rule, form, dtype, dtype, stochastic=False)
        try:
            choice = backends.choose(self.backend, variant, device, True)
        except UnavailableError:  # The state may be offloaded, to where that backend does not run.
            choice = backends.choose("auto", variant, device, True)
        if choice.reason:
            message = f"surestep converts compressed state with slower torch ops: {choice.reason}."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        return choice.kernel


def _run(kernel: Kernel, values: Tensor, codes_and_scales: list[Tensor]) -> None:
    """`values` stand in for both the weight and the gradient. Each rule uses one of the two."""
    counter = torch.zeros(1, dtype=torch.float32, device=values.device)
    addresses = [x.data_ptr() for x in (values, values, values, counter, *codes_and_scales)]
    launch = kernel.bind([Span(len(values), group=0, noise_key=0, noise_block=0, is_last=False)])
    launch(np.array([addresses], np.int64), Hyper(np.ones((1, Copy.width())), {}))
