"""Adam's update rule for the CPU."""

from surestep.backends import contract
from surestep.backends.numba.codecs import CODECS, Unsigned4
from surestep.backends.numba.driver import Work, is_narrow
from surestep.backends.numba.halves import tame
from surestep.backends.numba.noise import Noise
from surestep.backends.numba.simd import (
    F64,
    I32,
    I64,
    Function,
    Value,
    fma,
    maximum,
    minimum,
    select,
)
from surestep.backends.numba.tile import TILE, Tile
from surestep.state.codecs import RATIO_LIMIT
from surestep.state.formats import BLOCK, AdamFormat


def update(function: Function, work: Work) -> None:
    """Emit the code that takes one step on `work`."""
    form, hyper, has_l2 = work.variant.format, work.hyper, work.variant.has_l2
    assert isinstance(form, AdamFormat)

    # Coefficients are worked out in fp64, as torch does in Python, and rounded once.
    lr, beta1, beta2 = hyper[contract.LR], hyper[contract.BETA1], hyper[contract.BETA2]
    weight_decay, decoupled = hyper[contract.WEIGHT_DECAY], hyper[contract.DECOUPLED]
    correction1 = 1.0 - beta1.intrinsic("pow", work.step)
    correction2 = (1.0 - beta2.intrinsic("pow", work.step)).sqrt()
    sign, clip = 1.0 - 2.0 * hyper[contract.MAXIMIZE], hyper[contract.GRAD_SCALE]
    # Without L2, clipping is folded into the coefficients and costs nothing.
    folded = clip.constant(1.0) if has_l2 else clip
    clip, l2, decay, new1, root_new2, descent, eps, limit, beta1, beta2 = work.narrow(
        clip,
        sign * weight_decay * (1.0 - decoupled),
        1.0 - lr * weight_decay * decoupled,
        folded * sign * (1.0 - beta1),
        folded * (1.0 - beta2).sqrt(),
        -lr * correction2 / correction1,
        hyper[contract.EPS] * correction2,
        RATIO_LIMIT * correction1 / correction2,
        beta1,
        beta2,
    )
    # With no decay the weight stays out of the gradient, even an infinite one.
    mask_type = I64 if l2.element == F64 else I32
    l2_mask = (abs(l2) > 0.0).to(mask_type, signed=True)
    rounds_state = form.bits <= 16

    tile = Tile(function)
    first, second, *largest = moments = [
        codec(work, tile, column)
        for column, codec in enumerate(CODECS[form.bits][: len(form.moments)])
    ]

    def descend(index: Value, m: Value, root: Value, noise: Noise) -> None:
        w = fma(m / (root + eps), descent, work.weights.load(index) * decay)
        work.weights.store(index, w, noise, is_tame=rounds_state)

    # A block's scale ends a long chain of dependent instructions. The codes that wait for it are
    # written in a second loop, or they would clog the CPU's queues and stall the next block. So are
    # the weights where arithmetic bounds the step. Where memory does, an even flow matters more.
    descends_later = form.is_quantised and is_narrow(work.variant)
    for start in function.loop(0, work.blocks, TILE):
        count = minimum(work.blocks - start, TILE)
        hashes, ratios = function.scratch(I32, TILE), []
        hashes[0] = work.noise.hashes(start, TILE)
        for block in tile.blocks(start, count):
            if rounds_state:
                work.prefetch(block)
            for moment in moments:
                moment.open(block)
            for offset, noise in work.noise.vectors(hashes[tile.slot]):
                index = block * BLOCK + offset
                g, m, v = work.gradient(index), first.load(offset), second.load(offset)
                if isinstance(second, Unsigned4):
                    bound = second.load_root(offset) * (limit * second.unit.sqrt() / first.unit)
                    m = maximum(minimum(m, bound), -bound)
                if has_l2:
                    w = work.weights.load(index)
                    g = fma((w.view(mask_type) & l2_mask).view(w.element), l2, g * clip)
                g = tame(g) if rounds_state else g
                m = fma(m, beta1 * first.unit, g * new1)
                g *= root_new2
                v = fma(g, g, v * (beta2 * second.unit))
                new = [m, v]
                for moment in largest:
                    previous = moment.load(offset) * moment.unit
                    new.append(select(previous.is_nan(), previous, maximum(v, previous)))
                if descends_later:
                    ratios.append((tile.keep(m), tile.keep(new[-1].sqrt())))
                else:
                    descend(index, m, new[-1].sqrt(), noise)
                for moment, value in zip(moments, new):
                    moment.store(offset, value, noise)
            for moment in moments:
                moment.close()

        for moment in moments:
            moment.settle(hashes.load(0, TILE))

        for block in tile.blocks(start, count):
            noises = work.noise.vectors(hashes[tile.slot])
            for (offset, noise), (kept_m, root) in zip(noises, ratios):
                descend(block * BLOCK + offset, kept_m(), root(), noise)
            for moment in moments:
                moment.write(block, [noise for _, noise in noises])
