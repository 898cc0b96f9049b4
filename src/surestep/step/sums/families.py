"""A family: members whose small values are stacked, so that one torch op serves them all."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surestep._torch_private import copy_all
from surestep.backends import devices
from surestep.backends.contract import SideData
from surestep.backends.portable.elementwise import OPS
from surestep.rules import tracing
from surestep.rules.declarations import GRAD_SCALE, SHAPES
from surestep.rules.expressions import COLUMN, ELEMENT, ROW, TENSOR, Axes, Expr, Rate, nodes
from surestep.rules.formula import Formula
from surestep.sharding import totals
from surestep.state import counter
from surestep.step import staging
from surestep.step.inputs import Step
from surestep.step.members import Member
from surestep.step.passes import Pass, in_pieces

_DIMS = {Axes.STACK: 1, Axes.ROWS: 2, Axes.COLUMNS: 3}
"""A stacked value has a dimension for each, after one for the members."""


def axis_of(dim: int, ndim: int) -> Axes:
    return {1: Axes.COLUMNS, 2: Axes.ROWS}.get(ndim - dim, Axes.STACK)


def count(shape: Sequence[int], axes: Axes) -> int:
    """Return the product of a weight's sizes along these axes."""
    return math.prod(size for dim, size in enumerate(shape) if axis_of(dim, len(shape)) in axes)


def hyper_table(step: Step, device: torch.device) -> Tensor:
    if device not in step.known:
        step.known[device] = step.hyper.on_device(device, list(range(len(step.hyper.values))))
    table: Tensor = step.known[device]
    return table


def evaluate(
    roots: Sequence[Expr], known: dict[Expr, Tensor], read: Callable[[Expr], Tensor], like: Tensor
) -> list[Tensor]:
    """Return small values. Scalars are added to `known`. Rows and columns would take memory."""
    ops, found = {**OPS, "constant": lambda value: like.new_full((), value)}, dict(known)
    values = [tracing.evaluate(root, found, ops, read) for root in roots]
    known.update((x, value) for x, value in found.items() if x.rate == Rate.TENSOR)
    return values


def whole_values(
    roots: Sequence[Expr], inputs: dict[Expr, Tensor], shape: Sequence[int], like: Tensor
) -> list[Tensor]:
    """Return values for a stack of matrices that is all in one place. Sums are torch ops."""
    known = dict(inputs)
    for x in nodes(roots):
        if x.op == "count":
            known[x] = like.new_full((), count(shape, x.detail))
        elif x.op == "sum":
            [terms] = evaluate(x.args, known, inputs.__getitem__, like)
            known[x] = terms.sum([d - 4 for axis, d in _DIMS.items() if axis in x.detail], True)
    return evaluate(roots, known, inputs.__getitem__, like)


def unless_skipped(step: Step, new: Tensor, old: Tensor) -> Tensor:
    scale = step.hyper.remote.get((0, GRAD_SCALE))
    return new if scale is None else torch.where(scale.isnan().to(old.device), old, new)


class Family(Pass):
    """They have one rule, one set of routes and one sharding, and if the rule has rows, one shape.

    As a pass, it is their last kernel.
    """

    def __init__(self, rule: Formula, members: list[Member], step: Step) -> None:
        self.members, self.parts = members, rule.parts
        routes, params = members[0].routes, [step.params[m.position] for m in members]
        self._device, self._dtype = routes[0].device, routes[-1].variant.compute_dtype
        self._wide, self.share = devices.widest_float(self._device), totals.share_of(params[0])
        self._shape = members[0].layout.shape if self.parts.has_rows else ()
        self._passes = [in_pieces(route, staging.whole(members)) for route in routes]
        self._groups = torch.tensor([m.span.group for m in members], device=self._device)
        self._counts = {
            x: torch.tensor([count(p.shape, x.detail) for p in params], dtype=self._wide).to(
                self._device
            )
            for x in nodes([rule.graph.weight, *rule.graph.new.values()])
            if x.op == "count"
        }

    def _sizes(self, axes: Axes) -> list[int]:
        members = len(self.members) if Axes.PARAMETERS in axes else 1
        return [members, *(count(self._shape, axis & axes) for axis in _DIMS)]

    def _state(self, step: Step, key: str) -> list[Tensor]:
        return [step.state[step.params[member.position]][key] for member in self.members]

    def known(self, step: Step) -> dict[Expr, Tensor]:
        """Return what this step has worked out for them, with the sums so far."""
        known: dict[Expr, Tensor] = step.known.setdefault(self, {})
        return known

    def _values(self, step: Step, roots: Sequence[Expr]) -> list[Tensor]:
        if not roots:
            return []
        if (table := step.known.get((self, "rows"))) is None:
            table = hyper_table(step, self._device).index_select(0, devices.in_use(self._groups))
            table = step.known[self, "rows"] = table.view(len(table), 1, 1, 1, -1)

        def read(leaf: Expr) -> Tensor:
            if leaf.op == "hyperparameter":
                return table[..., leaf.detail]
            if leaf.op == "count":
                found = devices.in_use(self._counts[leaf])
            elif leaf.op == "step":
                counters = [each.view(()) for each in self._state(step, "step")]
                found = counter.next_step(torch.stack(counters)).to(self._wide)
            else:
                found = torch.stack(self._state(step, leaf.detail))
            return found.view(self._sizes(leaf.axes))

        return evaluate(roots, self.known(step), read, table)

    def _flat(self, value: Tensor, axes: Axes, dtype: torch.dtype) -> Tensor:
        return value.to(dtype).expand(self._sizes(axes)).flatten(1).contiguous()

    def _launch(self, step: Step, index: int) -> list[Tensor]:
        """Run a kernel, and return its sums."""
        part = self.parts.kernels[index]
        scalars = [self._flat(x, TENSOR, self._wide) for x in self._values(step, part.scalars)]
        given = zip(self._values(step, part.vectors), part.rule.side.vectors)
        vectors = [self._flat(x, axes, self._dtype) for x, axes in given]
        sums = [
            torch.zeros(self._sizes(x.axes), dtype=self._wide, device=self._device)
            for x in part.sums
        ]
        side = SideData(
            torch.cat(scalars, 1) if scalars else None, vectors, [x.flatten(1) for x in sums]
        )
        self._passes[index].run(step, side=side)
        return sums

    def add_up(self, step: Step, level: int) -> None:
        """Work out this rank's part of one level's sums."""
        sums, found = self.parts.levels[level] if level < len(self.parts.levels) else [], {}
        for index, part in enumerate(self.parts.kernels):
            if part.sums and part.sums[0] in {*sums}:
                found = dict(zip(part.sums, self._launch(step, index)))
        for x in [x for x in sums if x.args[0].axes != ELEMENT]:
            [terms] = self._values(step, x.args)
            dims = [dim for axis, dim in _DIMS.items() if axis in x.detail]
            found[x] = terms.sum(dims, keepdim=True, dtype=self._wide)
        for x, value in found.items():
            self.known(step)[x] = value.to(self._dtype) if x.axes in (ROW, COLUMN) else value

    def run(self, step: Step) -> None:
        small = {slot: x for slot, x in self.parts.small.items() if slot.shape in SHAPES}
        # Before the kernel, which advances the step counters.
        values = self._values(step, list(small.values()))
        self._launch(step, len(self._passes) - 1)
        for slot, value in zip(small, values):
            homes = self._state(step, slot.key)
            new = self._flat(value, SHAPES[slot.shape], self._dtype).view(
                len(homes), *homes[0].shape
            )
            if step.hyper.remote:
                new = unless_skipped(step, new, torch.stack(homes))
            copy_all(homes, list(new.unbind()))
        step.known.pop(self, None)
