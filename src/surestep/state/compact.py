"""The compact saved form: a slot's codes and scales as one tensor of bytes, under torch's key.

Distributed checkpoint copies into whatever the loading optimizer would save, casts freely, and may
drop any key that is not live. So each tensor here describes itself, and its shape differs from that
of every other form. A mismatch is then an error, and never a cast. A later version must keep that.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from surestep.rules.declarations import Code, Slot
from surestep.state.codecs import FINE_TOP
from surestep.state.coded import CodedTensor, Store
from surestep.state.encoding import Encoding
from surestep.state.formats import BLOCK, SCALE_DTYPES, Format, coded_buffers
from surestep.state.keeper import StateError, check_readable
from surestep.state.layout import Dims, Layout

VERSION_KEY, VERSION = "compact_version", 2
"""Saved in each group, since distributed checkpoint drops unknown keys at the top."""

_WHOLE_SHAPE = "surestep_shape"
"""An attribute of a tensor whose rows fold several dimensions, which its own shape cannot tell."""

_BLOCK_BYTES = {
    bits: [buffer.nbytes(BLOCK, BLOCK) for buffer in coded_buffers("", bits)]
    for bits in SCALE_DTYPES
}
"""The bytes of one block's codes, and of its scale."""


def version_for(form: Format) -> int:
    """Return the first version that can hold this format. The second added the fine code."""
    widths = getattr(form, "widths", {})
    return 1 + any(s.code(widths[s.key]) == Code.FINE for s in getattr(form, "slots", ()))


def leading_dims(shape: Dims) -> int | None:
    """Return the most dimensions that can be kept, so that the others fold into whole blocks."""
    kept = range(len(shape) - 1, 0, -1)
    return next((count for count in kept if math.prod(shape[count:]) % BLOCK == 0), None)


def rows_shape(shape: Dims, bits: int) -> Dims | None:
    """Return the shape of the form that can be sharded, if a parameter of this shape has one."""
    if (kept := leading_dims(shape)) is None:
        return None
    return *shape[:kept], math.prod(shape[kept:]) // BLOCK, sum(_BLOCK_BYTES[bits])


def saved_shapes(shape: Dims) -> list[Dims | None]:
    """Return every shape in which a sharded parameter's slots and residual may be saved."""
    return [shape, (*shape, 1), *(rows_shape(shape, bits) for bits in _BLOCK_BYTES)]


def pack(coded: CodedTensor, device: torch.device | None) -> Tensor:
    """Return a copy of a whole CodedTensor's bytes, by rows of blocks or else behind a header."""
    encoding, packed = coded.store.encoding, coded.packed.to(device)
    layout = encoding.layout
    if layout.is_row_major and (shape := rows_shape(layout.shape, encoding.bits)):
        parts = zip(encoding.split(packed), _BLOCK_BYTES[encoding.bits])
        rows = torch.cat([part.view(torch.uint8).view(*shape[:-1], n) for part, n in parts], -1)
        if len(shape) - 1 < len(layout.shape):
            setattr(rows, _WHOLE_SHAPE, layout.shape)
        return rows
    header = torch.tensor([*layout.shape, *layout.order], device=packed.device)
    # As one row, or DeepSpeed's converter would cut a partition's values out of it, and not fail.
    return torch.cat([header.view(torch.uint8), packed])[None]


def unpack(slot: Slot, saved: Tensor, shape: Dims) -> CodedTensor:
    """Undo `pack`, or raise StateError."""
    check_readable(key := slot.key, saved)
    if (found := getattr(saved, _WHOLE_SHAPE, shape)) != shape:
        raise StateError(f"'{key}' has shape {found}, where {shape} is needed")
    encoding, packed = _contents(slot, saved, shape)
    codes, scales = encoding.split(packed)
    if not slot.signed and (scales < 0).any():
        raise StateError(f"'{key}' has negative scales, which a second moment cannot have")
    # Version 1 had the signed code here, and a flattened checkpoint loses the version.
    if encoding.code == Code.FINE and ((codes & 0x7F) > FINE_TOP).any():
        encoding = replace(encoding, code=Code.SIGNED)
    return CodedTensor(Store(encoding, packed))


def _contents(slot: Slot, saved: Tensor, shape: Dims) -> tuple[Encoding, Tensor]:
    key = slot.key
    header_bytes = 16 * len(shape)
    for bits, sizes in _BLOCK_BYTES.items():
        encoding = Encoding(bits, slot.code(bits), Layout.row_major(shape))
        if saved.shape == rows_shape(shape, bits):
            return encoding, torch.cat([part.reshape(-1) for part in saved.split(sizes, -1)])
        if saved.shape == (1, header_bytes + encoding.nbytes):
            layout = _header_layout(key, saved[0, :header_bytes], shape)
            return replace(encoding, layout=layout), saved[0, header_bytes:].clone()
    raise StateError(
        f"'{key}' holds integers of shape {tuple(saved.shape)}, where floating values of shape "
        f"{shape}, or their compact form, are needed"
    )


def _header_layout(key: str, header: Tensor, shape: Dims) -> Layout:
    numbers = header.clone().view(torch.int64).tolist()
    found, order = tuple(numbers[: len(shape)]), tuple(numbers[len(shape) :])
    if found != shape:
        raise StateError(f"'{key}' has shape {found}, where {shape} is needed")
    if sorted(order) != list(range(len(shape))):
        raise StateError(f"'{key}' has a damaged header: {order} is no order of dimensions")
    return Layout(shape, order)
