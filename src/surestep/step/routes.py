"""A route: the kernel and the backend that update a parameter, and what they need copied."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from surestep import backends
from surestep.backends.contract import FallbackWarning, UnavailableError, Variant
from surestep.rules.cuts import NORM
from surestep.state.formats import CODED, HALF_DTYPES, REAL_DTYPES, slot_format
from surestep.state.layout import Layout, has_address
from surestep.step.inputs import Request


class Route(NamedTuple):
    variant: Variant
    device: torch.device
    choice: backends.Choice
    stages_weight: bool
    stages_grad: bool
    addressable: bool
    backend: str
    """The one that was asked for."""


def scratch_dtype(weight: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype between two kernels. Ranks exchange it, so no one GPU's model decides."""
    if weight == torch.float64:
        return weight
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def norm_variant(grad_dtype: torch.dtype) -> Variant:
    dtype = REAL_DTYPES.get(grad_dtype, torch.float32)
    return Variant(NORM, slot_format((), dtype, 0, None, "nearest"), dtype, grad_dtype, False)


def for_norm(route: Route, is_dense: bool) -> Route:
    """Return the route on which the gradients of this one are measured."""
    variant = norm_variant(route.variant.grad_dtype)
    choice = backends.choose(route.backend, variant, route.device, route.addressable)
    if choice.reason and route.choice.kernel:
        message = f"surestep measures the gradients with slower torch ops: {choice.reason}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return route._replace(
        variant=variant, choice=choice, stages_weight=False, stages_grad=not is_dense
    )


def routes(request: Request, weight: Tensor, grad: Tensor, layout: Layout) -> tuple[Route, ...]:
    """Return a route for each of the rule's kernels, which are compiled and checked."""
    options, device, found = request.options, weight.device, []
    addressable = has_address(weight) and has_address(grad)
    for rule in request.rule.kernels:
        operands = {"weight": weight, "grad": grad}
        dtypes = {name: REAL_DTYPES.get(x.dtype, CODED) for name, x in operands.items()}
        form, is_final = request.format, rule.scratch != "weight"
        form = form.part_for(rule, is_final)
        if rule.scratch:
            dtypes[rule.scratch] = scratch_dtype(dtypes["weight"], device)
        rounds = (
            is_final
            and not rule.side.sums
            and dtypes["weight"] in HALF_DTYPES
            and not form.compensated
        )
        stochastic = rounds and options.weight_rounding != "nearest"
        variant = Variant(rule, form, dtypes["weight"], dtypes["grad"], stochastic)
        try:
            choice = backends.choose(options.backend, variant, device, addressable)
        except UnavailableError as error:
            raise UnavailableError(f"{request.label}: {error}") from error.__cause__
        stages_weight, stages_grad = (
            choice.kernel is None
            or not (name == rule.scratch or x.dtype == CODED or layout.is_dense(x))
            for name, x in operands.items()
        )
        found.append(
            Route(variant, device, choice, stages_weight, stages_grad, addressable, options.backend)
        )
    return tuple(found)
