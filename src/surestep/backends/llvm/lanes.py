"""Which of some consecutive elements each lane of a vector holds.

16-bit floats are the upper halves of 32-bit lanes. If the even elements fill one register and the
odd ones another, a shift or a mask widens them, and a blend narrows them, with no shuffle. The
16-bit values then fill a whole register too. fp32 arrays would need shuffles instead.
"""

from dataclasses import dataclass

from surestep.backends.llvm.simd import I16, I32, LANES, Value, concatenate
from surestep.state.formats import BLOCK


@dataclass(frozen=True)
class Order:
    evens_first: bool
    lanes: int = LANES

    @property
    def offsets(self) -> range:
        """Where each vector starts in a block."""
        return range(0, BLOCK, self.lanes)

    @property
    def positions(self) -> list[int]:
        return sorted(range(self.lanes), key=lambda i: i % 2 * self.evens_first)

    def _regroup(self, value: Value, order: list[int]) -> Value:
        if not self.evens_first:
            return value
        return value.shuffle([at + i for at in range(0, value.lanes, self.lanes) for i in order])

    def to_lanes(self, loaded: Value) -> Value:
        return self._regroup(loaded, self.positions)

    def to_memory(self, value: Value) -> Value:
        return self._regroup(value, list(map(self.positions.index, range(self.lanes))))

    def to_upper_halves(self, loaded: Value) -> Value:
        """Put 16-bit elements in the upper halves of their lanes."""
        if not self.evens_first:
            return loaded.to(I32) << 16
        pairs = loaded.recut(I32)
        return concatenate([pairs << 16, pairs & -(2**16)])

    def from_upper_halves(self, x: Value) -> Value:
        """Return the upper halves of the lanes, in memory order."""
        if not self.evens_first:
            return (x >> 16).to(I16)
        evens, odds = x.halves()
        blend = [i + self.lanes * (i % 2) for i in range(self.lanes)]
        return (evens >> 16).recut(I16).shuffle(blend, odds.recut(I16))


IN_MEMORY_ORDER = Order(evens_first=False)
