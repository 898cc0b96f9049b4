"""All that a launch asks of a device: its guard, its current stream, and memory for tables."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_RESERVE = 2**20
"""Pinned bytes that are kept ready for captures: the tables of some 15,000 tensors."""


class Port(ABC):
    is_nvidia = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def guard(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def stream(self) -> Any: ...

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def restock(self) -> None:
        """Outside a capture, get ready what `upload` needs inside one."""

    @abstractmethod
    def upload(self, table: NDArray[Any]) -> Tensor: ...

    @abstractmethod
    def retain(self, table: Tensor, stream: Any) -> None:
        """Keep a table's memory from being reused until `stream` has run what is queued on it."""

    def scratch(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.float64, device=self.device)

    def launch(self, kernel: Any, programs: int, *tables: Tensor, **options: Any) -> None:
        kernel[(programs,)](*tables, **options)


class InterpreterPort(Port):
    """For Triton's interpreter, which runs on CPU tensors, at once and with no stream."""

    def guard(self) -> AbstractContextManager[Any]:
        # The interpreter computes with NumPy, which would warn where a GPU just gives inf or NaN.
        return np.errstate(all="ignore")

    def stream(self) -> Any:
        return None

    def is_capturing(self) -> bool:
        return False

    def restock(self) -> None:
        pass

    def upload(self, table: NDArray[Any]) -> Tensor:
        return torch.from_numpy(table.copy())

    def retain(self, table: Tensor, stream: Any) -> None:
        pass


class GpuPort(Port):
    """Under its guard, Triton launches on this device and on torch's current stream there."""

    is_nvidia = torch.version.hip is None

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._reserve = torch.empty(0, device="cpu")
        self._captured: list[Tensor] = []

    def guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def restock(self) -> None:
        if len(self._reserve) < _RESERVE // 2:
            self._reserve = torch.empty(_RESERVE, dtype=torch.uint8, device="cpu").pin_memory()

    def upload(self, table: NDArray[Any]) -> Tensor:
        """Queue a copy to the device. torch keeps the pinned source until the copy has run."""
        source = torch.from_numpy(table)
        if not self.is_capturing():
            return source.pin_memory().to(self.device, non_blocking=True)
        # Pinning is not allowed in a capture, and each replay reads the source again.
        if (size := -(-source.nbytes // 16) * 16) > len(self._reserve):
            raise RuntimeError(
                "This capture needs more tables than were set aside. Take an ordinary step first, "
                "with gradients for the same parameters."
            )
        pinned = self._reserve[: source.nbytes].view(source.dtype)
        self._reserve = self._reserve[size:]
        self._captured.append(pinned.copy_(source.view(-1)))
        return pinned.to(self.device, non_blocking=True)

    def retain(self, table: Tensor, stream: Any) -> None:
        if self.is_capturing():
            self._captured.append(table)
        else:
            table.record_stream(stream)


@cache
def port_of(device: torch.device) -> Port:
    return GpuPort(device) if device.type == "cuda" else InterpreterPort(device)
