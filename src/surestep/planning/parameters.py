"""One parameter, checked and made ready for a kernel."""

import warnings
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep import backends
from surestep._torch_private import MetadataGuard, matches, metadata_guard
from surestep.backends.contract import Span, UnavailableError, Variant
from surestep.planning import shards, stacks, subclasses
from surestep.planning.conversion import KernelConverter
from surestep.planning.matrices.newton_schulz import carrier_dtype
from surestep.rules import muon
from surestep.rules.declarations import Rule
from surestep.state import residual
from surestep.state.formats import (
    BLOCK,
    HALF_DTYPES,
    REAL_DTYPES,
    RESIDUAL,
    SHARD,
    Format,
    SlotFormat,
    slot_format,
)
from surestep.state.keeper import Entry, Keeper, StateError, step_of
from surestep.state.layout import Layout, fits_storage, has_address, overlaps_itself
from surestep.state.noise import seed_key


class Request(NamedTuple):
    """What the optimizer wants for one parameter."""

    param: Tensor
    label: str
    group: int
    rule: Rule
    format: Format
    backend: str
    weight_rounding: str
    seed: int
    compact: bool


class Route(NamedTuple):
    """How a parameter is updated. Those with equal routes share a launch."""

    variant: Variant
    device: torch.device
    choice: backends.Choice
    stages_weight: bool
    stages_grad: bool
    addressable: bool
    then: "Route | None" = None
    """For Muon, whose first pass this is, the second."""


@dataclass(slots=True)
class Checked:
    """A parameter that can take a step, and all that its batch needs to know."""

    request: Request
    weight: Tensor
    grad: Tensor
    entry: Entry
    layout: Layout
    route: Route
    is_ready: bool
    """Whether a kernel may see `entry` as it is."""
    renewed: set[str]
    """The keys of `entry` that must be created, converted or copied first."""
    model: "Checked | None" = None
    """An earlier parameter that is just like it, if neither has any state yet."""

    @property
    def span(self) -> Span:
        request = self.request
        start = shards.flat_offset(request.param, self.layout.order)
        key = seed_key(request.seed)
        return Span(request.format.count(self.layout), request.group, key, start // BLOCK, True)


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


def require_sound(label: str, weight: Tensor, grad: Tensor) -> None:
    """Raise unless this local weight can be updated with this local gradient."""
    if problem := _problem(weight, grad):
        raise RuntimeError(f"{label} {problem}.")


def route(request: Request, weight: Tensor, grad: Tensor, layout: Layout) -> Route:
    rule, form = request.rule, request.format
    weight_dtype, grad_dtype = REAL_DTYPES[weight.dtype], REAL_DTYPES[grad.dtype]
    stochastic = (
        weight_dtype in HALF_DTYPES
        and request.weight_rounding != "nearest"
        and not form.compensated
    )
    addressable = has_address(weight) and has_address(grad)

    def through(variant: Variant, backend: str, *is_dense: bool) -> Route:
        try:
            choice = backends.choose(backend, variant, weight.device, addressable)
        except UnavailableError as error:
            raise UnavailableError(f"{request.label}: {error}") from error.__cause__
        stages = [choice.kernel is None or not each for each in is_dense]
        return Route(variant, weight.device, choice, stages[0], stages[1], addressable)

    dense = [addressable and layout.is_dense(tensor) for tensor in (weight, grad)]
    if not isinstance(rule, muon.Muon):
        variant = Variant(rule, form, weight_dtype, grad_dtype, stochastic)
        return through(variant, request.backend, *dense)
    assert isinstance(form, SlotFormat)
    scratch, stateless = (
        carrier_dtype(weight_dtype, weight.device),
        slot_format((), weight.dtype, 0, None, request.weight_rounding),
    )
    variant = Variant(muon.Descent(), stateless, weight_dtype, scratch, stochastic)
    second = through(variant, request.backend, dense[0], True)
    plain = replace(form, compensated=False)
    variant = Variant(muon.Momentum(rule.nesterov), plain, scratch, grad_dtype, False)
    first = through(
        variant, request.backend if second.choice.kernel else "portable", True, dense[1]
    )
    # If either pass falls back to the portable backend, the first route carries the reason.
    return first._replace(
        then=second, choice=first.choice if second.choice.kernel else second.choice
    )


def inspect(
    request: Request, weight: Tensor, grad: Tensor, entry: Entry, keeper: Keeper
) -> Checked:
    """Check a parameter, its gradient and its state, and change none of them."""
    require_sound(request.label, weight, grad)
    if any(placement.is_partial() for placement in getattr(request.param, "placements", ())):
        raise RuntimeError(f"{request.label} is a Partial DTensor. Shard or replicate it.")
    form = request.format
    try:
        layout = keeper.layout(entry, weight)
        renewed = keeper.unusable(entry, form, layout, weight.device)
        is_ready = not (renewed or keeper.has_edits(entry, form))
        if not is_ready and not keeper.keys.isdisjoint(entry):
            sharded = [key for key in keeper.keys & entry.keys() if shards.is_dtensor(entry[key])]
            parts = {key: shards.local_part(request.param, key, entry[key]) for key in sharded}
            entry = keeper.normalised(entry | parts, form, layout.shape)
            keeper.check(entry, form, layout.shape)
            renewed = keeper.unusable(entry, form, layout, weight.device) | {*sharded}
    except StateError as error:
        raise StateError(
            f"The optimizer state of {request.label} does not fit it: {error}. Mend that "
            "entry of optimizer.state, or delete it to start this parameter afresh."
        ) from None
    chosen = route(request, weight, grad, layout)
    return Checked(request, weight, grad, entry, layout, chosen, is_ready, renewed)


def inspect_all(
    requests: list[Request],
    weights: Iterable[Tensor],
    grads: Iterable[Tensor],
    entries: Iterable[Entry],
    keeper: Keeper,
) -> list[Checked]:
    """Do `inspect` for each. What follows from metadata alone is worked out once for like ones."""
    result = []
    models: dict[tuple[Any, ...], tuple[MetadataGuard, Checked]] = {}
    for request, weight, grad, entry in zip(requests, weights, grads, entries):
        if entry or weight is not request.param or not has_address(weight) or weight.is_nested:
            result.append(inspect(request, weight, grad, entry, keeper))
            continue
        guard, model = models.get(key := (request.group, weight.shape), (None, None))
        if model and matches(guard, weight, grad) and fits_storage(weight) and fits_storage(grad):
            how = model.layout, model.route, False, model.renewed
            result.append(Checked(request, weight, grad, entry, *how, model))
        else:
            result.append(checked := inspect(request, weight, grad, entry, keeper))
            if checked.route.addressable:
                models[key] = metadata_guard([weight, grad]), checked
    return result


def make_state(
    request: Request, entry: Entry, keeper: Keeper, keys: Set[str], is_loaded: bool = False
) -> Entry:
    """Return a checked entry in the form that its kernel needs. Only `keys` get new memory."""
    weight = shards.local(request.param)
    layout = keeper.layout(entry, weight)
    converter = KernelConverter(request.backend, edited_at=None if is_loaded else step_of(entry))
    live = keeper.convert(entry, request.format, layout, weight.device, keys, converter)
    residual.mark(live, weight)
    # This key is in the live state too, since a flattened checkpoint restores only such keys.
    if keeper.local_keys and (identity := stacks.identity(request.param)):
        live[SHARD] = torch.tensor(identity, device="cpu")
    return live


def warn_of_lost_sharing(label: str, entry: Entry, keys: Set[str]) -> None:
    """Warn if any of these values, which are about to be replaced, is in shared memory."""
    values = {key: shards.local(entry[key]) for key in sorted(keys & entry.keys())}
    if shared := [
        k for k, v in values.items() if isinstance(v, Tensor) and v.is_cpu and v.is_shared()
    ]:
        warnings.warn(
            f"The optimizer state {shared} of {label} is in shared memory, but is being replaced "
            "by a private copy, so other processes will not see its updates. Call share_memory_() "
            "on the tensors that optimizer.state holds after a step or a load.",
            stacklevel=2,
        )


def warn_of_lost_residual(entry: Entry, weight: Tensor) -> None:
    """Warn if a weight has been cast, and its residual cannot be carried over."""
    if RESIDUAL not in entry or (counted := residual.counted_dtype(entry, weight)) == weight.dtype:
        return
    if counted is None:
        reason = (
            "it does not record whether they were bf16 or fp16. To keep it, load the checkpoint "
            "into the 16-bit model and then cast that. If the weights came from "
            "surestep.fp32_state_dict(), they hold it already"
        )
    elif weight.dtype in HALF_DTYPES:
        reason = f"it is {counted}'s. To keep what fits, cast from surestep.fp32_state_dict()"
    else:
        return
    if entry[RESIDUAL].any():
        warnings.warn(
            f"The compensation of 16-bit weights is dropped, since they are now {weight.dtype} and "
            f"{reason}.",
            stacklevel=2,
        )
