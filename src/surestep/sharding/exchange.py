"""Carry pieces of matrices between the ranks of a mesh, with one all-to-all for each dimension."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.sharding import boxes
from surestep.sharding.boxes import Box, Place

Parcel = tuple[int, Box]
"""A parameter's index, and a box of it."""


class Hop(NamedTuple):
    """What this rank sends to and receives from each rank along one dimension of the mesh."""

    dim: int
    sent: list[list[Parcel]]
    received: list[list[Parcel]]


def hops_for(
    journeys: Iterable[tuple[Parcel, Place, Place]], dims: list[int], sizes: Place, here: Place
) -> list[Hop]:
    """Return this rank's hops, given where each piece starts and ends. All ranks get as many."""
    hops, left = [], list(journeys)
    for dim in dims:
        stops = [(*start[:dim], end[dim], *start[dim + 1 :]) for _, start, end in left]
        moves = dict.fromkeys((piece, a, b) for (piece, a, _), b in zip(left, stops) if a != b)
        if moves:
            hops.append(Hop(dim, [[] for _ in range(sizes[dim])], [[] for _ in range(sizes[dim])]))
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


def run(hops: list[Hop], mesh: Any, held: dict[Parcel, Tensor], like: Tensor) -> None:
    """Make the hops. A piece that arrives overwrites the one in `held`, or is added to it."""
    for dim, sent, received in hops:
        (outgoing, lengths_out, views_out), (incoming, lengths_in, views_in) = (
            _buffer(runs, like) for runs in (sent, received)
        )
        copy_all([view for _, view in views_out], [held[piece] for piece, _ in views_out])
        # Offloaded shards are on the host, and the mesh's collectives are not.
        arriving = (
            incoming if like.device.type == mesh.device_type else incoming.to(mesh.device_type)
        )
        torch.distributed.all_to_all_single(
            arriving, outgoing.to(arriving.device), lengths_in, lengths_out, mesh.get_group(dim)
        )
        incoming.copy_(arriving)
        known = [(held[piece], view) for piece, view in views_in if piece in held]
        copy_all([target for target, _ in known], [view for _, view in known])
        held.update({piece: view for piece, view in views_in if piece not in held})
