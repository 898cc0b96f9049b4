"""Carry pieces of matrices between the ranks of a mesh, one dimension at a time."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, distributed

from surestep._torch_private import copy_all
from surestep.sharding import boxes
from surestep.sharding.boxes import Box, Place
from surestep.sharding.ranks import Grid

Parcel = tuple[int, Box]
"""A parameter's index, and a box of it."""


class Hop(NamedTuple):
    """What this rank sends to and receives from each rank along one dimension of the mesh."""

    dim: int
    sent: list[list[Parcel]]
    received: list[list[Parcel]]
    is_broadcast: bool
    """Whether each piece goes to all. An all-to-all would need a copy of it for each."""


def hops_for(
    journeys: Iterable[tuple[Parcel, Place, Place]], dims: list[int], sizes: Place, here: Place
) -> list[Hop]:
    """Return this rank's hops, given where each piece starts and ends. All ranks get as many."""
    hops, left = [], list(journeys)
    for dim in dims:
        stops = [(*start[:dim], end[dim], *start[dim + 1 :]) for _, start, end in left]
        moves = dict.fromkeys((piece, a, b) for (piece, a, _), b in zip(left, stops) if a != b)
        if moves:
            is_broadcast = 1 < sizes[dim] - 1 == min(Counter(move[:2] for move in moves).values())
            sent, received = ([[] for _ in range(sizes[dim])] for _ in range(2))  # type: ignore[var-annotated]
            hops.append(Hop(dim, sent, received, is_broadcast))
        for piece, start, stop in moves:
            if start == here:
                hops[-1].sent[stop[dim]].append(piece)
            elif stop == here:
                hops[-1].received[start[dim]].append(piece)
        left = [(piece, stop, end) for (piece, _, end), stop in zip(left, stops)]
    return hops


def _buffer(
    runs: list[list[Parcel]], like: Tensor
) -> tuple[Tensor, list[int], list[tuple[Parcel, Tensor]]]:
    """Return flat memory for these pieces, each rank's length in it, and the pieces' views."""
    lengths = [sum(boxes.size(box) for _, box in pieces) for pieces in runs]
    flat, every = like.new_empty(sum(lengths)), [piece for pieces in runs for piece in pieces]
    views = flat.split([boxes.size(box) for _, box in every])
    return flat, lengths, [(p, view.view(boxes.shape_of(p[1]))) for p, view in zip(every, views)]


def run(hops: list[Hop], grid: Grid, held: dict[Parcel, Tensor], like: Tensor) -> None:
    """Make the hops. A piece that arrives overwrites the one in `held`, or is added to it."""
    for dim, sent, received, is_broadcast in hops:
        (outgoing, lengths_out, views_out), (incoming, lengths_in, views_in) = (
            _buffer(runs, like)
            for runs in ([max(sent, key=len)] if is_broadcast else sent, received)
        )
        copy_all([view for _, view in views_out], [held[piece] for piece, _ in views_out])
        # Offloaded shards are on the host, and the mesh's collectives are not.
        is_near, group = like.device.type == grid.device_type, grid.groups[dim]
        arriving = incoming if is_near else incoming.to(grid.device_type)
        leaving = outgoing.to(arriving.device)
        if is_broadcast:
            for place, part in enumerate(arriving.split(lengths_in)):
                if len(part := leaving if place == grid.here[dim] else part):
                    distributed.broadcast(part, distributed.get_global_rank(group, place), group)
        else:
            distributed.all_to_all_single(arriving, leaving, lengths_in, lengths_out, group)
        incoming.copy_(arriving)
        known = [(held[piece], view) for piece, view in views_in if piece in held]
        copy_all([target for target, _ in known], [view for _, view in known])
        held.update({piece: view for piece, view in views_in if piece not in held})
