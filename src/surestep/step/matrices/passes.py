"""Muon's passes: for each wave a kernel, the iteration on each matrix's owner, and a kernel."""

from collections import defaultdict
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.rules.muon import Muon
from surestep.sharding import boxes, exchange, shards
from surestep.sharding.boxes import Box, Place
from surestep.sharding.exchange import Hop, Parcel
from surestep.state.formats import BLOCK
from surestep.state.layout import Layout
from surestep.step.batches import Batch, batched
from surestep.step.inputs import Request, Step
from surestep.step.matrices import newton_schulz, waves
from surestep.step.matrices.waves import Item, Source
from surestep.step.members import Member
from surestep.step.passes import InPieces, Pass, in_pieces, updates
from surestep.step.routes import scratch_dtype
from surestep.step.staging import Piece


class _LocalPortion(NamedTuple):
    source: int
    box: Box
    start: int
    """How many of the shard's elements come before it."""
    pieces: list[Box]


class _Share(NamedTuple):
    """This rank's view of a wave. It is the same at every step."""

    parts: list[_LocalPortion]
    gather: list[Hop]
    stacks: list[list[tuple[Item, list[Box]]]]
    """The matrices that this rank orthogonalises, each with its pieces."""
    scatter: list[Hop]


def _stacks(owned: dict[Item, list[Box]], limit: int) -> list[list[tuple[Item, list[Box]]]]:
    by_kind: dict[waves.Kind, list[list[tuple[Item, list[Box]]]]] = defaultdict(lambda: [[]])
    sizes: dict[waves.Kind, int] = defaultdict(int)
    for item, pieces in owned.items():
        if sizes[item.kind] and sizes[item.kind] + boxes.size(item.box) > limit:
            by_kind[item.kind].append([])
            sizes[item.kind] = 0
        by_kind[item.kind][-1].append((item, pieces))
        sizes[item.kind] += boxes.size(item.box)
    return [stack for stacks in by_kind.values() for stack in stacks]


def _share(
    wave: waves.Wave, sources: tuple[Source, ...], sizes: Place, here: Place, limit: int
) -> _Share:
    parts, owned, gathers, scatters = [], {}, [], []
    for part in wave.parts:
        mine, shard = part.held[here], dict(sources[part.source].held)[here]
        local: list[Box] = []
        # A shorter shard has ended in an earlier part. An empty one still counts its steps.
        if boxes.size(mine) or not part.number:
            start = (mine[0].start - shard[0].start) * boxes.size(mine[1:])
            parts.append(_LocalPortion(part.source, mine, start, local))
        for item in part.items:
            holders, owner = defaultdict(list), wave.owners[item]
            for place, box in part.held.items():
                if boxes.size(piece := boxes.overlap(box, item.box)):
                    holders[piece].append(place)
            for piece, places in holders.items():
                nearest = min(places, key=lambda place: sum(map(int.__ne__, place, owner)))
                gathers.append(((part.source, piece), nearest, owner))
                scatters += [((part.source, piece), owner, place) for place in places]
                local += [piece] * (here in places)
            if owner == here:
                owned[item] = list(holders)
    # HSDP's first mesh dimension replicates. Crossing it last sends a replica only its own shard.
    dims = list(reversed(range(len(sizes))))
    hops = [exchange.hops_for(journeys, dims, sizes, here) for journeys in (gathers, scatters)]
    return _Share(parts, hops[0], _stacks(owned, limit), hops[1])


@lru_cache(maxsize=16)
def _shares(
    sources: tuple[Source, ...], sizes: Place, here: Place, itemsize: int, device: torch.device
) -> list[_Share]:
    limit = waves.capacity(sources, itemsize)
    most = int(min(limit, newton_schulz.stack_limit(device)))
    return [
        _share(wave, sources, sizes, here, most) for wave in waves.sorted_into_waves(sources, limit)
    ]


def _source(request: Request) -> Source:
    rule, param = request.rule, request.param
    assert isinstance(rule, Muon)
    is_stack = rule.matrices == "stacked" and param.dim() > 2
    is_divisible = is_stack and Layout.of(param).order[0] == 0
    return Source(rule, tuple(param.shape), tuple(boxes.held(param).items()), is_divisible)


def _here(mesh: Any) -> Place:
    return () if mesh is None else tuple(mesh.get_coordinate())


def _takes_part(request: Request, has_gradient: bool) -> bool:
    """Say whether a wave handles a parameter in this step.

    A sharded one is exchanged even without a gradient here, since another rank may have one.
    """
    if not isinstance(request.rule, Muon):
        return False
    if (mesh := shards.mesh_of(request.param)) is None:
        return has_gradient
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
        if boxes.shape_of(boxes.held(param)[_here(mesh)]) != local.shape:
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
        self, share: _Share, requests: list[Request], members: list[Member | None]
    ) -> None:
        self._share, self._mesh, self.size = share, shards.mesh_of(requests[0].param), 0
        self._views: list[tuple[Layout, int]] = []
        """Each part's place in scratch."""
        pieces = {}
        for index, box, start, _ in share.parts:
            order = Layout.of(shards.local(requests[index].param)).order
            self._views.append((Layout(boxes.shape_of(box), order), self.size))
            if (member := members[index]) is not None:
                pieces[member] = Piece(member, start, start + boxes.size(box), self.size)
            self.size += -(-boxes.size(box) // BLOCK) * BLOCK
        self._has_gaps = len(pieces) < len(share.parts)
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
        self.iterate(scratch)
        for each in self._after:
            each.run(step, scratch)

    def iterate(self, scratch: Tensor) -> None:
        held: dict[Parcel, Tensor] = {}
        for (index, box, _, pieces), (layout, offset) in zip(self._share.parts, self._views):
            view = scratch.as_strided(layout.shape, layout.strides, offset)
            held |= {(index, piece): boxes.within(view, box, piece) for piece in pieces}
        exchange.run(self._share.gather, self._mesh, held, scratch)
        for matrices in self._share.stacks:
            _orthogonalise(matrices, held, scratch)
        exchange.run(self._share.scatter, self._mesh, held, scratch)


def _views(stack: Tensor, matrices: list[tuple[Item, list[Box]]]) -> list[Tensor]:
    """Return the view of each piece in a stack of its matrices."""
    counts = [boxes.size(item.box) // stack[0].numel() for item, _ in matrices]
    return [
        boxes.within(whole, item.box, piece)
        for (item, pieces), run in zip(matrices, stack.split(counts))
        for whole in [run.view(boxes.shape_of(item.box))]
        for piece in pieces
    ]


def _orthogonalise(
    matrices: list[tuple[Item, list[Box]]], held: dict[Parcel, Tensor], like: Tensor
) -> None:
    rows, columns, iteration, factor = matrices[0][0].kind
    homes = [held[item.source, piece] for item, pieces in matrices for piece in pieces]
    if len(homes) == 1 and homes[0].is_contiguous():
        newton_schulz.orthogonalise(homes[0].view(-1, rows, columns), iteration, factor)
        return
    stack = like.new_empty(sum(map(Tensor.numel, homes))).view(-1, rows, columns)
    views = _views(stack, matrices)
    copy_all(views, homes)
    newton_schulz.orthogonalise(stack, iteration, factor)
    copy_all(homes, views)


class Waves(Pass):
    """The parameters of one mesh, device and dtype. The member is None for one with no gradient."""

    def __init__(self, requests: list[Request], members: list[Member | None]) -> None:
        self._mesh, self._device, self._dtype = mesh, device, dtype = _family(requests[0])
        sizes = () if mesh is None else tuple(mesh.shape)
        shares = _shares(tuple(map(_source, requests)), sizes, _here(mesh), dtype.itemsize, device)
        self.members = list(filter(None, members))
        self.waves = [_LocalWave(share, requests, members) for share in shares]
        self._size = max(wave.size for wave in self.waves)

    def run(self, step: Step) -> None:
        step = copy(step)
        step.hyper = step.hyper.narrowed(Muon.width())
        scratch = torch.empty(self._size, dtype=self._dtype, device=self._device)
        for wave in self.waves:
            wave.run(step, scratch)

    def stand_by(self, step: Step) -> None:
        for wave in self.waves if self._mesh is not None else ():
            wave.iterate(torch.zeros(wave.size, dtype=self._dtype, device=self._device))


def _family(request: Request) -> tuple[Any, torch.device, torch.dtype]:
    local = shards.local(request.param)
    return shards.mesh_of(request.param), local.device, scratch_dtype(local.dtype, local.device)


def in_waves(batches: list[Batch], step: Step) -> list[Pass]:
    """The passes of an optimizer in which some groups, or all, take Muon's steps."""
    active = {member.position: member for batch in batches for member in batch.active(step)}
    families: dict[Any, tuple[list[Request], list[Member | None]]] = defaultdict(lambda: ([], []))
    for position, request in enumerate(step.requests([True] * len(step.params))):
        if _takes_part(request, position in active):
            _check(request)
            requests, members = families[_family(request)]
            requests.append(request)
            members.append(active.get(position))
    others = updates([batch for batch in batches if len(batch.routes) == 1], step)
    return [*(Waves(*family) for family in families.values()), *others]
