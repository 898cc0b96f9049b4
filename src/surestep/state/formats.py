"""State formats: which tensors hold a parameter's state, and how many bytes each takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from surestep.rules.declarations import Code, Slot
from surestep.state.layout import Dims, Layout

BLOCK = 64
"""Elements that share one scale, and one hash of the rounding noise."""

MIN_QUANTISED = 4096
"""Smaller tensors, mostly biases and norms, keep fp32 state at 8 and 4 bits."""

HALF_DTYPES = (torch.bfloat16, torch.float16)
REAL_DTYPES = {
    **{dtype: dtype for dtype in (*HALF_DTYPES, torch.float32, torch.float64)},
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
"""Each supported dtype of a weight or gradient, and the dtype of its real components."""

_FLOATS = {64: torch.float64, 32: torch.float32, 16: torch.bfloat16}
SCALE_DTYPES = {8: torch.uint8, 4: torch.bfloat16}
MANTISSAS = {Code.UNSIGNED: 4, Code.SIGNED: 3, Code.FINE: 5}
"""At 8 bits."""

RESIDUAL = "weight_residual"
ORDER = "memory_order"
SHARD = "shard"
MICRO_KEYS = INDICES, VALUES, ERROR, BOUNDS = "indices", "values", "error", "error_bounds"


@dataclass(frozen=True)
class Buffer:
    """One array of state, as a kernel sees it: `per_block` entries for each block of weights."""

    key: str
    dtype: torch.dtype
    per_block: int
    padded: bool = False
    """Whether a last, partial block has all its entries. If not, there is one per element."""
    shaped: bool = False
    """Whether the tensor has the parameter's shape, as in torch, and not one dimension."""
    follows: "Buffer | None" = None
    """For scales: the codes, right after which they lie in the same tensor."""
    every: int = 1
    """If more, it is flat, and has an entry for only one of so many elements."""
    small: str | None = None
    """For a slot that no kernel reads: its shape, which is a kind of `kept_dims`."""

    @cached_property
    def real_dtype(self) -> torch.dtype:
        return REAL_DTYPES.get(self.dtype, self.dtype)

    def length(self, count: int, block: int) -> int:
        """Return the entries that serve the first `count` real numbers of a weight."""
        return -(-count // block) * self.per_block if self.padded else -(-count // self.every)

    def nbytes(self, count: int, block: int) -> int:
        return self.length(count, block) * self.real_dtype.itemsize


def kept_dims(kind: str, ndim: int) -> Dims:
    """Return those of a weight's dimensions that a small slot has."""
    dims = tuple(range(ndim))
    return {"row": dims[:-1], "column": dims[:-2] + dims[-1:], "first": dims[:1], "tensor": ()}[
        kind
    ]


def small_shape(kind: str, shape: Dims) -> Dims:
    return tuple(shape[dim] for dim in kept_dims(kind, len(shape)))


def scales_key(key: str) -> str:
    return f"{key} scales"


def coded_buffers(key: str, bits: int, code: Code = Code.SIGNED) -> tuple[Buffer, Buffer]:
    """Return the codes and the scales of a slot at 8 or 4 bits."""
    codes = Buffer(key, torch.uint8, BLOCK * bits // 8, padded=bits == 4 or code == Code.ROOT)
    scale = torch.float32 if code == Code.ROOT else SCALE_DTYPES[bits]
    return codes, Buffer(scales_key(key), scale, 1, padded=True, follows=codes)


CODED = torch.uint8
"""As a gradient's dtype: it is one tensor of bytes, with these two buffers."""
GRAD_CODES, GRAD_UNITS = coded_buffers("grad", 8, Code.ROOT)


@dataclass(frozen=True)
class Format(ABC):
    """The state of one parameter, apart from its step counter."""

    compensated: bool
    is_complex: bool

    block: ClassVar[int]

    @property
    def is_row_major(self) -> bool:
        """Whether state and kernels follow that order, and not the weight's order in memory."""
        return False

    def _small_buffers(self) -> list[Buffer]:
        return []

    @property
    @abstractmethod
    def name(self) -> str:
        """A short label for reports."""

    @abstractmethod
    def _state_buffers(self) -> list[Buffer]: ...

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        residual = [Buffer(RESIDUAL, torch.int8, self.block)] if self.compensated else []
        return (*self._state_buffers(), *residual)

    @cached_property
    def every(self) -> int:
        """That of its sampled slots, or 1."""
        return max((buffer.every for buffer in self.buffers), default=1)

    @cached_property
    def homes(self) -> dict[str, Buffer]:
        """The first buffer in each of the state's tensors, by that tensor's key."""
        return {b.key: b for b in (*self.buffers, *self._small_buffers()) if b.follows is None}

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return "step", *self.homes

    @cached_property
    def coded_keys(self) -> tuple[str, ...]:
        """The keys whose values are CodedTensors."""
        return tuple(buffer.follows.key for buffer in self.buffers if buffer.follows)

    @cached_property
    def records_order(self) -> bool:
        """Whether some tensor is flat, so that its strides do not tell the order of elements."""
        return not all(
            b.shaped or b.small or key in self.coded_keys for key, b in self.homes.items()
        )

    def part_for(self, rule: Any, writes_weight: bool) -> "Format":
        """Return the format of what one of a rule's several kernels uses."""
        if not isinstance(self, SlotFormat):
            return self
        slots, bits = (self.slots, self.bits) if rule.slots else ((), max(self.bits, 32))
        return _slot_format(self.compensated and writes_weight, self.is_complex, bits, slots)

    def count(self, layout: Layout) -> int:
        """Return how many real numbers a weight of this layout holds."""
        return layout.numel * (2 if self.is_complex else 1)

    def shape(self, buffer: Buffer, layout: Layout) -> Dims:
        if buffer.small:
            return small_shape(buffer.small, layout.shape)
        return layout.shape if buffer.shaped else (buffer.length(self.count(layout), self.block),)

    def zeros(self, buffer: Buffer, layout: Layout, device: torch.device) -> Tensor:
        """Allocate a buffer. In every format, zero bytes stand for a fresh state."""
        if buffer.shaped:
            return layout.empty(buffer.dtype, device).zero_()
        return torch.zeros(self.shape(buffer, layout), dtype=buffer.dtype, device=device)

    def nbytes(self, layout: Layout) -> int:
        count = self.count(layout)
        small = sum(
            math.prod(self.shape(b, layout)) * b.dtype.itemsize for b in self._small_buffers()
        )
        return 4 + small + sum(buffer.nbytes(count, self.block) for buffer in self.buffers)


@dataclass(frozen=True)
class SlotFormat(Format):
    """An elementwise rule's slots, at 64, 32, 16, 8 or 4 bits each."""

    bits: int
    """The width of the narrowest."""
    slots: tuple[Slot, ...]
    """Those that kernels read. Each has its own width as `least_bits`, if that is more."""
    small: tuple[Slot, ...] = ()
    needs_rows: bool = False

    block: ClassVar[int] = BLOCK

    @property
    def name(self) -> str:
        name = {64: "fp64", 32: "fp32", 16: "bf16", 8: "8-bit", 4: "4-bit"}[self.bits]
        others = "fp64" if self.bits == 64 else "fp32"
        return (
            name if self.slots else others if self.small else "counter"
        ) + " + residual" * self.compensated

    @property
    def is_quantised(self) -> bool:
        return self.bits <= 8

    @property
    def is_row_major(self) -> bool:
        return self.needs_rows

    @cached_property
    def widths(self) -> dict[str, int]:
        return {slot.key: max(self.bits, slot.least_bits) for slot in self.slots}

    def _state_buffers(self) -> list[Buffer]:
        return [buffer for slot in self.slots for buffer in self._buffers_of(slot)]

    def _buffers_of(self, slot: Slot) -> Sequence[Buffer]:
        if (bits := self.widths[slot.key]) <= 8:
            return coded_buffers(slot.key, bits, slot.code(bits))
        dtype, every = (
            _FLOATS[bits].to_complex() if self.is_complex else _FLOATS[bits],
            int(slot.every or 1),
        )
        return [Buffer(slot.key, dtype, BLOCK, shaped=every == 1, every=every)]

    def _small_buffers(self) -> list[Buffer]:
        dtype = _FLOATS[max(self.bits, 32)]
        return [Buffer(slot.key, dtype, BLOCK, small=slot.shape) for slot in self.small]


@dataclass(frozen=True)
class MicroFormat(Format):
    """MicroAdam's ring of sparse gradients, and its 4-bit error."""

    window: int
    density: float
    quant_block: int

    block: ClassVar[int] = 1024
    """Small blocks train better, and all of a block's work stays in the first-level cache."""

    @property
    def name(self) -> str:
        return f"window {self.window} x {self.keep}" + " + residual" * self.compensated

    @property
    def keep(self) -> int:
        """How many entries of a whole block enter the ring at each step."""
        return math.ceil(self.density * self.block)

    def _state_buffers(self) -> list[Buffer]:
        return [
            Buffer(INDICES, torch.int16, self.window * self.keep, padded=True),
            Buffer(VALUES, torch.bfloat16, self.window * self.keep, padded=True),
            Buffer(ERROR, torch.uint8, self.block // 2, padded=True),
            Buffer(BOUNDS, torch.bfloat16, 2 * self.block // self.quant_block, padded=True),
        ]


SMALLEST_QUANT_BLOCK = 16
TIE_BREAK = 2.0**-12
"""The error rounds up from this far under a half on odd steps, and this far over it on even ones.

Between opposite bounds, zero is a tie, and every selected entry is zero. Rounding all ties one way
would make the weights drift.
"""
SMALLEST_RANGE = 2.0**-100
"""Error blocks with a narrower range count as constant, so that its inverse is finite."""


def is_compensated(dtype: torch.dtype, weight_rounding: str) -> bool:
    return weight_rounding == "compensated" and dtype in HALF_DTYPES


def slot_format(
    slots: tuple[Slot, ...],
    dtype: torch.dtype,
    numel: int,
    state_bits: int | None,
    weight_rounding: str,
    needs_rows: bool = False,
) -> SlotFormat:
    """Choose the format for a weight of `numel` elements, counted over all its shards."""
    compensated, small = (
        is_compensated(dtype, weight_rounding),
        [s for s in slots if s.shape != "element"],
    )
    exact = 16 if dtype == torch.bfloat16 and not compensated else 32
    slots = tuple(_with_width(slot, exact) for slot in slots if slot not in small)
    if dtype in (torch.float64, torch.complex128):
        bits = 64
    elif dtype.is_complex or not slots:
        bits = 32
    elif state_bits is None:
        bits = dtype.itemsize * 8
    elif state_bits <= 8 and numel < MIN_QUANTISED:
        bits = 32
    else:
        bits = state_bits
    bits = max(bits, min((slot.least_bits for slot in slots), default=0))
    return _slot_format(compensated, dtype.is_complex, bits, slots, tuple(small), needs_rows)


def _with_width(slot: Slot, weight_bits: int) -> Slot:
    least = 32 if slot.is_sampled else weight_bits if slot.start == "weight" else 0
    return slot._replace(least_bits=least) if least > slot.least_bits else slot


_slot_format = cache(SlotFormat)


@cache
def micro_format(
    dtype: torch.dtype, weight_rounding: str, window: int, density: float, quant_block_size: int
) -> MicroFormat:
    """Choose MicroAdam's format. `quant_block_size` is an upper bound."""
    quant_block = min(1 << (quant_block_size.bit_length() - 1), MicroFormat.block)
    compensated = is_compensated(dtype, weight_rounding)
    return MicroFormat(compensated, dtype.is_complex, window, density, quant_block)
