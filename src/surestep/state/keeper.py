"""A parameter's state in its two forms: live, as kernels need it, and saved.

Anyone may write into `optimizer.state`, and kernels take raw addresses. So an entry reaches a
kernel only if `is_ready` accepts it; any other is checked, then converted by `adopt`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from surestep.state.formats import ORDER, REAL_DTYPES, RESIDUAL, SCALES, Format
from surestep.state.layout import Dims, Layout, fits_storage, has_address, is_lazy

Entry = dict[str, Any]

CHUNK = 2**18
"""Elements converted at a time, which bounds the temporaries of saving and loading."""

MOST_STEPS = 2**62
"""Kernels count in int64, and this stays in its range when it is rounded to fp32."""

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_READABLE_DTYPES = frozenset((*REAL_DTYPES, *_INTEGERS, torch.bool))


class StateError(ValueError):
    """An entry does not fit its parameter."""


def chunks(count: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + CHUNK, count)) for start in range(0, count, CHUNK))


def check_readable(key: object, value: Tensor) -> None:
    """Refuse a tensor on which plain operations would raise, or read outside its memory."""
    if not has_address(value):
        raise StateError(f"'{key}' is a {type(value).__name__}, not a plain tensor")
    if value.layout != torch.strided or value.is_meta or value.is_nested or value.is_quantized:
        raise StateError(f"'{key}' is not a dense tensor that holds data")
    if value.dtype not in _READABLE_DTYPES:
        raise StateError(f"'{key}' has dtype {value.dtype}, which is not supported")
    if not fits_storage(value) or (value.numel() > 0 and value.data_ptr() == 0):
        raise StateError(f"the storage of '{key}' has been freed or shrunk")


def check_tensor(entry: Entry, key: str, shape: Dims, dtype: torch.dtype | None = None) -> Tensor:
    """Return `entry[key]` if it is an ordinary tensor of this shape, and of this dtype if given."""
    if key not in entry:
        raise StateError(f"'{key}' is missing")
    value = entry[key]
    if not isinstance(value, Tensor):
        raise StateError(f"'{key}' is a {type(value).__name__}, not a tensor")
    check_readable(key, value)
    if value.shape != shape:
        raise StateError(f"'{key}' has shape {tuple(value.shape)}, where {shape} is needed")
    if dtype is not None and value.dtype != dtype:
        raise StateError(f"'{key}' has dtype {value.dtype}, where {dtype} is needed")
    return value


def recorded_layout(entry: Entry, shape: Dims) -> Layout:
    """Return the layout that the entry's flat tensors follow."""
    row_major = tuple(range(len(shape)))
    if ORDER not in entry:
        return Layout(shape, row_major)
    order = check_tensor(entry, ORDER, (len(shape),)).tolist()
    if entry[ORDER].is_complex() or tuple(sorted(order)) != row_major:
        raise StateError(f"'{ORDER}' is {order}, which is no order of {len(shape)} dimensions")
    return Layout(shape, tuple(map(int, order)))


def _is_usable(value: object, dtype: torch.dtype, shape: Dims, device: torch.device) -> bool:
    return (
        type(value) is Tensor
        and (value.dtype, value.device, value.layout) == (dtype, device, torch.strided)
        and value.shape == shape
        and not (value.is_inference() or is_lazy(value))
        and fits_storage(value)
    )


class Keeper(ABC):
    """Creates, checks, converts and saves one optimizer's kind of state."""

    keys: ClassVar[frozenset[str]] = frozenset(("step", RESIDUAL, ORDER))
    """Every key that this optimizer's state may have, in any format and form."""
    shaped_keys: ClassVar[frozenset[str]] = frozenset((RESIDUAL,))
    """The keys that are saved in the parameter's shape."""
    local_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys that are saved as they are, and so fit only the shard that they were made for."""

    def required_keys(self, form: Format) -> list[str]:
        """Return the keys that a checkpoint must have."""
        return [key for key in form.keys if key not in (RESIDUAL, SCALES)]

    def layout(self, entry: Entry, weight: Tensor) -> Layout:
        """Return the order in which a step walks `weight`."""
        return Layout.of(weight)

    @abstractmethod
    def _check(self, entry: Entry, form: Format, shape: Dims) -> None: ...

    @abstractmethod
    def _fill(self, live: Entry, entry: Entry, form: Format, layout: Layout) -> None:
        """Copy the state in `entry` into the fresh entry `live`."""

    @abstractmethod
    def _save(self, entry: Entry, form: Format, shape: Dims, device: torch.device | None) -> Entry:
        """Return the saved form of all but the step counter and the residual."""

    def is_ready(self, entry: Entry, form: Format, layout: Layout, device: torch.device) -> bool:
        if not _is_usable(entry.get("step"), torch.float32, (), device):
            return False
        for buffer in form.buffers:
            value: Any = entry.get(buffer.key)
            if not _is_usable(value, buffer.dtype, form.shape(buffer, layout), device):
                return False
            if not (layout.is_dense(value) if buffer.shaped else value.is_contiguous()):
                return False
        if not form.compensated and RESIDUAL in entry:
            return False
        return not form.records_order or recorded_layout(entry, layout.shape) == layout

    def fresh(self, form: Format, layout: Layout, device: torch.device) -> Entry:
        with torch.inference_mode(False):
            entry = {"step": torch.zeros((), dtype=torch.float32, device=device)}
            entry.update({b.key: form.zeros(b, layout, device) for b in form.buffers})
            if form.records_order and not layout.is_row_major:
                entry[ORDER] = torch.tensor(layout.order, device="cpu")
        return entry

    def check(self, entry: Entry, form: Format, shape: Dims) -> None:
        """Raise StateError unless `adopt` can convert `entry`, which is live or saved."""
        self._check(entry, form, shape)
        step = entry.get("step")
        if isinstance(step, Tensor):
            check_readable("step", step)
            step = step.item() if step.numel() == 1 else step
        if not isinstance(step, Real) or step < 0 or not step <= MOST_STEPS or step % 1:
            raise StateError(f"'step' is {step!r}, where a count of steps is needed")
        recorded_layout(entry, shape)
        if RESIDUAL in entry:
            if _is_floating(entry[RESIDUAL]):
                check_tensor(entry, RESIDUAL, shape)
            else:
                check_tensor(entry, RESIDUAL, (math.prod(shape),), torch.int8)

    def adopt(self, entry: Entry, form: Format, layout: Layout, device: torch.device) -> Entry:
        """Return a checked entry as a live one that shares no memory with it."""
        live = self.fresh(form, layout, device)
        live["step"].fill_(float(entry["step"]))
        self._fill(live, entry, form, layout)
        if form.compensated and RESIDUAL in entry:
            saved = _saved_residual(entry, layout.shape, device)
            for start, stop in chunks(layout.numel):
                units = read_run(saved, layout, start, stop, device) * 256
                live[RESIDUAL][start:stop] = units.nan_to_num().round().clamp(-128, 127)
        return live

    def save(self, entry: Entry, form: Format, shape: Dims, device: torch.device | None) -> Entry:
        """Return the saved form, on `device` if given. It shares memory with `entry` if it can."""
        saved = {
            key: value for key, value in entry.items() if key == "step" or key not in self.keys
        }
        saved.update(self._save(entry, form, shape, device))
        if RESIDUAL in entry:
            saved[RESIDUAL] = _saved_residual(entry, shape, device)
        return saved


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def read_run(value: Tensor, layout: Layout, start: int, stop: int, device: torch.device) -> Tensor:
    """Return elements `start` to `stop` of a tensor of any strides, in the layout's order."""
    boxes = layout.boxes(value.detach(), start, stop)
    return torch.cat([box.to(device, torch.float32).reshape(-1) for box in boxes])


def _saved_residual(entry: Entry, shape: Dims, device: torch.device | None) -> Tensor:
    """Return the residual in the weight's shape, in units of its last place."""
    residual: Tensor = entry[RESIDUAL]
    if residual.is_floating_point():
        return residual.to(device)
    layout = recorded_layout(entry, shape)
    saved = layout.empty(torch.bfloat16, device or residual.device)
    layout.flat(saved).copy_(check_tensor(entry, RESIDUAL, (layout.numel,))).div_(256)
    return saved
