"""Saving state that fits only the shard it was made for, so that no rank can get another's.

Saved as a plain tensor, such state would pass for a replicated one, and distributed checkpoint
would keep a single rank's. So under a DTensor the shards' tensors are padded to one length and
stacked, along one leading dimension for each dimension of the mesh.
"""

import math
from typing import Any, cast

import torch
from torch import Tensor

from surestep._torch_private import is_fsdp1_shard
from surestep.sharding import shards
from surestep.state.keeper import StateError


def _counts(param: Any) -> list[int]:
    """Return the number of different shards along each dimension of the mesh."""
    pairs = zip(param.placements, param.device_mesh.shape)
    return [1 if placement.is_replicate() else size for placement, size in pairs]


def identity(param: Tensor) -> list[int] | None:
    """Return numbers that tell this rank's shard from any other, or None if it is no shard."""
    if shards.is_dtensor(param):
        return [*_counts(param), *shards.offsets(param), *shards.local(param).shape]
    if is_fsdp1_shard(param):
        return [torch.distributed.get_world_size(), torch.distributed.get_rank()]
    return None


def largest_shard(param: Any) -> tuple[int, ...]:
    shape = list(param.shape)
    for placement, count in zip(param.placements, _counts(param)):
        if count > 1:
            shape[placement.dim] = -(-shape[placement.dim] // count)
    return tuple(shape)


def _placements(param: Tensor) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Shard(dim) if count > 1 else Replicate() for dim, count in enumerate(_counts(param))]


def stack(param: Any, flat: Tensor, length: int, compact: bool) -> Tensor:
    from torch.distributed.tensor import DTensor

    # Neither gloo nor NCCL can gather int16.
    if flat.dtype == torch.int16:
        flat, length = (flat.view(torch.uint8), 2 * length) if compact else (flat.int(), length)
    padded = flat.new_zeros(length)
    padded[: len(flat)] = flat
    shape = torch.Size([*_counts(param), length])
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    row = padded.view(*[1] * param.device_mesh.ndim, length)
    whole = DTensor.from_local(
        row, param.device_mesh, _placements(param), shape=shape, stride=stride
    )
    # A full state dict needs all its tensors on one device, which is an offloaded weight's.
    return shards.moved(whole, shards.local(param).device)


def unstack(param: Any, key: str, value: Any, length: int) -> Tensor:
    """Return this rank's padded row of a stack, which may be a DTensor or the whole of one."""
    counts = _counts(param)
    if isinstance(value, Tensor) and value.shape in ((*counts, length), (*counts, 2 * length)):
        if not shards.is_dtensor(value):
            place = param.device_mesh.get_coordinate()
            row = value[tuple(index % count for index, count in zip(place, counts))]
            return _as_live(key, row, length)
        if list(cast(Any, value).placements) == _placements(param):
            return _as_live(key, shards.local(value).reshape(-1), length)
    raise resharded(key)


def _as_live(key: str, row: Tensor, length: int) -> Tensor:
    """Undo what `stack` does to int16 in the compact form."""
    if len(row) == length:
        return row
    if row.dtype != torch.uint8 or len(row) != 2 * length:
        raise resharded(key)
    return row.clone().view(torch.int16)


def resharded(key: str) -> StateError:
    return StateError(
        f"'{key}' was saved for another shard. MicroAdam's state cannot be resharded, so resume "
        "with the same wrapper and number of ranks, each from its own part, or load only the model"
    )
