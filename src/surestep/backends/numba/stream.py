"""A rule that moves the bytes of an fp32 Adam step and computes nearly nothing: a yardstick."""

from surestep.backends.numba.driver import Work
from surestep.backends.numba.simd import LANES, Function
from surestep.state.formats import BLOCK, MOMENTS


def update(function: Function, work: Work) -> None:
    for block in function.loop(0, work.blocks):
        for offset in range(0, BLOCK, LANES):
            index = block * BLOCK + offset
            gradient = work.gradient(index)
            for key in ("weight", *MOMENTS[:2]):
                work.arrays[key][index] = work.arrays[key].load(index) + gradient
