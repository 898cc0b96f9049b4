"""Add a compensated weight's residual to it, for export or after a cast to a wider dtype."""

import warnings

import torch
from torch import Tensor

from surestep.state import halves
from surestep.state.encoding import chunks
from surestep.state.formats import HALF_DTYPES, RESIDUAL
from surestep.state.keeper import Entry, residual_units, saved_residual
from surestep.state.layout import Layout, read_run

_MARK = "surestep_weight_dtype"


def mark(entry: Entry, weight: Tensor) -> None:
    """Note whose last place the residual counts. A key would break distributed checkpoints."""
    if RESIDUAL in entry:
        if counted_dtype(entry, weight) != weight.dtype:
            entry[RESIDUAL].zero_()
        setattr(entry[RESIDUAL], _MARK, weight.dtype)


def counted_dtype(entry: Entry, weight: Tensor) -> torch.dtype | None:
    """Return the dtype whose last place the entry's residual counts, if that is known."""
    return getattr(entry[RESIDUAL], _MARK, weight.dtype if weight.dtype in HALF_DTYPES else None)


def hand_over(weight: Tensor, entry: Entry) -> None:
    """Add an entry's residual to a weight that has become wide enough to hold it."""
    is_outgrown = RESIDUAL in entry and weight.dtype in (torch.float32, torch.float64)
    if is_outgrown and (dtype := counted_dtype(entry, weight)):
        add_to(weight, entry, dtype)


def warn_if_lost(entry: Entry, weight: Tensor) -> None:
    """Warn if a weight has been cast, and its residual cannot be carried over."""
    if RESIDUAL not in entry or (counted := counted_dtype(entry, weight)) == weight.dtype:
        return
    if counted is None:
        reason = (
            "it does not record whether they were bf16 or fp16. To keep it, load the checkpoint "
            "into the 16-bit model and then cast that. If the weights came from "
            "surestep.fp32_state_dict(), they hold it already"
        )
    elif weight.dtype in HALF_DTYPES:
        reason = f"it is {counted}'s. To keep what fits, cast from surestep.fp32_state_dict()"
    else:
        return
    if entry[RESIDUAL].any():
        warnings.warn(
            f"The compensation of 16-bit weights is dropped, since they are now {weight.dtype} and "
            f"{reason}.",
            stacklevel=2,
        )


def add_to(wide: Tensor, entry: Entry, dtype: torch.dtype) -> None:
    """Add the residual in place. A value that `dtype` cannot hold is newer than it, and stays."""
    layout = Layout.of(wide)
    saved = saved_residual(entry, layout.shape, wide.device)
    for start, stop in chunks(0, layout.numel):
        units = residual_units(read_run(saved, layout, start, stop, wide.device))
        boxes = layout.boxes(wide, start, stop)
        for box, part in zip(boxes, units.split([box.numel() for box in boxes])):
            narrow = box.to(dtype)
            box.copy_(torch.where(narrow == box, halves.join(narrow, part.view(box.shape)), box))


def split_into(narrow: Tensor, values: Tensor) -> Tensor:
    """Round values into a dense 16-bit tensor. Return the residual, in its saved form."""
    layout = Layout.of(narrow)
    rest = layout.empty(torch.bfloat16, narrow.device)
    for start, stop in chunks(0, layout.numel):
        run = read_run(values, layout, start, stop, narrow.device)
        nearest, units = halves.split(run, narrow.dtype, 0x8000)
        layout.flat(narrow)[start:stop], layout.flat(rest)[start:stop] = nearest, units / 256
    return rest
