"""A gradient in 8 bits. It acts as a tensor of its parameter's dtype.

Adding to it, scaling it and taking its norm work on the codes. Any other op decodes it.
"""

import warnings
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep import backends
from surestep._torch_private import hidden_from_dynamo, l2_power, one_by_one
from surestep.backends import devices, portable
from surestep.backends.contract import FallbackWarning, Hyper, Launch, SideData, Span, Variant
from surestep.groups.options import Options
from surestep.rules.copying import Accumulate
from surestep.rules.declarations import Code
from surestep.state.coded import CodedTensor, Store, unsupported
from surestep.state.encoding import Encoding, chunks
from surestep.state.formats import BLOCK, CODED, GRAD_CODES, SlotFormat
from surestep.state.layout import Layout, fits_storage, has_address
from surestep.state.noise import seed_key
from surestep.step import routes, staging
from surestep.step.recoding import KernelConverter

_RULE = Accumulate(Code.ROOT)
_FORMAT = SlotFormat(False, False, 8, _RULE.slots)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Coder:
    """The kernels for one parameter's gradients, which outlive each of them."""

    def __init__(
        self, like: Tensor, first: int, options: Options, steps: Callable[[], Any]
    ) -> None:
        """`first` is the shard's offset in the whole. `steps` returns the parameter's count."""
        self.encoding, self.device = Encoding(8, Code.ROOT, Layout.of(like)), like.device
        self.backend, self.steps = options.backend, steps
        self._span = Span(like.numel(), 0, ~seed_key(options.seed), first // BLOCK, True)
        self._launches: dict[torch.dtype, Launch | None] = {}
        self._uploads: dict[Any, Any] = {}

    def _launch(self, dtype: torch.dtype) -> Launch | None:
        """Return the kernel that adds values of this dtype, or for CODED that of the norm."""
        if dtype not in self._launches:
            variant = routes.norm_variant(dtype) if dtype == CODED else adding(dtype)
            _, kernel, reason = backends.choose(self.backend, variant, self.device, True)
            if reason:
                message = f"surestep handles 8-bit gradients with slower torch ops: {reason}."
                warnings.warn(message, FallbackWarning, stacklevel=2)
            self._launches[dtype] = kernel.bind([self._span]) if kernel else None
        return self._launches[dtype]

    def add(self, packed: Tensor, values: Tensor, factor: float, counter: Tensor) -> None:
        layout = self.encoding.layout
        if not layout.is_dense(values):
            values = layout.empty(values.dtype, self.device).copy_(values)
        hyper = Hyper(np.array([[1.0, factor]]), {}, self._uploads)
        if launch := self._launch(values.dtype):
            row = [*[values.data_ptr()] * 3, counter.data_ptr(), *self._addresses(packed)]
            return launch(np.array([row], np.int64), hyper)
        table, flat = hyper.on_device(self.device, [0]), layout.flat(values)
        update = portable.Update(
            adding(values.dtype), table, counter, False, SideData(None, [], [])
        )
        for start, stop, spans in self._chunks:
            homes = [x.view(spans.blocks, -1) for x in self.encoding.run(packed, start, stop)]
            rows = torch.nn.functional.pad(flat[start:stop], (0, -stop % BLOCK)).view(-1, BLOCK)
            arrays = {b.key: home for b, home in zip(_FORMAT.buffers, homes)}
            for key, new in update.apply(spans, arrays | {"weight": rows, "grad": rows}).items():
                arrays[key].copy_(new)
        counter.copy_(update.counters())

    @cached_property
    def _chunks(self) -> list[tuple[int, int, portable.SpanTable]]:
        size = staging.chunk_limit(self.device, portable.scratch_bytes(adding(torch.float32)))
        found, whole = [], self._span
        for start, stop in chunks(0, whole.length, size // BLOCK * BLOCK):
            span = whole._replace(
                length=stop - start, noise_block=whole.noise_block + start // BLOCK
            )
            found.append((start, stop, portable.SpanTable(_FORMAT, [span], self.device)))
        return found

    def _addresses(self, packed: Tensor) -> list[int]:
        return [packed.data_ptr(), packed.data_ptr() + GRAD_CODES.nbytes(self._span.length, BLOCK)]

    def norm(self, packed: Tensor) -> Tensor:
        squares = torch.zeros(1, 1, dtype=devices.widest_float(self.device), device=self.device)
        if launch := self._launch(CODED):
            row = np.array([[0, *self._addresses(packed), 0]], np.int64)
            launch(row, Hyper(np.ones((1, 2)), {}), SideData(None, [], [squares]))
        else:
            for _, values in self.encoding.decode(packed, 0, self._span.length):
                squares += values.to(squares).square().sum()
        return squares.sqrt().view(())


def adding(dtype: torch.dtype) -> Variant:
    return Variant(_RULE, _FORMAT, dtype, dtype, stochastic=False)


class GradientStore(Store):
    def __init__(self, coder: Coder, dtype: torch.dtype) -> None:
        super().__init__(coder.encoding, coder.encoding.zeros(coder.device))
        self.coder, self.dtype = coder, dtype
        self._counter: Tensor | None = None
        """For the noise. It starts from the parameter's count of steps, which a resume restores."""

    def add(self, values: Tensor, factor: float = 1.0) -> None:
        self.encode_edits()
        if self._counter is None:
            self._counter = self.packed.new_empty(1, dtype=torch.float32)
            self._counter[0] = self.coder.steps()
        self.coder.add(self.packed, values, factor, self._counter)

    def read(self, start: int, stop: int) -> Tensor:
        if self.edited is not None or stop - start < self.encoding.layout.numel:
            return super().read(start, stop)
        values = torch.empty(stop, dtype=self.dtype, device=self.packed.device)
        KernelConverter(self.coder.backend).decode(self.encoding, self.packed, values)
        return values

    def encode_edits(self, step: int = 0) -> None:
        if (values := self.edited) is not None:
            self.clear()
            self.add(values.as_strided(self.encoding.layout.shape, self.encoding.layout.strides))

    def encodes_at_once(self) -> bool:
        return True

    def clear(self) -> None:
        super().clear()
        self._counter = None


class CodedGradient(CodedTensor):
    __slots__ = ()
    store: GradientStore
    _moves = ()

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = op.overloadpacket.__name__
        if name.startswith("_amp_foreach") and len(args[0]) > 1:  # Or all would be decoded at once.
            for each in args[0]:
                op([each], *args[1:])
            return None
        result = one_by_one(name, args, kwargs or {})
        return (
            super().__torch_dispatch__(op, types, args, kwargs)
            if result is NotImplemented
            else result
        )

    def _without_decoding(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, store, other = op.overloadpacket.__name__, self.store, args[0] if args else None
        if self.encoding is None or store.edited is not None:
            return super()._without_decoding(op, args, kwargs)
        if name in ("add_", "copy_") and self._is_like(other):
            if name == "copy_":
                store.clear()
            store.add(other, float(kwargs.get("alpha", 1)))  # type: ignore[arg-type]
            return self
        if name in ("mul_", "div_") and _is_number(other) and not kwargs.get("rounding_mode"):
            getattr(self.encoding.split(store.packed)[1], name)(other)
            return self
        if (power := l2_power(name, self, args)) is not None:
            return (store.coder.norm(store.packed) ** power).to(kwargs.get("dtype") or self.dtype)
        return super()._without_decoding(op, args, kwargs)

    def _is_like(self, other: Any) -> bool:
        return is_encodable(other) and (other.shape, other.device) == (self.shape, self.device)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Any) -> None:
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            unsupported("Setting .data to another shape, dtype or device")
        if getattr(new, "store", None) is not self.store or new.encoding is None:
            self.copy_(new)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def is_encodable(values: Any) -> bool:
    is_plain = isinstance(values, Tensor) and has_address(values) and values.layout == torch.strided
    return is_plain and values.dtype in _DTYPES and not values.is_nested and fits_storage(values)


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and has_address(value) and not value.is_complex()
    return isinstance(value, Real)
