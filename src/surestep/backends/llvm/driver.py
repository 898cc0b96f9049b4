"""The part of a kernel that every rule shares: tasks, partial blocks and step counters.

Every thread runs the same function on one job. Threads take tasks from a shared counter until
none is left, so any number of them may turn up. Whoever finishes the last task advances the step
counters, so Python never sees weights and counters out of line.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from surestep.backends.contract import GRAD, NO_GRADIENT, STEP, Span, Variant
from surestep.backends.llvm import counter, halves
from surestep.backends.llvm.compiler import has_avx512
from surestep.backends.llvm.lanes import IN_MEMORY_ORDER, Order
from surestep.backends.llvm.noise import SpanNoise
from surestep.backends.llvm.simd import (
    F32,
    F64,
    I8,
    I64,
    Array,
    Function,
    Value,
    Variable,
    minimum,
    select,
)
from surestep.state.formats import BLOCK, CODED, GRAD_UNITS, RESIDUAL, Buffer

# The fields of a job, all int64: two counters, two counts, and the addresses of four tables.
NEXT_TASK, DONE_TASKS, TASK_COUNT, SPAN_COUNT, TASKS, SPANS, ADDRESSES, HYPER = range(8)
JOB_FIELDS = 8
AREAS = HYPER
"""A kernel of sums has no hyperparameters. In their place is an area for each task and each sum."""
AREA_FIELDS = 4
"""The area's address, the index and the number of its outputs, and the address of the output 0."""
TASK_FIELDS = 3
"""A task is a span's index, and the start and length of a part of it."""

_BLOCKS_AHEAD = 12
"""Over a tile, whose salts are read first. That gains with narrow state, and loses with fp32."""

_GROUP, _NOISE_KEY, _NOISE_BLOCK, _IS_LAST, _START, _PHASE = (
    Span._fields.index(name)
    for name in ("group", "noise_key", "noise_block", "is_last", "start", "phase")
)


@dataclass
class Work:
    """Whole blocks of one parameter, for a rule to update."""

    variant: Variant
    arrays: dict[str, Array]
    blocks: Value
    block_length: Value
    """How many elements of each block are real. The rest of a partial block is zeros."""
    hyper: Array
    step: Value
    """The number of this step, from 1, as fp64."""
    noise: SpanNoise
    order: Order
    span: Array
    row: Array
    """The span's fields and its addresses."""
    first: Value
    """The index of the first block's first element among this rank's of the parameter."""

    @cached_property
    def weights(self) -> halves.Weights:
        return halves.Weights(
            self.variant, self.order, self.arrays["weight"], self.arrays.get(RESIDUAL)
        )

    @property
    def areas(self) -> Array:
        return self.hyper.view(I64)

    def first_sample(self, block: Value, every: int) -> Value:
        """Return the place in a block of the first element that a sampled slot keeps."""
        return (every - (self.span[_PHASE] + self.first + block * BLOCK) % every) % every

    @property
    def is_tame(self) -> bool:
        """Say whether the lower 16 bits of any NaN are zero: in bf16, codes, and the CPU's own."""
        dtypes = {stream.real_dtype for stream in self.variant.streams.values()}
        return dtypes <= {torch.bfloat16, torch.uint8}

    def narrow(self, *values: Value) -> list[Value]:
        """Convert values to the precision of the arithmetic."""
        return [value.to(halves.ELEMENTS[self.variant.compute_dtype]) for value in values]

    def gradient(self, index: Value) -> Value:
        stored = self.arrays["grad"].load(index, self.order.lanes)
        if self.variant.grad_dtype == CODED:
            return (
                halves.signed_square(stored, self.order)
                * self.arrays[GRAD_UNITS.key][index // BLOCK]
            )
        return self.narrow(halves.widen(stored, self.variant.grad_dtype, self.order))[0]

    def block_of(self, key: str, block: Value) -> Array:
        [buffer] = (buffer for buffer in self.variant.streams.values() if buffer.key == key)
        return self.arrays[key] + block * buffer.per_block

    def prefetch(self, block: Value) -> None:
        """Ask for the memory of a later block."""
        for buffer in self.variant.streams.values():
            if buffer.follows is None and buffer.every == 1:
                start = self.block_of(buffer.key, block + _BLOCKS_AHEAD).view(I8)
                for line in range(0, _block_bytes(buffer), 64):
                    start.prefetch(line)

    def prefetch_start(self, function: Function) -> None:
        """Ask for what no earlier block does. In a small tensor, that is much of the wait."""
        for buffer in self.variant.streams.values():
            if buffer.follows is not None:
                self.arrays[buffer.key].prefetch(0)
        for block in function.loop(-_BLOCKS_AHEAD, minimum(self.blocks - _BLOCKS_AHEAD, 0)):
            self.prefetch(block)

    def prefetch_scales(self, block: Value) -> None:
        """A line of scales lasts so long that the CPU does not see them as a stream."""
        for buffer in self.variant.streams.values():
            if buffer.follows is not None:
                self.block_of(buffer.key, block).view(I8).prefetch(64)


Update = Callable[[Function, Work], None]


def _block_bytes(buffer: Buffer) -> int:
    return buffer.per_block * buffer.real_dtype.itemsize


def is_narrow(variant: Variant) -> bool:
    return all(b.follows or b.real_dtype.itemsize <= 2 for b in variant.streams.values())


def _order(variant: Variant) -> Order:
    """Choose the lanes' order. MicroAdam's positions and sums need that of memory."""
    if not variant.is_elementwise or variant.rule.side.sums:
        return IN_MEMORY_ORDER
    is_wide = has_avx512() and any(b.real_dtype.itemsize <= 2 for b in variant.streams.values())
    return Order(evens_first=is_narrow(variant), lanes=32 if is_wide else 16)


def tasks(function: Function, job: Array) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over the tasks that this thread takes: each one's index, and then its fields."""
    task = Variable(function, (job + NEXT_TASK).fetch_and_increment())
    with function.repeat_while(lambda: task.value < job[TASK_COUNT]):
        fields = Array.at(job[TASKS], I64) + task.value * TASK_FIELDS
        yield task.value, fields[0], fields[1], fields[2]
        task.value = (job + NEXT_TASK).fetch_and_increment()


def _has_gradient(row: Array) -> Value:
    return row[GRAD].equals(NO_GRADIENT) ^ 1


def emit(function: Function, variant: Variant, update: Update) -> None:
    """Emit the function that each thread runs."""
    job = Array.at(function.argument, I64)
    sums = len(variant.rule.side.sums)
    columns = variant.width + variant.has_side * (1 + len(variant.rule.side.vectors))
    spans, addresses = Array.at(job[SPANS], I64), Array.at(job[ADDRESSES], I64)

    for task, owner, start, length in tasks(function, job):
        span, row = spans + owner * len(Span._fields), addresses + owner * columns
        place = task * (sums * AREA_FIELDS) if sums else span[_GROUP] * variant.rule.width()
        hyper = Array.at(job[HYPER], F64) + place
        with function.when(_has_gradient(row)):
            _emit_task(function, variant, update, span, row, hyper, start, length)

        with function.when(((job + DONE_TASKS).fetch_and_increment() + 1).equals(job[TASK_COUNT])):
            if sums:
                _add_areas(function, Array.at(job[AREAS], I64), job[TASK_COUNT] * sums)
                continue
            for index in function.loop(0, job[SPAN_COUNT]):
                is_last = spans[index * len(Span._fields) + _IS_LAST] > 0
                with function.when(is_last & _has_gradient(addresses + index * columns)):
                    count = Array.at(addresses[index * columns + STEP], F32)
                    count[0] = counter.advanced(count[0])


def _add_areas(function: Function, areas: Array, count: Value) -> None:
    """Add the areas to the outputs in order, so that it does not matter which thread had which."""
    for index in function.loop(0, count):
        address, first, length, output = (
            areas[index * AREA_FIELDS + i] for i in range(AREA_FIELDS)
        )
        source, target = Array.at(address, F64), Array.at(output, F64) + first
        for at in function.loop(0, length):
            target[at] = target[at] + source[at]


def _emit_task(
    function: Function,
    variant: Variant,
    update: Update,
    span: Array,
    row: Array,
    hyper: Array,
    start: Value,
    length: Value,
) -> None:
    block = variant.format.block
    streams = {column: b for column, b in variant.streams.items() if b.every == 1}
    order = _order(variant)
    whole, rest = length // block, length % block
    step = function.constant(F64, 1.0)
    if not variant.rule.side.sums:
        step = counter.next_step(Array.at(row[STEP], F32)[0]).to(F64)
    scratch = {c: function.scratch(I8, _block_bytes(b)).address for c, b in streams.items()}
    tail_bytes = {
        column: (rest.constant(b.per_block) if b.padded else rest) * b.real_dtype.itemsize
        for column, b in streams.items()
    }

    # The first round takes the whole blocks in place. A second takes a partial block through
    # zeroed scratch and the same code, so no access is masked and none is out of bounds.
    for round_ in function.loop(0, (rest > 0).to(I64) + 1):
        is_tail = round_ > 0
        first = start // block + round_ * whole
        homes = {c: row[c] + first * _block_bytes(buffer) for c, buffer in streams.items()}
        with function.when(is_tail):
            for column, buffer in streams.items():
                function.zero_bytes(scratch[column], _block_bytes(buffer))
                function.copy_bytes(scratch[column], homes[column], tail_bytes[column])

        arrays = {
            b.key: Array.at(select(is_tail, scratch[c], homes[c]), halves.ELEMENTS[b.real_dtype])
            for c, b in streams.items()
        }
        for column in variant.streams.keys() - streams.keys():  # These find their own way.
            buffer = variant.streams[column]
            arrays[buffer.key] = Array.at(row[column], halves.ELEMENTS[buffer.real_dtype])
        noise_block = span[_NOISE_BLOCK] + first * (block // BLOCK)
        noise = SpanNoise(span[_NOISE_KEY], step.to(I64), noise_block, order, variant.lane_stride)
        blocks, real = select(is_tail, 1, whole), select(is_tail, rest, rest.constant(block))
        where = span, row, span[_START] + first * block
        update(function, Work(variant, arrays, blocks, real, hyper, step, noise, order, *where))

        with function.when(is_tail):
            for column in streams:
                if column not in variant.read_only:
                    function.copy_bytes(homes[column], scratch[column], tail_bytes[column])
