"""Gradients that wait to be applied together, since a launch for each would cost too much."""

import ctypes
import io
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import Tensor

from surestep._torch_private import norms
from surestep.backends import devices
from surestep.backward.spent import Receipt, SpentGradient, receipt_of
from surestep.sharding import shards

_SHARE = 48
"""A bucket holds this fraction of all gradients. At 32, the peak passed 3.2 bytes a parameter."""
_SMALLEST, _LARGEST = 2**22, 2**28
_ADAPTER, _SMALLEST_FOR_ADAPTERS = 2**18, 2**24
"""Tensors this small on average are adapters, whose gradients are little beside a frozen model."""
_WORTH_RETURNING = 2**18


def capacity(params: list[Tensor]) -> int:
    """Return the bytes of gradients at which a bucket is full."""
    sizes = [
        shards.local(param).numel() * param.itemsize for param in params if param.requires_grad
    ]
    least = _SMALLEST_FOR_ADAPTERS if sum(sizes) <= _ADAPTER * len(sizes) else _SMALLEST
    return min(max(sum(sizes) // _SHARE, least), _LARGEST)


@dataclass(slots=True)
class Taken:
    param: Tensor
    receipt: Receipt
    part: Tensor | None
    """This rank's part of the gradient, unless the bucket is parked."""
    wrap: Callable[[Any], Tensor]
    """Makes the whole gradient from that part."""

    @property
    def is_in_place(self) -> bool:
        """Say whether the loop has left `.grad` as it was when the gradient had been taken."""
        return receipt_of(self.param.grad) is self.receipt and not self.receipt.is_zeroed


@dataclass(eq=False)
class Bucket:
    """Gradients that have arrived on one stream, and have been taken from their parameters."""

    device: torch.device
    stream: Any
    waiting: list[Taken] = field(default_factory=list)
    nbytes: int = 0
    file: IO[bytes] | None = None
    """Where the gradients are while the bucket is parked."""
    _is_spoilt: Tensor | None = None

    def take(self, param: Tensor, grad: Tensor, receipt: Receipt) -> Taken:
        part, wrap = shards.local(grad), shards.wrapper_of(grad)
        param.grad = wrap(SpentGradient(receipt, part))
        self.waiting.append(taken := Taken(param, receipt, part, wrap))
        self.nbytes += part.numel() * part.itemsize
        # FSDP2 may have allocated it on another stream, and counts on `.grad` to keep it.
        if self.stream is not None and type(part) is Tensor:
            part.record_stream(self.stream)
        return taken

    def measure(self) -> Tensor:
        """Give each receipt its norm. Return whether any gradient is not finite."""
        if self._is_spoilt is None:
            parts: Any = [each.part for each in self.waiting]
            found = norms(parts)
            for each, norm in zip(self.waiting, found):
                each.receipt.grad, each.receipt.norm = None, norm
            self._is_spoilt = ~torch.stack(found).isfinite().all()
            # The norm of finite values may overflow. Asking a GPU whether it has would be a wait.
            if (not self._is_spoilt.is_cpu or self._is_spoilt) and self.nbytes:
                largest = norms([part for part in parts if part.numel()], math.inf)
                self._is_spoilt &= ~torch.stack(largest).isfinite().all()
        return self._is_spoilt

    def park(self) -> None:
        """Move the gradients to the host's memory, or from there to a temporary file."""
        plain = [each for each in self.waiting if type(each.part) is Tensor]
        with self.on_its_stream():
            self.measure()
            try:
                file = tempfile.TemporaryFile() if self.device.type == "cpu" else io.BytesIO()  # noqa: SIM115
                torch.save([each.part for each in plain], file)
            except (OSError, RuntimeError) as error:
                raise RuntimeError(
                    "step_in_backward could not set the first step's gradients aside. It needs "
                    "room for them in the host's memory, or for a model on the CPU in the folder "
                    "that TMPDIR names. No weight has been updated."
                ) from error
        for each in plain:
            each.part = None
        self.file = file
        self.return_free_memory()

    def unpark(self) -> None:
        if self.file is not None:
            self.file.seek(0)
            parts = torch.load(self.file, weights_only=True)
            for each, part in zip([each for each in self.waiting if each.part is None], parts):
                each.part = part
            self.file.close()
            self.file = None

    def drop(self, params: Sequence[Tensor]) -> None:
        """Let go of these parameters' gradients."""
        done = set(map(id, params))
        for each in self.waiting:
            if id(each.param) in done:
                each.part = None
        self.waiting = [each for each in self.waiting if id(each.param) not in done]

    def discard(self) -> None:
        if self.file is not None:
            self.file.close()
        self.waiting, self.file = [], None

    def give_back(self) -> None:
        """Put the gradients back, except those that the loop has cleared since."""
        self.unpark()
        for each in self.waiting:
            if each.is_in_place:
                each.param.grad = each.wrap(each.part)
        self.waiting = []

    def return_free_memory(self) -> None:
        """Let glibc give freed gradients back to the system.

        New state lands between them in the heap. The gaps are a little too small for the next
        gradient, and would stay resident: a byte more for each parameter.
        """
        is_worth_it = self.device.type == "cpu" and self.nbytes >= _WORTH_RETURNING
        if is_worth_it and sys.platform == "linux":
            getattr(ctypes.CDLL(None), "malloc_trim", bool)(ctypes.c_size_t(0))

    @contextmanager
    def on_its_stream(self) -> Iterator[None]:
        """Run after the work that makes the gradients, and before the caller's next work."""
        device = getattr(self.stream, "device", None)
        if device is None or (caller := devices.current_stream(device)) == self.stream:
            yield
            return
        with getattr(torch, device.type).stream(self.stream):
            yield
        caller.wait_stream(self.stream)
