"""Adam's state. Its saved form is torch's: floating tensors of the parameter's shape."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from surestep.state import halves
from surestep.state.codecs import CODECS
from surestep.state.formats import BLOCK, MOMENTS, SCALE_DTYPES, SCALES, AdamFormat, Format
from surestep.state.keeper import (
    Entry,
    Keeper,
    StateError,
    check_tensor,
    chunks,
    read_run,
    recorded_layout,
)
from surestep.state.layout import Dims, Layout


def _holds_codes(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.uint8


def _coded_format(entry: Entry, shape: Dims) -> AdamFormat:
    """Work out the format of an entry that holds codes, and check their sizes."""
    scales = entry.get(SCALES)
    widths = {dtype: bits for bits, dtype in SCALE_DTYPES.items()}
    if not isinstance(scales, Tensor) or scales.dtype not in widths:
        raise StateError(f"the moments are integer codes, and their '{SCALES}' are missing")
    amsgrad = scales.numel() > 2 * -(-math.prod(shape) // BLOCK)
    form = AdamFormat(False, False, widths[scales.dtype], amsgrad)
    layout = recorded_layout(entry, shape)
    for buffer in form.buffers:
        if buffer.key == SCALES or _holds_codes(entry.get(buffer.key)):
            check_tensor(entry, buffer.key, form.shape(buffer, layout))
    if not amsgrad and _holds_codes(entry.get(MOMENTS[2])):
        raise StateError(f"'{SCALES}' has no scales for '{MOMENTS[2]}'")
    return form


def _parts(
    entry: Entry, form: AdamFormat, key: str, start: int, stop: int
) -> tuple[Tensor, Tensor]:
    """Return views of the codes, and of the column of scales, for a run of one moment."""
    column = MOMENTS.index(key)
    buffer = form.buffers[column]
    codes = entry[key][buffer.length(start, BLOCK) : buffer.length(stop, BLOCK)]
    scales = entry[SCALES][column :: len(form.moments)]
    return codes, scales[start // BLOCK : -(-stop // BLOCK)].unsqueeze(1)


def _rows(flat: Tensor, count: int, width: int) -> Tensor:
    return pad(flat, (0, count * width - flat.numel())).reshape(count, width)


def _decoded(entry: Entry, key: str, shape: Dims, device: torch.device | None) -> Tensor:
    """Return a moment as a floating tensor: itself if it is one, or else bf16 on `device`."""
    value: Tensor = entry[key]
    if not _holds_codes(value):
        return value
    form, layout = _coded_format(entry, shape), recorded_layout(entry, shape)
    codec = CODECS[form.bits][MOMENTS.index(key)]
    decoded = layout.empty(torch.bfloat16, device or value.device)
    for start, stop in chunks(layout.numel):
        codes, scales = _parts(entry, form, key, start, stop)
        rows = _rows(codes, len(scales), BLOCK * form.bits // 8)
        values = codec.decode(rows, scales.to(rows.device)).view(-1)[: stop - start]
        layout.flat(decoded)[start:stop] = halves.round_nearest(values, torch.bfloat16)
    return decoded


def _encode(live: Entry, form: AdamFormat, key: str, value: Tensor, layout: Layout) -> None:
    codec, device = CODECS[form.bits][MOMENTS.index(key)], live[key].device
    for start, stop in chunks(layout.numel):
        codes, scales = _parts(live, form, key, start, stop)
        rows = _rows(read_run(value, layout, start, stop, device), len(scales), BLOCK)
        new_codes, new_scales = codec.encode(rows, None)
        codes.copy_(new_codes.view(-1)[: len(codes)])
        scales.copy_(new_scales)


class AdamKeeper(Keeper):
    keys = Keeper.keys | {*MOMENTS, SCALES}
    shaped_keys = Keeper.shaped_keys | {*MOMENTS}

    def _check(self, entry: Entry, form: Format, shape: Dims) -> None:
        for key in MOMENTS if MOMENTS[2] in entry else MOMENTS[:2]:
            if _holds_codes(entry.get(key)) and not form.is_complex:
                _coded_format(entry, shape)
                continue
            value = check_tensor(entry, key, shape)
            if not (value.is_complex() if form.is_complex else value.is_floating_point()):
                kind = "complex" if form.is_complex else "floating"
                raise StateError(f"'{key}' has dtype {value.dtype}, where a {kind} one is needed")

    def _fill(self, live: Entry, entry: Entry, form: Format, layout: Layout) -> None:
        assert isinstance(form, AdamFormat)
        device = live["step"].device
        for key in MOMENTS:
            if key not in entry:
                continue
            value = _decoded(entry, key, layout.shape, device).detach()
            if key not in form.moments:
                # As in torch, the maximum waits for amsgrad to be switched on again.
                live[key] = value.to(device, copy=True)
            elif form.is_quantised:
                _encode(live, form, key, value, layout)
            else:
                live[key].copy_(value)

    def _save(self, entry: Entry, form: Format, shape: Dims, device: torch.device | None) -> Entry:
        saved = {k: _decoded(entry, k, shape, device).to(device) for k in MOMENTS if k in entry}
        _, second, maximum = MOMENTS
        if maximum in form.keys and second in saved and maximum not in saved:
            # amsgrad was switched on after this parameter's last step. Its next would start at 0.
            saved[maximum] = torch.zeros_like(saved[second])
        return saved
