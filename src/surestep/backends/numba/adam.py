"""Adam's update rule for the CPU."""

from surestep.backends import contract
from surestep.backends.numba.codecs import CODECS, Unsigned4
from surestep.backends.numba.driver import Work
from surestep.backends.numba.halves import tame
from surestep.backends.numba.simd import F64, I32, I64, LANES, Function, fma, maximum, minimum, select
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
    sign = 1.0 - 2.0 * hyper[contract.MAXIMIZE]
    l2, decay, new1, new2, descent, eps, limit, beta1, beta2 = work.narrow(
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

    for block in function.loop(0, work.blocks):
        scales = work.block_of(SCALES, block) if form.is_quantised else None
        first, second, *largest = moments = [
            codec(work.block_of(key, block), None if scales is None else scales + column)
            for column, (key, codec) in enumerate(zip(form.moments, CODECS[form.bits]))
        ]
        for offset in range(0, BLOCK, LANES):
            index, noise = block * BLOCK + offset, work.noise.at(block, offset)
            w, m, v = work.weights.load(index), first.load(offset), second.load(offset)
            if isinstance(second, Unsigned4):
                bound = second.load_root(offset) * (limit * second.unit.sqrt() / first.unit)
                m = maximum(minimum(m, bound), -bound)

            g = fma((w.view(mask_type) & l2_mask).view(w.element), l2, work.gradient(index))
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
        for moment in moments:
            moment.finish()
