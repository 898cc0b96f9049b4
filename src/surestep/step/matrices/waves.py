"""Sort the matrices into waves that fit in scratch, and give each to one rank.

Every rank works this out for itself, and must get the same answer. So nothing here depends on the
rank, or on which sharded parameters have gradients.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from surestep.rules.muon import LR_FACTORS, Iteration, Muon
from surestep.sharding import boxes
from surestep.sharding.boxes import Box, Place
from surestep.state.formats import BLOCK

WAVE_BYTES = 2**25
"""A rank's share of a wave's directions. All its scratch is under 8 times that."""
_MOST_COPIES = 8
"""Each replica holds a whole wave. So that all have work, it grows with them, up to this."""


class Source(NamedTuple):
    """One parameter, as every rank sees it."""

    rule: Muon
    shape: tuple[int, ...]
    held: tuple[tuple[Place, Box], ...]
    is_divisible: bool
    """Whether its first dimension stacks matrices, and is the outermost in memory."""


class Kind(NamedTuple):
    """Matrices of one kind are orthogonalised in one stack."""

    rows: int
    columns: int
    iteration: Iteration
    factor: float
    normuon: tuple[float, bool] | tuple[()]
    """If that is on: its beta, and whether the matrices are stored transposed."""


class Item(NamedTuple):
    """One or more whole matrices of a parameter."""

    source: int
    box: Box
    kind: Kind

    @property
    def cost(self) -> int:
        return boxes.size(self.box) * min(self.kind.rows, self.kind.columns)


class Portion(NamedTuple):
    """What the kernels update of one parameter in one wave. Most parameters are one part."""

    source: int
    held: dict[Place, Box]
    items: list[Item]
    number: int = 0
    """Its place among its parameter's parts."""


@dataclass
class Wave:
    parts: list[Portion] = field(default_factory=list)
    owners: dict[Item, Place] = field(default_factory=dict)


def _kind(rule: Muon, shape: tuple[int, ...]) -> Kind:
    rows, columns = shape[-2:] if rule.matrices == "stacked" else (shape[0], math.prod(shape[1:]))
    sides = (columns, rows) if rule.matrices == "transposed" else (rows, columns)
    beta = rule.normuon_beta
    normuon = () if beta is None else (beta, rule.matrices == "transposed")
    return Kind(rows, columns, rule.iteration, LR_FACTORS[rule.adjust_lr_fn](*sides), normuon)


def _items(index: int, source: Source, held: dict[Place, Box]) -> list[Item]:
    rule, whole = source.rule, tuple(map(range, source.shape))
    regions = [whole]
    if rule.matrices == "stacked" and len(whole) > 2:
        # The ranks that share a run of the stack each get a piece of it.
        runs = Counter(box[0] for box in held.values())
        regions = [
            boxes.along(whole, 0, p) for run, n in runs.items() for p in boxes.pieces(run, n)
        ]
    if rule.split_rows:
        rows = [range(*ends) for ends in pairwise(accumulate(rule.split_rows, initial=0))]
        regions = [
            boxes.along(box, rule.row_dim % len(box), run) for box in regions for run in rows
        ]
    return [
        Item(index, box, _kind(rule, boxes.shape_of(box))) for box in regions if boxes.size(box)
    ]


def _parts(index: int, source: Source, capacity: int) -> list[Portion]:
    """Cut a large stack into runs. Each starts on a block boundary, on every rank."""
    held = dict(source.held)
    if not source.is_divisible or max(map(boxes.size, held.values())) <= capacity:
        return [Portion(index, held, _items(index, source, held))]
    slices = [boxes.size(box[1:]) for box in held.values()]
    least = BLOCK // math.gcd(BLOCK, *slices)
    step = max(capacity // max(slices) // least, 1) * least
    parts: list[Portion] = []
    for start in range(0, max(len(box[0]) for box in held.values()), step):
        runs = {at: (box[0][start : start + step], *box[1:]) for at, box in held.items()}
        parts.append(Portion(index, runs, _items(index, source, runs), len(parts)))
    return parts


def capacity(sources: tuple[Source, ...], itemsize: int) -> int:
    """Return how many elements a rank may hold, or orthogonalise, at a time."""
    sizes = [WAVE_BYTES // itemsize]
    for rule, shape, *_ in sources:
        size = math.prod(shape[-2:] if rule.matrices == "stacked" else shape)
        sizes.append(size * max(rows) // sum(rows) if (rows := rule.split_rows) else size)
    return max(sizes)


class _Loads:
    """What each rank has been given in the current wave."""

    def __init__(self, totals: Counter[Place]) -> None:
        self.totals = totals
        """The work in all waves."""
        self.work: Counter[Place] = Counter()
        self.held: Counter[Place] = Counter()
        self.owned: Counter[Place] = Counter()

    def with_part(self, part: Portion) -> tuple["_Loads", dict[Item, Place]]:
        """Return the loads after adding a part, and its owners. They are the least busy ranks."""
        new, owners = _Loads(Counter()), {}
        vars(new).update({name: counts.copy() for name, counts in vars(self).items()})
        new.held.update({place: boxes.size(box) for place, box in part.held.items()})
        for item in part.items:
            # A rank that holds all of it needs no transfer.
            able = [at for at, box in part.held.items() if boxes.overlap(box, item.box) == item.box]
            owner = owners[item] = min(
                able or part.held, key=lambda p: (new.work[p], new.totals[p])
            )
            new.work[owner] += item.cost
            new.totals[owner] += item.cost
            new.owned[owner] += boxes.size(item.box)
        return new, owners

    def largest(self, copies: int) -> float:
        return max([0, *(size / copies for size in self.held.values()), *self.owned.values()])


def sorted_into_waves(sources: tuple[Source, ...], limit: int) -> list[Wave]:
    """Return the waves of parameters on one mesh. The costliest come first, and like with like."""
    cut = [_parts(index, source, limit) for index, source in enumerate(sources)]
    cut.sort(key=lambda parts: [(-item.cost, item.kind) for item in parts[0].items[:1]])
    counts = (
        max(Counter(b for _, b in s.held if boxes.size(b)).values(), default=1) for s in sources
    )
    copies = min(max(counts), _MOST_COPIES)
    result, loads = [Wave()], _Loads(Counter())
    for part in chain.from_iterable(cut):
        fuller, owners = loads.with_part(part)
        # A parameter's last part advances its counter, so its parts cannot share a launch.
        if result[-1].parts and (part.number or fuller.largest(copies) > limit):
            result.append(Wave())
            fuller, owners = _Loads(loads.totals).with_part(part)
        loads = fuller
        result[-1].parts.append(part)
        result[-1].owners |= owners
    return result
