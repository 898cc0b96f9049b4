"""What a step hands to a backend: a kernel variant, runs of elements, and hyperparameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surestep.backends.devices import widest_float
from surestep.rules import tracing
from surestep.rules.declarations import GRAD_SCALE, ElementwiseRule, Rule
from surestep.rules.expressions import Expr, nodes
from surestep.rules.tracing import Program, trace
from surestep.state.formats import (
    CODED,
    GRAD_CODES,
    GRAD_UNITS,
    RESIDUAL,
    Buffer,
    Format,
    SlotFormat,
)
from surestep.state.noise import LANE_STRIDE

Addresses = NDArray[np.int64]
"""A row for each span: the weight, the gradient and any scales of it, the counter, the buffers."""

WEIGHT, GRAD, UNITS, STEP, FIRST_BUFFER = range(5)
NO_GRADIENT = -1
"""In place of a gradient's address. A kernel then touches nothing of that span, nor its counter."""


@dataclass(frozen=True)
class Variant:
    """All that a kernel is specialised on. The dtypes are real, also for complex weights."""

    rule: Rule
    format: Format
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    """Or CODED."""
    stochastic: bool
    """Whether 16-bit weights without a residual are rounded stochastically, not to nearest."""

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float64 if self.weight_dtype == torch.float64 else torch.float32

    @property
    def is_elementwise(self) -> bool:
        return isinstance(self.rule, ElementwiseRule)

    @property
    def only_copies(self) -> bool:
        return isinstance(self.rule, ElementwiseRule) and self.rule.only_copies

    @property
    def lane_stride(self) -> int:
        return 0 if self.only_copies else LANE_STRIDE

    @property
    def precision(self) -> torch.dtype:
        """The narrowest arithmetic. MicroAdam's direction is fp32, even for fp64 weights."""
        return self.compute_dtype if self.is_elementwise else torch.float32

    @property
    def program(self) -> Program:
        assert isinstance(self.rule, ElementwiseRule)
        assert isinstance(self.format, SlotFormat)
        return trace(self.rule, tuple(self.format.widths.values()))

    @cached_property
    def noise_inputs(self) -> list[Expr]:
        """The arguments of `noise.salts`. The weight is one if it is rounded itself."""
        assert isinstance(self.format, SlotFormat)
        rounds_weight = self.stochastic or self.format.compensated
        if self.only_copies or self.rule.side.sums or not (rounds_weight or self.format.bits <= 16):
            return []
        return [tracing.GRADIENT, tracing.WEIGHT] if rounds_weight else [tracing.GRADIENT]

    @property
    def has_side(self) -> bool:
        """Whether its kernel's table has the columns of `SideData.addresses` too."""
        return bool(self.rule.side.scalars or self.rule.side.vectors)

    @property
    def width(self) -> int:
        """The number of columns in the address table."""
        return FIRST_BUFFER + len(self.format.buffers)

    @cached_property
    def streams(self) -> dict[int, Buffer]:
        """All that a kernel walks through, by its column in the address table."""
        streams = {
            WEIGHT: Buffer("weight", self.weight_dtype, self.format.block),
            GRAD: Buffer("grad", self.grad_dtype, self.format.block),
            **dict(enumerate(self.format.buffers, FIRST_BUFFER)),
        }
        if self.grad_dtype == CODED:
            streams |= {GRAD: GRAD_CODES, UNITS: GRAD_UNITS}
        if not self.rule.side.sums:
            return streams
        keys = self._keys(nodes(self.program.terms))
        return {c: b for c, b in streams.items() if (b.follows or b).key in keys}

    @cached_property
    def read_only(self) -> set[int]:
        """The columns of the streams to which a kernel must not write."""
        if not self.is_elementwise:
            return {GRAD}
        weight = [] if self.program.keeps_weight else [tracing.WEIGHT]
        keys = self._keys([*weight, *map(tracing.stored, self.program.written)])
        return {c for c, b in self.streams.items() if (b.follows or b).key not in keys}

    def _keys(self, inputs: list[Expr]) -> set[str]:
        assert isinstance(self.format, SlotFormat)
        keys = {self.format.slots[x.detail].key for x in inputs if x.op == "stored"}
        keys |= {"weight", RESIDUAL} if tracing.WEIGHT in inputs else set()
        return keys | ({"grad"} if tracing.GRADIENT in inputs else set())


class Span(NamedTuple):
    """A dense run of one parameter's real numbers, which starts on a block boundary."""

    length: int
    group: int
    noise_key: int
    noise_block: int
    """The index, in the whole unsharded parameter, of the run's first 64 elements."""
    is_last: bool
    """Whether the run ends the parameter, so that its step counter advances afterwards."""
    member: int = 0
    """The parameter's index among those of a launch's `SideData`."""
    start: int = 0
    """The index of the run's first element among this rank's of the parameter."""
    phase: int = 0
    """For sampled slots: the index of this rank's first element in the whole, modulo `every`."""
    rows: int = 1
    columns: int = 1
    """The shape of each of this rank's matrices, if the rule needs it. Neither is 0."""


class SideData(NamedTuple):
    """The tensors of a rule's `side`. Each is contiguous, and has a row for each parameter."""

    scalars: Tensor | None
    """In the widest floats."""
    vectors: list[Tensor]
    """In the precision of the arithmetic."""
    sums: list[Tensor]
    """In the widest floats. A kernel adds to them. One over all parameters has a single row."""

    def addresses(self, members: NDArray[np.int64]) -> Addresses:
        """Return more columns for the address table: the scalars, and then each vector."""
        table = np.zeros((len(members), 1 + len(self.vectors)), np.int64)
        for column, x in enumerate([self.scalars, *self.vectors]):
            if x is not None:
                table[:, column] = x.data_ptr() + members * (x.shape[1] * x.itemsize)
        return table


NO_SIDE = SideData(None, [], [])


def table_of(rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """Return rows of one length as an array. `np.array` is slow on named tuples."""
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(len(rows), -1)


class Hyper:
    """One step's hyperparameters: a row for each group.

    Values that live on an accelerator stay there, so that nothing waits for the device.
    """

    def __init__(
        self,
        values: NDArray[np.float64],
        remote: dict[tuple[int, int], Tensor],
        uploads: dict[Any, Any] | None = None,
    ) -> None:
        self.values = values
        self.uploads = {} if uploads is None else uploads
        """Where a backend keeps its copies on devices, for all of an optimizer's launches."""
        self.remote = remote
        """Tensors that stand in for `values[row, column]`."""

    def scaled(self, scale: Tensor) -> "Hyper":
        """Return the same with every group's GRAD_SCALE set. A GPU's step skips if it is NaN."""
        if not scale.is_cpu:
            cells = [(group, GRAD_SCALE) for group in range(len(self.values))]
            return Hyper(self.values, self.remote | dict.fromkeys(cells, scale), self.uploads)
        values = self.values.copy()
        values[:, GRAD_SCALE] = scale.item()
        return Hyper(values, self.remote, self.uploads)

    def narrowed(self, width: int) -> "Hyper":
        """Return the first columns, for a rule that has only those."""
        if width == self.values.shape[1]:
            return self
        remote = {cell: tensor for cell, tensor in self.remote.items() if cell[1] < width}
        return Hyper(self.values[:, :width].copy(), remote, self.uploads.setdefault((width,), {}))

    @property
    def on_host(self) -> NDArray[np.float64]:
        return self._fetched if self.remote else self.values

    @cached_property
    def _fetched(self) -> NDArray[np.float64]:
        values = self.values.copy()
        for cell, tensor in self.remote.items():
            values[cell] = tensor.item()
        return values

    def on_device(self, device: torch.device, groups: list[int]) -> Tensor:
        """Return these groups' rows. The numbers go as kernels' arguments, which never waits."""
        if device.type == "cpu":
            return torch.from_numpy(self.on_host[groups])
        values = self.values[groups]
        table = torch.empty(values.shape, dtype=widest_float(device), device=device)
        for column, first in zip(table.unbind(1), values[0].tolist()):
            column.fill_(first)
        for row, index in np.argwhere(values != values[0]).tolist():
            table[row, index].fill_(float(values[row, index]))
        rows = {group: row for row, group in enumerate(groups)}
        for (group, index), tensor in self.remote.items():
            if group in rows:
                table[rows[group], index].copy_(tensor.reshape(()))
        return table


class Launch(Protocol):
    """A kernel bound to a list of spans. It updates them all, and their step counters."""

    def __call__(self, addresses: Addresses, hyper: Hyper, side: SideData = NO_SIDE) -> None: ...

    def is_atomic(self) -> bool:
        """Say whether no Python code can run between its first write and its last."""


class Kernel(Protocol):
    """A compiled variant, which works on raw addresses."""

    def bind(self, spans: list[Span]) -> Launch:
        """For sums over rows or columns, the spans are whole parameters of one shape.

        For any sums, they are of consecutive parameters.
        """


class FallbackWarning(UserWarning):
    """`backend="auto"` could not use a fused kernel, and uses the slower portable backend."""


class UnavailableError(RuntimeError):
    """A backend cannot serve a tensor. The message gives the reason and the fix."""
