"""Find the entries of a block that are largest in magnitude, exactly and without sorting.

Magnitudes are compared by their bits, so NaN is the largest. The lower position wins a tie.
"""

from collections.abc import Iterator

from surestep.backends.llvm.simd import (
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
_USUAL_MOST = 3


def _key(x: Value) -> Value:
    return x.view(I32) & MAGNITUDE


class Selection:
    """Show it a block's vectors with `observe`, then ask for the `largest`.

    The elements are dealt into groups. Over k elements reach the (k + 1)-th largest of the groups'
    maxima, and seldom many more, so only those few need to be ranked.
    """

    def __init__(self, function: Function, size: int, most: int) -> None:
        self._function, self._size = function, size
        self._groups = min(max(2 * LANES, 1 << (2 * most - 1).bit_length()), size)
        self._maxima = function.scratch(I32, self._groups)
        self.forget()

    def forget(self) -> None:
        self._function.zero_bytes(self._maxima.address, 4 * self._groups)

    def observe(self, position: Value, x: Value) -> None:
        group = position & (self._groups - 1)
        self._maxima[group] = maximum(self._maxima.load(group), _key(x))

    def _threshold(self, count: Value) -> Value:
        function, width = self._function, 2 * LANES
        zero = function.constant(I32, 0).splat(width)
        best = Variable(function, zero)
        for start in function.loop(0, self._groups, width):
            candidates, smaller = self._maxima.load(start, width), Variable(function, zero)
            for other in function.loop(0, self._groups):
                smaller.value += (candidates > self._maxima[other]).to(I32)
            reached_by = self._groups - smaller.value
            best.value = maximum(best.value, select(reached_by > count, candidates, zero))
        return best.value.reduce(maximum)

    def _candidates(self, block: Array, count: Value, positions: Array) -> Value:
        """List at least `count` positions, the largest among them, and return how many."""
        function = self._function
        threshold, found = self._threshold(count), Variable(function, function.constant(I64, 0))
        mask, place = Variable(function, found.value), Variable(function, found.value)

        def take(start: Value) -> None:
            positions[place.value] = (start + mask.value.lowest_set_bit()).to(I32)
            place.value += 1
            mask.value &= mask.value - 1

        for start in function.loop(0, self._size, _RUN):
            run = concatenate([block.load(start + offset) for offset in range(0, _RUN, LANES)])
            mask.value, place.value = (_key(run) > threshold).as_bits(), found.value
            found.value += mask.value.intrinsic("ctpop")
            # A run seldom has more. Taking them unasked spares a branch that cannot be predicted.
            for _ in range(_USUAL_MOST):
                take(start)
            with function.repeat_while(lambda: place.value < found.value):
                take(start)

        # Too few exceed the threshold only if others equal it, and then the first of those win.
        place.value = place.value.constant(0)
        with function.repeat_while(lambda: found.value < count.to(I64)):
            positions[found.value] = place.value.to(I32)
            found.value += _key(block[place.value]).equals(threshold).to(I64)
            place.value += 1
        return found.value

    def largest(self, block: Array, count: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the rank and the position of each of the `count` largest entries."""
        function = self._function
        keys, positions, ranks, ranked = (
            function.scratch(I32, self._size + LANES) for _ in range(4)
        )
        total = self._candidates(block, count, positions)
        for index in function.loop(0, total):
            keys[index] = _key(block[positions[index]])
        for start in function.loop(0, total, LANES):
            candidates, order = keys.load(start), count.vector(range(LANES)) + start.to(I32)
            rank = Variable(function, candidates.constant(0))
            for other in function.loop(0, total):
                rank.value += (keys[other] > candidates - (order > other.to(I32)).to(I32)).to(I32)
            ranks[start] = rank.value
        for index in function.loop(0, total):
            ranked[ranks[index]] = positions[index]
        for index in function.loop(0, count.to(I64)):
            yield index, ranked[index]
