"""Any elementwise rule in torch ops: load, evaluate its program, and store."""

from functools import cache, partial

import torch
from torch import Tensor

from surestep.backends.contract import Variant
from surestep.backends.portable.driver import Work
from surestep.rules import tracing
from surestep.rules.declarations import Slot
from surestep.rules.expressions import Expr, Rate
from surestep.state import halves, noise
from surestep.state.codecs import CODECS
from surestep.state.formats import BLOCK, SlotFormat, scales_key

_OPS: tracing.Ops = {
    "add": torch.add,
    "multiply": torch.mul,
    "divide": torch.div,
    "negate": torch.neg,
    "abs": torch.abs,
    "square": torch.square,
    "sqrt": torch.sqrt,
    "power": torch.pow,
    "maximum": torch.maximum,
    "clip": lambda x, bound: x.clamp(-bound, bound),
    "select": lambda a, b, x, y: torch.where(a < b, x, y),
}


_CODEC_BYTES = 24
"""The most that rounding one value to 16 bits or fewer holds at a time, with its noise."""


def coefficients(variant: Variant, hyper: Tensor, step: Tensor) -> Tensor:
    """Return a row for each parameter, worked out in the widest floats and rounded once."""

    def read(leaf: Expr) -> Tensor:
        return step if leaf.op == "step" else hyper[:, leaf.detail, None]

    ops = {**_OPS, "constant": lambda value: step.new_full(step.shape, value)}
    known: dict[Expr, Tensor] = {}
    found = [tracing.evaluate(node, known, ops, read) for node in variant.program.coefficients]
    return torch.cat(found or [step], 1).to(variant.compute_dtype)


@cache
def _schedule(variant: Variant) -> dict[Expr, list[Expr]]:
    """Return the nodes in order, each with the values that are not needed after it."""
    outputs = [variant.program.weight, *variant.program.slots]
    order = [node for node in tracing.nodes(outputs) if node.rate > Rate.TENSOR]
    last_users = {arg: node for node in order for arg in node.args if arg not in outputs}
    return {node: [x for x in order if last_users.get(x) is node] for node in order}


def temporary_bytes(variant: Variant) -> int:
    held, most = 0, 0
    for done in _schedule(variant).values():
        held, most = held + 1 - len(done), max(most, held + 1)
    is_narrow = any(stream.real_dtype.itemsize < 4 for stream in variant.streams.values())
    # One more, for the mask of a `select` and the tables of blocks.
    return (most + 1) * variant.compute_dtype.itemsize + is_narrow * _CODEC_BYTES


def update(work: Work) -> None:
    program, form = work.variant.program, work.variant.format
    assert isinstance(form, SlotFormat)

    def read(leaf: Expr) -> Tensor:
        match leaf.op:
            case "weight":
                return work.load_weights()
            case "gradient":
                return work.narrow(work.arrays["grad"])[0]
            case "remaining":
                positions = torch.arange(BLOCK, dtype=torch.int32, device=work.device)
                return work.block_lengths - positions
        return _load(work, form, form.slots[leaf.detail])

    known = dict(zip(program.coefficients, work.coefficients))
    inputs = (tracing.evaluate(x, known, _OPS, read) for x in work.variant.noise_inputs)
    salts = noise.salts(*(x[:, None, None] for x in inputs))
    for node, done in _schedule(work.variant).items():
        tracing.evaluate(node, known, _OPS, read)
        for value in done:  # Each is as large as the chunk.
            del known[value]
    w, *slots = map(known.__getitem__, [program.weight, *program.slots])
    known.clear()

    weight_hashes = cache(partial(work.hashes, salts))
    work.store_weights(w, weight_hashes)
    hashes = weight_hashes() if form.bits <= 16 else None
    for slot, values in zip(form.slots, () if program.keeps_slots else slots):
        if hashes is None:
            work.arrays[slot.key] = values
        elif work.variant.only_copies:
            _store_rounded(work, form, slot, values, None)
        else:
            hashes = hashes if slot.shares_noise else noise.next_hashes(hashes)
            _store_rounded(work, form, slot, values, work.noise(hashes))


def _load(work: Work, form: SlotFormat, slot: Slot) -> Tensor:
    stored = work.arrays[slot.key]
    if not form.is_quantised:
        return work.narrow(stored)[0]
    return CODECS[form.bits, slot.signed].decode(stored, work.arrays[scales_key(slot.key)])


def _store_rounded(
    work: Work, form: SlotFormat, slot: Slot, values: Tensor, bits: Tensor | None
) -> None:
    if form.is_quantised:
        encoded = CODECS[form.bits, slot.signed].encode(values, bits)
        work.arrays[slot.key], work.arrays[scales_key(slot.key)] = encoded
    else:
        rounding = noise.for_state(bits, 16)
        work.arrays[slot.key] = halves.round_stochastic(values, torch.bfloat16, rounding)
