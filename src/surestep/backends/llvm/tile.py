"""A few blocks that pass through two loops in turn, and the values carried between the loops."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from surestep.backends.llvm.simd import I8, Array, Combine, Function, Value, minimum, reduce_each

TILE = 8
"""Blocks in a tile. Half or twice as many are no faster."""

Kept = Callable[[], Value]


class Tile:
    """One row of stack memory for each block. A single base address spares registers."""

    def __init__(self, function: Function, blocks: int) -> None:
        """Make room for some blocks of fp32 values."""
        self.function = function
        # An odd number of cache lines spreads the rows over the cache.
        self._row_bytes = 64 * (4 * blocks + 1)
        self._rows, self._used = function.scratch(I8, TILE * self._row_bytes), 0
        self._kept: dict[ir.Value, Kept] = {}

    def loop(self, blocks: Value) -> Iterator[Value]:
        """Loop over tiles. `first` and `count` say which blocks are in the current one."""
        for first in self.function.loop(0, blocks, TILE):
            self.first, self.count = first, minimum(blocks - first, TILE)
            yield first

    def blocks(self) -> Iterator[Value]:
        """Loop over the tile's blocks. `row` is the current one's place in the tile."""
        for row in self.function.loop(0, self.count):
            self.row = row
            yield self.first + row

    def load(self, array: Array) -> Value:
        """Return the tile's part of an array that has a value for each block, one block a lane."""
        values = self.function.scratch(array.element, TILE)
        values[0] = self.function.constant(array.element, 0).splat(TILE)
        self._copy(values, array + self.first)
        return values.load(0, TILE)

    def store(self, array: Array, lanes: Value) -> None:
        values = self.function.scratch(array.element, TILE)
        values[0] = lanes
        self._copy(array + self.first, values)

    def _copy(self, target: Array, source: Array) -> None:
        with self.function.when(self.count >= TILE, likely=True):
            target[0] = source.load(0, TILE)
        with self.function.when(self.count < TILE, likely=False):
            for row in self.function.loop(0, self.count):
                target[row] = source[row]

    def each(self, lanes: Value) -> Kept:
        """Store one lane for each block. Return a function that loads the current block's."""
        values = self.function.scratch(lanes.element, TILE)
        values[0] = lanes
        return lambda: values[self.row]

    def gather(self, vector: Value, combine: Combine, register_bytes: int) -> Kept:
        """Note this block's vector. Return a function that combines each block's into a lane."""
        lanes = vector.lanes * register_bytes // vector.nbytes
        parts = self.function.scratch(vector.element, TILE * lanes)
        parts[self.row * lanes] = vector.reduce(combine, to=lanes)
        return lambda: reduce_each([parts.load(i * lanes, lanes) for i in range(TILE)], combine)

    def keep(self, value: Value) -> Kept:
        """Store a value now. Return a function that loads it, at the same block of a later loop."""
        if value.ref not in self._kept:
            start = self._used
            self._used += value.nbytes
            assert self._used <= self._row_bytes

            def home() -> Array:
                return (self._rows + (self.row * self._row_bytes + start)).view(value.element)

            home()[0] = value
            self._kept[value.ref] = lambda: home().load(0, value.lanes)
        return self._kept[value.ref]
