"""Every private name of torch's that surestep uses, each with its reason. All have tests."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

# A DTensor's local tensor, and its mesh and placements. The public accessors are Python functions,
# which would add half again to the time of a step over many small tensors.
local_tensor: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
distribution: Callable[[Tensor], object] = attrgetter("_spec.mesh", "_spec.placements")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which would import Dynamo and Triton along with surestep."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def extension_path() -> str:
    """Return torch's extension module, through which its own OpenMP library can be found."""
    return str(torch._C.__file__)


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a test of whether its arguments match `tensors` in all but address and values.

    That covers type, dtype, device, layout, shape, strides and the lazy conjugate and negative
    bits. Dynamo's guard does it five times as fast as the public attributes, and holds no tensor.
    """
    guards: Any = torch._C._dynamo.guards  # type: ignore[attr-defined]
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guard.check
    return check


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy many tensors in one call, which on an accelerator is one kernel launch."""
    if any(t.is_conj() or t.is_neg() for t in targets):
        for target, source in zip(targets, sources):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(targets, sources)


def increment_all(counters: list[Tensor]) -> None:
    """Add one to many tensors in one call."""
    if counters:
        torch._foreach_add_(counters, 1)


def version(tensor: Tensor) -> int:
    """Return a count of in-place writes: the only way to see one without waiting for a device."""
    return 0 if tensor.is_inference() else tensor._version


def is_fsdp1_shard(param: Tensor) -> bool:
    """Say whether FSDP1 manages `param`. It is a plain tensor that bears no other sign of that."""
    return bool(getattr(param, "_fsdp_flattened", False))
