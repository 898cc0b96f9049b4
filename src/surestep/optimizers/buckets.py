"""Gradients that wait to be applied together, since a launch for each would cost too much."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from surestep.planning import shards

_SHARE = 48
"""A bucket holds this fraction of all gradients. At 32, the peak passed 3.2 bytes a parameter."""
_SMALLEST, _LARGEST = 2**22, 2**28
_ADAPTER, _SMALLEST_FOR_ADAPTERS = 2**18, 2**24
"""Tensors this small on average are adapters, whose gradients are little beside a frozen model."""


def capacity(params: list[Tensor]) -> int:
    """Return the bytes of gradients at which a bucket is full."""
    sizes = [_nbytes(param) for param in params if param.requires_grad]
    least = _SMALLEST_FOR_ADAPTERS if sum(sizes) <= _ADAPTER * len(sizes) else _SMALLEST
    return min(max(sum(sizes) // _SHARE, least), _LARGEST)


def _nbytes(tensor: Tensor) -> int:
    return shards.local(tensor).numel() * tensor.itemsize  # A sparse tensor has no `nbytes`.


def current_stream(device: torch.device) -> Any:
    """Return the stream on which a gradient is arriving, or None for a device without streams."""
    has_streams = device.type in ("cuda", "xpu")
    return getattr(torch, device.type).current_stream(device) if has_streams else None


@dataclass
class Bucket:
    """Gradients that have arrived on one stream, and have been taken from their parameters."""

    stream: Any
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    nbytes: int = 0

    def take(self, param: Tensor, grad: Tensor) -> None:
        self.params.append(param)
        self.grads.append(grad)
        self.nbytes += _nbytes(grad)
        param.grad = None
        # FSDP2 may have allocated it on another stream, and counts on `.grad` to keep it.
        if (
            self.stream is not None
            and type(part := shards.local(grad)) is Tensor
            and not part.is_sparse
        ):
            part.record_stream(self.stream)

    def drop(self, params: Sequence[Tensor]) -> None:
        """Let go of the gradients of parameters that have been updated."""
        done = set(map(id, params))
        left = [id(param) not in done for param in self.params]
        self.params, self.grads = (
            list(compress(self.params, left)),
            list(compress(self.grads, left)),
        )

    def give_back(self) -> None:
        for param, grad in zip(self.params, self.grads):
            if param.grad is None:
                param.grad = grad

    @contextmanager
    def on_its_stream(self) -> Iterator[None]:
        """Run after the work that makes the gradients, and before the caller's next work."""
        device = getattr(self.stream, "device", None)
        if device is None or (caller := current_stream(device)) == self.stream:
            yield
            return
        with getattr(torch, device.type).stream(self.stream):
            yield
        caller.wait_stream(self.stream)
