"""Any elementwise rule for the CPU: the loops, loads and stores around its program."""

from collections.abc import Callable, Mapping, Sequence

from surestep.backends.contract import Variant
from surestep.backends.llvm import side
from surestep.backends.llvm.codecs import Bfloat16, Fine8, Plain, Sampled, Signed8, Unsigned8
from surestep.backends.llvm.driver import Work, is_narrow
from surestep.backends.llvm.noise import FOR_WEIGHT, next_hashes
from surestep.backends.llvm.ops import OPS
from surestep.backends.llvm.preview import preview, takes_over_guard
from surestep.backends.llvm.root_codecs import Root8, Signed4, Unsigned4
from surestep.backends.llvm.simd import (
    F32,
    F64,
    I32,
    Array,
    Function,
    Value,
)
from surestep.backends.llvm.tile import TILE, Tile
from surestep.rules import tracing
from surestep.rules.declarations import Code, ElementwiseRule, Slot
from surestep.rules.expressions import ELEMENT, ROW, Expr, Rate, apply, leaf, nodes
from surestep.rules.tracing import Program, evaluate, passes_on_overflow, stored
from surestep.rules.vocabulary import sqrt
from surestep.state.formats import BLOCK, SlotFormat
from surestep.state.noise import nearest_hash

CODECS: dict[tuple[int, Code], type[Plain]] = {
    **{(bits, code): Plain for bits in (64, 32) for code in Code},
    (16, Code.SIGNED): Bfloat16,
    (16, Code.UNSIGNED): Bfloat16,
    (8, Code.SIGNED): Signed8,
    (8, Code.FINE): Fine8,
    (8, Code.ROOT): Root8,
    (8, Code.UNSIGNED): Unsigned8,
    (4, Code.SIGNED): Signed4,
    (4, Code.UNSIGNED): Unsigned4,
}


def _codec(form: SlotFormat, slot: Slot) -> type[Plain]:
    width = form.widths[slot.key]
    return Sampled if slot.is_sampled else CODECS[width, slot.code(width)]


def _in_codec_terms(variant: Variant, form: SlotFormat) -> Program:
    """Let the program see a quantised slot as its block's unit times a level.

    The unit then joins the rule's coefficients, which saves a multiply for each element.
    """
    terms = {}
    for index, slot in enumerate(form.slots):
        if form.widths[slot.key] > 8:
            continue
        unit = leaf("unit", ROW, index)
        terms[stored(index)] = unit * stored(index)
        if _codec(form, slot) is Unsigned4:
            terms[sqrt(stored(index))] = sqrt(unit) * leaf("root", ELEMENT, index)
    return variant.program.substituted(terms)


def _tamed(program: Program, inputs: set[Expr]) -> Program:
    """Keep the NaNs of these inputs, which may have any bits, out of the slots.

    Each new slot is tamed, unless several get all of those inputs through one value.
    """
    if inputs.isdisjoint(nodes(program.slots)):
        return program
    for node in nodes(program.slots) if len(program.slots) > 1 else ():
        without = program.substituted({node: leaf("cut", ELEMENT)})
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
    late = [x for x in for_weight if x not in early and x.rate == Rate.ELEMENT]
    if not any(x.op == "divide" for x in late):
        return None
    operands = dict.fromkeys(arg for x in late for arg in x.args)
    return [x for x in operands if x in early and x.rate == Rate.ELEMENT]


def _coefficients(function: Function, work: Work, wanted: list[Expr]) -> dict[Expr, Value]:
    def read(node: Expr) -> Value:
        if node.op == "scalar":
            return Array.at(work.row[work.variant.width], F64)[node.detail]
        return work.step if node is tracing.STEP else work.hyper[node.detail]

    ops = {**OPS, "constant": lambda value: function.constant(F64, value)}
    wide: dict[Expr, Value] = {}
    values = [evaluate(node, wide, ops, read) for node in wanted]
    return dict(zip(wanted, work.narrow(*values)))


class _Vector:
    """The program's values for one vector of elements."""

    def __init__(
        self,
        work: Work,
        codecs: Mapping[int, Plain],
        block: Value,
        offset: int,
        known: dict[Expr, Value],
        vectors: Sequence[Array] = (),
    ) -> None:
        """`vectors` have the values of the rule's vectors for this block."""
        self._block, self._vectors = block, vectors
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
                return work.narrow((length - positions).to(F32))[0]
            case "sampled":
                first = work.first_sample(self._block, node.detail).to(I32)
                positions = first.vector(
                    [(self._offset + i) % node.detail for i in work.order.positions]
                )
                return work.narrow(positions.equals(first).to(I32).to(F32))[0]
            case "vector":
                return work.order.to_lanes(
                    self._vectors[node.detail].load(self._offset, work.order.lanes)
                )
            case "root":
                return self._codecs[int(node.detail)].load_root(self._offset)
        return self._codecs[int(node.detail)].load(self._offset)

    def store_weights(self, weight: Expr, cut_hash: Value) -> None:
        if weight is not tracing.WEIGHT:
            noise = self._work.noise.at(self._offset, FOR_WEIGHT, cut_hash)
            self._work.weights.store(self._index, self.value(weight), noise, self._work.is_tame)


def _enter(
    tile: Tile, codecs: Mapping[int, Plain], program: Program, coefficients: dict[Expr, Value]
) -> Callable[[], dict[Expr, Value]]:
    """Work out what depends on the blocks' units, for the whole tile at once.

    Return a function that gives that for the current block, with the coefficients.
    """
    for codec in codecs.values():
        codec.enter()
    users = [x for x in nodes(program.outputs) if x.rate == Rate.ELEMENT]
    wanted = dict.fromkeys(arg for x in users for arg in x.args if arg.rate == Rate.BLOCK)
    known = dict(coefficients)
    loads = {
        x: tile.each(evaluate(x, known, OPS, lambda unit: codecs[unit.detail].units))
        for x in wanted
    }
    return lambda: coefficients | {x: load() for x, load in loads.items()}


def _codecs(work: Work, tile: Tile, form: SlotFormat) -> dict[int, Plain]:
    used = [(index, slot) for index, slot in enumerate(form.slots) if slot.key in work.arrays]
    return {index: _codec(form, slot)(work, tile, slot.key) for index, slot in used}


def add_sums(function: Function, work: Work) -> None:
    """Emit the code that adds the terms of `work` to its task's areas."""
    form = work.variant.format
    assert isinstance(form, SlotFormat)
    program, tile = _in_codec_terms(work.variant, form), Tile(function, 0)
    coefficients = _coefficients(function, work, program.coefficients)
    codecs = _codecs(work, tile, form)
    adders = [side.Adder(function, work, index) for index in range(len(program.terms))]
    for start in tile.loop(work.blocks):
        vectors = side.spread(function, work, start, tile.count)
        of_block = _enter(tile, codecs, program, coefficients)
        for block in tile.blocks():
            for codec in codecs.values():
                codec.open(block)
            here = [vector + tile.row * BLOCK for vector in vectors]
            for offset in work.order.offsets:
                vector = _Vector(work, codecs, block, offset, of_block(), here)
                for adder, term in zip(adders, program.terms):
                    adder.add(tile.row, offset, vector.value(term))
        for adder in adders:
            adder.end_tile(start, tile.count)
    for adder in adders:
        adder.end()


def update(function: Function, work: Work) -> None:
    """Emit the code that takes one step on `work`."""
    form = work.variant.format
    assert isinstance(form, SlotFormat)
    if form.bits <= 16:
        work.prefetch_start(function)
    program, wild = _in_codec_terms(work.variant, form), {tracing.WEIGHT, tracing.GRADIENT}
    limit, rule = None, work.variant.rule
    assert isinstance(rule, ElementwiseRule)
    if takes_over_guard(work.variant):
        program = program.substituted({tracing.screened(rule): tracing.GRADIENT})
        [limit] = _coefficients(function, work, [tracing.gradient_limit(rule)]).values()
        if not work.variant.has_side:  # Sums read the gradient as it is, and pass its NaNs on.
            wild.remove(tracing.GRADIENT)
    if 8 in (widths := form.widths.values()) or (16 in widths and not work.is_tame):
        program = _tamed(program, wild)
    coefficients = _coefficients(function, work, program.coefficients)

    # A block's scale ends a long chain of dependent instructions. The codes that wait for it are
    # written in a second loop, or they would clog the CPU's queues and stall the next block. So are
    # the weights where arithmetic bounds the step. Where memory does, an even flow matters more.
    carried = _carried(program) if form.is_quantised and is_narrow(work.variant) else None
    # With all loads ahead of the arithmetic, an 8-bit step is about 3% faster.
    inputs = [x for x in nodes(program.slots) if not x.args and x.rate == Rate.ELEMENT]
    tile = Tile(function, 2 * len(form.slots) + len(carried or ()))
    codecs = _codecs(work, tile, form)
    written = [codecs[index] for index in work.variant.program.written]

    for start in tile.loop(work.blocks):
        work.prefetch_scales(start)
        vectors, kept = side.spread(function, work, start, tile.count), {}
        of_block = _enter(tile, codecs, program, coefficients)
        salts, screened = preview(work, tile, limit)
        hashes = work.noise.hashes(start, salts, TILE)
        weight_hash = tile.each(FOR_WEIGHT.pick(hashes))
        for codec, slot in zip(codecs.values(), form.slots):
            hashes = hashes if slot.shares_noise else next_hashes(hashes)
            nearest = hashes * 0 + nearest_hash(form.bits, slot.code(form.bits))
            codec.set_hashes(nearest if work.variant.only_copies else hashes)

        for block in tile.blocks():
            if form.bits <= 16:
                work.prefetch(block)
            for codec in codecs.values():
                codec.open(block)
            here, known = [vector + tile.row * BLOCK for vector in vectors], of_block()
            for offset in work.order.offsets:
                vector = _Vector(screened, codecs, block, offset, known, here)
                for node in inputs:
                    vector.value(node)
                new = [vector.value(program.slots[i]) for i in work.variant.program.written]
                if carried is None:
                    vector.store_weights(program.weight, weight_hash())
                else:
                    kept[offset] = {node: tile.keep(vector.value(node)) for node in carried}
                for codec, value in zip(written, new):
                    codec.store(offset, value)
            for codec in written:
                codec.close()

        for codec in written:
            codec.settle()

        for block in tile.blocks():
            for offset in work.order.offsets:
                if carried is not None:
                    known = of_block() | {node: load() for node, load in kept[offset].items()}
                    vector = _Vector(screened, codecs, block, offset, known)
                    vector.store_weights(program.weight, weight_hash())
                for codec in written:
                    codec.encode(offset)
            for codec in written:
                codec.write(block)
