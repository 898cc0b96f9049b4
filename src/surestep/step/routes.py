"""A route: the kernel and the backend that update a parameter, and what they need copied."""

from typing import NamedTuple

import torch
from torch import Tensor

from surestep import backends
from surestep.backends.contract import UnavailableError, Variant
from surestep.state.formats import HALF_DTYPES, REAL_DTYPES
from surestep.state.layout import Layout, has_address
from surestep.step.inputs import Request


class Route(NamedTuple):
    variant: Variant
    device: torch.device
    choice: backends.Choice
    stages_weight: bool
    stages_grad: bool
    addressable: bool


def scratch_dtype(weight: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype between two kernels. Ranks exchange it, so no one GPU's model decides."""
    if weight == torch.float64:
        return weight
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def routes(request: Request, weight: Tensor, grad: Tensor, layout: Layout) -> tuple[Route, ...]:
    """Return a route for each of the rule's kernels, which are compiled and checked."""
    options, device, found = request.options, weight.device, []
    addressable = has_address(weight) and has_address(grad)
    for rule in request.rule.kernels:
        operands = {"weight": weight, "grad": grad}
        dtypes = {name: REAL_DTYPES[tensor.dtype] for name, tensor in operands.items()}
        form, is_final = request.format, rule.scratch != "weight"
        if rule.scratch:
            dtypes[rule.scratch] = scratch_dtype(dtypes["weight"], device)
            form = form.part_for(rule, is_final)
        rounds = is_final and dtypes["weight"] in HALF_DTYPES and not form.compensated
        stochastic = rounds and options.weight_rounding != "nearest"
        variant = Variant(rule, form, dtypes["weight"], dtypes["grad"], stochastic)
        try:
            choice = backends.choose(options.backend, variant, device, addressable)
        except UnavailableError as error:
            raise UnavailableError(f"{request.label}: {error}") from error.__cause__
        stages_weight, stages_grad = (
            choice.kernel is None or not (name == rule.scratch or layout.is_dense(tensor))
            for name, tensor in operands.items()
        )
        found.append(Route(variant, device, choice, stages_weight, stages_grad, addressable))
    return tuple(found)
