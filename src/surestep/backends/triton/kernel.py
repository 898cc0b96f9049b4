"""Specialise the kernels on a variant, and launch them on many tensors at once."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from types import ModuleType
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
from surestep.backends.triton import adam, micro_adam, norm, tables
from surestep.backends.triton.port import InterpreterPort, port_of
from surestep.state.formats import AdamFormat, Format, MicroFormat

_RULES: dict[type[Format], ModuleType] = {AdamFormat: adam, MicroFormat: micro_adam}


class _Table:
    """A table on the device, which is uploaded again only when its contents change.

    A new upload goes to new memory, since a queued kernel may still need the old contents.
    """

    def __init__(self, port: InterpreterPort) -> None:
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
        port, rule, constants = self._kernel.port, self._kernel.rule, self._kernel.constants
        with port.guard():
            # Temporaries may go when this returns: torch reuses their memory in stream order.
            cells, _sources = self._hyper_cells(hyper)
            tiles, spans, rows, values = self._on_device(addresses.copy(), cells)
            coefficients = port.scratch(self._count * tables.COEFFICIENTS.value)
            options = {"COLUMNS": constants["COLUMNS"], "num_warps": 1}
            port.launch(rule.prologue, self._count, spans, rows, values, coefficients, **options)
            if len(self._tiles):
                options = {**constants, **rule.OPTIONS}
                port.launch(
                    rule.update, len(self._tiles), tiles, spans, rows, coefficients, **options
                )


class Kernel:
    def __init__(self, variant: Variant, port: InterpreterPort) -> None:
        self.port, self.rule = port, _RULES[type(variant.format)]
        rounding = tables.STOCHASTIC if variant.stochastic else tables.NEAREST
        self.constants = {
            "COLUMNS": FIRST_BUFFER + len(variant.format.buffers),
            "WEIGHT_CODE": tables.DTYPE_CODES[variant.weight_dtype],
            "GRAD_CODE": tables.DTYPE_CODES[variant.grad_dtype],
            "ROUNDING": (tables.COMPENSATED if variant.format.compensated else rounding).value,
            "TILE": self.rule.TILE,
            **self.rule.constants(variant),
        }

    def bind(self, spans: list[Span]) -> Launch:
        return Launch(self, spans, self.rule.TILE)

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
    interpreted = _is_interpreted(adam.update)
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
        difference = self_check.compare(kernel, variant, device)
    except Exception as error:
        if not interpreted and c_compiler() is None:
            raise UnavailableError(
                "Triton builds a small launcher with a C compiler, and none was found; "
                "install gcc or clang, or set CC"
            ) from error
        raise
    if difference:
        raise UnavailableError(
            f"the Triton kernel disagrees with the portable backend on {device} ({difference}); "
            "try another version of Triton, and please report it"
        )
    return kernel
