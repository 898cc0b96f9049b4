"""Compile a variant for this CPU, and launch it on many tensors at once."""

import ctypes
import sys
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from surestep.backends import self_check
from surestep.backends.contract import (
    NO_SIDE,
    Addresses,
    Hyper,
    SideData,
    Span,
    UnavailableError,
    Variant,
    table_of,
)
from surestep.backends.llvm import driver, elementwise, micro_adam, threads
from surestep.backends.llvm.compiler import Compiled
from surestep.backends.llvm.simd import LANES
from surestep.rules.expressions import COLUMN, GROUP, ROW

# Long tasks keep the prefetchers busy, and a hundred or so of them keep the threads level.
_SHORTEST_TASK, _LONGEST_TASK, _TASKS_WANTED = 2**13, 2**17, 128
_ELEMENTS_PER_THREAD = 2**14
"""With less work than this, waking a thread takes longer than the work."""

_SUM_TASK, _ROWS_A_TASK = 2**15, 64
"""The order of a sum depends on its tensor alone. A task's columns take little beside its rows."""

_Job = ctypes.c_int64 * driver.JOB_FIELDS


def _address(array: np.ndarray) -> int:
    """Return a contiguous array's address. Any other array raises."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


class Launch:
    def __init__(self, compiled: Compiled, variant: Variant, spans: list[Span]) -> None:
        self._variant, self._spans = variant, table_of(spans)
        fields = Span(*self._spans.T)
        lengths, self._members = np.asarray(fields.length), np.asarray(fields.member)
        total, block = int(lengths.sum()), variant.format.block
        size = min(max(total // _TASKS_WANTED, _SHORTEST_TASK), _LONGEST_TASK) // block * block
        if sums := variant.rule.side.sums:
            has_columns = any(each.kept == COLUMN for each in sums)
            size = max(_SUM_TASK, has_columns * _ROWS_A_TASK * spans[0].columns)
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

    @cached_property
    def _areas(self) -> tuple[NDArray[np.int64], int]:
        """Return the table of areas, with offsets in place of addresses, and their whole size."""
        owners, starts, lengths = self._tasks.T
        span: Any = Span(*self._spans[owners].T)
        first, last = span.start + starts, span.start + starts + lengths - 1
        table = np.zeros(
            (len(owners), len(self._variant.rule.side.sums), driver.AREA_FIELDS), np.int64
        )
        for index, (kept, *_) in enumerate(self._variant.rule.side.sums):
            # Outputs come in runs: one for a row, or a matrix's columns.
            covered = {ROW: span.columns, COLUMN: span.rows * span.columns}.get(kept, sys.maxsize)
            run = span.columns if kept == COLUMN else 1
            table[:, index, 1] = first // covered * run
            table[:, index, 2] = (last // covered + 1 - first // covered) * run * (lengths > 0)
            table[:, index, 3] = span.member * (kept != GROUP)
        sizes = table[..., 2].ravel() + LANES
        table[..., 0] = 8 * (sizes.cumsum() - sizes).reshape(len(owners), -1)
        return table, int(sizes.sum())

    def is_atomic(self) -> bool:
        return self._useful_threads <= 1

    def __call__(self, addresses: Addresses, hyper: Hyper, side: SideData = NO_SIDE) -> None:
        if side is not NO_SIDE and self._variant.has_side:
            addresses = np.hstack([addresses, side.addresses(self._members)])
        if side.sums:
            table, memory = self._areas[0].copy(), np.zeros(self._areas[1])
            table[..., 0] += _address(memory)
            table[..., 3] *= [8 * sums.shape[1] for sums in side.sums]
            table[..., 3] += [sums.data_ptr() for sums in side.sums]
        job = _Job.from_buffer_copy(self._job)
        job[driver.ADDRESSES] = _address(addresses)
        job[driver.HYPER] = _address(table if side.sums else hyper.on_host)
        count = min(torch.get_num_threads(), self._useful_threads)
        threads.run(self._function, ctypes.addressof(job), count)


class Kernel:
    def __init__(self, variant: Variant, update: driver.Update) -> None:
        self._variant = variant
        self.compiled = Compiled(lambda function: driver.emit(function, variant, update))

    def bind(self, spans: list[Span]) -> Launch:
        return Launch(self.compiled, self._variant, spans)


@cache
def load(variant: Variant, device: torch.device) -> Kernel:
    """Return a kernel that has just shown, on this CPU, that it agrees with portable."""
    if device.type != "cpu":
        raise UnavailableError(f"it runs on the CPU, and this parameter is on {device}")
    update = (elementwise if variant.is_elementwise else micro_adam).update
    kernel = Kernel(variant, elementwise.add_sums if variant.rule.side.sums else update)
    self_check.require_agreement(kernel, variant, device, "llvmlite")
    return kernel
