"""Specialise the kernels on a variant, and launch them on many tensors at once."""

import os
import shutil
import sys
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.torch_version import TorchVersion
from triton import JITFunction

from surestep.backends import self_check
from surestep.backends.contract import (
    NO_SIDE,
    Addresses,
    Hyper,
    SideData,
    Span,
    UnavailableError,
    Variant,
)
from surestep.backends.triton import driver, elementwise, micro_adam, tables
from surestep.backends.triton.launching import (
    LaunchTables,
    Table,
    address_columns,
    launcher,
    wide_columns,
)
from surestep.backends.triton.port import Port, port_of
from surestep.backends.triton.sum_kernel import SumKernel

VERSION = TorchVersion(triton.__version__)


class Launch:
    def __init__(self, kernel: "Kernel", spans: list[Span]) -> None:
        self._kernel, self._count = kernel, len(spans)
        self._groups = {span.group for span in spans}
        self._tables = LaunchTables(kernel.port, kernel.variant, spans, kernel.tile)

    def _hyper_cells(self, hyper: Hyper) -> tuple[NDArray[np.int64], list[Tensor]]:
        """Return the hyperparameter table, and the tensors whose addresses it holds."""
        values = hyper.values.view(np.int64)
        cells, sources = np.stack([np.full_like(values, tables.IMMEDIATE.value), values], -1), []
        device = self._kernel.port.device
        for cell, tensor in hyper.remote.items():
            dtype = tensor.dtype if tensor.dtype in tables.DTYPE_CODES else torch.float32
            # Other groups' too where that is free, so that all launches can share one table.
            if cell[0] in self._groups or (tensor.device, tensor.dtype) == (device, dtype):
                sources.append(tensor.to(device, dtype))
                cells[cell] = tables.DTYPE_CODES[dtype], sources[-1].data_ptr()
        return cells, sources

    def is_atomic(self) -> bool:
        return False

    def __call__(self, addresses: Addresses, hyper: Hyper, side: SideData = NO_SIDE) -> None:
        kernel, port = self._kernel, self._kernel.port
        with port.guard():
            # Temporaries may go when this returns: torch reuses their memory in stream order.
            cells, _sources = self._hyper_cells(hyper)
            stream, capturing = port.stream(), port.is_capturing()
            tiles, spans, rows = self._tables.on_device(addresses, side, stream)
            # One for each stream, since nothing would order its upload before another's launch.
            if (shared := hyper.uploads.get((port, stream))) is None:
                shared = hyper.uploads[port, stream] = Table(port)
            if capturing:  # It has a stream of its own, and starts when the device is idle.
                own = (table for key, table in hyper.uploads.items() if key[0] is port)
                shared = next((table for table in own if table.holds(cells)), shared)
            values = shared.holding(cells, stream, capturing)
            table = port.scratch(self._count * kernel.coefficients)
            kernel.prologue(self._count, spans, rows, values, table)
            if len(self._tables.tiles):
                kernel.update(len(self._tables.tiles), tiles, spans, rows, table)


class Kernel:
    def __init__(self, variant: Variant, port: Port) -> None:
        module: Any = elementwise if variant.is_elementwise else micro_adam
        store_coefficients, count = module.coefficients(variant)
        self.variant, self.port, self.tile = variant, port, module.TILE
        self.coefficients = tables.FIRST_COEFFICIENT.value + count
        shapes = {
            "COLUMNS": address_columns(variant),
            "COEFFICIENTS": self.coefficients,
        }
        grad_code = tables.DTYPE_CODES.get(variant.grad_dtype, tables.CODED.value)
        rounding = tables.STOCHASTIC if variant.stochastic else tables.NEAREST
        sizes = [b.real_dtype.itemsize for b in variant.streams.values() if b.follows is None]
        self.prologue = launcher(
            port,
            driver.prologue,
            {"num_warps": 1},
            **shapes,
            HYPER_COLUMNS=variant.rule.width(),
            STORE_COEFFICIENTS=store_coefficients,
        )
        self.update = launcher(
            port,
            module.update,
            module.options(variant),
            **shapes,
            WIDE_COLUMNS=wide_columns(variant),
            WEIGHT_CODE=tables.DTYPE_CODES[variant.weight_dtype],
            GRAD_CODE=grad_code,
            ROUNDING=(tables.COMPENSATED if variant.format.compensated else rounding).value,
            TILE=self.tile,
            # 16 bytes of the widest array, but at least a word of the narrowest.
            RUN=max(16 // max(sizes), 4 // min(sizes)) if VERSION >= "3.3" else 0,
            **module.constants(variant),
        )

    def bind(self, spans: list[Span]) -> Launch:
        return Launch(self, spans)


def build(variant: Variant, port: Port) -> Kernel | SumKernel:
    return SumKernel(variant, port) if variant.rule.side.sums else Kernel(variant, port)


def version_problem() -> str | None:
    advice = "the kernels need Triton 3.1 or newer, so upgrade to torch 2.5 or newer, which has it"
    return f"Triton {VERSION} is too old; {advice}" if VERSION < "3.1" else None


def c_compiler() -> str | None:
    """Return the compiler with which Triton would build its launcher."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    bundled = "the one in triton-windows" if sys.platform == "win32" else None
    return next(filter(None, map(shutil.which, names)), bundled)


def _is_interpreted(function: object) -> bool:
    return not isinstance(function, JITFunction)


@cache
def load(variant: Variant, device: torch.device) -> Kernel | SumKernel:
    """Return a kernel that has just shown, on this device, that it agrees with portable."""
    if problem := version_problem():
        raise UnavailableError(problem)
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
    kernel = build(variant, port_of(device))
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
