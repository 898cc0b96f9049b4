"""The step counter, as `state.counter` defines it."""

from surestep.backends.llvm.simd import F32, I32, Value, select
from surestep.state.counter import EXACT, EXACT_BITS, LARGEST


def next_step(counter: Value) -> Value:
    return select(counter < EXACT, counter.to(I32), counter.view(I32) + (EXACT - EXACT_BITS)) + 1


def advanced(counter: Value) -> Value:
    beyond = select(counter >= LARGEST, EXACT, (counter.view(I32) + 1).view(F32))
    return select(counter < EXACT, counter + 1.0, beyond)
