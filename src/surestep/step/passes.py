"""A pass is one trip over some members' memory. These are the three ways to run one kernel."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.backends import devices, portable
from surestep.backends.contract import GRAD, NO_SIDE, UNITS, WEIGHT, Addresses, SideData, Span
from surestep.rules.declarations import GRAD_SCALE
from surestep.rules.expressions import COLUMN, ROW
from surestep.state.formats import BLOCK, CODED, Buffer
from surestep.step import staging
from surestep.step.batches import Batch
from surestep.step.inputs import Step
from surestep.step.members import Member, address_table
from surestep.step.routes import Route
from surestep.step.staging import Chunk, Homes, Piece

_STAGED_CHUNK = 2**21


class Pass(ABC):
    """It is made before its members' state is, and holds none of a step's tensors."""

    members: Sequence[Member] = ()
    """Those whose step it ends."""
    is_atomic = False
    """Whether `run` is one native call, which no signal handler can split."""

    @abstractmethod
    def run(self, step: Step) -> None: ...

    def stand_by(self, step: Step) -> None:  # noqa: B027
        """In a step that this rank skips, join the collectives of ranks that do not know yet."""


PassMaker = Callable[[list[Batch], Step], list[Pass]]
"""Returns the passes that update those members of these batches that have gradients."""


def updates(batches: list[Batch], step: Step) -> list[Pass]:
    """The passes of rules with one kernel: one for each batch."""
    passes: list[Pass] = []
    for batch in batches:
        [route] = batch.routes
        if route.stages_weight or route.stages_grad:
            passes.append(in_pieces(route, staging.whole(batch.active(step))))
        else:
            passes.append(Direct(batch))
    return passes


class Direct(Pass):
    """Dense tensors, updated where they lie in one launch. It skips those without a gradient."""

    def __init__(self, batch: Batch) -> None:
        self.members, self._batch, self._launch = batch.members, batch, batch.launch
        self.is_atomic = self._launch.is_atomic()

    def run(self, step: Step) -> None:
        self._launch(self._batch.addresses, step.hyper)


class InPieces(Pass):
    """Runs of members, a chunk at a time. A piece's offset is in the rule's `scratch`, if any."""

    def __init__(self, route: Route, pieces: list[Piece]) -> None:
        self.members = [piece.member for piece in pieces]
        self._route, self._variant = route, route.variant
        self._scratch = route.variant.rule.scratch
        self._rows = {member: row for row, member in enumerate(self.members)}
        self._shifts = {piece.member: piece.offset - piece.start for piece in pieces}
        # A kernel that writes scratch in place of the weight leaves the counter to a later one.
        self._ends_step = self._scratch != "weight" and not self._variant.rule.side.sums

    def _spans(self, chunk: Chunk) -> list[Span]:
        return [piece.span(self._rows[piece.member], self._ends_step) for piece in chunk.pieces]

    @abstractmethod
    def run(self, step: Step, scratch: Tensor | None = None, side: SideData = NO_SIDE) -> None: ...


def in_pieces(route: Route, pieces: list[Piece]) -> InPieces:
    return (Staged if route.choice.kernel else Portable)(route, pieces)


class Staged(InPieces):
    """The fused kernel, with any weight or gradient of other strides copied through a buffer."""

    def __init__(self, route: Route, pieces: list[Piece]) -> None:
        super().__init__(route, pieces)
        kernel = route.choice.kernel
        assert kernel is not None
        staged = {WEIGHT: route.stages_weight, GRAD: route.stages_grad}
        self._copied = [c for c, is_so in staged.items() if is_so and c in self._variant.streams]
        limit = _STAGED_CHUNK if self._copied else sys.maxsize
        may_cut = not any(each.kept in (ROW, COLUMN) for each in self._variant.rule.side.sums)
        self._chunks = staging.chunks(pieces, self._variant.format.block, limit, may_cut)
        self._launches = [kernel.bind(self._spans(chunk)) for chunk in self._chunks]

    @cached_property
    def _tables(self) -> list[Addresses]:
        """Each chunk's addresses. For memory that moves, they count from its start."""
        tables, form = [], self._variant.format
        for chunk in self._chunks:
            tables.append(table := address_table([piece.member for piece in chunk.pieces], form))
            for column, stream in self._variant.streams.items():
                starts = [piece.start for piece in chunk.pieces]
                if stream.every > 1:  # Kernels find their own way in it.
                    continue
                if column in self._copied:
                    starts, table[:, column] = [piece.offset for piece in chunk.pieces], 0
                elif stream.key == self._scratch:
                    starts = [piece.start + self._shifts[piece.member] for piece in chunk.pieces]
                    table[:, column] = 0
                table[:, column] += [stream.nbytes(start, form.block) for start in starts]
        return tables

    def run(self, step: Step, scratch: Tensor | None = None, side: SideData = NO_SIDE) -> None:
        streams, size, device = (
            self._variant.streams,
            max(c.size for c in self._chunks),
            self._route.device,
        )
        homes = {WEIGHT: step.weights, GRAD: step.grads}
        copied = self._copied
        bases = {c: torch.empty(size, dtype=streams[c].dtype, device=device) for c in copied}
        if scratch is not None:
            bases[WEIGHT if self._scratch == "weight" else GRAD] = scratch
        for chunk, launch, table in zip(self._chunks, self._launches, map(np.copy, self._tables)):
            for column, base in bases.items():
                table[:, column] += base.data_ptr()
            if GRAD not in bases:
                pointers = [step.grads[p.member.position].data_ptr() for p in chunk.pieces]
                table[:, [GRAD, UNITS]] += np.array(pointers, np.int64)[:, None]
            for column in copied:
                chunk.gather(homes[column], bases[column])
            launch(table, step.hyper, side)
            if WEIGHT in copied and WEIGHT not in self._variant.read_only:
                chunk.scatter(step.weights, bases[WEIGHT])


class Portable(InPieces):
    """Torch ops. Small tensors share a chunk, so they share each op."""

    def __init__(self, route: Route, pieces: list[Piece]) -> None:
        super().__init__(route, pieces)
        self._groups = sorted({member.span.group for member in self.members})
        places = [self._groups.index(member.span.group) for member in self.members]
        self._hyper_rows = torch.tensor(places, device=route.device)
        self._pieces = pieces
        self._ended = [row for row, p in enumerate(pieces) if p.span(row, self._ends_step).is_last]

    @cached_property
    def _parts(self) -> list[tuple[Chunk, portable.SpanTable]]:
        """They are sized on the first run, when the state has taken its share of memory."""
        size = portable.scratch_bytes(self._variant)
        is_steady = bool(self._variant.rule.side.sums)
        return self._cut(self._pieces, staging.chunk_limit(self._route.device, size, is_steady))

    def _cut(self, pieces: list[Piece], limit: int) -> list[tuple[Chunk, portable.SpanTable]]:
        form, parts = self._variant.format, []
        for chunk in staging.chunks(pieces, form.block, limit):
            parts.append((chunk, portable.SpanTable(form, self._spans(chunk), self._route.device)))
        return [part for part in parts if part[0].size]

    def _start(self, step: Step, side: SideData) -> tuple[list[Tensor], portable.Update]:
        device, hyper = self._route.device, step.hyper
        if self._variant.rule.side.sums:  # Which read no hyperparameter and no counter.
            zeros = torch.zeros(len(self.members), 1, device=device)
            return [], portable.Update(
                self._variant, zeros.to(side.sums[0]), zeros[:, 0], False, side
            )
        rows = hyper.on_device(device, self._groups).index_select(
            0, devices.in_use(self._hyper_rows)
        )
        counters = [step.state[step.params[m.position]]["step"].view(()) for m in self.members]
        may_skip = (self._groups[0], GRAD_SCALE) in hyper.remote
        return counters, portable.Update(self._variant, rows, torch.stack(counters), may_skip, side)

    def _homes(self, step: Step, stream: Buffer) -> Homes:
        if stream.key in ("weight", "grad"):
            return step.weights if stream.key == "weight" else step.grads
        homes, first = {}, stream.follows
        for member in self.members:
            param, key = step.params[member.position], (first or stream).key
            home = (
                step.grads[member.position]
                if key == "grad"
                else member.state_tensor(step.state[param], key)
            )
            start = first and first.nbytes(member.span.length, BLOCK)
            homes[member.position] = home[start:].view(stream.dtype) if first else home
        return homes

    def run(self, step: Step, scratch: Tensor | None = None, side: SideData = NO_SIDE) -> None:
        device, variant, streams = self._route.device, self._variant, self._variant.streams
        counters, update = self._start(step, side)
        homes = {column: self._homes(step, stream) for column, stream in streams.items()}

        def carry(chunk: Chunk, column: int, array: Tensor, is_back: bool) -> Tensor:
            flat = array.reshape(-1)
            if scratch is None or streams[column].key != self._scratch:
                buffer = streams[column] if column > GRAD or array.dtype == CODED else None
                (chunk.scatter if is_back else chunk.gather)(homes[column], flat, buffer)
                return array
            shared = [scratch[self._shifts[m] + a :][: b - a] for m, a, b, _ in chunk.pieces]
            own = [flat[offset:][: b - a] for _, a, b, offset in chunk.pieces]
            copy_all(*((shared, own) if is_back else (own, shared)))
            return array

        def updated(chunk: Chunk, spans: portable.SpanTable) -> dict[str, Tensor]:
            arrays = {}
            for column, stream in streams.items():
                make = torch.zeros if chunk.is_padded or stream.every > 1 else torch.empty
                array = make(spans.blocks, stream.per_block, dtype=stream.real_dtype, device=device)
                arrays[stream.key] = carry(chunk, column, array, is_back=False)
            return update.apply(spans, arrays)

        done = 0
        while done < len(self._parts):
            chunk, spans = self._parts[done]
            try:
                new: dict[str, Tensor] | None = updated(chunk, spans)
            except Exception as error:
                if chunk.size <= staging.SMALLEST_CHUNK or not devices.shortage(error):
                    raise
                new = None
            if new is None:  # Only here has the error let go of the memory.
                self._parts[done : done + 1] = self._cut(chunk.pieces, chunk.size // 2)
                continue
            for column in streams.keys() - variant.read_only:
                carry(chunk, column, new.pop(streams[column].key), is_back=True)
            done += 1
        after = update.counters().unbind() if self._ended else ()
        copy_all([counters[row] for row in self._ended], [after[row] for row in self._ended])
