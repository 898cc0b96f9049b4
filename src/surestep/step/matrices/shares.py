"""This rank's share of each wave: what it holds, sends, orthogonalises and gets back."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from surestep.sharding import boxes, exchange
from surestep.sharding.boxes import Box, Place
from surestep.sharding.exchange import Hop
from surestep.state.formats import kept_dims
from surestep.step.matrices import newton_schulz, waves
from surestep.step.matrices.waves import Item, Source


class LocalPortion(NamedTuple):
    source: int
    box: Box
    shard: Box
    """All that this rank holds of the parameter."""
    pieces: list[Box]


class Traffic(NamedTuple):
    """How one kind of values gets to the matrices' owners and back."""

    parts: list[LocalPortion]
    gather: list[Hop]
    owned: dict[Item, tuple[Box, list[Box]]]
    """For each item that this rank orthogonalises: the box of these values, and its pieces."""
    scatter: list[Hop]


class Share(NamedTuple):
    """It is the same at every step."""

    directions: Traffic
    rows: Traffic
    """NorMuon's second moments. They travel with their matrices, so no sum crosses ranks."""
    stacks: list[list[Item]]


def _stacks(owned: list[Item], limit: int) -> list[list[Item]]:
    by_kind: dict[waves.Kind, list[list[Item]]] = defaultdict(lambda: [[]])
    sizes: dict[waves.Kind, int] = defaultdict(int)
    for item in owned:
        if sizes[item.kind] and sizes[item.kind] + boxes.size(item.box) > limit:
            by_kind[item.kind].append([])
            sizes[item.kind] = 0
        by_kind[item.kind][-1].append(item)
        sizes[item.kind] += boxes.size(item.box)
    return [stack for stacks in by_kind.values() for stack in stacks]


def _rows_of(source: Source, box: Box) -> Box:
    """Return the box of the second moments, which has one index along the other dimensions."""
    kept = kept_dims(source.rule.slots[-1].shape, len(box))
    return tuple(indices if dim in kept else range(1) for dim, indices in enumerate(box))


def _traffic(
    portions: list[waves.Portion],
    owners: dict[Item, Place],
    sources: tuple[Source, ...],
    grid: tuple[Place, Place],
    cut: Callable[[Source, Box], Box],
) -> Traffic:
    """`cut` gives the box of the values that belong to a box of a parameter."""
    (sizes, here), parts, owned, gathers, scatters = grid, [], {}, [], []
    for part in portions:
        source = sources[part.source]
        held = {place: cut(source, box) for place, box in part.held.items()}
        local: list[Box] = []
        # A shorter shard has ended in an earlier part. An empty one still counts its steps.
        if boxes.size(held[here]) or not part.number:
            shard = cut(source, dict(source.held)[here])
            parts.append(LocalPortion(part.source, held[here], shard, local))
        for item in part.items:
            holders, owner, whole = defaultdict(list), owners[item], cut(source, item.box)
            for place, box in held.items():
                if boxes.size(piece := boxes.overlap(box, whole)):
                    holders[piece].append(place)
            for piece, places in holders.items():
                nearest = min(places, key=lambda place: sum(map(int.__ne__, place, owner)))
                gathers.append(((part.source, piece), nearest, owner))
                scatters += [((part.source, piece), owner, place) for place in places]
                local += [piece] * (here in places)
            if owner == here:
                owned[item] = whole, list(holders)
    # The first dimension replicates, if any does. Crossing it last sends a replica only its shard.
    dims = list(reversed(range(len(sizes))))
    hops = [exchange.hops_for(journeys, dims, sizes, here) for journeys in (gathers, scatters)]
    return Traffic(parts, hops[0], owned, hops[1])


@lru_cache(maxsize=16)
def shares(
    sources: tuple[Source, ...], sizes: Place, here: Place, itemsize: int, device: torch.device
) -> list[Share]:
    limit, found = waves.capacity(sources, itemsize), []
    most = int(min(limit, newton_schulz.stack_limit(device)))
    for wave in waves.sorted_into_waves(sources, limit):
        normed = [p for p in wave.parts if sources[p.source].rule.normuon_beta is not None]
        directions = _traffic(wave.parts, wave.owners, sources, (sizes, here), lambda _, box: box)
        rows = _traffic(normed, wave.owners, sources, (sizes, here), _rows_of)
        found.append(Share(directions, rows, _stacks(list(directions.owned), most)))
    return found
