"""MicroAdam's state. It is saved as it is, integers included."""

import torch
from torch import Tensor

from surestep.state.formats import INDICES, MICRO_KEYS, ORDER, SHARD, Format
from surestep.state.keeper import (
    Entry,
    Keeper,
    Saving,
    StateError,
    check_readable,
    check_tensor,
    recorded_layout,
)
from surestep.state.layout import Dims, Layout

FORMAT_VERSION = 1
"""Saved in each group. Raise it, and migrate in `MicroAdam._loaded_group`, if the state changes."""


class MicroKeeper(Keeper):
    keys = Keeper.keys | {*MICRO_KEYS, SHARD}
    local_keys = frozenset(MICRO_KEYS)

    def layout(self, entry: Entry, weight: Tensor, form: Format) -> Layout:
        # The window cannot be cut into other blocks. So the state keeps its order, and a weight
        # that has changed its own is staged.
        return (
            recorded_layout(entry, tuple(weight.shape)) if INDICES in entry else Layout.of(weight)
        )

    def upgraded(self, entry: Entry, shape: Dims) -> Entry:
        entry, indices = super().upgraded(entry, shape), entry.get(INDICES)
        if isinstance(indices, Tensor) and indices.dtype in (torch.int32, torch.float16):
            check_readable(INDICES, indices)
            if indices.nbytes > indices.untyped_storage().nbytes():  # Its copy could be vast.
                raise StateError(f"'{INDICES}' is an expanded view")
            narrow = indices.to(torch.int16)
            # One that is no int16 stays out of range.
            return entry | {INDICES: narrow.masked_fill_(narrow != indices, -1)}
        return entry

    def _check(self, entry: Entry, form: Format, shape: Dims) -> None:
        layout = recorded_layout(entry, shape)
        for buffer in form.buffers:
            if buffer.key in MICRO_KEYS:
                check_tensor(entry, buffer.key, form.shape(buffer, layout), buffer.dtype)
        indices, count = entry[INDICES], form.count(layout)
        if count:
            lowest, highest = indices.aminmax()
            in_last_block = indices[-form.buffers[0].per_block :].max()
            if lowest < 0 or highest >= form.block or in_last_block > (count - 1) % form.block:
                raise StateError(f"'{INDICES}' holds positions outside their blocks")

    def _save(self, entry: Entry, form: Format, shape: Dims, how: Saving) -> Entry:
        saved = {key: entry[key].to(how.device) for key in MICRO_KEYS if key in entry}
        saved |= {
            key: entry[key].to(saved[INDICES].device) for key in (ORDER, SHARD) if key in entry
        }
        return saved
