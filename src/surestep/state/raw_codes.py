"""Read the live 8-bit and 4-bit state of release 0.1.0, which its pickled optimizers hold.

Each slot was a flat tensor of uint8 codes. One more tensor had the scales of all, block by block.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from surestep.rules.declarations import Slot
from surestep.state.coded import CodedTensor, Store
from surestep.state.encoding import Encoding
from surestep.state.formats import BLOCK, SCALE_DTYPES
from surestep.state.keeper import Entry, StateError, check_tensor, recorded_layout
from surestep.state.layout import Dims

SCALES = "scales"
_WIDTHS = {dtype: bits for bits, dtype in SCALE_DTYPES.items()}


def wrapped(entry: Entry, slots: Sequence[Slot], shape: Dims) -> Entry:
    """Return the entry with any such codes in CodedTensors, and without their scales."""
    scales = entry.get(SCALES)
    coded = [
        (column, slot)
        for column, slot in enumerate(slots)
        if isinstance(value := entry.get(slot.key), Tensor) and value.dtype == torch.uint8
    ]
    if not coded or SCALES not in entry:
        return entry
    if not isinstance(scales, Tensor) or scales.dtype not in _WIDTHS:
        raise StateError(f"'{coded[0][1].key}' holds integers, where floating values are needed")
    blocks = -(-math.prod(shape) // BLOCK)
    columns = max(scales.numel() // max(blocks, 1), coded[-1][0] + 1)
    check_tensor(entry, SCALES, (blocks * columns,))
    result = {key: value for key, value in entry.items() if key != SCALES}
    for column, slot in coded:
        encoding = Encoding(_WIDTHS[scales.dtype], slot.signed, recorded_layout(entry, shape))
        lengths = [part.shape for part in encoding.split(encoding.zeros(torch.device("meta")))]
        codes = check_tensor(entry, slot.key, tuple(lengths[0]))
        packed = encoding.zeros(codes.device)
        for part, source in zip(encoding.split(packed), (codes, scales[column::columns])):
            part.copy_(source.detach())
        result[slot.key] = CodedTensor(Store(encoding, packed))
    return result
