"""Which of some consecutive elements each lane of a vector holds.

16-bit floats are the upper halves of 32-bit lanes. If the even elements fill one register and the
odd ones another, a shift or a mask widens them, and a blend narrows them, with no shuffle. The
16-bit values then fill a whole register too. fp32 arrays would need shuffles instead.
"""

from dataclasses import dataclass

from surestep.backends.llvm.compiler import has_avx2, has_avx512
from surestep.backends.llvm.simd import I8, I16, I32, LANES, Value, concatenate, maximum, minimum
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
        return blended(x) if self.evens_first else (x >> 16).to(I16)

    def sorted_bytes(self, packed: Value) -> Value:
        """Put a block in memory order, after `blended` and `saturated` have mixed it."""
        half, runs = self.lanes // 2, _register_words() // 8
        blend = [self.positions[i // 2 + i % 2 * half] for i in range(self.lanes)]
        words = [offset + position for offset in self.offsets for position in blend]
        elements = [
            words[start + 8 * (i // 2 + i % 2 * runs) + j]
            for start in range(0, BLOCK, 16 * runs)
            for i in range(2 * runs)
            for j in range(8)
        ]
        return packed.shuffle(list(map(elements.index, range(BLOCK))))


def blended(x: Value) -> Value:
    """Return the lanes' upper 16 bits, in turn from the first half of the lanes and the last."""
    first, last = x.halves()
    blend = [i + x.lanes * (i % 2) for i in range(x.lanes)]
    return (first >> 16).recut(I16).shuffle(blend, last.recut(I16))


def _register_words() -> int:
    return 32 if has_avx512() else 16 if has_avx2() else 8


def saturated(words: Value, signed: bool) -> Value:
    """Clamp 16-bit lanes to bytes. x86 does it in one step, taking 8 from two registers in turn."""
    if not has_avx2():
        return minimum(maximum(words, -128 * signed), 255 >> signed).to(I8)
    if words.lanes > 2 * _register_words():
        return concatenate([saturated(half, signed) for half in words.halves()])
    first, last = words.halves()
    name = "packsswb" if signed else "packuswb"
    name = f"x86.avx512.{name}.512" if has_avx512() else f"x86.avx2.{name}"
    return first.call(name, last, like=first.recut(I8))


IN_MEMORY_ORDER = Order(evens_first=False)
