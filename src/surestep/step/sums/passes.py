"""Take each level of sums on every family and across ranks, and then update the families."""

from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor

from surestep.backends import devices
from surestep.rules.declarations import SHAPES, Slot
from surestep.rules.expressions import GROUP, Expr
from surestep.rules.formula import Formula
from surestep.sharding import shards, totals
from surestep.step.batches import Batch
from surestep.step.inputs import Request, Step
from surestep.step.members import Member
from surestep.step.passes import Pass, updates
from surestep.step.sums import families
from surestep.step.sums.families import Family


def _sharded_dims(param: Any, x: Expr) -> list[int]:
    """Return the dimensions of the mesh along which a sum's terms are spread."""
    return [
        dim
        for dim, how in enumerate(param.placements)
        if not how.is_replicate() and families.axis_of(how.dim, param.dim()) in x.detail
    ]


class _Message:
    """The sums of one level that cross one dimension of a mesh, in one all-reduce.

    It has a place for every parameter, so a rank may lack gradients that others have.
    """

    def __init__(self, mesh: Any, dim: int, device: torch.device) -> None:
        self._mesh, self._dim, self._device, self._size = mesh, dim, device, 0
        self._places: dict[tuple[Family, Expr], list[range]] = defaultdict(list)
        self._indices: dict[tuple[Family, Expr], Tensor] = {}

    def add(self, family: Family | None, x: Expr, size: int) -> None:
        if family is not None:
            self._places[family, x].append(range(self._size, self._size + size))
        self._size += size

    def send(self, step: Step, is_idle: bool) -> None:
        for key, runs in self._places.items() if not self._indices else ():
            starts = torch.tensor([run.start for run in runs], device="cpu")[:, None]
            self._indices[key] = (
                (starts + torch.arange(len(runs[0]), device="cpu")).view(-1).to(self._device)
            )
        indices = {} if is_idle else self._indices
        buffer = torch.zeros(
            self._size, dtype=devices.widest_float(self._device), device=self._device
        )
        for (family, x), index in indices.items():
            buffer.index_copy_(0, devices.in_use(index), family.known(step)[x].to(buffer).view(-1))
        buffer = totals.along(self._mesh, [self._dim], buffer) if self._size else buffer
        for (family, x), index in indices.items():
            own = family.known(step)[x]
            family.known(step)[x] = buffer.index_select(0, index).to(own).view_as(own)


def _total_levels(rule: Formula) -> list[int]:
    levels = {x: level for level, sums in enumerate(rule.parts.levels) for x in sums}
    return [levels[x] for x in rule.parts.totals]


class Sums(Pass):
    """It only reads, and leaves its results in the step."""

    def __init__(self, found: list[Family], requests: list[Request], step: Step) -> None:
        rules = {cast(Formula, request.rule): None for request in requests}
        self._families, self._device = found, totals.device_of(step.params)
        self._depth = max((len(rule.parts.levels) for rule in rules), default=0)
        self._total_levels, *others = [_total_levels(rule) for rule in rules] or [[]]
        if any(levels != self._total_levels for levels in others):
            raise ValueError("A rule must call total() alike for all its groups and parameters.")
        self._meshes = shards.meshes(step.params) if self._total_levels else []
        self._messages: list[dict[Any, _Message]] = [{} for _ in range(self._depth)]
        homes = {member.position: family for family in found for member in family.members}
        for position, request in enumerate(requests):
            mesh, family = shards.mesh_of(request.param), homes.get(position)
            if mesh and mesh.get_coordinate() and (family or request.param.requires_grad):
                self._make_places(request, family)

    def _make_places(self, request: Request, family: Family | None) -> None:
        param, local = request.param, shards.local(request.param)
        for messages, sums in zip(self._messages, cast(Formula, request.rule).parts.levels):
            for x in [x for x in sums if x.axes != GROUP]:
                for dim in _sharded_dims(param, x):
                    key = shards.mesh_of(param), dim, local.device
                    message = messages.setdefault(key, _Message(*key))
                    message.add(family, x, families.count(local.shape, x.axes))

    def _run(self, step: Step, active: list[Family]) -> None:
        for level in range(self._depth):
            for family in active:
                family.add_up(step, level)
            for message in self._messages[level].values():
                message.send(step, is_idle=not active)
            if chosen := [i for i, at in enumerate(self._total_levels) if at == level]:
                self._add_totals(step, active, chosen)

    def _add_totals(self, step: Step, active: list[Family], chosen: list[int]) -> None:
        parts = [
            (
                family.share,
                torch.cat([family.known(step)[family.parts.totals[i]].view(1) for i in chosen]),
            )
            for family in active
        ]
        found = totals.over_meshes(parts, self._meshes, len(chosen), self._device)
        for index, total in zip(chosen, (step.across_stages or torch.clone)(found)):
            step.known["total", index] = total
            for family in active:
                known, x = family.known(step), family.parts.totals[index]
                known[x] = total.to(known[x])

    def run(self, step: Step) -> None:
        self._run(step, self._families)

    def stand_by(self, step: Step) -> None:
        self._run(step, [])


def with_sums(batches: list[Batch], step: Step) -> list[Pass]:
    """The passes of an optimizer whose rule is a `Formula`."""
    requests, passes = step.requests([True] * len(step.params)), []
    for batch in batches:
        [*sums, last], small = batch.routes, getattr(batch.members[0].format, "small", ())
        if not (sums or small or last.variant.has_side):
            passes += updates([batch], step)
            continue
        alike: dict[Any, list[Member]] = defaultdict(list)
        for member in batch.active(step):
            rule, param = (
                cast(Formula, requests[member.position].rule),
                step.params[member.position],
            )
            shapes = (param.shape, member.layout.shape) if rule.parts.has_rows else None
            # Where the rule is the same for any number of dimensions, so is the family.
            graph = rule.graph.weight, *rule.graph.new.values()
            alike[graph, shapes, tuple(shards.distributions([param]))].append(member)
        for members in alike.values():
            passes.append(Family(cast(Formula, requests[members[0].position].rule), members, step))
    found = [each for each in passes if isinstance(each, Family)]
    return [Sums(found, requests, step), *passes]


def group_values(rule: Formula, step: Step) -> dict[Slot, Tensor]:
    """Return the new value of each of the groups' slots, for each row of hyperparameters."""
    table = families.hyper_table(step, totals.device_of(step.params))
    known = {x: step.known["total", i].to(table) for i, x in enumerate(rule.parts.totals)}
    new = {slot: x for slot, x in rule.parts.small.items() if slot.shape not in SHAPES}
    values = families.evaluate(list(new.values()), known, lambda x: table[:, x.detail], table)
    olds = (table[:, rule.columns()[slot.key]] for slot in new)
    return {
        slot: families.unless_skipped(step, value.expand_as(old), old)
        for slot, value, old in zip(new, values, olds)
    }
