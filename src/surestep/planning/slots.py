"""One parameter, checked and made ready for a kernel."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from surestep import backends
from surestep.backends.contract import Span, UnavailableError, Variant
from surestep.planning import shards, stacks
from surestep.state.formats import BLOCK, HALF_DTYPES, REAL_DTYPES, SHARD, Format
from surestep.state.keeper import Entry, Keeper, StateError
from surestep.state.layout import Layout, fits_storage, has_address, overlaps_itself
from surestep.state.noise import parameter_key


class Request(NamedTuple):
    """What the optimizer wants for one parameter."""

    param: Tensor
    label: str
    group: int
    position: int
    format: Format
    backend: str
    weight_rounding: str
    seed: int
    has_l2: bool


class Route(NamedTuple):
    """How a parameter is updated. Those with equal routes share a launch."""

    variant: Variant
    device: torch.device
    choice: backends.Choice
    stages_weight: bool
    stages_grad: bool
    addressable: bool


@dataclass
class Slot:
    request: Request
    weight: Tensor
    grad: Tensor
    entry: Entry
    layout: Layout
    route: Route
    needs_state: bool
    """Whether `entry` must be created or converted before a kernel may see it."""

    @property
    def span(self) -> Span:
        request = self.request
        start = shards.flat_offset(request.param, self.layout.order)
        key = parameter_key(request.seed, request.position)
        return Span(request.format.count(self.layout), request.group, key, start // BLOCK, True)


def _problem(weight: Tensor, grad: Tensor) -> str | None:
    if grad.layout != torch.strided:
        return (
            "has a sparse gradient, and sparse gradients are not supported. Use "
            "torch.optim.SparseAdam for it, or make it dense (nn.Embedding(sparse=False))"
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
    return None


def route(request: Request, weight: Tensor, grad: Tensor, layout: Layout) -> Route:
    weight_dtype = REAL_DTYPES[weight.dtype]
    stochastic = (
        weight_dtype in HALF_DTYPES
        and request.weight_rounding != "nearest"
        and not request.format.compensated
    )
    variant = Variant(
        request.format, weight_dtype, REAL_DTYPES[grad.dtype], stochastic, request.has_l2
    )
    addressable = has_address(weight) and has_address(grad)
    try:
        choice = backends.choose(request.backend, variant, weight.device, addressable)
    except UnavailableError as error:
        raise UnavailableError(f"{request.label}: {error}") from error.__cause__
    stages = [choice.kernel is None or not layout.is_dense(t) for t in (weight, grad)]
    return Route(variant, weight.device, choice, stages[0], stages[1], addressable)


def inspect(request: Request, weight: Tensor, grad: Tensor, entry: Entry, keeper: Keeper) -> Slot:
    """Check a parameter, its gradient and its state, and change none of them."""
    if problem := _problem(weight, grad):
        raise RuntimeError(f"{request.label} {problem}.")
    if any(placement.is_partial() for placement in getattr(request.param, "placements", ())):
        raise RuntimeError(f"{request.label} is a Partial DTensor. Shard or replicate it.")
    try:
        layout = keeper.layout(entry, weight)
        ready = keeper.is_ready(entry, request.format, layout, weight.device)
        if not ready and not keeper.keys.isdisjoint(entry):
            entry = {
                key: shards.own_part(request.param, key, value)
                if shards.is_dtensor(value)
                else value
                for key, value in entry.items()
            }
            keeper.check(entry, request.format, layout.shape)
    except StateError as error:
        raise StateError(
            f"The optimizer state of {request.label} does not fit it: {error}. Mend that "
            "entry of optimizer.state, or delete it to start this parameter afresh."
        ) from None
    return Slot(
        request, weight, grad, entry, layout, route(request, weight, grad, layout), not ready
    )


def make_state(request: Request, entry: Entry, keeper: Keeper) -> Entry:
    """Return a checked entry in the form that its kernel needs, with any keys of the user's."""
    weight = shards.local(request.param)
    arguments = request.format, keeper.layout(entry, weight), weight.device
    is_new = keeper.keys.isdisjoint(entry)
    live = keeper.fresh(*arguments) if is_new else keeper.adopt(entry, *arguments)
    # A live key, because a flattened checkpoint gives back only those.
    if keeper.local_keys and (identity := stacks.identity(request.param)):
        live[SHARD] = torch.tensor(identity, device="cpu")
    return live | {key: value for key, value in entry.items() if key not in keeper.keys}
