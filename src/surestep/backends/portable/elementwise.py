"""Any elementwise rule in torch ops: load, evaluate its program, and store."""

from functools import cache, partial

import torch
from torch import Tensor

from surestep.backends.contract import SideData, Variant
from surestep.backends.portable import side
from surestep.backends.portable.driver import Work
from surestep.rules import tracing
from surestep.rules.declarations import Code, Slot
from surestep.rules.expressions import Expr, Rate, nodes
from surestep.state import halves, noise
from surestep.state.codecs import CODECS
from surestep.state.formats import BLOCK, CODED, GRAD_UNITS, SlotFormat, scales_key

OPS: tracing.Ops = {
    "add": torch.add,
    "multiply": torch.mul,
    "divide": torch.div,
    "negate": torch.neg,
    "abs": torch.abs,
    "square": torch.square,
    "sqrt": torch.sqrt,
    "power": torch.pow,
    "exp": torch.exp,
    "log": torch.log,
    "maximum": torch.maximum,
    "clip": lambda x, bound: x.clamp(-bound, bound),
    "select": lambda a, b, x, y: torch.where(a < b, x, y),
}


_CODEC_BYTES = 24
"""The most that rounding one value to 16 bits or fewer holds at a time, with its noise."""


def coefficients(variant: Variant, hyper: Tensor, step: Tensor, data: SideData) -> Tensor:
    """Return a row for each parameter, worked out in the widest floats and rounded once."""

    def read(leaf: Expr) -> Tensor:
        table = data.scalars if leaf.op == "scalar" else hyper
        assert table is not None
        return step if leaf.op == "step" else table[:, leaf.detail, None]

    ops = {**OPS, "constant": lambda value: step.new_full(step.shape, value)}
    known: dict[Expr, Tensor] = {}
    found = [tracing.evaluate(node, known, ops, read) for node in variant.program.coefficients]
    return torch.cat(found or [step], 1).to(variant.compute_dtype)


@cache
def _schedule(variant: Variant) -> dict[Expr, list[Expr]]:
    """Return the nodes in order, each with the values that are not needed after it."""
    outputs = variant.program.outputs
    order = [node for node in nodes(outputs) if node.rate > Rate.TENSOR]
    last_users = {arg: node for node in order for arg in node.args if arg not in outputs}
    return {node: [x for x in order if last_users.get(x) is node] for node in order}


def temporary_bytes(variant: Variant) -> int:
    held, most = 0, 0
    for done in _schedule(variant).values():
        held, most = held + 1 - len(done), max(most, held + 1)
    is_narrow = any(stream.real_dtype.itemsize < 4 for stream in variant.streams.values())
    # One more, for the mask of a `select` and the tables of blocks.
    last = 16 if variant.rule.side.sums else is_narrow * _CODEC_BYTES
    return (most + 1) * variant.compute_dtype.itemsize + last


def _outputs(work: Work) -> tuple[list[Tensor], Tensor | int]:
    """Return the program's outputs, and the salts of the rounding noise."""
    variant, form = work.variant, work.variant.format
    assert isinstance(form, SlotFormat)

    def read(leaf: Expr) -> Tensor:
        match leaf.op:
            case "weight":
                return work.load_weights()
            case "gradient" if variant.grad_dtype == CODED:
                return CODECS[8, Code.ROOT].decode(work.arrays["grad"], work.arrays[GRAD_UNITS.key])
            case "gradient":
                return work.narrow(work.arrays["grad"])[0]
            case "remaining":
                positions = torch.arange(BLOCK, dtype=torch.int32, device=work.device)
                return work.block_lengths - positions
            case "sampled":
                return work.is_sampled(leaf.detail)
            case "vector":
                axes = variant.rule.side.vectors[leaf.detail]
                return side.spread(work.side.vectors[leaf.detail], axes, work.spans)
        return _load(work, form, form.slots[leaf.detail])

    known = dict(zip(variant.program.coefficients, work.coefficients()))
    inputs = (tracing.evaluate(x, known, OPS, read) for x in variant.noise_inputs)
    salts = noise.salts(*(x[:, None, None] for x in inputs))
    for node, done in _schedule(variant).items():
        tracing.evaluate(node, known, OPS, read)
        for value in done:  # Each is as large as the chunk.
            del known[value]
    return list(map(known.__getitem__, variant.program.outputs)), salts


def add_sums(work: Work) -> None:
    shares = []
    for each, sums, terms in zip(work.variant.rule.side.sums, work.side.sums, _outputs(work)[0]):
        wide = terms.to(sums.dtype, copy=each.is_squared).contiguous()
        shares += side.shares(
            wide.square_() if each.is_squared else wide, sums, each.kept, work.spans
        )
    for target, share in shares:  # Only now, since running out of memory must change nothing.
        target += share


def update(work: Work) -> None:
    program, form = work.variant.program, work.variant.format
    assert isinstance(form, SlotFormat)
    (w, *slots), salts = _outputs(work)
    weight_hashes = cache(partial(work.hashes, salts))
    if not program.keeps_weight:
        work.store_weights(w, weight_hashes)
    hashes = weight_hashes() if form.bits <= 16 and not work.variant.only_copies else None
    for index, (slot, values) in enumerate(zip(form.slots, slots)):
        hashes = hashes if hashes is None or slot.shares_noise else noise.next_hashes(hashes)
        if index not in program.written:
            continue
        if (width := form.widths[slot.key]) > 16:
            work.arrays[slot.key] = values
        else:
            _store_rounded(
                work, width, slot, values, None if hashes is None else work.noise(hashes)
            )


def _load(work: Work, form: SlotFormat, slot: Slot) -> Tensor:
    stored, width = work.arrays[slot.key], form.widths[slot.key]
    if width > 8:
        return work.narrow(stored)[0]
    return CODECS[width, slot.code(width)].decode(stored, work.arrays[scales_key(slot.key)])


def _store_rounded(work: Work, width: int, slot: Slot, values: Tensor, bits: Tensor | None) -> None:
    if width <= 8:
        encoded = CODECS[width, slot.code(width)].encode(values, bits)
        work.arrays[slot.key], work.arrays[scales_key(slot.key)] = encoded
    else:
        rounding = noise.for_state(bits, 16)
        work.arrays[slot.key] = halves.round_stochastic(values, torch.bfloat16, rounding)
