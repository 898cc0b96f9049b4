"""An update that moves a step's fp32 bytes and computes nearly nothing: a yardstick."""

from surestep.backends.llvm.driver import Work
from surestep.backends.llvm.simd import LANES, Function
from surestep.state.formats import BLOCK


def update(function: Function, work: Work) -> None:
    for block in function.loop(0, work.blocks):
        for offset in range(0, BLOCK, LANES):
            index = block * BLOCK + offset
            gradient = work.gradient(index)
            for key in ("weight", *work.variant.format.homes):
                work.arrays[key][index] = work.arrays[key].load(index) + gradient
