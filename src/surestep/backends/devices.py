"""What differs between CUDA, Intel and Apple GPUs and the CPU, other than their kernels."""

import errno
import math
from functools import cache
from typing import Any

import torch

_WITH_STREAMS = ("cuda", "xpu")


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no fp64, and nor have most of Intel's."""
    is_intel = device.type == "xpu"
    lacks_it = is_intel and not getattr(torch.xpu.get_device_properties(device), "has_fp64", False)
    return torch.float32 if lacks_it or device.type == "mps" else torch.float64


def current_stream(device: torch.device) -> Any:
    """Return the stream on which work is queued, or None for a device without streams."""
    has_streams = device.type in _WITH_STREAMS
    return getattr(torch, device.type).current_stream(device) if has_streams else None


def in_use(table: torch.Tensor) -> torch.Tensor:
    """Return a lasting table, whose memory now outlives the current stream's work."""
    if (stream := current_stream(table.device)) is not None:
        table.record_stream(stream)
    return table


def is_capturing() -> bool:
    """Say whether a CUDA graph is being captured."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def send_to_host(value: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Queue a copy. Return it, and an event that follows it, or None if it can be read at once."""
    stream = current_stream(value.device)
    if stream is None and value.device.type != "mps":
        return value, None
    copy = value.to("cpu", non_blocking=True)
    if stream is not None:
        return copy, stream.record_event()
    (event := torch.mps.Event()).record()
    return copy, event


def free_bytes(device: torch.device) -> float:
    """Return what torch could still allocate, or infinity if it does not say."""
    module: Any = getattr(torch, device.type, None)
    try:
        if device.type == "mps":
            return float(module.recommended_max_memory() - module.current_allocated_memory())
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return float(module.mem_get_info(device)[0] + cached)
    except (AttributeError, RuntimeError):
        return math.inf


def shortage(error: BaseException | None) -> BaseException | None:
    """Return the lack of memory that caused an error, if one did."""
    while error is not None:
        # Those of torch's CPU and Apple allocators and of a GPU's driver are plain RuntimeErrors.
        text = str(error) if type(error) is RuntimeError else ""
        if (
            isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or "allocate memory" in text
            or "out of memory" in text
        ):
            return error
        error = error.__cause__
    return None
