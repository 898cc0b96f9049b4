"""Adam's update rule for the CPU."""

from surestep.backends import contract
from surestep.backends.numba.codecs import CODECS, Unsigned4
from surestep.backends.numba.driver import Work
from surestep.backends.numba.simd import LANES, Function, fma, maximum, minimum, select
from surestep.state.codecs import RATIO_LIMIT
from surestep.state.formats import BLOCK, SCALES, AdamFormat


def update(function: Function, work: Work) -> None:
    """Emit the code that takes one step on `work`."""
    form, hyper = work.variant.format, work.hyper
    assert isinstance(form, AdamFormat)

    # Coefficients are worked out in fp64, as torch does in Python, and rounded once.
    lr, beta1, beta2 = hyper[contract.LR], hyper[contract.BETA1], hyper[contract.BETA2]
    weight_decay, decoupled = hyper[contract.WEIGHT_DECAY], hyper[contract.DECOUPLED]
    correction1 = 1.0 - beta1.intrinsic("pow", work.step)
    correction2 = (1.0 - beta2.intrinsic("pow", work.step)).sqrt()
    sign, l2, decay, new1, new2, descent, unbias, eps, limit, beta1, beta2 = work.narrow(
        1.0 - 2.0 * hyper[contract.MAXIMIZE],
        weight_decay * (1.0 - decoupled),
        1.0 - lr * weight_decay * decoupled,
        1.0 - beta1,
        1.0 - beta2,
        -1.0 * lr / correction1,
        1.0 / correction2,
        hyper[contract.EPS],
        RATIO_LIMIT * correction1 / correction2,
        beta1,
        beta2,
    )

    for block in function.loop(0, work.blocks):
        work.prefetch(block)
        scales = work.block_of(SCALES, block) if form.is_quantised else None
        moments = [
            codec(work.block_of(key, block), None if scales is None else scales + column)
            for column, (key, codec) in enumerate(zip(form.moments, CODECS[form.bits]))
        ]
        block_hash = work.noise.block_hash(block)
        for offset in range(0, BLOCK, LANES):
            index, noise = block * BLOCK + offset, work.noise.lanes(block_hash, offset)
            w, g = work.weights.load(index), work.gradient(index) * sign
            m, v = moments[0].load(offset), moments[1].load(offset)
            if isinstance(moments[1], Unsigned4):
                bound = moments[1].load_root(offset, limit)
                m = maximum(minimum(m, bound), bound * -1.0)

            # Without L2 the weight stays out of the gradient, even an infinite one.
            g = select(l2.splat() > 0.0, fma(w, l2, g), g)
            m = fma(m, beta1, g * new1)
            v = fma(g * new2, g, v * beta2)
            new = [m, v]
            if form.amsgrad:
                previous = moments[2].load(offset)
                new.append(select(previous.is_nan(), previous, maximum(v, previous)))
            w = fma(m / fma(new[-1].sqrt(), unbias, eps), descent, w * decay)

            work.weights.store(index, w, noise)
            for moment, value in zip(moments, new):
                moment.store(offset, value, noise)
        for moment in moments:
            moment.finish(block_hash)
