"""MicroAdam's update rule (Modoranu et al., arXiv 2405.15593), one block a row."""

import torch
from torch import Tensor

from surestep.backends.contract import SideData, Variant
from surestep.backends.portable.driver import Work
from surestep.state import halves, noise
from surestep.state.codecs import pack_nibbles, unpack_nibbles
from surestep.state.formats import (
    BLOCK,
    BOUNDS,
    ERROR,
    INDICES,
    SMALLEST_RANGE,
    TIE_BREAK,
    VALUES,
    MicroFormat,
)


def coefficients(variant: Variant, hyper: Tensor, step: Tensor, data: SideData) -> Tensor:
    return torch.cat([hyper, step], 1)


def temporary_bytes(variant: Variant) -> int:
    return 24 * variant.compute_dtype.itemsize


def update(work: Work) -> None:
    form = work.variant.format
    assert isinstance(form, MicroFormat)
    clip, sign, lr, beta1, beta2, eps, weight_decay, alpha, step = work.coefficients()
    decay, step_size = work.narrow(1 - lr * weight_decay, lr)
    share1, share2 = ((1 - beta) / (1 - beta**step) for beta in (beta1, beta2))

    lengths = work.block_lengths.long()
    is_real = torch.arange(form.block, device=lengths.device) < lengths
    g = work.arrays["grad"].float() * (clip * sign).float()
    a = (g + _load_error(work, form)).where(is_real, 0.0)

    work.arrays |= {key: work.arrays[key].clone() for key in (INDICES, VALUES)}
    indices, values = (work.arrays[key].view(len(a), form.window, -1) for key in (INDICES, VALUES))
    rows, newest = torch.arange(len(a), device=a.device), work.step_number.long().view(-1) - 1
    chosen, taken, error = _take_largest(work, form, a)
    indices[rows, newest % form.window] = chosen.to(torch.int16)
    values[rows, newest % form.window] = halves.round_nearest(taken, torch.bfloat16)

    m, v = torch.zeros_like(a), torch.zeros_like(a)
    for age in range(form.window):
        turn = (newest - age) % form.window
        at, value = indices[rows, turn].long() & (form.block - 1), values[rows, turn].float()
        m.scatter_add_(1, at, (share1 * beta1**age).float() * value)
        v.scatter_add_(1, at, (share2 * beta2**age).float() * value * value)
    denominator = v.sqrt() + eps.float()
    direction = (m / denominator).where(denominator != 0, 0.0) + alpha.float() * error

    # Each element is its own salt, since the GPU's kernel writes scattered elements.
    w = work.load_weights()
    inputs = (x.float().view(len(a), -1, BLOCK, 1) for x in (w, work.arrays["grad"]))
    work.store_weights(decay * w - step_size * direction, lambda: work.hashes(noise.salts(*inputs)))
    # Padding repeats the last real element, so it moves neither bound.
    error = error.where(is_real, error.gather(1, lengths - 1))
    _store_error(work, form, (1 - alpha).float() * error)


def _take_largest(work: Work, form: MicroFormat, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the positions and values of each row's largest entries, and the row without them.

    They come largest first, and the lower position wins a tie. A partial block keeps fewer, and
    fills the other places with the value 0 at position 0.
    """
    # One int64 key for magnitude and position would do, but topk cuts it to int32 on Apple's GPUs.
    keys = halves.bits(a) & halves.MAGNITUDE
    least = keys.topk(form.keep).values[:, -1:]
    earliness = torch.arange(form.block, 0, -1, dtype=torch.int32, device=a.device)
    chosen = ((keys - least).sign_() * form.block).add_(earliness).topk(form.keep).indices
    chosen = chosen.gather(1, keys.gather(1, chosen).argsort(descending=True, stable=True))
    keep = work.last_keep.where(work.block_lengths < form.block, form.keep)
    is_kept = torch.arange(form.keep, device=a.device) < keep
    found = a.gather(1, chosen)
    rest = a.scatter(1, chosen, found.masked_fill(is_kept, 0.0))
    return chosen * is_kept, found.where(is_kept, 0.0), rest


def _load_error(work: Work, form: MicroFormat) -> Tensor:
    codes = unpack_nibbles(work.arrays[ERROR].view(-1, BLOCK // 2)).view(-1, form.quant_block)
    low, high = work.arrays[BOUNDS].view(-1, 2).float().split(1, dim=1)
    error: Tensor = low + codes * ((high - low) * (1 / 15))
    return error.view(-1, form.block)


def _store_error(work: Work, form: MicroFormat, error: Tensor) -> None:
    error = error.view(-1, form.quant_block)
    nan_unless_finite = (error * 0).sum(1, keepdim=True).abs()
    bounds = torch.cat(error.aminmax(dim=1, keepdim=True), dim=1) + nan_unless_finite
    work.arrays[BOUNDS] = halves.round_nearest(bounds, torch.bfloat16)
    low, high = work.arrays[BOUNDS].float().split(1, dim=1)
    stretch = (torch.full_like(low, 15) / (high - low)).where(high - low > SMALLEST_RANGE, 0.0)
    half = (0.5 - TIE_BREAK) + (work.step_number & 1).float() * (2 * TIE_BREAK)
    level = ((error - low) * stretch).view(-1, form.block) + half
    codes = level.nan_to_num(0.0).clamp(0, 15).to(torch.int32)
    work.arrays[ERROR] = pack_nibbles(codes.view(-1, BLOCK))
