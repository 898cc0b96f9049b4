"""`CodedTensor`: 8-bit or 4-bit state that acts as an fp32 tensor of the parameter's shape.

An op that reads it decodes the blocks that it needs into a temporary. A view decodes nothing: it is
another CodedTensor on the same `Store`, so it stays valid from step to step, as in torch. An op
that writes decodes all, and the store keeps those values until the next step encodes them again.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from surestep._torch_private import (
    DispatchOnly,
    hidden_from_dynamo,
    map_tensors,
    new_wrapper,
    written_arguments,
)
from surestep.rules.declarations import Code
from surestep.state.encoding import TORCH_OPS, Converter, Encoding
from surestep.state.formats import BLOCK, scales_key
from surestep.state.layout import Dims, Layout, extent, fits_storage

_aten = torch.ops.aten
_UNDECLARED_VIEWS = (_aten.unsafe_split.Tensor, _aten.unsafe_split_with_sizes.default)
_ABOUT_MEMORY = (_aten.is_pinned.default, _aten.record_stream.default)


def unsupported(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} is not supported on 8-bit or 4-bit state or gradients. Use its .clone(), which "
        "is a plain tensor, and assign any result back to optimizer.state or .grad."
    )


class Store:
    """The bytes of one slot, and any edits that have not been encoded yet."""

    # Every step reads these, mostly from a cold cache, where a dict would be one more miss.
    __slots__ = ("current", "edited", "encoding", "is_captured", "packed")
    dtype = torch.float32
    """That as which it acts."""

    def __init__(self, encoding: Encoding, packed: Tensor) -> None:
        self.encoding, self.packed = encoding, packed
        self.is_captured = False
        """Whether a CUDA graph may update the bytes."""
        self._set_edited(None)

    def _set_edited(self, values: Tensor | None) -> None:
        self.edited = values
        self.current = self.packed if values is None else None
        """The bytes, unless they are out of date. Every step reads this, so it is no property."""

    def read(self, start: int, stop: int) -> Tensor:
        """Return a run of the values, which starts a block. It is a view if they are edited."""
        if self.edited is not None:
            return self.edited[start:stop]
        if not fits_storage(self.packed):
            raise RuntimeError("The storage of this optimizer state has been freed or shrunk.")
        values = torch.empty(stop - start, dtype=self.dtype, device=self.packed.device)
        for place, decoded in self.encoding.decode(self.packed, start, stop):
            values[place] = decoded
        return values

    def start_editing(self) -> None:
        with torch.inference_mode(False):
            self._set_edited(self.read(0, self.encoding.layout.numel))

    def encode_edits(self, step: int = 0) -> None:
        if self.edited is not None:
            self.encoding.encode(self.packed, self.read, step)
            self._set_edited(None)

    def encodes_at_once(self) -> bool:
        """Other processes and replays must see an edit before the next step."""
        return self.is_captured or (self.packed.is_cpu and bool(self.packed.is_shared()))

    def clear(self) -> None:
        self.packed.zero_()
        self._set_edited(None)


class CodedTensor(DispatchOnly):
    __slots__ = ("encoding", "store")
    store: Store
    encoding: Encoding | None
    """The store's, if this is the whole of it and not some other view."""
    _moves: tuple[Any, ...] = (_aten._to_copy.default, _aten._pin_memory.default)
    """The ops whose results stay compressed."""

    def __new__(cls, store: Store, view: Tensor | None = None) -> "CodedTensor":
        layout = store.encoding.layout
        whole = layout.shape, layout.strides, 0, store.dtype
        how: Any = whole
        if view is not None:
            how = view.shape, view.stride(), view.storage_offset(), view.dtype
        with torch.inference_mode(False):
            self = new_wrapper(cls, store.packed.device, *how)
        self.store, self.encoding = store, store.encoding if how == whole else None
        return self

    def __init__(self, store: Store, view: Tensor | None = None) -> None:
        """`view` is a tensor on the meta device that has the shape, strides and offset wanted."""

    @staticmethod
    def of(
        values: Tensor, encoding: Encoding, device: torch.device, converter: Converter = TORCH_OPS
    ) -> "CodedTensor":
        """Encode a tensor of any strides."""
        packed = encoding.zeros(device)
        converter.encode(encoding, packed, values)
        return CodedTensor(Store(encoding, packed))

    def as_bfloat16(self, device: torch.device, converter: Converter = TORCH_OPS) -> Tensor:
        """Return the saved form of a whole tensor with no edits. It encodes to the same bytes."""
        assert self.encoding is not None
        layout = self.encoding.layout
        saved = layout.empty(torch.bfloat16, device)
        converter.decode(self.encoding, self.packed, layout.flat(saved))
        return saved

    def _view_of(self, flat: Tensor, start: int = 0) -> Tensor:
        """Return what this tensor shows of the store's values from `start` on."""
        offset = (
            self.storage_offset() + (flat.storage_offset() - start) * flat.itemsize // self.itemsize
        )
        return flat.view(self.dtype).as_strided(self.shape, self.stride(), offset)

    def _plain(self) -> Tensor:
        first, size = int(self.storage_offset()) * self.itemsize, self.store.dtype.itemsize
        start, stop = first // size // BLOCK * BLOCK, -(-(first + extent(self)) // size)
        if self.numel() == 0:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return self._view_of(self.store.read(start, min(stop, self._count)), start)

    @property
    def _count(self) -> int:
        return self.store.encoding.layout.numel

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, ops such as `reshape` arrive whole, and may or may not give a view.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in op.tags:
            unsupported(f"{op}, which changes a tensor's shape or memory in place,")
        if args and isinstance(self := args[0], CodedTensor):
            result = self._without_decoding(op, args[1:], kwargs)
        return _on_plain_tensors(op, args, kwargs) if result is NotImplemented else result

    def _without_decoding(self, op: Any, args: Any, kwargs: Any) -> Any:
        store = self.store
        if op.is_view or op in _UNDECLARED_VIEWS:
            stand_in = self._view_of(torch.empty(self._count, dtype=store.dtype, device="meta"))
            return map_tensors(op(stand_in, *args, **kwargs), Tensor, self._wrap_view)
        if op in _ABOUT_MEMORY:
            return op(store.packed, *args, **kwargs)
        if op.overloadpacket.__name__.endswith("_like") or op.__name__.startswith("new_"):
            unread = torch.empty(self._count, dtype=store.dtype, device=self.device)
            return _on_plain_tensors(op, (self._view_of(unread), *args), kwargs)
        if self.encoding is not None and op is _aten.zero_.default:
            store.clear()
            return self
        keeps_form = kwargs.get("dtype") in (None, self.dtype) and (
            kwargs.get("memory_format") in (None, torch.preserve_format)
        )
        if self.encoding is not None and store.edited is None and op in self._moves and keeps_form:
            kwargs = {key: value for key, value in kwargs.items() if key != "dtype"}
            with torch.inference_mode(False):
                return CodedTensor(Store(store.encoding, op(store.packed, *args, **kwargs)))
        return NotImplemented

    def _wrap_view(self, view: Tensor) -> "CodedTensor":
        if view.itemsize > self.store.dtype.itemsize or view.is_neg():
            unsupported(f"A negated view, or a view as {view.dtype},")
        return type(self)(self.store, view)

    # What follows does not pass through the dispatcher.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Any) -> None:
        if not isinstance(new, CodedTensor):
            if not new.is_floating_point():
                unsupported(f"Setting .data to a tensor of {new.dtype}")
            old = self.store.encoding
            encoding = Encoding(old.bits, old.code, Layout.of(new))
            new = CodedTensor(Store(encoding, encoding.zeros(new.device))).copy_(new.detach())
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.store, self.encoding = new.store, new.encoding

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """Return a copy, which is read-only since a write would not reach the state."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._plain().tolist()

    def untyped_storage(self) -> UntypedStorage:
        return self.store.packed.untyped_storage()

    def share_memory_(self) -> "CodedTensor":
        self.store.packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.store.packed.is_shared())

    def data_ptr(self) -> int:
        unsupported("data_ptr()")

    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        return self.copy_(self.clone().apply_(callable))

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        unsupported("DLPack")

    def __repr__(self) -> str:  # type: ignore[override]
        values = torch.empty_like(self) if self.is_meta else self._plain()
        return f"{values!r} stored in {self.store.encoding.bits} bits"

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec) if self.dim() == 0 else super().__format__(spec)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """Tell tools that count memory what this holds.

        There is no `__tensor_unflatten__`, or torch.compile would trace edits and lose them.
        """
        return ["packed"] if self.store.edited is None else ["packed", "edited"], None

    @property
    def packed(self) -> Tensor:
        return self.store.packed

    @property
    def edited(self) -> Tensor | None:
        return self.store.edited

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.encoding is None or self.edited is not None:
            return self.clone().__reduce_ex__(protocol)
        bits, code, layout = self.encoding.bits, int(self.encoding.code), self.encoding.layout
        return rebuild, (self.packed, bits, code, layout.shape, layout.order)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.to(self.device, copy=True)


def rebuild(packed: Tensor, bits: int, code: int, shape: Dims, order: Dims) -> CodedTensor:
    """Pickles call this by name, so its module, its name and its arguments must stay."""
    return CodedTensor(Store(Encoding(bits, Code(code), Layout(shape, order)), packed))


if hasattr(torch.serialization, "add_safe_globals"):  # From torch 2.4.
    torch.serialization.add_safe_globals([rebuild])


def stored_tensors(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return an entry with each whole CodedTensor as two plain ones: its codes and its scales."""
    found = dict(entry)
    for key, value in entry.items():
        if isinstance(value, CodedTensor) and value.encoding is not None and value.edited is None:
            found[key], found[scales_key(key)] = value.encoding.split(value.packed)
    return found


def _on_plain_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    stores: list[Store] = []
    map_tensors(written_arguments(op, args, kwargs), CodedTensor, lambda x: stores.append(x.store))
    if op.namespace != "aten" and any(store.is_captured for store in stores):
        unsupported(f"After a CUDA graph has captured a step, {op}")
    for store in stores:
        store.start_editing()
    # An op may resize its outputs, which are keywords. So it gets copies, and they are checked.
    outputs: list[tuple[Tensor, CodedTensor]] = []

    def stand_in(coded: CodedTensor) -> Tensor:
        outputs.append((coded._plain().clone(), coded))
        return outputs[-1][0]

    written = list(map(id, written_arguments(op, (), kwargs)))
    kwargs = {
        key: map_tensors(
            value, CodedTensor, stand_in if id(value) in written else CodedTensor._plain
        )
        for key, value in kwargs.items()
    }
    result = op(*map_tensors(args, CodedTensor, CodedTensor._plain), **kwargs)
    if any(plain.shape != coded.shape for plain, coded in outputs):
        unsupported("Resizing an out= tensor")
    for plain, coded in outputs:
        coded._plain().copy_(plain)
    # A collective may still be writing.
    for store in stores if op.namespace == "aten" else ():
        if store.encodes_at_once():
            store.encode_edits()
    return result
