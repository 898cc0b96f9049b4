"""Sums across the ranks that share parameters."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from surestep.backends.devices import widest_float
from surestep.sharding import shards

Share = tuple[Any, bool]
"""A parameter's mesh, and whether this rank is the first of those that hold the same shard.

The mesh is None for plain tensors, which count as the same on every rank.
"""


def share_of(param: Any) -> Share:
    if (mesh := shards.mesh_of(param)) is None:
        return None, True
    places = zip(mesh.get_coordinate(), param.placements)
    return mesh, not any(place and how.is_replicate() for place, how in places)


def device_of(params: list[Tensor]) -> torch.device:
    """Return the device for what belongs to all: that of the first with a gradient, if any."""
    ordered = chain((param for param in params if param.grad is not None), params)
    devices = (shards.local(param).device for param in ordered)
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def along(mesh: Any, dims: list[int], value: Tensor) -> Tensor:
    """Return the sum over the ranks along these dimensions of a mesh."""
    total = value.to(mesh.device_type, copy=True)
    for dim in dims:
        if mesh.size(dim) > 1:
            torch.distributed.all_reduce(total, group=mesh.get_group(dim))
    return total.to(value.device)


def over_meshes(
    parts: list[tuple[Share, Tensor]], meshes: list[Any], size: int, device: torch.device
) -> Tensor:
    """Return the sum of all ranks' parts, in which each element of each parameter counts once."""
    zero = torch.zeros(size, dtype=widest_float(device), device=device)
    sums = dict.fromkeys([None, *meshes], zero)
    for (mesh, is_first), part in parts:
        # A replica's part is multiplied by zero, not dropped, so its NaN reaches every rank.
        sums[mesh] = sums[mesh] + (part if is_first else part * 0).to(zero)
    total = sums[None]
    for mesh in meshes:
        carried = total * 0 if any(mesh.get_coordinate()) else total
        total = along(mesh, list(range(mesh.ndim)), carried + sums[mesh])
    return total
