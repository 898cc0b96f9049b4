"""`offload_state`: tensors of a CUDA device whose memory is pinned host memory.

A GPU reaches such memory at its host address. To torch they are tensors of that device, so kernels
need no change, and every read, edit and copy is ordered on its stream like any other. Only freeing
the memory must wait.
"""

import mmap
import platform
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep._torch_private import storage_at
from surestep.state.coded import CodedTensor, Store

_ALIGNMENT = 64
_PORTABLE_AND_MAPPED = 3
_OWNER = "surestep_slab"


def require(is_wanted: bool, device: torch.device) -> None:
    """Raise unless the option can do on this device what it says, or has nothing to do."""
    if not is_wanted or device.type in ("cpu", "meta"):
        return
    is_linux = platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    if device.type != "cuda" or torch.version.hip or not is_linux:
        raise ValueError(
            f"offload_state cannot be used on {device} here. Only NVIDIA's GPUs under Linux, and "
            "not WSL, are known to reach host memory at its own address. Use state_bits=4 instead."
        )


def is_offloaded(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda and hasattr(value.untyped_storage(), _OWNER)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _release(memory: Any, address: int, devices: set[torch.device]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]


class Slab:
    """One allocation, of just the size needed. torch's would be rounded up to a power of two."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.nbytes = sum(map(_aligned, sizes))
        self._devices: set[torch.device] = set()
        self._next = self._end = 0
        if self.nbytes:
            memory = np.frombuffer(mmap.mmap(-1, self.nbytes, mmap.MAP_PRIVATE), np.uint8)
            self._next, self._end = memory.ctypes.data, memory.ctypes.data + self.nbytes
            runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            if error := int(
                runtime.cudaHostRegister(self._next, self.nbytes, _PORTABLE_AND_MAPPED)
            ):
                raise MemoryError(
                    f"offload_state could not pin {self.nbytes:,} bytes of host memory (CUDA error "
                    f"{error}). Use fewer state_bits, or offload only some groups."
                )
            weakref.finalize(self, _release, memory, self._next, self._devices).atexit = False

    def copy_of(self, dense: Tensor) -> Tensor:
        """Return a copy in this slab. The slab lives as long as any tensor in it."""
        if isinstance(dense, CodedTensor):
            return CodedTensor(Store(dense.store.encoding, self.copy_of(dense.packed)))
        if not dense.numel():
            return dense
        storage = storage_at(self._next, dense.device, dense.nbytes)
        self._next += _aligned(dense.nbytes)
        assert self._next <= self._end
        self._devices.add(dense.device)
        setattr(storage, _OWNER, self)
        with torch.inference_mode(False), torch.no_grad():
            return dense.new_empty(0).set_(storage, 0, dense.shape, dense.stride()).copy_(dense)
