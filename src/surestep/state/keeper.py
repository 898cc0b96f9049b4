"""A parameter's state in its two forms: live, as kernels need it, and saved.

Anyone may write into `optimizer.state`, and kernels take raw addresses. So a value reaches a kernel
only if `unusable` does not list it. An entry with any other is checked, and then converted.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Set
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from surestep.state import counter
from surestep.state.encoding import Converter, chunks
from surestep.state.formats import ORDER, REAL_DTYPES, RESIDUAL, Buffer, Format
from surestep.state.layout import Dims, Layout, fits_storage, has_address, is_lazy, read_run

Entry = dict[str, Any]

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_READABLE_DTYPES = frozenset((*REAL_DTYPES, *_INTEGERS, torch.bool))


class StateError(ValueError):
    """An entry does not fit its parameter."""


class Target(NamedTuple):
    """How and where one parameter's live state is kept."""

    form: Format
    layout: Layout
    device: torch.device


class Saving(NamedTuple):
    """How to save one parameter's state."""

    device: torch.device | None
    """Where the tensors go. None leaves them where they are."""
    compact: bool
    layout: Layout
    """The weight's."""
    coded_layout: Layout | None
    """The layout in which codes are saved as they are, or None to decode them."""
    converter: Converter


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


def check_shape(key: str, value: Tensor, shape: Dims) -> None:
    if value.shape != shape:
        raise StateError(f"'{key}' has shape {tuple(value.shape)}, where {shape} is needed")


def check_tensor(entry: Entry, key: str, shape: Dims, dtype: torch.dtype | None = None) -> Tensor:
    """Return `entry[key]` if it is an ordinary tensor of this shape, and of this dtype if given."""
    if key not in entry:
        raise StateError(f"'{key}' is missing")
    value = entry[key]
    if not isinstance(value, Tensor):
        raise StateError(f"'{key}' is a {type(value).__name__}, not a tensor")
    check_readable(key, value)
    check_shape(key, value, shape)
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


def step_of(entry: Entry) -> int:
    """Return a checked entry's count of steps."""
    return int(entry.get("step", 0))


def is_plain(value: object, dtype: torch.dtype, device: torch.device) -> bool:
    """Say whether `value` is a tensor whose memory a kernel may read and write."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, counter.OnDevice)
        and (value.dtype, value.device, value.layout) == (dtype, device, torch.strided)
        and not (value.is_inference() or is_lazy(value))
        and fits_storage(value)
    )


class Keeper(ABC):
    """Creates, checks, converts and saves one optimizer's kind of state."""

    keys: frozenset[str] = frozenset(("step", RESIDUAL, ORDER))
    """Every key that this optimizer's state may have, in any format and form."""
    shaped_keys: frozenset[str] = frozenset((RESIDUAL,))
    """The keys that are saved in the parameter's shape."""
    local_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys that are saved as they are, and so fit only the shard that they were made for."""

    def required_keys(self, form: Format) -> list[str]:
        """Return the keys that a checkpoint must have."""
        return [key for key in form.keys if key != RESIDUAL]

    def layout(self, entry: Entry, weight: Tensor, form: Format) -> Layout:
        """Return the order in which a step walks `weight`."""
        return Layout.row_major(tuple(weight.shape)) if form.is_row_major else Layout.of(weight)

    def upgraded(self, entry: Entry, shape: Dims) -> Entry:
        """Return an entry with the stored bytes of its saved form as tensors that can be read."""
        value = entry.get(RESIDUAL)
        if isinstance(value, Tensor) and value.dtype == torch.int8:
            check_readable(RESIDUAL, value)
            if shape and value.shape == (*shape, 1):  # A scalar's compact form is its live form.
                return entry | {RESIDUAL: value.squeeze(-1).to(torch.bfloat16).div_(256)}
        return entry

    def normalised(self, entry: Entry, form: Format, shape: Dims) -> Entry:
        """Return an entry in any saved form, also another library's, in our terms."""
        return self.upgraded(entry, shape)

    def has_edits(self, entry: Entry, form: Format) -> bool:
        """Say whether some tensor holds values that `convert` has yet to encode."""
        return False

    @abstractmethod
    def _check(self, entry: Entry, form: Format, shape: Dims) -> None: ...

    @abstractmethod
    def _save(self, entry: Entry, form: Format, shape: Dims, how: Saving) -> Entry:
        """Return the saved form of all but the step counter and the residual."""

    def _is_usable(self, value: Any, buffer: Buffer, target: Target) -> bool:
        form, layout, device = target
        return (
            is_plain(value, buffer.dtype, device)
            and value.shape == form.shape(buffer, layout)
            and (layout.is_dense(value) if buffer.shaped else value.is_contiguous())
        )

    def _made_anew(
        self, value: Any, buffer: Buffer, target: Target, converter: Converter
    ) -> Tensor:
        """Return a live copy of a checked value, or a fresh one for None."""
        form, layout, device = target
        live = form.zeros(buffer, layout, device)
        return live if value is None else live.copy_(value.detach())

    def unusable(self, entry: Entry, target: Target) -> set[str]:
        """Return the keys that must be created, converted or removed before a kernel may run."""
        form, layout, device = target
        keys = {
            key
            for key, buffer in form.homes.items()
            if not self._is_usable(entry.get(key), buffer, target)
        }
        # Optimizers that share their state between processes give the counter the shape (1,).
        step: Any = entry.get("step")
        if not (is_plain(step, torch.float32, device) and step.numel() == 1):
            keys.add("step")
        if RESIDUAL in entry and not form.compensated:
            keys.add(RESIDUAL)
        if not form.records_order:
            keys |= entry.keys() & {ORDER}
        elif recorded_layout(entry, layout.shape) != layout:
            keys |= {ORDER, RESIDUAL}
        return keys

    def check(self, entry: Entry, form: Format, shape: Dims) -> None:
        """Raise StateError unless `convert` can take `entry`, which is live or saved."""
        self._check(entry, form, shape)
        step = entry.get("step")
        if isinstance(step, Tensor):
            check_readable("step", step)
            step = step.item() if step.numel() == 1 else step
        if not isinstance(step, Real) or step < 0 or not step <= counter.LARGEST or step % 1:
            raise StateError(f"'step' is {step!r}, where a count of steps is needed")
        recorded_layout(entry, shape)
        if RESIDUAL in entry:
            if _is_floating(entry[RESIDUAL]):
                check_tensor(entry, RESIDUAL, shape)
            else:
                check_tensor(entry, RESIDUAL, (math.prod(shape),), torch.int8)

    def convert(self, entry: Entry, target: Target, keys: Set[str], converter: Converter) -> Entry:
        """Return a checked or empty entry as a live one. Only `keys` get new memory."""
        form, layout, device = target
        live: Entry = dict.fromkeys(form.keys)
        live |= {key: value for key, value in entry.items() if key not in keys}
        with torch.inference_mode(False), torch.no_grad():
            if "step" in keys:
                live["step"] = counter.new(float(entry.get("step", 0)), device)
            for key in keys & form.homes.keys():
                value = None if key == RESIDUAL else entry.get(key)
                live[key] = self._made_anew(value, form.homes[key], target, converter)
            if ORDER in keys and form.records_order and not layout.is_row_major:
                live[ORDER] = torch.tensor(layout.order, device="cpu")
        if form.compensated and RESIDUAL in keys and RESIDUAL in entry:
            saved = saved_residual(entry, layout.shape, device)
            for start, stop in chunks(0, layout.numel):
                run = read_run(saved, layout, start, stop, device)
                live[RESIDUAL][start:stop] = residual_units(run)
        return live

    def fresh_like(self, entry: Entry, form: Format) -> Entry:
        """Return new state like this live one. Call it outside inference mode."""
        homes, step = form.homes, counter.new(0, entry["step"].device)
        return {
            k: step if k == "step" else self._zeros_like(v) if k in homes else v.clone()
            for k, v in entry.items()
        }

    def _zeros_like(self, value: Tensor) -> Tensor:
        return torch.zeros_like(value)

    def save(self, entry: Entry, form: Format, shape: Dims, how: Saving) -> Entry:
        """Return the saved form of this keeper's keys. It shares memory where it can."""
        entry = self.normalised(entry, form, shape)
        saved = {"step": entry["step"]} if "step" in entry else {}
        if isinstance(step := saved.get("step"), Tensor) and step.shape == (1,):
            saved["step"] = step[0]
        saved.update(self._save(entry, form, shape, how))
        if RESIDUAL in entry:
            value = saved_residual(entry, shape, how.device)
            # With one more dimension, distributed checkpoint cannot cast one form to the other.
            saved[RESIDUAL] = (
                residual_units(value)[..., None].contiguous() if how.compact else value
            )
        return saved


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def residual_units(saved: Tensor) -> Tensor:
    """Return values of a saved residual as the kernels keep them."""
    return (saved * 256).nan_to_num_().round_().clamp_(-128, 127).to(torch.int8)


def saved_residual(entry: Entry, shape: Dims, device: torch.device | None) -> Tensor:
    """Return the residual in the weight's shape, in units of its last place."""
    residual: Tensor = entry[RESIDUAL]
    if residual.is_floating_point():
        return residual.to(device)
    layout = recorded_layout(entry, shape)
    saved = layout.empty(torch.bfloat16, device or residual.device)
    layout.flat(saved).copy_(check_tensor(entry, RESIDUAL, (layout.numel,))).div_(256)
    return saved
