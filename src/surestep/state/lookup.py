"""State in another library's encoding, which is decoded a chunk at a time as it is loaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from surestep.state.keeper import StateError, check_readable
from surestep.state.layout import Dims, Layout

Values = Callable[[Tensor], Tensor]
"""Gives the fp32 values at some row-major positions."""


@dataclass(frozen=True)
class Lookup:
    """The part of a saved tensor that this rank loads. It has been checked."""

    values: Values
    device: torch.device
    whole: Dims
    """The saved tensor's shape."""
    corner: Dims
    """The index in it of the part's first element."""

    def read(self, layout: Layout, start: int, stop: int, device: torch.device) -> Tensor:
        """Return the part's elements `start` to `stop`, in the layout's order."""
        positions = torch.arange(start, stop, device=self.device)
        if layout != (saved := Layout.row_major(self.whole)):
            dims = zip(layout.strides, layout.shape, self.corner, saved.strides)
            terms = [(positions // a % size + first) * b for a, size, first, b in dims]
            positions = sum(terms[1:], terms[0])
        return self.values(positions).to(device)


def blockwise(
    key: str, codes: Tensor, levels: Tensor, scales: Tensor, count: int, block: int, signed: bool
) -> Values:
    """Check and return the values `levels[code] * scales[position // block]`.

    With 16 levels each byte holds two codes, the first in its high half.
    """
    per_byte = 2 if levels.shape == (16,) else 1
    if codes.dtype != torch.uint8 or codes.numel() * per_byte != count:
        raise StateError(f"'{key}' has {codes.numel()} codes of {codes.dtype} for {count} elements")
    if levels.shape not in ((16,), (256,)) or not levels.is_floating_point():
        raise StateError(f"the levels of '{key}' are not a list of 16 or 256 floating values")
    if scales.shape != (math.ceil(count / block),) or not scales.is_floating_point():
        raise StateError(f"the scales of '{key}' are not one floating value for each block")
    levels, scales = (part.detach().to(codes.device, torch.float32) for part in (levels, scales))
    if not signed and count and ((levels[: int(codes.max()) + 1] < 0).any() or (scales < 0).any()):
        raise StateError(f"'{key}' has negative values, which a second moment cannot have")

    def values(positions: Tensor) -> Tensor:
        found = codes.take(positions // per_byte).long()
        if per_byte == 2:
            found = torch.where(positions % 2 == 0, found >> 4, found & 15)
        return levels.take(found) * scales.take(positions // block)

    return values


def readable(key: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise StateError(f"'{key}' is missing, or is not a tensor")
    check_readable(key, value)
    return value
