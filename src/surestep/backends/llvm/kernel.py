"""Compile a variant for this CPU, and launch it on many tensors at once."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from surestep.backends import self_check
from surestep.backends.contract import Addresses, Hyper, Span, UnavailableError, Variant, table_of
from surestep.backends.llvm import driver, elementwise, micro_adam, norm, threads
from surestep.backends.llvm.compiler import Compiled

# Long tasks keep the prefetchers busy, and a hundred or so of them keep the threads level.
_SHORTEST_TASK, _LONGEST_TASK, _TASKS_WANTED = 2**13, 2**17, 128
_ELEMENTS_PER_THREAD = 2**14
"""With less work than this, waking a thread takes longer than the work."""

_Job = ctypes.c_int64 * driver.JOB_FIELDS


def _address(array: np.ndarray) -> int:
    """Return a contiguous array's address. Any other array raises."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


class Launch:
    def __init__(self, compiled: Compiled, block: int, spans: list[Span]) -> None:
        self._spans = table_of(spans)
        lengths = self._spans[:, 0]
        total = int(lengths.sum())
        size = min(max(total // _TASKS_WANTED, _SHORTEST_TASK), _LONGEST_TASK) // block * block
        counts = np.maximum(-(-lengths // size), 1)
        owners = np.repeat(np.arange(len(spans)), counts)
        starts = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * size
        tasks = np.column_stack([owners, starts, np.minimum(lengths[owners] - starts, size)])
        self._function, self._tasks = compiled.function, np.ascontiguousarray(tasks, np.int64)
        self._useful_threads = total // _ELEMENTS_PER_THREAD
        self._job = _Job()
        self._job[driver.TASK_COUNT], self._job[driver.SPAN_COUNT] = len(tasks), len(spans)
        self._job[driver.TASKS] = _address(self._tasks)
        self._job[driver.SPANS] = _address(self._spans)

    def is_atomic(self) -> bool:
        return self._useful_threads <= 1

    def __call__(self, addresses: Addresses, hyper: Hyper) -> None:
        self._run(addresses, driver.HYPER, hyper.on_host)

    def sum_squares(self, addresses: Addresses) -> Tensor:
        sums = np.empty(len(self._tasks))
        self._run(addresses, driver.SUMS, sums)
        with np.errstate(over="ignore"):
            return torch.from_numpy(np.asarray(sums.sum()))

    def _run(self, addresses: Addresses, field: int, table: np.ndarray) -> None:
        job = _Job.from_buffer_copy(self._job)
        job[driver.ADDRESSES], job[field] = _address(addresses), _address(table)
        count = min(torch.get_num_threads(), self._useful_threads)
        threads.run(self._function, ctypes.addressof(job), count)


class Kernel:
    def __init__(self, variant: Variant, update: driver.Update) -> None:
        self._block, self._grad_dtype = variant.format.block, variant.grad_dtype
        self.compiled = Compiled(lambda function: driver.emit(function, variant, update))

    def bind(self, spans: list[Span]) -> Launch:
        return Launch(self.compiled, self._block, spans)

    def bind_norm(self, spans: list[Span]) -> Callable[[Addresses], Tensor]:
        return Launch(_norm(self._grad_dtype), self._block, spans).sum_squares


@cache
def _norm(dtype: torch.dtype) -> Compiled:
    return Compiled(lambda function: norm.emit(function, dtype))


@cache
def load(variant: Variant, device: torch.device) -> Kernel:
    """Return a kernel that has just shown, on this CPU, that it agrees with portable."""
    if device.type != "cpu":
        raise UnavailableError(f"it runs on the CPU, and this parameter is on {device}")
    kernel = Kernel(variant, (elementwise if variant.is_elementwise else micro_adam).update)
    self_check.require_agreement(kernel, variant, device, "llvmlite")
    return kernel
