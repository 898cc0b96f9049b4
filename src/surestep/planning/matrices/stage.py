"""Run Muon's waves: a fused pass, the iteration on each matrix's owner, and another fused pass."""

from collections import defaultdict
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.backends.contract import GRAD, WEIGHT, Hyper
from surestep.planning import shards
from surestep.planning.batches import Batch, make_batches
from surestep.planning.matrices import boxes, exchange, newton_schulz, schedule
from surestep.planning.matrices.boxes import Box, Place
from surestep.planning.matrices.exchange import Hop, Piece
from surestep.planning.matrices.schedule import Item, Source
from surestep.planning.members import Member, Window
from surestep.planning.parameters import Request
from surestep.rules.muon import Muon
from surestep.state.formats import BLOCK
from surestep.state.layout import Layout


class _LocalPart(NamedTuple):
    source: int
    box: Box
    start: int
    """How many of the shard's elements come before it."""
    pieces: list[Box]


class _Share(NamedTuple):
    """This rank's view of a wave. It is the same at every step."""

    parts: list[_LocalPart]
    gather: list[Hop]
    batches: list[list[tuple[Item, list[Box]]]]
    """The matrices that this rank orthogonalises, each with its pieces."""
    scatter: list[Hop]


def _batches(owned: dict[Item, list[Box]], limit: int) -> list[list[tuple[Item, list[Box]]]]:
    by_kind: dict[schedule.Kind, list[list[tuple[Item, list[Box]]]]] = defaultdict(lambda: [[]])
    sizes: dict[schedule.Kind, int] = defaultdict(int)
    for item, pieces in owned.items():
        if sizes[item.kind] and sizes[item.kind] + boxes.size(item.box) > limit:
            by_kind[item.kind].append([])
            sizes[item.kind] = 0
        by_kind[item.kind][-1].append((item, pieces))
        sizes[item.kind] += boxes.size(item.box)
    return [batch for batches in by_kind.values() for batch in batches]


def _share(
    wave: schedule.Wave, sources: tuple[Source, ...], sizes: Place, here: Place, limit: int
) -> _Share:
    parts, owned, gathers, scatters = [], {}, [], []
    for part in wave.parts:
        mine, shard = part.held[here], dict(sources[part.source].held)[here]
        local: list[Box] = []
        # A shorter shard has ended in an earlier part. An empty one still counts its steps.
        if boxes.size(mine) or not part.number:
            start = (mine[0].start - shard[0].start) * boxes.size(mine[1:])
            parts.append(_LocalPart(part.source, mine, start, local))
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
    hops = [exchange.plan(journeys, dims, sizes, here) for journeys in (gathers, scatters)]
    return _Share(parts, hops[0], _batches(owned, limit), hops[1])


@lru_cache(maxsize=16)
def _shares(
    sources: tuple[Source, ...], sizes: Place, here: Place, itemsize: int, device: torch.device
) -> list[_Share]:
    limit = schedule.capacity(sources, itemsize)
    batch = int(min(limit, newton_schulz.batch_limit(device)))
    return [_share(wave, sources, sizes, here, batch) for wave in schedule.waves(sources, limit)]


def _source(request: Request) -> Source:
    rule, param = request.rule, request.param
    assert isinstance(rule, Muon)
    is_stack = rule.matrices == "stacked" and param.dim() > 2
    is_divisible = is_stack and Layout.of(param).order[0] == 0
    return Source(rule, tuple(param.shape), tuple(boxes.held(param).items()), is_divisible)


def _mesh(param: Any) -> Any:
    return param.device_mesh if shards.is_dtensor(param) else None


def _here(mesh: Any) -> Place:
    return () if mesh is None else tuple(mesh.get_coordinate())


def takes_part(request: Request, has_gradient: bool) -> bool:
    """Say whether Muon's stage handles a parameter in this step.

    A sharded one is exchanged even without a gradient here, since another rank may have one.
    """
    if not isinstance(request.rule, Muon):
        return False
    if (mesh := _mesh(request.param)) is None:
        return has_gradient
    return mesh.get_coordinate() is not None and (has_gradient or request.param.requires_grad)


def check(request: Request) -> None:
    """Raise RuntimeError unless the matrices of a parameter can be told, and put together."""
    rule, param = request.rule, cast(Any, request.param)
    assert isinstance(rule, Muon)
    problem = rule.problem(param.shape)
    if param.is_complex():
        problem = "is complex. Give it to AdamW"
    if not problem and (mesh := _mesh(param)) is not None:
        local = shards.local(param)
        if boxes.shape_of(boxes.held(param)[_here(mesh)]) != local.shape:
            problem = f"is sharded as {param.placements}, in sizes that are not torch.chunk's"
        elif rule.split_rows and boxes.is_interleaved(param, rule.row_dim % param.dim()):
            problem = "has its rows interleaved across ranks. Leave out split_rows"
        elif _source(request).is_divisible and Layout.of(local).order[0] != 0:
            problem = "has a shard whose strides are not in its own order. Make it contiguous"
    if problem:
        raise RuntimeError(f"{request.label} {problem}.")


class Wave:
    def __init__(
        self,
        share: _Share,
        requests: list[Request],
        members: list[Member | None],
        dtype: torch.dtype,
    ) -> None:
        self._share, self._mesh = share, _mesh(requests[0].param)
        self.scratch_kind, self.size = (shards.local(requests[0].param).device, dtype), 0
        self._views: list[tuple[Layout, int]] = []
        """Each part's place in scratch."""
        self._has_gaps, first, second = False, [], []
        for index, box, start, _ in share.parts:
            order = Layout.of(shards.local(requests[index].param)).order
            self._views.append((Layout(boxes.shape_of(box), order), self.size))
            if (member := members[index]) is None:
                self._has_gaps = True
            else:
                window = start, start + boxes.size(box), self.size
                first.append(_for_pass(member, Window(WEIGHT, *window)))
                second.append(_for_pass(member, Window(GRAD, *window)))
            self.size += -(-boxes.size(box) // BLOCK) * BLOCK
        self._first, self._second = make_batches(first), make_batches(second)
        self.batches = self._first + self._second

    def run(self, collected: dict[Batch, list[Tensor]], hyper: Hyper, scratch: Tensor) -> None:
        if self._has_gaps:
            scratch.zero_()
        for batch in self._first:
            batch.run(collected.pop(batch), hyper, scratch)
        held: dict[Piece, Tensor] = {}
        for (index, box, _, pieces), (layout, place) in zip(self._share.parts, self._views):
            view = scratch.as_strided(layout.shape, layout.strides, place)
            held |= {(index, piece): boxes.within(view, box, piece) for piece in pieces}
        exchange.run(self._share.gather, self._mesh, held, scratch)
        for matrices in self._share.batches:
            _orthogonalise(matrices, held, scratch)
        exchange.run(self._share.scatter, self._mesh, held, scratch)
        for batch in self._second:
            batch.run(collected.pop(batch), hyper, scratch)


def _for_pass(member: Member, window: Window) -> Member:
    both = member.traits.route
    route = both._replace(then=None) if window.column == WEIGHT else both.then
    assert route is not None
    return member._replace(traits=member.traits._replace(route=route), window=window)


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
    matrices: list[tuple[Item, list[Box]]], held: dict[Piece, Tensor], like: Tensor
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


def make_waves(requests: list[Request], members: list[Member | None]) -> list[Wave]:
    """Plan the parameters that take part. The member is None for one without a gradient."""
    families = defaultdict(list)
    for request, member in zip(requests, members):
        local = shards.local(request.param)
        dtype = newton_schulz.carrier_dtype(local.dtype, local.device)
        families[_mesh(request.param), local.device, dtype].append((request, member))
    waves = []
    for (mesh, device, dtype), family in families.items():
        requests, members = [request for request, _ in family], [member for _, member in family]
        sizes = () if mesh is None else tuple(mesh.shape)
        shares = _shares(tuple(map(_source, requests)), sizes, _here(mesh), dtype.itemsize, device)
        waves += [Wave(share, requests, members, dtype) for share in shares]
    return waves


def run_waves(waves: list[Wave], collected: dict[Batch, list[Tensor]], hyper: Hyper) -> None:
    """Take the waves' batches out of `collected`, and run them. They share their scratch."""
    hyper = hyper.narrowed(Muon.width())
    for (device, dtype), alike in groupby(waves, lambda wave: wave.scratch_kind):
        family = list(alike)
        scratch = torch.empty(max(wave.size for wave in family), dtype=dtype, device=device)
        for wave in family:
            wave.run(collected, hyper, scratch)
