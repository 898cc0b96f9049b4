"""Find the entries of a block that are largest in magnitude, exactly and without sorting.

Magnitudes are compared by their bits, so NaN is the largest. The lower position wins a tie.
"""

from collections.abc import Iterator

from surestep.backends.numba.simd import (
    I32,
    I64,
    LANES,
    Array,
    Function,
    Value,
    Variable,
    concatenate,
    maximum,
    select,
)
from surestep.state.halves import MAGNITUDE

_RUN = 64


def _key(x: Value) -> Value:
    return x.view(I32) & MAGNITUDE


class Selection:
    """Show it a block's vectors with `observe`, then ask for the `largest`.

    The elements are dealt into groups. At least k elements reach the k-th largest of the groups'
    maxima, and seldom many more, so only those few need to be ranked.
    """

    def __init__(self, function: Function, size: int, most: int) -> None:
        self._function, self._size = function, size
        self._groups = min(max(_RUN, 1 << (2 * most - 1).bit_length()), size)
        self._maxima = function.scratch(I32, self._groups)
        function.zero_bytes(self._maxima.address, 4 * self._groups)

    def observe(self, position: Value, x: Value) -> None:
        group = position & (self._groups - 1)
        self._maxima[group] = maximum(self._maxima.load(group), _key(x))

    def _threshold(self, count: Value) -> Value:
        function, zero = self._function, self._function.constant(I32, 0).splat(_RUN)
        best = Variable(function, zero)
        for start in function.loop(0, self._groups, _RUN):
            own, smaller = self._maxima.load(start, _RUN), Variable(function, zero)
            for other in function.loop(0, self._groups):
                smaller.value += (own > self._maxima[other]).to(I32)
            reached_by = self._groups - smaller.value
            best.value = maximum(best.value, select(reached_by >= count, own, zero))
        return best.value.reduce(maximum)

    def largest(self, block: Array, count: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the rank and the position of each of the `count` largest entries."""
        function = self._function
        keys, positions, ranks = (function.scratch(I32, self._size) for _ in range(3))
        threshold, found = self._threshold(count), Variable(function, function.constant(I32, 0))
        for start in function.loop(0, self._size, _RUN):
            # Once there are enough, a later tie cannot win. That keeps constant blocks quick.
            above = threshold - (found.value < count).to(I32)
            run = concatenate([block.load(start + offset) for offset in range(0, _RUN, LANES)])
            for lane in function.true_lanes(_key(run) > above):
                position = start + lane
                keys[found.value], positions[found.value] = _key(block[position]), position.to(I32)
                found.value += 1

        total = found.value.to(I64)
        for start in function.loop(0, total, LANES):
            own, order = keys.load(start), threshold.vector(range(LANES)) + start.to(I32)
            rank = Variable(function, own.constant(0))
            for other in function.loop(0, total):
                rank.value += (keys[other] > own - (order > other.to(I32)).to(I32)).to(I32)
            ranks[start] = rank.value
        for index in function.loop(0, total):
            with function.when(ranks[index] < count):
                yield ranks[index], positions[index]
