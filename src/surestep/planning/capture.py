"""What a step needs in order to be captured in a CUDA graph."""

from collections.abc import Iterable

import torch

from surestep.backends.contract import Hyper
from surestep.planning.batches import Batch
from surestep.state.coded import CodedTensor
from surestep.state.keeper import Entry


def is_active() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def write_edits_through(entries: Iterable[Entry]) -> None:
    """A replay runs no Python, so from now on an edit cannot wait for a step to encode it."""
    for entry in entries:
        for value in entry.values() if isinstance(entry, dict) else ():
            if isinstance(value, CodedTensor):
                value.store.is_captured = True


def check(batches: list[Batch] | None, hyper: Hyper) -> None:
    """Raise unless a replay would do what a step does. `batches` is None if the plan is stale."""
    if batches is None:
        raise RuntimeError(
            "Take one ordinary step before capturing a CUDA graph, with gradients for the same "
            "parameters and after any load_state_dict. A capture cannot create or convert state."
        )
    for batch in batches:
        device, choice = batch.route.device, batch.route.choice
        if choice.name != "triton":
            raise RuntimeError(
                f"Only the triton backend can be captured in a CUDA graph, and some parameters on "
                f"{device} use {choice.name}. surestep.describe(optimizer) says which and why."
            )
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            raise RuntimeError(
                f"A CUDA graph holds one device's work, so its replays would skip the parameters "
                f"on {device}. Use one optimizer and one graph for each device."
            )
        for group in batch.groups:
            lr = hyper.remote.get((group, batch.route.variant.rule.columns()["lr"]))
            if lr is None or lr.device != device:
                raise RuntimeError(
                    f"A CUDA graph would freeze the lr of group {group}, and ignore any schedule. "
                    f"Pass lr=torch.tensor(value, device='{device}')."
                )
