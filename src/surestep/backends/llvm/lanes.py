"""Which of 16 consecutive elements each lane of a vector holds.

16-bit floats are the upper halves of 32-bit lanes. If the even elements fill one register and the
odd ones another, a shift or a mask widens them, and a blend narrows them, with no shuffle. fp32
arrays would need shuffles instead, and so would AVX-512, where all 16 lanes are one register.
"""

from dataclasses import dataclass

from surestep.backends.llvm.simd import I16, I32, LANES, Value, concatenate

_HALF = LANES // 2
_EVENS_THEN_ODDS = [*range(0, LANES, 2), *range(1, LANES, 2)]
_INTERLEAVED = [_EVENS_THEN_ODDS.index(i) for i in range(LANES)]


def _regroup(value: Value, order: list[int]) -> Value:
    return value.shuffle([start + i for start in range(0, value.lanes, LANES) for i in order])


@dataclass(frozen=True)
class Order:
    evens_first: bool

    @property
    def positions(self) -> list[int]:
        return _EVENS_THEN_ODDS if self.evens_first else list(range(LANES))

    def to_lanes(self, loaded: Value) -> Value:
        return _regroup(loaded, _EVENS_THEN_ODDS) if self.evens_first else loaded

    def to_memory(self, value: Value) -> Value:
        return _regroup(value, _INTERLEAVED) if self.evens_first else value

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
        evens, odds = x.shuffle(range(_HALF)) >> 16, x.shuffle(range(_HALF, LANES))
        blend = [i + LANES * (i % 2) for i in range(LANES)]
        return evens.recut(I16).shuffle(blend, odds.recut(I16))


IN_MEMORY_ORDER = Order(evens_first=False)
