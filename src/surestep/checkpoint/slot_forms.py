"""The saved form of slots that do not have the weight's shape.

Under a DTensor, rows and columns are sharded as the weight is, as far as they have its dimensions.
A sampled slot is flat. Its shards would not be torch's even chunks, so there it is spread out to
the weight's shape.
"""

import math
from typing import Any

import torch
from torch import Tensor

from surestep.rules.declarations import Slot
from surestep.sharding import shards
from surestep.state.formats import Format, kept_dims, small_shape
from surestep.state.keeper import Entry, check_tensor
from surestep.state.layout import Layout


def _sampled(form: Format) -> list[Slot]:
    return [slot for slot in getattr(form, "slots", ()) if slot.every]


def _lines(param: Tensor, form: Format) -> list[Slot]:
    small = getattr(form, "small", ()) if shards.is_dtensor(param) else ()
    return [slot for slot in small if slot.shape != "tensor"]


def _distributed(param: Any, slot: Slot, part: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    kept = kept_dims(slot.shape, param.dim())
    placements = [
        Replicate()
        if how.is_replicate() or how.dim not in kept
        else how
        if kept.index(how.dim) == how.dim
        else Shard(kept.index(how.dim))
        for how in param.placements
    ]
    shape = small_shape(slot.shape, tuple(param.shape))
    how: Any = {"shape": torch.Size(shape), "stride": Layout.row_major(shape).strides}
    return shards.moved(DTensor.from_local(part, param.device_mesh, placements, **how), part.device)


def _samples(flat: Tensor, first: int, every: Any) -> Tensor:
    """Return the view of the samples among elements that start at index `first` of the whole."""
    return flat[-first % every :: every]


def _spread(kept: Tensor, shape: Any, first: int, every: Any) -> Tensor:
    view = _samples((spread := kept.new_zeros(shape)).view(-1), first, every)
    view.copy_(kept[: len(view)])
    return spread


def _first(param: Tensor) -> int:
    return shards.flat_offset(param, tuple(range(param.dim())))


def save(saved: Entry, param: Tensor, form: Format) -> None:
    """Change an entry whose tensors are still local. Those of the weight's shape stay so."""
    for slot in [slot for slot in _lines(param, form) if slot.key in saved]:
        saved[slot.key] = _distributed(param, slot, saved[slot.key])
    for slot in _sampled(form):
        if not shards.is_dtensor(param):
            saved[slot.key] = saved[slot.key].reshape(-1)
        elif slot.is_sampled:
            shape = shards.local(param).shape
            saved[slot.key] = _spread(saved[slot.key], shape, _first(param), slot.every)


def load(entry: Entry, param: Tensor, form: Format) -> set[str]:
    """Turn these slots into this rank's part, in their live shape. Return their keys."""
    local = shards.local(param)
    for slot in [slot for slot in _lines(param, form) if slot.key in entry]:
        like = _distributed(param, slot, local.new_empty(small_shape(slot.shape, local.shape)))
        entry[slot.key] = shards.local_part(like, slot.key, entry[slot.key])
    for slot in _sampled(form):
        key, every = slot.key, int(slot.every or 1)
        if not shards.is_dtensor(value := entry[key]):
            flat = (math.ceil(param.numel() / every),)
            shape = getattr(value, "shape", flat)
            value = check_tensor(entry, key, shape if shape in ((), param.shape) else flat)
            if shape == ():  # As prodigyopt saves zeros.
                value = value.expand(param.shape)
            elif shape != param.shape:
                value = (
                    _spread(value, param.shape, 0, every)
                    if every > 1
                    else value.reshape(param.shape)
                )
        entry[key] = value = shards.local_part(param, key, value)
        if every > 1:
            kept = _samples(value.reshape(-1), _first(param), every)
            entry[key] = torch.nn.functional.pad(
                kept, (0, math.ceil(local.numel() / every) - len(kept))
            )
    return {slot.key for slot in _sampled(form)}
