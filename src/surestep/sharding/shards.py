"""Between a DTensor and the part of it that this rank holds. Plain tensors pass through."""

import math
import sys
from collections.abc import Callable
from operator import eq
from typing import Any, cast

import torch
from torch import Tensor

from surestep._torch_private import distribution, dtensor_maker, local_tensor
from surestep.rules.declarations import Code
from surestep.sharding import subclasses
from surestep.state import compact
from surestep.state.coded import CodedTensor
from surestep.state.encoding import Encoding
from surestep.state.formats import BLOCK
from surestep.state.keeper import StateError
from surestep.state.layout import Dims, Layout, has_address

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_PLAIN_OR_NONE = _PLAIN_TYPES | {type(None)}


def _dtensor_class() -> Any:
    # Importing DTensor is slow, and whoever has made one has imported it.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: object) -> bool:
    kind = _dtensor_class()
    return kind is not None and isinstance(value, kind)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part, which shares its memory."""
    if not is_dtensor(tensor):
        return tensor
    part: Any = local_tensor(tensor)
    # The result of a collective may still be on its way.
    return cast(Tensor, part.wait() if hasattr(part, "wait") else part)


def wrapper_of(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """Return what undoes `local`, for any part of the same shape. It does not keep `tensor`."""
    return dtensor_maker(tensor) if is_dtensor(tensor) else lambda part: part


def _placed_like(param: Any, value: Any) -> Tensor:
    if value.placements != param.placements:
        value = value.redistribute(placements=param.placements)
    return local(value)


def local_pairs(params: list[Tensor], grads: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """Return local weights, and local gradients that have been brought to their placements.

    A subclass that merely wraps a plain tensor is replaced by that tensor. A parameter whose
    gradient is None stays as it is.
    """
    kinds = {*map(type, params), *map(type, grads)}
    if kinds <= _PLAIN_OR_NONE:
        return params, grads
    if type(None) in kinds:
        weights, grads = list(params), list(grads)
        present = [i for i, grad in enumerate(grads) if grad is not None]
        pairs = local_pairs([params[i] for i in present], [grads[i] for i in present])
        for i, weight, grad in zip(present, *pairs):
            weights[i], grads[i] = weight, grad
        return weights, grads
    if kinds == {_dtensor_class()} and all(
        map(eq, map(distribution, params), map(distribution, grads))
    ):
        pairs = list(map(local_tensor, params)), list(map(local_tensor, grads))
        if _PLAIN_TYPES.issuperset(map(type, pairs[0] + pairs[1])):
            return pairs
    weights, grads = list(map(local, params)), list(map(_local_grad, params, grads))
    weights = list(map(subclasses.unwrapped, weights))
    return weights, list(map(for_kernels, grads, weights))


def for_kernels(grad: Tensor, weight: Tensor) -> Tensor:
    """Return a local gradient as a step takes it. For one in 8 bits, that is its bytes."""
    if not isinstance(grad, CodedTensor):
        return cast(Tensor, subclasses.unwrapped(grad))
    is_usable = grad.encoding == Encoding(8, Code.ROOT, Layout.of(weight)) and has_address(weight)
    if not is_usable or grad.device != weight.device or weight.itemsize > 4 or weight.is_complex():
        return grad.clone()
    grad.store.encode_edits()
    return grad.packed


def _local_grad(param: Any, grad: Any) -> Tensor:
    sharded = is_dtensor(param)
    if sharded != is_dtensor(grad) or (sharded and grad.device_mesh != param.device_mesh):
        raise RuntimeError(
            f"A parameter of shape {tuple(param.shape)} and its gradient are not on the same "
            "device mesh. Make both DTensors on one mesh, or both plain tensors."
        )
    return _placed_like(param, grad) if sharded else cast(Tensor, grad)


def wait_for_offload(param: Any) -> None:
    """Wait for FSDP2's copy of a gradient to the host. Older torch calls hooks before it ends."""
    if (
        is_dtensor(param)
        and local(param).is_cpu
        and (kind := param.device_mesh.device_type) != "cpu"
    ):
        getattr(torch, kind).current_stream().synchronize()


def distributions(params: list[Tensor]) -> list[object]:
    """Return the mesh and placements of each DTensor among `params`."""
    if _PLAIN_TYPES.issuperset(map(type, params)):
        return []
    return list(map(distribution, filter(is_dtensor, params)))


def mesh_of(param: Any) -> Any:
    return param.device_mesh if is_dtensor(param) else None


def meshes(params: list[Tensor]) -> list[Any]:
    """Return the meshes that `params` are on, smallest first, in one order on every rank."""
    found = dict.fromkeys(map(mesh_of, filter(is_dtensor, params)))
    if any(mesh.get_coordinate() is None for mesh in found):
        raise ValueError(
            "max_grad_norm, or a rule with a total, cannot be used with a parameter whose device "
            "mesh leaves out this rank, which would never learn of it. Give each rank only its own "
            "parameters, and pass grad_norm_group."
        )
    return sorted(found, key=lambda mesh: mesh.size())


def is_one_run(param: Any) -> bool:
    """Say whether each rank's shard is a run of the whole parameter, in row-major order."""
    return all(how.is_replicate() or how.dim == 0 for how in getattr(param, "placements", ()))


def offsets(param: Tensor) -> tuple[int, ...]:
    """Return the index in the whole parameter of the first local element."""
    if not is_dtensor(param):
        return (0,) * param.dim()
    return tuple(cast(Any, param).__create_chunk_list__()[0].offsets)


def flat_offset(param: Tensor, order: tuple[int, ...]) -> int:
    """Return how many elements of the whole parameter, walked in `order`, precede the shard."""
    if not is_dtensor(param):
        return 0
    offset, start = 0, offsets(param)
    for dim in order:
        offset = offset * param.shape[dim] + start[dim]
    return offset


def distributed_like(param: Tensor, part: Tensor, shape: Dims | None = None) -> Tensor:
    """Return the tensor that is sharded as `param` is, with `part` on this rank.

    It has the parameter's shape and strides, or is contiguous in `shape`.
    """
    if not is_dtensor(param):
        return part
    sharded: Any = param
    stride = param.stride() if shape is None else Layout.row_major(shape).strides
    whole = _dtensor_class().from_local(
        part,
        sharded.device_mesh,
        sharded.placements,
        shape=param.shape if shape is None else torch.Size(shape),
        stride=stride,
    )
    return moved(whole, part.device)


def moved(whole: Tensor, device: torch.device) -> Tensor:
    """Undo the move that `DTensor.from_local` makes, from offloaded memory to the mesh's device."""
    return whole if local(whole).device == device else whole.to(device)


def splits_between_blocks(param: Any) -> bool:
    """Say whether a DTensor's compact form can be sharded as it is, on every rank alike."""
    shape = tuple(param.shape)
    if (kept := compact.leading_dims(shape)) is None or not param.is_contiguous():
        return False
    parts = [1] * len(shape)
    for placement, size in zip(param.placements, param.device_mesh.shape):
        if not placement.is_replicate():
            parts[placement.dim] *= size
    is_even = shape[kept] % parts[kept] == 0 == math.prod(shape[kept:]) % (BLOCK * parts[kept])
    return is_even and math.prod(parts[kept + 1 :]) == 1


def local_part(param: Tensor, key: str, value: Any) -> Any:
    """Return this rank's part of a saved tensor that is the whole parameter's, in either form."""
    if not isinstance(value, Tensor) or not (is_dtensor(param) or is_dtensor(value)):
        return value
    allowed = compact.saved_shapes(tuple(param.shape)) if is_dtensor(value) else [param.shape]
    if value.shape not in allowed:
        raise StateError(
            f"'{key}' has shape {tuple(value.shape)}, where the whole parameter's "
            f"{tuple(param.shape)} is needed"
        )
    if not is_dtensor(value):
        from torch.distributed.tensor import DTensor, Replicate

        mesh = cast(Any, param).device_mesh
        value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
    if not is_dtensor(param) or value.device_mesh != cast(Any, param).device_mesh:
        raise StateError(
            f"'{key}' is sharded over a device mesh that the parameter is not on; "
            "torch.distributed.checkpoint can reshard it"
        )
    # A pickled DTensor holds one rank's part, and its mesh remembers whose.
    places = value.device_mesh.get_coordinate(), cast(Any, param).device_mesh.get_coordinate()
    if any(a != b and not how.is_replicate() for a, b, how in zip(*places, value.placements)):
        raise StateError(
            f"'{key}' is another rank's shard; save on every rank, or with "
            "torch.distributed.checkpoint"
        )
    return _placed_like(param, value)
