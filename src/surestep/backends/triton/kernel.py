"""Specialise the kernels on a variant, and launch them on many tensors at once."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import cache, partial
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
    FIRST_BUFFER,
    Addresses,
    Hyper,
    Span,
    UnavailableError,
    Variant,
    table_of,
)
from surestep.backends.triton import driver, elementwise, micro_adam, norm, source, tables
from surestep.backends.triton.port import Port, port_of

VERSION = TorchVersion(triton.__version__)


class _Table:
    """A table on the device, which is uploaded again only when its contents change.

    A new upload goes to new memory, since a queued kernel may still need the old contents.
    """

    def __init__(self, port: Port) -> None:
        self._port = port
        self._contents: NDArray[Any] = np.empty((0, 0, 0, 0))
        self._tensor, self._stream = torch.empty(0), None

    def holds(self, contents: NDArray[Any]) -> bool:
        return contents is self._contents or np.array_equal(contents, self._contents)

    def holding(self, contents: NDArray[Any], stream: Any, capturing: bool) -> Tensor:
        if self.holds(contents):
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
        fields = table_of(spans)
        counts = -(-fields[:, 0] // tile)
        self._spans = np.column_stack([fields, counts.cumsum() - counts])
        self._tiles = np.repeat(np.arange(len(spans), dtype=np.int32), counts)
        self._groups = {span.group for span in spans}
        self._tables = [_Table(kernel.port) for _ in range(3)]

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

    def _on_device(self, addresses: Addresses, stream: Any, capturing: bool) -> list[Tensor]:
        """Return the tables of tiles, of spans and of addresses. Call it under the guard."""
        if not capturing:
            self._kernel.port.restock()
        contents: list[NDArray[Any]] = [self._tiles, self._spans, addresses]
        return [t.holding(each, stream, capturing) for t, each in zip(self._tables, contents)]

    def sum_squares(self, addresses: Addresses) -> Tensor:
        port, count = self._kernel.port, len(self._tiles)
        with port.guard():
            sums = port.scratch(count)
            if count:
                found = self._on_device(addresses, port.stream(), port.is_capturing())
                self._kernel.sum_squares(count, *found, sums)
            return sums.sum()

    def is_atomic(self) -> bool:
        return False

    def __call__(self, addresses: Addresses, hyper: Hyper) -> None:
        kernel, port = self._kernel, self._kernel.port
        with port.guard():
            # Temporaries may go when this returns: torch reuses their memory in stream order.
            cells, _sources = self._hyper_cells(hyper)
            stream, capturing = port.stream(), port.is_capturing()
            tiles, spans, rows = self._on_device(addresses.copy(), stream, capturing)
            # One for each stream, since nothing would order its upload before another's launch.
            if (shared := hyper.uploads.get((port, stream))) is None:
                shared = hyper.uploads[port, stream] = _Table(port)
            if capturing:  # It has a stream of its own, and starts when the device is idle.
                own = (table for key, table in hyper.uploads.items() if key[0] is port)
                shared = next((table for table in own if table.holds(cells)), shared)
            values = shared.holding(cells, stream, capturing)
            table = port.scratch(self._count * kernel.coefficients)
            kernel.prologue(self._count, spans, rows, values, table)
            if len(self._tiles):
                kernel.update(len(self._tiles), tiles, spans, rows, table)


class Kernel:
    def __init__(self, variant: Variant, port: Port) -> None:
        module: Any = elementwise if variant.is_elementwise else micro_adam
        store_coefficients, count = module.coefficients(variant)
        self.port, self.tile = port, module.TILE
        self.coefficients = tables.FIRST_COEFFICIENT.value + count
        shapes = {
            "COLUMNS": FIRST_BUFFER + len(variant.format.buffers),
            "COEFFICIENTS": self.coefficients,
        }
        grad_code = tables.DTYPE_CODES[variant.grad_dtype]
        rounding = tables.STOCHASTIC if variant.stochastic else tables.NEAREST
        sizes = [stream.real_dtype.itemsize for stream in variant.streams.values()]
        self.prologue = self._launcher(
            driver.prologue,
            {"num_warps": 1},
            **shapes,
            HYPER_COLUMNS=variant.rule.width(),
            STORE_COEFFICIENTS=store_coefficients,
        )
        self.update = self._launcher(
            module.update,
            module.options(variant),
            **shapes,
            # Scales are too few for wide accesses, and so need no alignment.
            WIDE_COLUMNS=sum(1 << c for c, s in variant.streams.items() if s.follows is None),
            WEIGHT_CODE=tables.DTYPE_CODES[variant.weight_dtype],
            GRAD_CODE=grad_code,
            ROUNDING=(tables.COMPENSATED if variant.format.compensated else rounding).value,
            TILE=self.tile,
            # 16 bytes of the widest array, but at least a word of the narrowest.
            RUN=max(16 // max(sizes), 4 // min(sizes)) if VERSION >= "3.3" else 0,
            **module.constants(variant),
        )
        self.sum_squares = self._launcher(
            norm.sum_squares, {"num_warps": norm.WARPS}, GRAD_CODE=grad_code, TILE=norm.TILE
        )

    def _launcher(
        self, kernel: Any, options: dict[str, Any], **constants: Any
    ) -> Callable[..., None]:
        """Return a function of the number of programs and the tables."""
        # The compiler would fuse the masked and the unmasked path differently. So we call `fma`.
        options = {"enable_fp_fusion": False, **options}
        if not self.port.is_nvidia:
            options.pop("maxnreg", None)
        return partial(self.port.launch, source.entry(kernel, **constants), **options)

    def bind(self, spans: list[Span]) -> Launch:
        return Launch(self, spans, self.tile)

    def bind_norm(self, spans: list[Span]) -> Callable[[Addresses], Tensor]:
        return Launch(self, spans, norm.TILE).sum_squares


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
def load(variant: Variant, device: torch.device) -> Kernel:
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
