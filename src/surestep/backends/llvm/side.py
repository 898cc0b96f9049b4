"""Values of rows and columns, and sums into them, for a kernel that walks memory in order.

A tile's values pass through the stack, a run of one row at a time. So the rule's own loop is the
same for any shape.
"""

from collections.abc import Iterator

from surestep.backends.contract import Span
from surestep.backends.llvm.driver import AREA_FIELDS, Work
from surestep.backends.llvm.halves import ELEMENTS
from surestep.backends.llvm.simd import (
    F64,
    I32,
    LANES,
    Array,
    Function,
    Value,
    Variable,
    minimum,
    select,
)
from surestep.backends.llvm.tile import TILE
from surestep.rules.expressions import COLUMN, ROW, Axes
from surestep.state.formats import BLOCK

_ROWS, _COLUMNS = Span._fields.index("rows"), Span._fields.index("columns")
_ROOM = TILE * BLOCK + LANES
"""A run is written in whole vectors, so the last may pass the tile's end."""


def _runs(
    function: Function, work: Work, block: Value, count: Value, axes: Axes
) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the runs in `count` blocks: each one's place, length, and row or first column."""
    rows, columns = work.span[_ROWS], work.span[_COLUMNS]
    first, total = work.first + block * BLOCK, (count - 1) * BLOCK + work.block_length
    whole_rows = first // columns
    starts = total * 0, whole_rows, first % columns, whole_rows % rows, whole_rows // rows * columns
    done, row, column, in_matrix, matrix = (Variable(function, value) for value in starts)
    with function.repeat_while(lambda: done.value < total):
        length = minimum(columns - column.value, total - done.value)
        yield done.value, length, row.value if axes == ROW else matrix.value + column.value
        is_last = (in_matrix.value + 1).equals(rows)
        done.value, row.value, column.value = done.value + length, row.value + 1, total * 0
        matrix.value += select(is_last, columns, total * 0)
        in_matrix.value = select(is_last, 0, in_matrix.value + 1)


def spread(function: Function, work: Work, block: Value, count: Value) -> list[Array]:
    """Return each of the rule's vectors, with a value for each element of these blocks."""
    dtype, found = work.variant.compute_dtype, []
    for index, axes in enumerate(work.variant.rule.side.vectors):
        source = Array.at(work.row[work.variant.width + 1 + index], ELEMENTS[dtype])
        found.append(values := function.scratch(source.element, _ROOM))
        function.zero_bytes((values + (count - 1) * BLOCK).address, BLOCK * dtype.itemsize)
        for place, length, at in _runs(function, work, block, count, axes):
            if axes == ROW:
                for offset in function.loop(place, place + length, LANES):
                    values[offset] = source[at].splat()
            else:
                function.copy_bytes(
                    (values + place).address, (source + at).address, length * dtype.itemsize
                )
    return found


class Adder:
    """Adds one sum's terms, in fp64, to this task's own area."""

    def __init__(self, function: Function, work: Work, index: int) -> None:
        self._function, self._work, self._sum = function, work, work.variant.rule.side.sums[index]
        address, first, *_ = (work.areas[index * AREA_FIELDS + i] for i in range(AREA_FIELDS))
        self._area, self._first = Array.at(address, F64), first
        self._zero = function.constant(F64, 0.0).splat()
        self._terms = function.scratch(F64, _ROOM) if self._sum.kept in (ROW, COLUMN) else None
        # Two of them hide the latency of an addition.
        self._totals = [Variable(function, self._zero) for _ in range(2)]

    def add(self, block: Value, offset: int, term: Value) -> None:
        """`block` counts from the tile's first."""
        wide = term.to(F64) * term.to(F64) if self._sum.is_squared else term.to(F64)
        if self._terms is None:
            self._totals[offset // LANES % 2].value += wide
        else:
            self._terms[block * BLOCK + offset] = wide

    def end_tile(self, block: Value, count: Value) -> None:
        if self._terms is None:
            return
        function, area, total = self._function, self._area, self._totals[0]
        for place, length, at in _runs(function, self._work, block, count, self._sum.kept):
            at, total.value = at - self._first, self._zero
            for offset in function.loop(0, length, LANES):
                left = (length - offset).to(I32)
                terms = self._terms.load(place + offset).frozen()
                terms = select(left.vector(range(LANES)) < left, terms, self._zero)
                if self._sum.kept == ROW:
                    total.value += terms
                else:
                    area[at + offset] = area.load(at + offset) + terms
            if self._sum.kept == ROW:
                area[at] = area[at] + total.value.reduce(Value.__add__)

    def end(self) -> None:
        if self._terms is None:
            total = self._totals[0].value + self._totals[1].value
            self._area[0] = self._area[0] + total.reduce(Value.__add__)
