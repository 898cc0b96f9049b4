"""Muon's passes: for each wave a kernel, the iteration on each matrix's owner, and a kernel."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, cast

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.rules.expressions import ELEMENT, GROUP, ROW, leaf
from surestep.rules.muon import ROW_MOMENT, Muon, normuon
from surestep.sharding import boxes, exchange, shards
from surestep.sharding.boxes import Place
from surestep.sharding.exchange import Parcel
from surestep.sharding.ranks import Grid, Ranks
from surestep.state.formats import BLOCK
from surestep.state.layout import Layout
from surestep.step.batches import Batch, batched
from surestep.step.inputs import Request, Step
from surestep.step.matrices import newton_schulz
from surestep.step.matrices.shares import Share, Traffic, shares
from surestep.step.matrices.waves import Item, Source
from surestep.step.members import Member
from surestep.step.passes import InPieces, Pass, in_pieces, updates
from surestep.step.routes import scratch_dtype
from surestep.step.staging import Piece
from surestep.step.sums.families import unless_skipped, whole_values

_DIRECTION, _MOMENT, _BETA = leaf("direction", ELEMENT), leaf("moment", ROW), leaf("beta", GROUP)
_NORMUON = normuon(_DIRECTION, _MOMENT, _BETA)


def _source(request: Request, sizes: Place = ()) -> Source:
    """`sizes` are those of a grid, whose last dimensions are those of the parameter's mesh."""
    rule, param = request.rule, request.param
    assert isinstance(rule, Muon)
    is_stack = rule.matrices == "stacked" and param.dim() > 2
    is_divisible = is_stack and Layout.of(param).order[0] == 0
    held = boxes.held(param)
    replicas = itertools.product(*map(range, sizes[: len(sizes) - len(next(iter(held)))]))
    places = tuple((replica + at, box) for replica in replicas for at, box in held.items())
    return Source(rule, tuple(param.shape), places, is_divisible)


def _takes_part(request: Request, has_gradient: bool, replicas: Ranks | None) -> bool:
    """Say whether a wave handles a parameter in this step.

    A shared one is exchanged even without a gradient here, since another rank may have one.
    """
    if not isinstance(request.rule, Muon):
        return False
    if (mesh := shards.mesh_of(request.param)) is None:
        return has_gradient or (replicas is not None and request.param.requires_grad)
    return mesh.get_coordinate() is not None and (has_gradient or request.param.requires_grad)


def _check(request: Request) -> None:
    """Raise RuntimeError unless the matrices of a parameter can be told, and put together."""
    rule, param = request.rule, cast(Any, request.param)
    assert isinstance(rule, Muon)
    problem = rule.problem(param.shape)
    if param.is_complex():
        problem = "is complex. Give it to AdamW"
    if not problem and (mesh := shards.mesh_of(param)) is not None:
        local = shards.local(param)
        if boxes.shape_of(boxes.held(param)[tuple(mesh.get_coordinate())]) != local.shape:
            problem = f"is sharded as {param.placements}, in sizes that are not torch.chunk's"
        elif rule.split_rows and boxes.is_interleaved(param, rule.row_dim % param.dim()):
            problem = "has its rows interleaved across ranks. Leave out split_rows"
        elif _source(request).is_divisible and Layout.of(local).order[0] != 0:
            problem = "has a shard whose strides are not in its own order. Make it contiguous"
    if problem:
        raise RuntimeError(f"{request.label} {problem}.")


class _LocalWave:
    """This rank's kernels and iterations in one wave."""

    def __init__(
        self, share: Share, grid: Grid, requests: list[Request], members: list[Member | None]
    ) -> None:
        self._share, self._grid, self._members, self.size = share, grid, members, 0
        self._views: list[tuple[Layout, int]] = []
        """Each part's place in scratch."""
        pieces = {}
        for index, box, shard, _ in share.directions.parts:
            order = Layout.of(shards.local(requests[index].param)).order
            self._views.append((Layout(boxes.shape_of(box), order), self.size))
            if (member := members[index]) is not None:
                start = (box[0].start - shard[0].start) * boxes.size(box[1:])
                pieces[member] = Piece(member, start, start + boxes.size(box), self.size)
            self.size += -(-boxes.size(box) // BLOCK) * BLOCK
        self._has_gaps = len(pieces) < len(share.directions.parts)
        self._before: list[InPieces] = []
        self._after: list[InPieces] = []
        for batch in batched(list(pieces)):
            for passes, route in zip((self._before, self._after), batch.routes):
                passes.append(in_pieces(route, [pieces[member] for member in batch.members]))

    def run(self, step: Step, scratch: Tensor) -> None:
        if self._has_gaps:
            scratch.zero_()
        for each in self._before:
            each.run(step, scratch)
        homes = {}
        for place, (index, box, shard, _) in enumerate(self._share.rows.parts):
            if (member := self._members[index]) is not None:
                moments = step.state[step.params[member.position]][ROW_MOMENT.key]
                homes[place] = boxes.within(moments.view(boxes.shape_of(shard)), shard, box)
        new = self.iterate(scratch, homes)
        copy_all([*homes.values()], [unless_skipped(step, new[i], x) for i, x in homes.items()])
        for each in self._after:
            each.run(step, scratch)

    def iterate(self, scratch: Tensor, moments: dict[int, Tensor]) -> list[Tensor]:
        """Orthogonalise the directions. Return the new second moments of each part with rows."""
        (directions, rows, stacks), grid = self._share, self._grid
        wide = scratch.new_empty(0, dtype=torch.promote_types(scratch.dtype, torch.float32))
        views = [scratch.as_strided(each.shape, each.strides, at) for each, at in self._views]
        new = [wide.new_zeros(boxes.shape_of(part.box)) for part in rows.parts]
        copy_all([new[place] for place in moments], list(moments.values()))
        loads = _Load(directions, views, scratch), _Load(rows, new, wide)
        for load in loads:
            exchange.run(load.traffic.gather, grid, load.held, load.like)
        for items in stacks:
            _orthogonalise(items, *loads)
        for load in loads:
            exchange.run(load.traffic.scatter, grid, load.held, load.like)
        return new


class _Load:
    """The pieces of one kind of values that are on this rank."""

    def __init__(self, traffic: Traffic, parts: list[Tensor], like: Tensor) -> None:
        self.traffic, self.like = traffic, like
        self.held: dict[Parcel, Tensor] = {
            (index, piece): boxes.within(tensor, box, piece)
            for (index, box, _, pieces), tensor in zip(traffic.parts, parts)
            for piece in pieces
        }

    @contextmanager
    def joined(self, items: list[Item]) -> Iterator[Tensor]:
        """Yield these items' values as one flat tensor, and then put them back in their pieces."""
        owned = [self.traffic.owned[item] for item in items]
        homes = [self.held[i.source, p] for i, (_, pieces) in zip(items, owned) for p in pieces]
        if len(homes) == 1 and homes[0].is_contiguous():
            yield homes[0].view(-1)
            return
        flat = self.like.new_empty(sum(map(Tensor.numel, homes)))
        views = [
            boxes.within(run.view(boxes.shape_of(box)), box, piece)
            for (box, pieces), run in zip(owned, flat.split([boxes.size(b) for b, _ in owned]))
            for piece in pieces
        ]
        copy_all(views, homes)
        yield flat
        copy_all(homes, views)


def _orthogonalise(items: list[Item], directions: _Load, moments: _Load) -> None:
    rows, columns, iteration, factor, normuon = items[0].kind
    with directions.joined(items) as flat:
        stack = flat.view(-1, rows, columns)
        newton_schulz.orthogonalise(stack, iteration, 1.0 if normuon else factor)
        if normuon:
            beta, is_transposed = normuon
            stack = stack.mT if is_transposed else stack
            with moments.joined(items) as kept:
                v = kept.view(len(stack), -1, 1)
                inputs = {_DIRECTION: stack.to(v.dtype), _MOMENT: v, _BETA: v.new_full((), beta)}
                factors, new = whole_values(_NORMUON, inputs, stack.shape, v)
                v.copy_(new)
            stack.mul_(factors * factor)


class Waves(Pass):
    """The parameters of one mesh, device and dtype. The member is None for one with no gradient."""

    def __init__(
        self, requests: list[Request], members: list[Member | None], replicas: Ranks | None
    ) -> None:
        mesh, self._device, self._dtype = _family(requests[0])
        self._grid = grid = Grid.of(mesh, replicas, self._device)
        sources = tuple(_source(request, grid.sizes) for request in requests)
        found = shares(sources, grid.sizes, grid.here, self._dtype.itemsize, self._device)
        self.members = list(filter(None, members))
        self.waves = [_LocalWave(share, grid, requests, members) for share in found]
        self._size = max(wave.size for wave in self.waves)

    def run(self, step: Step) -> None:
        step = copy(step)
        step.hyper = step.hyper.narrowed(Muon.width())
        scratch = torch.empty(self._size, dtype=self._dtype, device=self._device)
        for wave in self.waves:
            wave.run(step, scratch)

    def stand_by(self, step: Step) -> None:
        for wave in self.waves if self._grid.groups else ():
            wave.iterate(torch.zeros(wave.size, dtype=self._dtype, device=self._device), {})


def _family(request: Request) -> tuple[Any, torch.device, torch.dtype]:
    local = shards.local(request.param)
    return shards.mesh_of(request.param), local.device, scratch_dtype(local.dtype, local.device)


def in_waves(batches: list[Batch], step: Step) -> list[Pass]:
    """The passes of an optimizer in which some groups, or all, take Muon's steps."""
    active = {member.position: member for batch in batches for member in batch.active(step)}
    families: dict[Any, tuple[list[Request], list[Member | None]]] = defaultdict(lambda: ([], []))
    for position, request in enumerate(step.requests([True] * len(step.params))):
        if _takes_part(request, position in active, step.replicas):
            _check(request)
            requests, members = families[_family(request)]
            requests.append(request)
            members.append(active.get(position))
    others = updates([batch for batch in batches if len(batch.routes) == 1], step)
    return [*(Waves(*family, step.replicas) for family in families.values()), *others]
