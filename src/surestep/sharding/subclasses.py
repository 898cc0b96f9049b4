"""Weights and gradients that are tensor subclasses, whose memory is not where `data_ptr` says.

Nothing tells what a subclass does with what it holds, so each kind is tried once on scratch values.
"""

from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.state.layout import Layout, has_address

_PROBE_SHAPE = (4, 8)
_is_transparent: dict[tuple[Any, ...], bool] = {}
_problems: dict[tuple[Any, ...], str | None] = {}


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def unwrapped(tensor: Any) -> Any:
    """Return the plain tensor that a subclass merely wraps, or else `tensor` itself.

    torchao's float8 all-gather weights are such wrappers.
    """
    if has_address(tensor) or not hasattr(tensor, "__tensor_unflatten__"):
        return tensor
    names, context = tensor.__tensor_flatten__()
    inner = getattr(tensor, names[0], None) if names else None
    if not (isinstance(inner, Tensor) and has_address(inner)):
        return tensor
    if _metadata(inner) != _metadata(tensor):
        return tensor
    kind = type(tensor), tensor.dtype, tensor.device, *names, repr(context)
    if kind not in _is_transparent:
        _is_transparent[kind] = _acts_as_its_first_tensor(tensor, names, context)
    return inner if _is_transparent[kind] else tensor


def _acts_as_its_first_tensor(tensor: Any, names: list[str], context: Any) -> bool:
    """Say whether a wrapper reads and writes that tensor unchanged, and does nothing besides."""
    values = torch.linspace(-3, 5, 32, dtype=torch.float32, device="cpu").view(_PROBE_SHAPE)
    first = values.to(tensor.device, tensor.dtype)
    try:
        # The other tensors, such as a cached scale, get values that would show if they mattered.
        others = {name: torch.full_like(getattr(tensor, name), 3) for name in names[1:]}
        inner = {names[0]: first.clone(), **others}
        probe = type(tensor).__tensor_unflatten__(inner, context, first.shape, first.stride())
        before = dict(vars(probe))
        reads = torch.equal(torch.empty_like(first).copy_(probe), first)
        probe.copy_(first * 3).add_(first)
        return (
            reads
            and torch.equal(inner[names[0]], first * 3 + first)
            and all(bool((other == 3).all()) for other in others.values())
            and all(before.get(name) is value for name, value in vars(probe).items())
        )
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception:
        return False


def problem(tensor: Tensor, is_written: bool) -> str | None:
    """Say why the portable backend cannot read, or write, a subclass a run at a time."""
    if has_address(tensor) or tensor.numel() == 0:
        return None
    kind = type(tensor), tensor.dtype, tensor.device, tensor.dim(), is_written
    if kind not in _problems:
        try:
            _problems[kind] = _try_a_run(tensor.detach().clone(), is_written)
        except (MemoryError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            _problems[kind] = f"{type(error).__name__}: {error}"
    return _problems[kind]


def _try_a_run(scratch: Tensor, is_written: bool) -> str | None:
    layout, count = Layout.of(scratch), min(scratch.numel(), 3)

    def read() -> list[Tensor]:
        boxes = layout.boxes(scratch, 0, count)
        copies = [torch.empty(box.shape, dtype=box.dtype, device=box.device) for box in boxes]
        copy_all(copies, boxes)
        return copies

    changed = [(values.abs() > 0.5).logical_not().to(values.dtype) for values in read()]
    if is_written:
        copy_all(layout.boxes(scratch, 0, count), changed)
        if not all(map(torch.equal, read(), changed)):
            return "what is written to a part of it does not read back the same"
    return None
