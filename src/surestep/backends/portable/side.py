"""Spread values of rows and columns over a chunk's elements, and sum elements into them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.backends.portable.driver import SpanTable
from surestep.rules.expressions import GROUP, ROW, TENSOR, Axes
from surestep.state.formats import BLOCK
from surestep.state.layout import boxes_of


def _pairs(
    small: Tensor, axes: Axes, table: SpanTable, array: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield views of `small` that repeat its values, each with the same elements of `array`."""
    flat = array.view(-1)
    for span, offset in zip(table.spans, table.offsets):
        own, stop = small[span.member], span.start + span.length
        if axes == TENSOR:
            whole = own.expand(stop)
        else:
            whole = own.view(-1, *((span.rows, 1) if axes == ROW else (1, span.columns)))
            whole = whole.expand(-1, span.rows, span.columns)
        for box in boxes_of(whole, span.start, stop):
            yield box, flat[offset : (offset := offset + box.numel())].view(box.shape)


def spread(vector: Tensor, axes: Axes, table: SpanTable) -> Tensor:
    array = vector.new_zeros(table.blocks, BLOCK)
    boxes, parts = zip(*_pairs(vector, axes, table, array))
    copy_all([*parts], [*boxes])
    return array


def shares(
    terms: Tensor, sums: Tensor, axes: Axes, table: SpanTable
) -> list[tuple[Tensor, Tensor]]:
    """Return views of `sums`, each with what these terms add to it. No atomics, so no luck."""
    if axes == GROUP:
        return [(sums, terms.sum())]
    found = []
    for box, part in _pairs(sums, axes, table, terms):
        dims = [dim for dim in range(box.dim()) if box.stride(dim) == 0]
        target = box[tuple(slice(1 if dim in dims else None) for dim in range(box.dim()))]
        found.append((target, torch.sum(part, dims, keepdim=True) if dims else part))
    return found
