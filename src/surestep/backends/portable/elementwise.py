"""Any elementwise rule in torch ops: load, evaluate its program, and store."""

from functools import cache, partial

import torch
from torch import Tensor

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


def update(work: Work) -> None:
    program, form = work.variant.program, work.variant.format
    assert isinstance(form, SlotFormat)

    def read(leaf: Expr) -> Tensor:
        match leaf.op:
            case "hyperparameter":
                return work.hyper[int(leaf.detail)]
            case "step":
                return work.step
            case "weight":
                return work.load_weights()
            case "gradient":
                return work.narrow(work.arrays["grad"])[0]
            case "remaining":
                positions = torch.arange(BLOCK, device=work.step.device)
                return work.column(work.block_lengths) - positions
        return _load(work, form, form.slots[leaf.detail])

    ops = {**_OPS, "constant": lambda value: work.step.new_full((1, 1), value)}
    wide: dict[Expr, Tensor] = {}
    coefficients = [tracing.evaluate(node, wide, ops, read) for node in program.coefficients]
    known = dict(zip(program.coefficients, work.narrow(*coefficients)))
    inputs = (tracing.evaluate(x, known, ops, read) for x in work.variant.noise_inputs)
    salts = noise.salts(*(x[:, None, None] for x in inputs))
    outputs = [program.weight, *program.slots]
    order = [node for node in tracing.nodes(outputs) if node.rate > Rate.TENSOR]
    last_users = {arg: node for node in order for arg in node.args if arg not in outputs}
    for node in order:
        tracing.evaluate(node, known, ops, read)
        # Each value is as large as the chunk, so it goes as soon as it can.
        known = {x: value for x, value in known.items() if last_users.get(x) is not node}
    w, *slots = map(known.__getitem__, outputs)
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
