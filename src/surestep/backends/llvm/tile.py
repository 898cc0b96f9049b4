"""A few blocks that pass through two loops in turn, and the values carried between the loops."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from surestep.backends.llvm.simd import I8, Array, Function, Value

TILE = 8
"""Blocks in a tile. Half or twice as many are no faster."""

Kept = Callable[[], Value]


class Tile:
    """One row of stack memory for each block. A single base address spares registers."""

    def __init__(self, function: Function, slots: int, others: int) -> None:
        """Make room for a block of values and a scale of each slot, and for some other blocks."""
        self.function = function
        # An odd number of cache lines spreads the rows over the cache.
        self._row_bytes = 64 * (5 * slots + 4 * others | 1)
        self._rows, self._used = function.scratch(I8, TILE * self._row_bytes), 0
        self._kept: dict[ir.Value, Kept] = {}

    def blocks(self, first: Value, count: Value) -> Iterator[Value]:
        """Loop over the tile's blocks. `row` is the current one's place in the tile."""
        for row in self.function.loop(0, count):
            self.row = row
            yield first + row

    def keep(self, value: Value) -> Kept:
        """Store a value now. Return a function that loads it, at the same block of a later loop."""
        if value.ref not in self._kept:
            start = self._used
            self._used += -(-value.nbytes // 32) * 32
            assert self._used <= self._row_bytes

            def home() -> Array:
                return (self._rows + (self.row * self._row_bytes + start)).view(value.element)

            home()[0] = value
            self._kept[value.ref] = lambda: home().load(0, value.lanes)
        return self._kept[value.ref]
