"""Make a stack of matrices nearly orthogonal, with torch's matrix products."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from surestep._torch_private import cpu_multiplies_bfloat16
from surestep.rules.muon import Iteration

_SMALLEST_NARROW_SIDE = 128
"""Thinner matrices take little time in fp32, and lose the most in bf16."""
_CPU_STACK = 2**20
"""A stack of four times as many elements leaves the cache, and takes a tenth longer."""
_STRIP_ROWS, _MOST_STRIPS = 256, 4
"""Symmetric products on a CPU take 15 to 35% less time in strips. Thinner ones gain no more."""
_GRAM_FROM = 1.5
"""The ratio of the sides above which the Gram form takes fewer operations."""


def stack_limit(device: torch.device) -> float:
    """Return the elements above which a stack is slower than its parts."""
    return _CPU_STACK if device.type == "cpu" else math.inf


@cache
def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        # As fast as bf16, with three more bits. Some of AMD's GPUs flush its subnormal numbers.
        return torch.bfloat16 if torch.version.hip else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_multiplies_bfloat16() else torch.float32


def product_dtype(x: Tensor) -> torch.dtype:
    if x.dtype == torch.float64:
        return x.dtype
    fastest, is_thin = fastest_dtype(x.device), min(x.shape[-2:]) < _SMALLEST_NARROW_SIDE
    return torch.float32 if is_thin and fastest == torch.bfloat16 else fastest


def orthogonalise(stack: Tensor, iteration: Iteration, factor: float) -> None:
    """Replace each matrix by `factor` times the iteration's result."""
    # A single matrix uses unbatched products, which on a CPU are up to twice as fast.
    stack = stack.squeeze(0)
    if stack.shape[-2] > stack.shape[-1]:
        stack = stack.mT
    wide = torch.promote_types(stack.dtype, torch.float32)
    norms = torch.linalg.vector_norm(stack, dim=(-2, -1), keepdim=True, dtype=wide)
    with torch.autocast(stack.device.type, enabled=False):
        dtype, (_, eps, margin) = product_dtype(stack), iteration
        eps = max(eps, torch.finfo(wide).tiny)  # Or a zero matrix would give NaN.
        norms = norms * margin + eps if margin else norms.clamp_(min=eps)
        if stack.dtype == wide:
            x = stack.div_(norms).to(dtype)
        else:  # In place, it would be rounded twice.
            x = torch.div(stack, norms, out=torch.empty_like(stack, dtype=dtype))
        for start, stop in pairwise(accumulate(_runs(len(iteration.coefficients), x), initial=0)):
            x = _steps(x, iteration.coefficients[start:stop])
    stack.copy_(x).mul_(factor)


def _runs(steps: int, x: Tensor) -> list[int]:
    """Return how many steps to take at a time.

    Two in bf16 are less exact than torch's iteration. Three in fp16 overshoot by up to 7%.
    """
    if x.shape[-1] <= _GRAM_FROM * x.shape[-2] or x.dtype == torch.bfloat16:
        return [1] * steps
    pairs, rest = divmod(steps, 2)
    if x.dtype == torch.float16 or not pairs:
        return [2] * pairs + [1] * rest
    return [2] * (pairs - 1) + [2 + rest]


def _steps(x: Tensor, coefficients: Sequence[Sequence[float]]) -> Tensor:
    """Take several steps on the small matrix R = XX' alone, and then multiply X once.

    A step multiplies X by P = a + bR + cRR, and so turns R into PRP. This is the Gram form of
    Zhang et al. (Dao-AILab/gram-newton-schulz). Errors grow with the steps, so they must be few.
    """
    r, product, count = _symmetric(x, x.mT), None, len(coefficients)
    for left, (a, b, c) in zip(reversed(range(count)), coefficients):
        # That is P - a. Added to it in 16 bits, the large a would hide its last digits.
        z = _symmetric(r, r, r, beta=b, alpha=c)
        if count == 1:
            return _product(z, x, x, beta=a)
        if left:
            r = _symmetric(r, z, r, beta=a)
            r = _symmetric(z, r, r, beta=a)
        if product is None:
            product = z
            product.diagonal(dim1=-2, dim2=-1).add_(a)
        else:
            product = _symmetric(z, product, product, beta=a)
    assert product is not None
    return product @ x


def _product(left: Tensor, right: Tensor, base: Tensor | None = None, **factors: float) -> Tensor:
    """Return beta * base + alpha * left @ right."""
    if base is None:
        return left @ right
    add: Callable[..., Tensor] = torch.addmm if left.dim() == 2 else torch.baddbmm
    return add(base, left, right, **factors)


def _symmetric(left: Tensor, right: Tensor, base: Tensor | None = None, **factors: float) -> Tensor:
    """Return a `_product` that is symmetric. Of a large one, only the upper part is multiplied."""
    rows = left.shape[-2]
    strips = min(rows // _STRIP_ROWS, _MOST_STRIPS)
    if strips < 2 or left.dim() > 2 or not left.is_cpu:
        return _product(left, right, base, **factors)
    result, height = left.new_empty(rows, rows), -(-rows // strips)
    for top in range(0, rows, height):
        strip = slice(top, top + height), slice(top, None)
        part = _product(
            left[strip[0]], right[:, top:], base if base is None else base[strip], **factors
        )
        result[strip], result[top + height :, strip[0]] = part, part[:, height:].mT
    return result
