"""What every launch needs: its tables on the device, and a kernel with its constants bound."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surestep.backends.contract import (
    Addresses,
    SideData,
    Span,
    Variant,
    table_of,
)
from surestep.backends.triton import source, tables
from surestep.backends.triton.port import Port


class Table:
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


class LaunchTables:
    """A launch's spans and tiles, and their copies on the device with those of its addresses."""

    def __init__(
        self, port: Port, variant: Variant, spans: list[Span], tile: int, most: int = sys.maxsize
    ) -> None:
        self._port, self._variant, fields = port, variant, table_of(spans)
        counts = np.minimum(-(-fields[:, 0] // tile), most)
        self._spans = np.column_stack([fields, counts.cumsum() - counts])
        self.tiles = np.repeat(np.arange(len(spans), dtype=np.int32), counts)
        self._tables = [Table(port) for _ in range(3)]

    def on_device(self, addresses: Addresses, side: SideData, stream: Any) -> list[Tensor]:
        """Return the tables of tiles, of spans and of addresses. Call it under the guard."""
        if not (capturing := self._port.is_capturing()):
            self._port.restock()
        rows = [addresses]
        if self._variant.has_side:  # Kernels look for a residual in the last column.
            rows += side.addresses(self._spans[:, tables.MEMBER.value]), addresses[:, -1:]
        contents: list[NDArray[Any]] = [self.tiles, self._spans, np.concatenate(rows, 1)]
        return [t.holding(each, stream, capturing) for t, each in zip(self._tables, contents)]


def address_columns(variant: Variant) -> int:
    return variant.width + variant.has_side * (2 + len(variant.rule.side.vectors))


def wide_columns(variant: Variant) -> int:
    """Scales and samples are too few for wide accesses, and so need no alignment."""
    return sum(1 << c for c, s in variant.streams.items() if s.follows is None and s.every == 1)


def launcher(
    port: Port, kernel: Any, options: dict[str, Any], **constants: Any
) -> Callable[..., None]:
    """Return a function of the number of programs and the tables."""
    # The compiler would fuse the masked and the unmasked path differently. So we call `fma`.
    options = {"enable_fp_fusion": False, **options}
    if not port.is_nvidia:
        options.pop("maxnreg", None)
    return partial(port.launch, source.entry(kernel, **constants), **options)
