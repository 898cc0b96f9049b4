"""What earlier releases saved, in today's terms.

Their state dicts need nothing: torch's form, MicroAdam's version 1 and the compact version 1 are
still read as they are. An 8-bit momentum of 0.2.0 has the signed code. Its pickle names that, and
`state.compact` tells it from the bytes, so it is converted like state of any other format.

Their pickles also name these, which must stay where they are: the public classes,
`optimizers.in_backward.BackwardHandle`, `state.coded.rebuild`, `_CompiledForward` and `_Compiler`
in `compile.blocks`, and `groups.options.Options`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from surestep.rules.declarations import Code, Rule
from surestep.state.coded import CodedTensor, Store
from surestep.state.encoding import Encoding
from surestep.state.formats import BLOCK, SCALE_DTYPES
from surestep.state.keeper import Entry, StateError, check_tensor, recorded_layout

SCALES = "scales"
_WIDTHS = {dtype: bits for bits, dtype in SCALE_DTYPES.items()}


def pickled_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Return what a pickled optimizer holds beside torch's attributes."""

    def options(fields: dict[str, Any]) -> dict[str, Any]:
        # Up to 0.2.0 the CPU backend was also called "numba".
        return fields | {"backend": fields["backend"].replace("numba", "llvm")}

    # 0.1.0 lacks "unlisted" and "clipping". In 0.2.0 an unlisted group has a third item.
    return (
        {"clipping": {}}
        | saved
        | {
            "options": list(map(options, saved["options"])),
            "unlisted": [
                (group, options(fields)) for group, fields, *_ in saved.get("unlisted", ())
            ],
        }
    )


def pickled_state(entry: Entry, rule: type[Rule], weight: Tensor) -> Entry:
    """Return a live entry with the 8-bit and 4-bit codes of 0.1.0 in CodedTensors.

    Each slot was a flat tensor of uint8 codes. One more tensor had all scales, block by block.
    """
    slots, shape = getattr(rule, "state", ()), tuple(weight.shape)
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
        encoding = Encoding(_WIDTHS[scales.dtype], Code(slot.signed), recorded_layout(entry, shape))
        lengths = [part.shape for part in encoding.split(encoding.zeros(torch.device("meta")))]
        codes = check_tensor(entry, slot.key, tuple(lengths[0]))
        packed = encoding.zeros(codes.device)
        for part, source in zip(encoding.split(packed), (codes, scales[column::columns])):
            part.copy_(source.detach())
        result[slot.key] = CodedTensor(Store(encoding, packed))
    return result
