"""Any elementwise rule for the CPU: the loops, loads and stores around its program."""

from surestep.backends.contract import Variant
from surestep.backends.llvm.codecs import CODECS, Plain, Unsigned4
from surestep.backends.llvm.driver import Work, is_narrow
from surestep.backends.llvm.noise import Noise, next_hashes
from surestep.backends.llvm.ops import OPS
from surestep.backends.llvm.simd import F32, F64, I32, LANES, Function, Value, minimum
from surestep.backends.llvm.tile import TILE, Tile
from surestep.rules import tracing
from surestep.rules.expressions import Expr, Rate, apply, leaf, sqrt
from surestep.rules.tracing import Program, evaluate, nodes, passes_on_overflow, stored
from surestep.state.formats import BLOCK, SlotFormat
from surestep.state.noise import nearest_hash


def _in_codec_terms(variant: Variant, form: SlotFormat) -> Program:
    """Let the program see a quantised slot as its block's unit times a level.

    The unit then joins the rule's coefficients, which saves a multiply for each element.
    """
    terms = {}
    for index, slot in enumerate(form.slots if form.is_quantised else ()):
        unit = leaf("unit", Rate.BLOCK, index)
        terms[stored(index)] = unit * stored(index)
        if CODECS[form.bits, slot.signed] is Unsigned4:
            terms[sqrt(stored(index))] = sqrt(unit) * leaf("root", Rate.ELEMENT, index)
    return variant.program.substituted(terms)


def _tamed(program: Program) -> Program:
    """Keep the NaNs of the weight and the gradient, which may have any bits, out of the slots.

    Each new slot is tamed, unless several get all of those inputs through one value.
    """
    inputs = {tracing.WEIGHT, tracing.GRADIENT}
    for node in nodes(program.slots) if len(program.slots) > 1 else ():
        without = program.substituted({node: leaf("cut", Rate.ELEMENT)})
        # Taming turns NaN into infinity, which a clip, for example, would make finite.
        is_safe = all(passes_on_overflow(slot, node) for slot in program.slots)
        if node.rate == Rate.ELEMENT and is_safe and inputs.isdisjoint(nodes(without.slots)):
            return program.substituted({node: apply("tame", node)})
    return Program(program.weight, tuple(apply("tame", slot) for slot in program.slots))


def _carried(program: Program) -> list[Expr] | None:
    """Return what the weights need from the first loop if they wait for the second, or None.

    Only a division is worth the wait. Roots stay in the first loop, so the divider serves both.
    """
    for_weight = nodes([program.weight])
    first = [x for x in for_weight if x.op == "sqrt" or not (x.args or x is tracing.WEIGHT)]
    early = set(nodes([*program.slots, *first])) - {tracing.WEIGHT}
    late = [x for x in for_weight if x not in early and x.rate > Rate.TENSOR]
    if not any(x.op == "divide" for x in late):
        return None
    operands = dict.fromkeys(arg for x in late for arg in x.args)
    return [x for x in operands if x in early and x.rate > Rate.TENSOR]


def _coefficients(function: Function, work: Work, program: Program) -> dict[Expr, Value]:
    def read(node: Expr) -> Value:
        return work.step if node is tracing.STEP else work.hyper[node.detail]

    ops = {**OPS, "constant": lambda value: function.constant(F64, value)}
    wide: dict[Expr, Value] = {}
    values = [evaluate(node, wide, ops, read) for node in program.coefficients]
    return dict(zip(program.coefficients, work.narrow(*values)))


class _Vector:
    """The program's values for 16 elements."""

    def __init__(
        self, work: Work, codecs: list[Plain], block: Value, offset: int, known: dict[Expr, Value]
    ) -> None:
        self._work, self._codecs, self._offset, self._known = work, codecs, offset, dict(known)
        self._index = block * BLOCK + offset

    def value(self, node: Expr) -> Value:
        return evaluate(node, self._known, OPS, self._read)

    def _read(self, node: Expr) -> Value:
        work = self._work
        match node.op:
            case "weight":
                return work.weights.load(self._index)
            case "gradient":
                return work.gradient(self._index)
            case "remaining":
                length = work.block_length.to(I32)
                positions = length.vector([self._offset + i for i in work.order.positions])
                return (length - positions).to(F32)
            case "unit":
                return self._codecs[int(node.detail)].unit
            case "root":
                return self._codecs[int(node.detail)].load_root(self._offset)
        return self._codecs[int(node.detail)].load(self._offset)

    def store_weights(self, weight: Expr, noise: Noise) -> None:
        if weight is not tracing.WEIGHT:
            self._work.weights.store(self._index, self.value(weight), noise, self._work.is_tame)


def _input_sums(function: Function, work: Work, tile: Tile, start: Value, count: Value) -> Value:
    """Return the sum of the bits of each block's noise inputs, one block of the tile a lane."""
    zero = function.constant(I32, 0)
    if not work.variant.noise_inputs:
        return zero.splat(TILE)
    parts = function.scratch(I32, TILE * 8)
    for block in tile.blocks(start, count):
        vectors = [_Vector(work, [], block, offset, {}) for offset in range(0, BLOCK, LANES)]
        bits = [vector.value(x).view(I32) for vector in vectors for x in work.variant.noise_inputs]
        parts[tile.row * 8] = sum(bits, zero.splat()).reduce(Value.__add__, to=8)
    return parts.load(0, TILE * 8).reduce_runs(Value.__add__, to=TILE)


def update(function: Function, work: Work) -> None:
    """Emit the code that takes one step on `work`."""
    form = work.variant.format
    assert isinstance(form, SlotFormat)
    program = _in_codec_terms(work.variant, form)
    if form.bits == 8 or (form.bits == 16 and not work.is_tame):
        program = _tamed(program)
    coefficients = _coefficients(function, work, program)

    # A block's scale ends a long chain of dependent instructions. The codes that wait for it are
    # written in a second loop, or they would clog the CPU's queues and stall the next block. So are
    # the weights where arithmetic bounds the step. Where memory does, an even flow matters more.
    carried = _carried(program) if form.is_quantised and is_narrow(work.variant) else None
    # With all loads ahead of the arithmetic, an 8-bit step is about 3% faster.
    inputs = [x for x in nodes(program.slots) if not x.args and x.rate == Rate.ELEMENT]
    tile = Tile(function, len(form.slots), len(carried or ()))
    codecs = [CODECS[form.bits, slot.signed](work, tile, slot.key) for slot in form.slots]
    written = [] if work.variant.program.keeps_slots else codecs

    for start in function.loop(0, work.blocks, TILE):
        count, kept = minimum(work.blocks - start, TILE), []
        work.prefetch_scales(start)
        weight_hashes = function.scratch(I32, TILE)
        sums = _input_sums(function, work, tile, start, count)
        weight_hashes[0] = hashes = work.noise.hashes(start, sums, TILE)
        for codec, slot in zip(codecs, form.slots):
            hashes = hashes if slot.shares_noise else next_hashes(hashes)
            nearest = hashes * 0 + nearest_hash(form.bits, slot.signed)
            codec.set_hashes(nearest if work.variant.only_copies else hashes)

        for block in tile.blocks(start, count):
            if form.bits <= 16:
                work.prefetch(block)
            for codec in codecs:
                codec.open(block)
            for offset, noise in work.noise.vectors(weight_hashes[tile.row]).items():
                vector = _Vector(work, codecs, block, offset, coefficients)
                for node in inputs:
                    vector.value(node)
                new = list(map(vector.value, program.slots))
                if carried is None:
                    vector.store_weights(program.weight, noise)
                else:
                    kept.append({node: tile.keep(vector.value(node)) for node in carried})
                for codec, value in zip(written, new):
                    codec.store(offset, value)
            for codec in written:
                codec.close()

        for codec in written:
            codec.settle()

        for block in tile.blocks(start, count):
            noises = work.noise.vectors(weight_hashes[tile.row])
            for (offset, noise), loads in zip(noises.items(), kept):
                known = coefficients | {node: load() for node, load in loads.items()}
                _Vector(work, codecs, block, offset, known).store_weights(program.weight, noise)
            for codec in written:
                codec.write(block)
