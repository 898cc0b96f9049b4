"""Adam's update rule for the CPU."""

from surestep.backends import contract
from surestep.backends.numba.codecs import CODECS, Unsigned4
from surestep.backends.numba.driver import Work
from surestep.backends.numba.halves import tame
from surestep.backends.numba.simd import (
    F64,
    I32,
    I64,
    Function,
    Stash,
    Value,
    fma,
    maximum,
    minimum,
    select,
)
from surestep.state.codecs import RATIO_LIMIT
from surestep.state.formats import BLOCK, SCALES, AdamFormat

_TILE = 8
"""Blocks between the two loops below. At 4 bits, 4 to 16 are a tenth faster than a single loop."""


def update(function: Function, work: Work) -> None:
    """Emit the code that takes one step on `work`."""
    form, hyper = work.variant.format, work.hyper
    assert isinstance(form, AdamFormat)

    # Coefficients are worked out in fp64, as torch does in Python, and rounded once.
    lr, beta1, beta2 = hyper[contract.LR], hyper[contract.BETA1], hyper[contract.BETA2]
    weight_decay, decoupled = hyper[contract.WEIGHT_DECAY], hyper[contract.DECOUPLED]
    correction1 = 1.0 - beta1.intrinsic("pow", work.step)
    correction2 = (1.0 - beta2.intrinsic("pow", work.step)).sqrt()
    sign = 1.0 - 2.0 * hyper[contract.MAXIMIZE]
    clip, l2, decay, new1, new2, descent, eps, limit, beta1, beta2 = work.narrow(
        hyper[contract.GRAD_SCALE],
        sign * weight_decay * (1.0 - decoupled),
        1.0 - lr * weight_decay * decoupled,
        sign * (1.0 - beta1),
        1.0 - beta2,
        -lr * correction2 / correction1,
        hyper[contract.EPS] * correction2,
        RATIO_LIMIT * correction1 / correction2,
        beta1,
        beta2,
    )
    # Without L2 the weight stays out of the gradient, even an infinite one.
    mask_type = I64 if l2.element == F64 else I32
    l2_mask = (abs(l2) > 0.0).to(mask_type, signed=True)
    rounds_state = form.bits <= 16

    def update_block(block: Value) -> list[list[Value]]:
        scales = work.block_of(SCALES, block) if form.is_quantised else None
        first, second, *largest = moments = [
            codec(work.block_of(key, block), None if scales is None else scales + column)
            for column, (key, codec) in enumerate(zip(form.moments, CODECS[form.bits]))
        ]
        for offset, noise in work.noise.vectors(block):
            index = block * BLOCK + offset
            w, m, v = work.weights.load(index), first.load(offset), second.load(offset)
            if isinstance(second, Unsigned4):
                bound = second.load_root(offset) * (limit * second.unit.sqrt() / first.unit)
                m = maximum(minimum(m, bound), -bound)

            g = fma((w.view(mask_type) & l2_mask).view(w.element), l2, work.gradient(index) * clip)
            g = tame(g) if rounds_state else g
            m = fma(m, beta1 * first.unit, g * new1)
            v = fma(v, beta2 * second.unit, g * new2 * g)
            new = [m, v]
            for moment in largest:
                previous = moment.load(offset) * moment.unit
                new.append(select(previous.is_nan(), previous, maximum(v, previous)))
            w = fma(m / (new[-1].sqrt() + eps), descent, w * decay)

            work.weights.store(index, w, noise, is_tame=rounds_state)
            for moment, value in zip(moments, new):
                moment.store(offset, value, noise)
        return [moment.finish() for moment in moments]

    # Finding a block's scale is a long chain of dependent instructions. The codes that wait for it
    # are written in a second loop, or they would clog the CPU's queues and stall the next block.
    stashes = [Stash(function, _TILE) for _ in form.moments]
    for tile in function.loop(0, work.blocks, _TILE):
        count = minimum(work.blocks - tile, _TILE)
        for i in function.loop(0, count):
            for stash, finished in zip(stashes, update_block(tile + i)):
                stash.put(i, finished)
        for i in function.loop(0, count):
            for stash, key, codec in zip(stashes, form.moments, CODECS[form.bits]):
                codec.write(work.block_of(key, tile + i), *stash.get(i))
