"""Try a backend on scratch input beside torch ops on the CPU, before it touches real weights."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from surestep.backends import comparison, portable
from surestep.backends.contract import (
    STEP,
    Hyper,
    Kernel,
    SideData,
    Span,
    UnavailableError,
    Variant,
)
from surestep.backends.devices import widest_float
from surestep.rules.copying import Decode, Encode
from surestep.rules.declarations import Code, Side
from surestep.rules.expressions import COLUMN, ROW
from surestep.state.codecs import CODECS
from surestep.state.formats import BLOCK, CODED, GRAD_UNITS

FAILED = "disagrees with the portable backend"

# A whole tile and a partial one.
_SPAN = Span(length=2048 + 165, group=0, noise_key=12345, noise_block=7, is_last=True)
_STACK = 5, 23, 83
"""For a kernel with side data: more than a tile of any sum, with rows that cross blocks."""
_GRAD_SCALE_AND_SIGN = 0.79, -1.0


def require_agreement(kernel: Kernel, variant: Variant, device: torch.device, name: str) -> None:
    """Raise UnavailableError unless the kernel agrees. `name` is that of its compiler."""
    if difference := _compare_step(kernel, variant, device):
        raise UnavailableError(
            f"the {name} kernel {FAILED} on {device} ({difference}); try another version of "
            f"{name}, and please report it"
        )


def require_portable(variant: Variant, device: torch.device) -> None:
    """Raise UnavailableError unless torch's ops give on this device what they give on the CPU."""
    wide = widest_float(device)
    before, hyper = _probe(variant, wide), _hyper(variant).to(wide)
    try:
        actual = _portable_step(variant, {k: v.to(device) for k, v in before.items()}, hyper)
        expected = _portable_step(variant, before, hyper)
        problem = _difference(variant, actual, expected)
    except NotImplementedError as error:
        problem = f"an op is missing: {error}"
    if problem:
        raise UnavailableError(
            f"torch's ops on {device} do not give the CPU's results for {variant.format.name} "
            f"state ({problem}). Upgrade torch, or use another format or the CPU, and please "
            "report it."
        )


def _hyper(variant: Variant) -> Tensor:
    values = comparison.probe_values(type(variant.rule)).values()
    return torch.tensor([[*_GRAD_SCALE_AND_SIGN, *values]], dtype=torch.float64, device="cpu")


def _span(variant: Variant) -> Span:
    if variant.rule.side == Side():
        return _SPAN
    count, rows, columns = _STACK
    return _SPAN._replace(length=count * rows * columns, phase=1, rows=rows, columns=columns)


def _side(variant: Variant, tensors: dict[str, Tensor]) -> SideData:
    side = variant.rule.side
    vectors = [tensors[f"vector {i}"] for i in range(len(side.vectors))]
    return SideData(
        tensors.get("scalars"), vectors, [tensors[f"sum {i}"] for i in range(len(side.sums))]
    )


def _portable_step(variant: Variant, before: dict[str, Tensor], hyper: Tensor) -> dict[str, Tensor]:
    """Return flat tensors as they are after one step, on their device."""
    after = {key: tensor.clone() for key, tensor in before.items()}
    span, step, arrays, places = _span(variant), before["step"], {}, {}
    table = portable.SpanTable(variant.format, [span], step.device)
    for stream in variant.streams.values():
        array = arrays[stream.key] = after[stream.key].new_zeros(table.blocks, stream.per_block)
        length = span.length if stream.every > 1 else len(after[stream.key])
        place = places[stream.key] = slice(-span.phase % stream.every, length, stream.every)
        array.view(-1)[place] = after[stream.key][: len(range(length)[place])]
    update = portable.Update(variant, hyper.to(step.device), step, True, _side(variant, after))
    for key, array in update.apply(table, arrays).items():
        values = array.reshape(-1)[places[key]]
        after[key][: len(values)] = values
    return after if variant.rule.side.sums else after | {"step": update.counters()}


def _probe(variant: Variant, wide: torch.dtype = torch.float64) -> dict[str, Tensor]:
    """Return a weight, a gradient and a state that has taken some steps, flat and on the CPU."""
    generator, length, side = (
        torch.Generator().manual_seed(0),
        _span(variant).length,
        variant.rule.side,
    )

    def positive(dtype: torch.dtype, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(0.3, 0.9, generator=generator).to(dtype)

    tensors = {"step": torch.zeros(1, dtype=torch.float32, device="cpu")}
    for s in variant.streams.values():
        values = positive(torch.float32, s.length(length, variant.format.block))
        if s.dtype == torch.uint8:  # Codes and scales of values near 1.
            values = 105 + 8 * values if s.follows else 120 * values
        # A kernel of sums takes no steps, so it starts from these.
        tensors[s.key] = (values * bool(side.sums)).to(s.real_dtype)
    sizes = {ROW: length // _STACK[2], COLUMN: length // _STACK[1]}
    tensors |= {"scalars": positive(wide, 1, side.scalars)} if side.scalars else {}
    for i, axes in enumerate(side.vectors):
        tensors[f"vector {i}"] = positive(variant.compute_dtype, 1, sizes[axes])
    tensors |= {
        f"sum {i}": positive(wide, 1, sizes.get(x.kept, 1)) for i, x in enumerate(side.sums)
    }

    warming = variant
    if isinstance(variant.rule, Decode):  # Which would leave the state at zero.
        warming = replace(variant, rule=Encode(variant.rule.code))
    for step in range(1 if side.sums else comparison.WARM_STEPS + 1):
        if step:
            tensors = _portable_step(warming, tensors, _hyper(variant).to(wide))
        random = torch.empty(2, length, dtype=torch.float32, device="cpu")
        weight, grad = random.normal_(generator=generator)
        for key, values in (("weight", comparison.probe_weights(weight)), ("grad", grad)):
            if key == "grad" and variant.grad_dtype == CODED:
                rows = torch.nn.functional.pad(values, (0, -length % BLOCK)).view(-1, BLOCK)
                values, units = (x.view(-1) for x in CODECS[8, Code.ROOT].encode(rows, None))
                tensors.get(GRAD_UNITS.key, units).copy_(units)
            tensors.get(key, values).copy_(values)
    return tensors


def _difference(
    variant: Variant, actual: dict[str, Tensor], expected: dict[str, Tensor]
) -> str | None:
    # A sum may be off by as much as all its terms together.
    shares = {
        key: x.numel() / _span(variant).length
        for key, x in expected.items()
        if key.startswith("sum ")
    }
    sides = (
        {k: x * shares[k] if k in shares else x for k, x in d.items()} for d in (actual, expected)
    )
    return comparison.first_difference(next(sides), next(sides), variant.precision)


def _compare_step(kernel: Kernel, variant: Variant, device: torch.device) -> str | None:
    """Take one step with each from the same state, and return what differs, if anything."""
    before, hyper = _probe(variant), _hyper(variant)
    expected = _portable_step(variant, before, hyper)
    actual = {key: tensor.to(device, copy=True) for key, tensor in before.items()}
    addresses = np.zeros((1, variant.width), np.int64)
    for column, key in ({c: s.key for c, s in variant.streams.items()} | {STEP: "step"}).items():
        addresses[0, column] = actual[key].data_ptr()
    # The last hyperparameter comes as a tensor, to try that route too.
    last = hyper.shape[1] - 1
    remote = hyper[0, last].to(device, copy=True)
    hyper[0, last] = 0.0
    launch = kernel.bind([_span(variant)])
    launch(addresses, Hyper(hyper.numpy(), {(0, last): remote}), _side(variant, actual))
    if _difference(variant, actual, expected) is None:
        return None
    return _difference(variant, _less_sensitivity(variant, before, actual, expected), expected)


def _less_sensitivity(
    variant: Variant,
    before: dict[str, Tensor],
    actual: dict[str, Tensor],
    expected: dict[str, Tensor],
) -> dict[str, Tensor]:
    """Excuse what a last bit of the inputs would change. Anyone's rule may cancel on this input."""
    wide = [k for k, x in before.items() if x.dtype == variant.compute_dtype and k != "step"]
    factors = cycle(1 + n * torch.finfo(variant.precision).eps for n in (2, -3, 5))
    nudged = before | {key: before[key] * factor for key, factor in zip(wide, factors)}
    other, actual = _portable_step(variant, nudged, _hyper(variant)), dict(actual)
    for key in wide:
        is_excused = (actual[key].cpu() - expected[key]).abs() <= 4 * (
            other[key] - expected[key]
        ).abs()
        actual[key] = torch.where(is_excused, expected[key], actual[key].cpu())
    return actual
