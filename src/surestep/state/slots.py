"""An elementwise rule's state. Its saved form is torch's: floats of the parameter's shape."""

from collections.abc import Callable, Set
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from surestep.rules.declarations import ElementwiseRule
from surestep.rules.tracing import LARGEST_ROOT
from surestep.state import compact
from surestep.state.coded import CodedTensor, Store
from surestep.state.encoding import Converter, Encoding, chunks
from surestep.state.formats import Buffer, Format, SlotFormat, small_shape
from surestep.state.keeper import (
    Entry,
    Keeper,
    Saving,
    StateError,
    Target,
    check_readable,
    check_shape,
    check_tensor,
    is_plain,
    step_of,
)
from surestep.state.layout import Dims, Layout, has_address
from surestep.state.lookup import Lookup

_encoding = lru_cache(maxsize=4096)(Encoding)


def _is_current(value: object) -> bool:
    """Say whether `value` is a whole CodedTensor, and has no edits."""
    return isinstance(value, CodedTensor) and value.encoding is not None and value.edited is None


def _decoded(value: Any, device: torch.device | None, converter: Converter) -> Any:
    """Return a slot as a plain tensor: itself if it is one."""
    if _is_current(value):
        return value.as_bfloat16(device or value.device, converter)
    return value.clone() if isinstance(value, CodedTensor) else value


def _filled(live: Tensor, read: Callable[[int, int], Tensor], layout: Layout) -> Tensor:
    if isinstance(live, CodedTensor):
        live.store.encoding.encode(live.packed, read)
    else:
        for start, stop in chunks(0, layout.numel):
            layout.flat(live)[start:stop] = read(start, stop)
    return live


class SlotKeeper(Keeper):
    def __init__(self, rule: type[ElementwiseRule]) -> None:
        self._rule = rule
        self._slots = {slot.key: slot for slot in rule.state}
        self._optional = {s.key for s in rule.state if s.flag and s.shape != "element"}
        self.keys = Keeper.keys | {*self._slots}
        self.shaped_keys = Keeper.shaped_keys | {s.key for s in rule.state if s.shape == "element"}

    def required_keys(self, form: Format) -> list[str]:
        keys = [key for key in super().required_keys(form) if key not in self._optional]
        return keys if self._rule.counts_steps else [key for key in keys if key != "step"]

    def upgraded(self, entry: Entry, shape: Dims) -> Entry:
        entry = super().upgraded(entry, shape)
        unpacked = {
            key: compact.unpack(slot, value, shape)
            for key, slot in self._slots.items()
            if isinstance(value := entry.get(key), Tensor) and value.dtype == torch.uint8
        }
        return entry | unpacked if unpacked else entry

    def normalised(self, entry: Entry, form: Format, shape: Dims) -> Entry:
        entry = super().normalised(entry, form, shape)
        # A small slot's shape depends on the flags, so it cannot be kept while it is off.
        entry = {k: v for k, v in entry.items() if k in form.keys or k not in self._optional}
        if self._rule.counts_steps or self.keys.isdisjoint(entry):
            return entry
        # Other libraries keep no counter for this rule. Missing or None state means step 0.
        entry = {k: v for k, v in entry.items() if v is not None or k not in self._slots}
        if self._slots.keys().isdisjoint(entry):
            return entry | {"step": 0} if self._in_use(form) else {"step": 0} | entry
        return {"step": 1} | entry

    def _in_use(self, form: Format) -> list[str]:
        return [key for key in form.keys if key in self._slots]

    def _encoding(self, key: str, form: Format, layout: Layout) -> Encoding:
        assert isinstance(form, SlotFormat)
        return _encoding(form.widths[key], self._slots[key].code(form.widths[key]), layout)

    def _is_usable(self, value: Any, buffer: Buffer, target: Target) -> bool:
        form, layout, device = target
        if buffer.key not in form.coded_keys:
            return super()._is_usable(value, buffer, target)
        encoding = self._encoding(buffer.key, form, layout)
        return (
            isinstance(value, CodedTensor)
            and value.encoding == encoding
            and is_plain(value.packed, torch.uint8, device)
            and (value.packed.shape, value.packed.is_contiguous()) == ((encoding.nbytes,), True)
        )

    def has_edits(self, entry: Entry, form: Format) -> bool:
        return not all(_is_current(entry.get(key)) for key in form.coded_keys)

    def _check(self, entry: Entry, form: Format, shape: Dims) -> None:
        is_new = not self._rule.counts_steps and self._slots.keys().isdisjoint(entry)
        for key, slot in self._slots.items():
            if key not in entry and (slot.flag or is_new or key not in form.keys):
                continue
            if isinstance(value := entry.get(key), Lookup):
                if form.is_complex:
                    raise StateError(f"'{key}' is quantised, and the parameter is complex")
                continue
            if (buffer := form.homes.get(key)) and (buffer.small or buffer.every > 1):
                value = check_tensor(entry, key, form.shape(buffer, Layout.row_major(shape)))
            elif isinstance(value, CodedTensor):
                check_shape(key, value, shape)
                check_readable(key, value.packed)
                check_tensor({key: value.packed}, key, (value.store.encoding.nbytes,), torch.uint8)
            else:
                value = check_tensor(entry, key, shape)
            if not (value.is_complex() if form.is_complex else value.is_floating_point()):
                kind = "complex" if form.is_complex else "floating"
                raise StateError(f"'{key}' has dtype {value.dtype}, where a {kind} one is needed")
            may_be_negative = not (slot.signed or _is_current(value) or value.numel() == 0)
            if may_be_negative and key in form.coded_keys and value.amin() < 0:
                raise StateError(f"'{key}' has negative values, which its codes cannot hold")

    def _made_anew(
        self, value: Any, buffer: Buffer, target: Target, converter: Converter
    ) -> Tensor:
        form, layout, device = target
        if isinstance(value, Lookup):
            live = self._made_anew(None, buffer, target, converter)
            return _filled(live, lambda a, b: value.read(layout, a, b, device), layout)
        if buffer.key not in form.coded_keys:
            value = _decoded(value, device, converter)
            return super()._made_anew(value, buffer, target, converter)
        encoding = self._encoding(buffer.key, form, layout)
        if value is not None and not (_is_current(value) and value.encoding == encoding):
            return CodedTensor.of(_decoded(value, device, converter), encoding, device, converter)
        packed = encoding.zeros(device)
        return CodedTensor(Store(encoding, packed if value is None else packed.copy_(value.packed)))

    def _zeros_like(self, value: Tensor) -> Tensor:
        if type(value) is CodedTensor:
            return CodedTensor(Store(value.store.encoding, torch.zeros_like(value.packed)))
        return torch.zeros_like(value)

    def _without_overflows(self, entry: Entry, form: Format, keys: Set[str]) -> Entry:
        """Start elements afresh whose wide second moment has overflowed, and must now be encoded.

        In torch those weights stop for good. In a block, they would make 63 others NaN.
        """
        wide = {
            key: value.detach()
            for key in keys & {*form.coded_keys}
            if isinstance(value := entry.get(key), Tensor) and has_address(value) and value.numel()
        }
        for key in [key for key in wide if not self._slots[key].signed]:
            if wide[key].amax().item() >= LARGEST_ROOT**2 * 4:
                is_lost = wide[key] >= LARGEST_ROOT**2 * 4
                wide = {
                    k: value.masked_fill(is_lost.to(value.device), 0) for k, value in wide.items()
                }
        return entry | wide

    def convert(self, entry: Entry, target: Target, keys: Set[str], converter: Converter) -> Entry:
        form, layout, device = target
        entry = self._without_overflows(entry, form, keys)
        live = super().convert(entry, target, keys, converter)
        for key in form.coded_keys:
            live[key].store.encode_edits(converter.edited_at or 0)
        # As in torch, keep a slot whose flag is off, in case it is switched on again.
        for key in (keys & entry.keys() & self._slots.keys()) - {*form.keys}:
            if isinstance(value := entry[key], Lookup):
                flat = value.read(Layout.row_major(layout.shape), 0, layout.numel, device)
                value = flat.view(layout.shape)
            live[key] = value.detach().to(device, copy=True)
        return live

    def _save(self, entry: Entry, form: Format, shape: Dims, how: Saving) -> Entry:
        saved = {key: entry[key] for key in self._slots if key in entry}
        # If a flag was switched on after the last step, save the zeros that its slot starts from.
        for key in [key for key in self._in_use(form) if key not in saved]:
            if not self._rule.counts_steps and not self._slots.keys() & entry.keys():
                saved[key] = None
            elif self._slots[key].flag and "step" in entry:
                dtype = torch.bfloat16 if key in form.coded_keys else form.homes[key].dtype
                place = how.device or next((value.device for value in saved.values()), "cpu")
                small = form.homes[key].small
                saved[key] = torch.zeros(
                    small_shape(small, shape) if small else shape, dtype=dtype, device=place
                )
        device, converter = how.device, how.converter
        for key, value in saved.items():
            if value is None:
                continue
            encoding = getattr(value, "encoding", None)
            is_coded = key in form.coded_keys
            if (packs := is_coded and how.coded_layout) or (is_coded and not _is_current(value)):
                encoding = self._encoding(key, form, how.coded_layout or how.layout)
            if encoding and not (_is_current(value) and value.encoding == encoding):
                # Encode it as the next step would, so that every rank saves the same form.
                self._check(entry, form, shape)
                as_edit = replace(converter, edited_at=step_of(entry))
                value = CodedTensor.of(
                    _decoded(value, None, converter), encoding, value.device, as_edit
                )
            saved[key] = (
                compact.pack(value, device)
                if packs
                else _decoded(value, device, converter).to(device)
            )
        return saved
