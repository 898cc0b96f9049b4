"""A member: what a plan knows of one parameter. It holds no tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from surestep._torch_private import MetadataGuard, matches, metadata_guard
from surestep.backends.contract import FIRST_BUFFER, STEP, UNITS, WEIGHT, Addresses, Span, table_of
from surestep.state.formats import BLOCK, GRAD_CODES, Format
from surestep.state.keeper import Entry
from surestep.state.layout import Layout, extent
from surestep.step.inputs import Step
from surestep.step.routes import Route


@dataclass(slots=True, eq=False)
class Member:
    position: int
    """Its index among all the parameters of a step, with or without a gradient."""
    format: Format
    layout: Layout
    routes: tuple[Route, ...]
    """One for each of its rule's kernels."""
    span: Span
    stale: frozenset[str] | None
    """The keys of its state that need new memory, or None if a kernel may see it as it is."""
    turn: int = 0
    """Members whose weights share memory have different turns."""

    # These are set by `remember`.
    guard: MetadataGuard = None
    """For the weight, each of the format's keys, and the gradient."""
    encodings: tuple[Any, ...] = ()
    """For each of those keys, or None where it is a plain tensor."""
    pointers: tuple[int, ...] = ()
    """Those of the weight and of each key's tensor."""
    grad_extent: int = 0
    grad_itemsize: int = 0

    def state_tensor(self, entry: Entry, key: str) -> Tensor:
        """Return the plain tensor that holds a key."""
        return entry[key].packed if key in self.format.coded_keys else entry[key]  # type: ignore[no-any-return]

    def written(self, weight: Tensor, entry: Entry) -> list[Tensor]:
        return [weight, *[self.state_tensor(entry, key) for key in self.format.keys]]

    def pointers_of(self, written: list[Tensor]) -> tuple[int, ...]:
        return tuple(map(Tensor.data_ptr, written)) if self.routes[0].addressable else ()


def remember(members: Iterable[Member], step: Step, entries: Sequence[Entry]) -> None:
    """Note the metadata and the addresses of members whose state is ready."""
    latest: dict[tuple[int, int], Member] = {}
    for member in members:
        entry, grad = entries[member.position], step.grads[member.position]
        written = member.written(step.weights[member.position], entry)
        member.pointers, member.stale = member.pointers_of(written), None
        # A guard is slow to make, so members that are alike share one.
        like = latest.get(key := (id(member.routes), id(member.layout)))
        if like is None or not matches(like.guard, *written, grad):
            like = latest[key] = member
            like.guard = metadata_guard([*written, grad])
            like.encodings = tuple(getattr(entry[k], "encoding", None) for k in like.format.keys)
            like.grad_extent = extent(grad)
            like.grad_itemsize = grad.itemsize if like.layout.numel else 0
        member.guard, member.encodings = like.guard, like.encodings
        member.grad_extent, member.grad_itemsize = like.grad_extent, like.grad_itemsize


def address_table(members: list[Member], form: Format) -> Addresses:
    """Return the addresses for a kernel of this format, with each gradient at address 0."""
    table = np.zeros((len(members), FIRST_BUFFER + len(form.buffers)), np.int64)
    lengths: Any = np.array([member.span.length for member in members], np.int64)
    table[:, UNITS] = GRAD_CODES.nbytes(lengths, BLOCK)
    if not all(member.pointers for member in members):  # For the norm, before there is any state.
        return table
    keys, pointers = (
        members[0].format.keys,
        table_of([member.pointers[: None if form.buffers else 2] for member in members]),
    )
    table[:, WEIGHT], table[:, STEP] = pointers[:, 0], pointers[:, 1]
    for column, buffer in enumerate(form.buffers, FIRST_BUFFER):
        table[:, column] = pointers[:, 1 + keys.index((buffer.follows or buffer).key)]
        if buffer.follows:
            table[:, column] += buffer.follows.nbytes(lengths, BLOCK)
    return table
