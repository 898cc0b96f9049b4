"""Adam's update rule (Kingma and Ba, arXiv 1412.6980), with the options of torch.optim.Adam."""

import torch
from torch import Tensor

from surestep.backends.portable.driver import Work
from surestep.state import halves, noise
from surestep.state.codecs import CODECS, RATIO_LIMIT
from surestep.state.formats import SCALES, AdamFormat


def update(work: Work) -> None:
    form = work.variant.format
    assert isinstance(form, AdamFormat)

    # Coefficients are worked out in fp64, as torch does in Python, and rounded once.
    lr, beta1, beta2, eps, weight_decay, maximize, decoupled, clip = work.hyper
    correction1 = 1 - beta1**work.step
    correction2 = (1 - beta2**work.step).sqrt()
    scale, l2, decay, new1, new2, step_size, unbias, eps, limit, beta1, beta2 = work.narrow(
        (1 - 2 * maximize) * clip,
        weight_decay * (1 - decoupled),
        1 - lr * weight_decay * decoupled,
        1 - beta1,
        1 - beta2,
        lr / correction1,
        1 / correction2,
        eps,
        RATIO_LIMIT * correction1 / correction2,
        beta1,
        beta2,
    )

    w, g = work.load_weights(), work.arrays["grad"].to(scale.dtype) * scale
    m, v, *v_max = _load_moments(work, form)
    if form.bits == 4:
        bound = limit * v.sqrt()
        m = m.clamp(-bound, bound)

    # Without L2 the weight stays out of the gradient, even an infinite one.
    g = torch.where(l2 > 0, g + l2 * w, g)
    m = beta1 * m + new1 * g
    v = beta2 * v + new2 * g * g
    moments = [m, v, *(torch.maximum(previous, v) for previous in v_max)]
    w = decay * w - step_size * (m / (moments[-1].sqrt() * unbias + eps))

    work.store_weights(w)
    _store_moments(work, form, moments)


def _load_moments(work: Work, form: AdamFormat) -> list[Tensor]:
    stored = [work.arrays[key] for key in form.moments]
    if not form.is_quantised:
        return work.narrow(*stored)
    scales = work.arrays[SCALES].split(1, dim=1)
    return [codec.decode(*pair) for codec, pair in zip(CODECS[form.bits], zip(stored, scales))]


def _store_moments(work: Work, form: AdamFormat, moments: list[Tensor]) -> None:
    if form.bits == 16:
        state_noise = noise.for_state(work.noise, 16)
        moments = [halves.round_stochastic(x, torch.bfloat16, state_noise) for x in moments]
    elif form.is_quantised:
        encoded = [codec.encode(x, work.noise) for codec, x in zip(CODECS[form.bits], moments)]
        moments = [codes for codes, _ in encoded]
        # Not torch.cat, which refuses one 16-bit dtype under the other's autocast.
        for column, (_, scale) in zip(work.arrays[SCALES].split(1, dim=1), encoded):
            column.copy_(scale)
    work.arrays.update(zip(form.moments, moments))
