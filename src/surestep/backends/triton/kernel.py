"""Specialise the kernels on a variant, and launch them on many tensors at once."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton import JITFunction

from surestep.backends import self_check
from surestep.backends.contract import (
    FIRST_BUFFER,
    Addresses,
    Hyper,
    Span,
    UnavailableError,
    Variant,
)
from surestep.backends.triton import driver, elementwise, micro_adam, norm, tables
from surestep.backends.triton.port import Port, port_of


class _Table:
    """A table on the device, which is uploaded again only when its contents change.

    A new upload goes to new memory, since a queued kernel may still need the old contents.
    """

    def __init__(self, port: Port) -> None:
        self._port = port
        self._contents: NDArray[Any] = np.empty((0, 0, 0, 0))
        self._tensor, self._stream = torch.empty(0), None

    def holding(self, contents: NDArray[Any], stream: Any, capturing: bool) -> Tensor:
        if contents is self._contents or np.array_equal(contents, self._contents):
            if capturing or stream != self._stream:
                self._port.retain(self._tensor, stream)
            return self._tensor
        tensor = self._port.upload(contents)
        # What a capture uploads arrives only in a replay, so an ordinary step cannot reuse it.
        if not capturing:
            self._contents = contents
            self._tensor, self._stream = tensor, stream
        return tensor


class Launch:
    def __init__(self, kernel: "Kernel", spans: list[Span], tile: int) -> None:
        self._kernel, self._count = kernel, len(spans)
        fields = np.array(spans, np.int64)
        counts = -(-fields[:, 0] // tile)
        self._spans = np.column_stack([fields, counts.cumsum() - counts])
        self._tiles = np.repeat(np.arange(len(spans), dtype=np.int32), counts)
        self._groups = {span.group for span in spans}
        self._tables = [_Table(kernel.port) for _ in range(4)]

    def _hyper_cells(self, hyper: Hyper) -> tuple[NDArray[np.int64], list[Tensor]]:
        """Return the hyperparameter table, and the tensors whose addresses it holds."""
        values = hyper.values.view(np.int64)
        cells, sources = np.stack([np.full_like(values, tables.IMMEDIATE.value), values], -1), []
        for cell, tensor in hyper.remote.items():
            if cell[0] in self._groups:
                dtype = tensor.dtype if tensor.dtype in tables.DTYPE_CODES else torch.float32
                sources.append(tensor.to(self._kernel.port.device, dtype))
                cells[cell] = tables.DTYPE_CODES[dtype], sources[-1].data_ptr()
        return cells, sources

    def _on_device(self, *changing: NDArray[np.int64]) -> list[Tensor]:
        """Return the tables of tiles and of spans, and then these. Call it under the guard."""
        port = self._kernel.port
        stream, capturing = port.stream(), port.is_capturing()
        if not capturing:
            port.restock()
        contents = self._tiles, self._spans, *changing
        return [t.holding(each, stream, capturing) for t, each in zip(self._tables, contents)]

    def sum_squares(self, addresses: Addresses) -> Tensor:
        port, count = self._kernel.port, len(self._tiles)
        with port.guard():
            sums = port.scratch(count)
            if count:
                options = {"GRAD_CODE": self._kernel.constants["GRAD_CODE"], **norm.OPTIONS}
                port.launch(norm.sum_squares, count, *self._on_device(addresses), sums, **options)
            return sums.sum()

    def __call__(self, addresses: Addresses, hyper: Hyper) -> None:
        kernel, port = self._kernel, self._kernel.port
        with port.guard():
            # Temporaries may go when this returns: torch reuses their memory in stream order.
            cells, _sources = self._hyper_cells(hyper)
            tiles, spans, rows, values = self._on_device(addresses.copy(), cells)
            table = port.scratch(self._count * kernel.constants["COEFFICIENTS"])
            port.launch(driver.prologue, self._count, spans, rows, values, table, **kernel.prologue)
            if len(self._tiles):
                options = {**kernel.constants, **kernel.module.OPTIONS}
                port.launch(
                    kernel.module.update, len(self._tiles), tiles, spans, rows, table, **options
                )


class Kernel:
    def __init__(self, variant: Variant, port: Port) -> None:
        self.port = port
        self.module: Any = elementwise if variant.is_elementwise else micro_adam
        store_coefficients, count = self.module.coefficients(variant)
        shapes = {
            "COLUMNS": FIRST_BUFFER + len(variant.format.buffers),
            "COEFFICIENTS": tables.FIRST_COEFFICIENT.value + count,
        }
        self.prologue = {
            **shapes,
            "HYPER_COLUMNS": variant.rule.width(),
            "STORE_COEFFICIENTS": store_coefficients,
            "num_warps": 1,
        }
        rounding = tables.STOCHASTIC if variant.stochastic else tables.NEAREST
        self.constants = {
            **shapes,
            # Scales are too few for wide accesses, and so need no alignment.
            "WIDE_COLUMNS": sum(1 << c for c, s in variant.streams.items() if s.follows is None),
            "WEIGHT_CODE": tables.DTYPE_CODES[variant.weight_dtype],
            "GRAD_CODE": tables.DTYPE_CODES[variant.grad_dtype],
            "ROUNDING": (tables.COMPENSATED if variant.format.compensated else rounding).value,
            "TILE": self.module.TILE,
            **self.module.constants(variant),
        }

    def bind(self, spans: list[Span]) -> Launch:
        return Launch(self, spans, self.module.TILE)

    def bind_norm(self, spans: list[Span]) -> Callable[[Addresses], Tensor]:
        return Launch(self, spans, norm.OPTIONS["TILE"]).sum_squares


def c_compiler() -> str | None:
    """Return the compiler with which Triton would build its launcher."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def _is_interpreted(function: object) -> bool:
    return not isinstance(function, JITFunction)


@cache
def load(variant: Variant, device: torch.device) -> Kernel:
    """Return a kernel that has just shown, on this device, that it agrees with portable."""
    interpreted = _is_interpreted(elementwise.update)
    if interpreted != _is_interpreted(tl.max):
        raise UnavailableError(
            "TRITON_INTERPRET changed after Triton was imported; set it before starting Python"
        )
    if interpreted and device.type != "cpu":
        raise UnavailableError(
            "Triton's interpreter cannot reach GPU memory; unset TRITON_INTERPRET"
        )
    if not interpreted and device.type != "cuda":
        raise UnavailableError(
            f"it runs on CUDA and ROCm devices, and this parameter is on {device} "
            "(for CPU tensors, start Python with TRITON_INTERPRET=1)"
        )
    kernel = Kernel(variant, port_of(device))
    try:
        self_check.require_agreement(kernel, variant, device, "Triton")
    except UnavailableError:
        raise
    except Exception as error:
        if not interpreted and c_compiler() is None:
            raise UnavailableError(
                "Triton builds a small launcher with a C compiler, and none was found; "
                "install gcc or clang, or set CC"
            ) from error
        raise
    return kernel
