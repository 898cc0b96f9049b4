"""Rectangular parts of a parameter, and which part each rank of its mesh holds."""

import itertools
import math
from typing import Any

from torch import Tensor

from surestep.sharding import shards

Box = tuple[range, ...]
"""The indices along each dimension of the whole parameter."""
Place = tuple[int, ...]
"""A rank's coordinates in a mesh. Without a mesh there is one place, the empty tuple."""


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def size(box: Box) -> int:
    return math.prod(map(len, box))


def overlap(first: Box, second: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second))


def along(box: Box, dim: int, indices: range) -> Box:
    return (*box[:dim], indices, *box[dim + 1 :])


def within(tensor: Tensor, outer: Box, inner: Box) -> Tensor:
    """Return the view of `inner` in a tensor that holds `outer`."""
    if inner == outer:
        return tensor
    return tensor[tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner))]


def pieces(indices: range, count: int) -> list[range]:
    """Cut as torch.chunk does, with empty ranges to make up the count."""
    step = -(-len(indices) // count)
    return [indices[i * step : (i + 1) * step] for i in range(count)]


def _cuts(param: Any) -> list[tuple[int, Any]]:
    """Return the mesh dimensions that shard, with their placements, in the order of cutting.

    FSDP2 cuts what tensor parallel has left, though its mesh dimension comes first. It marks that
    with a `split_factor`.
    """
    cuts = [(dim, how) for dim, how in enumerate(param.placements) if not how.is_replicate()]
    return sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor"))


def held(param: Any) -> dict[Place, Box]:
    """Return the box of each rank. If it `is_interleaved`, they are right up to a permutation."""
    whole: Box = tuple(map(range, param.shape))
    if not shards.is_dtensor(param):
        return {(): whole}
    boxes, sizes, cuts = {}, param.device_mesh.shape, _cuts(param)
    for place in itertools.product(*map(range, sizes)):
        box = whole
        for dim, how in cuts:
            box = along(box, how.dim, pieces(box[how.dim], sizes[dim])[place[dim]])
        boxes[place] = box
    return boxes


def is_interleaved(param: Any, dim: int) -> bool:
    """Say whether a rank's indices along a dimension have gaps, as for a packed projection."""
    earlier = 1
    for mesh_dim, how in _cuts(param) if shards.is_dtensor(param) else ():
        if how.dim == dim:
            if getattr(how, "split_factor", earlier) != earlier:
                return True
            earlier *= param.device_mesh.size(mesh_dim)
    return False
