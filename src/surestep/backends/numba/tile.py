"""A few blocks that pass through two loops in turn, and the values carried between the loops."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from surestep.backends.numba.simd import I8, Array, Function, Value

TILE = 8
"""Blocks in a tile. Half or twice as many are no faster."""

_ROW_BYTES = 25 * 64
"""What one block may carry. An odd number of cache lines spreads the rows over the cache."""

Kept = Callable[[], Value]


class Tile:
    """One row of stack memory for each block. A single base address spares registers."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._rows, self._used = function.scratch(I8, TILE * _ROW_BYTES), 0
        self._kept: dict[ir.Value, Kept] = {}

    def blocks(self, first: Value, count: Value) -> Iterator[Value]:
        """Loop over the tile's blocks. `slot` is the current one's place in the tile."""
        for slot in self.function.loop(0, count):
            self.slot = slot
            yield first + slot

    def keep(self, value: Value) -> Kept:
        """Store a value now. Return a function that loads it, at the same block of a later loop."""
        if value.ref not in self._kept:
            start = self._used
            self._used += -(-value.nbytes // 32) * 32
            assert self._used <= _ROW_BYTES

            def home() -> Array:
                return (self._rows + (self.slot * _ROW_BYTES + start)).view(value.element)

            home()[0] = value
            self._kept[value.ref] = lambda: home().load(0, value.lanes)
        return self._kept[value.ref]
