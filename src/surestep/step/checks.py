"""Check the parameters that join a plan, with their gradients and state. Nothing is changed."""

import warnings
from itertools import compress

import torch
from torch import Tensor

from surestep._torch_private import MetadataGuard, matches, metadata_guard
from surestep.backends.contract import FallbackWarning, Span
from surestep.rules.declarations import Code
from surestep.sharding import shards, subclasses
from surestep.state import offload, residual
from surestep.state.encoding import Encoding
from surestep.state.formats import BLOCK, CODED, REAL_DTYPES, RESIDUAL, SlotFormat
from surestep.state.keeper import Entry, Keeper, StateError
from surestep.state.layout import Layout, fits_storage, has_address, overlaps_itself
from surestep.state.noise import seed_key
from surestep.step import live_state
from surestep.step.inputs import Request, Step
from surestep.step.members import Member
from surestep.step.routes import routes


def _problem(weight: Tensor, grad: Tensor) -> str | None:
    if grad.layout != torch.strided:
        return (
            "has a sparse gradient, and sparse gradients are not supported. Use "
            "torch.optim.SparseAdam or torch.optim.SGD for it, or make it dense "
            "(nn.Embedding(sparse=False))"
        )
    if weight.layout != torch.strided or weight.is_nested:
        return "is sparse or nested. Make it a dense tensor"
    if weight.dtype not in REAL_DTYPES or grad.dtype not in REAL_DTYPES:
        return (
            f"has dtype {weight.dtype} and a gradient of {grad.dtype}. Each must be float32, "
            "bfloat16, float16, float64 or complex"
        )
    if weight.is_meta:
        return "is on the meta device and holds no data. Materialise the model first (to_empty)"
    if (grad.shape, grad.device, grad.is_complex()) != (
        weight.shape,
        weight.device,
        weight.is_complex(),
    ):
        return (
            f"is {tuple(weight.shape)}, {weight.dtype} on {weight.device}, but its gradient is "
            f"{tuple(grad.shape)}, {grad.dtype} on {grad.device}. Compute the gradient anew"
        )
    if not (fits_storage(weight) and fits_storage(grad)):
        return "or its gradient has had its storage freed or shrunk. Restore it before the step"
    if overlaps_itself(weight):
        return (
            "has elements that share memory, as after expand(), so they would overlap in the "
            "update. Give it memory of its own with .clone() or .contiguous()"
        )
    for tensor, what in ((weight, "is"), (grad, "has a gradient that is")):
        if cause := subclasses.problem(tensor, is_written=tensor is weight):
            return (
                f"{what} a {type(tensor).__name__}, a tensor subclass that cannot be updated a "
                f"part at a time ({cause}). Use plain tensors, or that subclass's own optimizer"
            )
    return None


def _is_coded(grad: Tensor, weight: Tensor) -> bool:
    """Say whether a kernel can read these bytes as an 8-bit gradient of this weight."""
    if grad.dtype != CODED or grad.layout != torch.strided or grad.device != weight.device:
        return False
    size = Encoding(8, Code.ROOT, Layout.row_major((weight.numel(),))).nbytes
    return grad.shape == (size,) and grad.is_contiguous()


def require_sound(label: str, weight: Tensor, grad: Tensor) -> None:
    """Raise unless this local weight can be updated with this local gradient."""
    if problem := _problem(weight, weight if _is_coded(grad, weight) else grad):
        raise RuntimeError(f"{label} {problem}.")


def _member(position: int, step: Step, request: Request, entry: Entry, keeper: Keeper) -> Member:
    weight, grad = step.weights[position], step.grads[position]
    require_sound(request.label, weight, grad)
    if any(placement.is_partial() for placement in getattr(request.param, "placements", ())):
        raise RuntimeError(f"{request.label} is a Partial DTensor. Shard or replicate it.")
    offload.require(request.options.offload_state, weight.device)
    try:
        layout = keeper.layout(entry, weight, request.format)
        stale = live_state.stale_keys(request, entry, keeper, layout, weight.device)
    except StateError as error:
        raise StateError(
            f"The optimizer state of {request.label} does not fit it: {error}. Mend that "
            "entry of optimizer.state, or delete it to start this parameter afresh."
        ) from None
    is_readable = isinstance(request.format, SlotFormat) and layout == Layout.of(weight)
    if grad.dtype == CODED and not is_readable:
        raise RuntimeError(
            f"The 8-bit gradient of {request.label} was encoded for another optimizer, or for "
            "other strides. Call zero_grad(), and compute it anew."
        )
    first, form = shards.flat_offset(request.param, layout.order), request.format
    span = Span(
        form.count(layout), request.group, seed_key(request.options.seed), first // BLOCK, True
    )
    if form.is_row_major:
        rows, columns = (max(size, 1) for size in (1, 1, *layout.shape)[-2:])
        span = span._replace(phase=first % form.every, rows=rows, columns=columns)
    return Member(
        position, request.format, layout, routes(request, weight, grad, layout), span, stale
    )


def members(
    step: Step, chosen: list[bool], requests: list[Request], keeper: Keeper
) -> list[Member]:
    """Return a member for each chosen parameter.

    Plain ones without state, that differ only in their addresses, are checked once. They alone
    share one `routes` object.
    """
    found = []
    models: dict[tuple[int, torch.Size], tuple[MetadataGuard, Member]] = {}
    for position, request in zip(compress(range(len(chosen)), chosen), requests):
        weight, grad = step.weights[position], step.grads[position]
        entry = step.state.get(request.param, {}) if step.state else {}
        if entry or weight is not request.param or not has_address(weight) or weight.is_nested:
            found.append(_member(position, step, request, entry, keeper))
            continue
        guard, like = models.get(key := (request.group, weight.shape), (None, None))
        if like and matches(guard, weight, grad) and fits_storage(weight) and fits_storage(grad):
            found.append(
                Member(position, like.format, like.layout, like.routes, like.span, like.stale)
            )
        else:
            found.append(member := _member(position, step, request, entry, keeper))
            if member.routes[0].addressable:
                models[key] = metadata_guard([weight, grad]), member
    return found


def warn(new: list[Member], requests: list[Request], step: Step, reported: set[str]) -> None:
    """Warn of state that will be lost, and once for each reason of a slow backend."""
    for member, request in zip(new, requests):
        for route in member.routes:
            if (reason := route.choice.reason) is not None and reason not in reported:
                warnings.warn(
                    f"surestep updates {request.label}, and others like it, with the slower "
                    f"portable backend: {reason}. Pass backend='portable' to choose that "
                    "knowingly.",
                    FallbackWarning,
                    stacklevel=2,
                )
                reported.add(reason)
        if step.state and (entry := step.state.get(request.param)):
            live_state.warn_of_lost_sharing(request.label, entry, member.stale or set())
            if RESIDUAL in entry:
                local = entry | {RESIDUAL: shards.local(entry[RESIDUAL])}
                residual.warn_if_lost(local, step.weights[member.position])
