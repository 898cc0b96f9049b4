"""Take a step: reuse a plan if it still fits the tensors, and else extend or replace it."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from itertools import compress, cycle, repeat
from operator import attrgetter, is_not, itemgetter, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.backends.contract import FallbackWarning, Hyper
from surestep.backends.lock import COMPILING
from surestep.planning import aliases, capture, interrupts, members, norm, parameters, shards
from surestep.planning import plan as plans
from surestep.planning.batches import Batch, make_batches
from surestep.planning.matrices import stage
from surestep.planning.members import Member
from surestep.planning.norm import Measured, Meter
from surestep.planning.parameters import Checked, Request
from surestep.planning.plan import Plan
from surestep.state import residual
from surestep.state.keeper import Entry, Keeper

_grad_of: Callable[[Tensor], Any] = attrgetter("grad")
_TAKES_LISTS = torch.__version__ >= "2.5"
_PLANS_KEPT = 4
"""An engine that lists one group at a time takes turns among a few lists of parameters."""


def _mark_written(tensors: list[Tensor]) -> None:
    """Let autograd see writes that were made through raw addresses."""
    if _TAKES_LISTS:
        torch.autograd.graph.increment_version(tensors)
    else:
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


class _Draft(NamedTuple):
    """Parameters that have been checked for a plan, and the members that it has besides."""

    checked: list[Checked]
    positions: list[int]
    turns: list[int]
    measured: list[Measured | None]
    kept: list[Member]


class _Step(NamedTuple):
    """What a step was given. The lists have an item for every parameter."""

    params: list[Tensor]
    weights: list[Tensor]
    grads: list[Tensor]
    state: dict[Tensor, Entry]
    request: Callable[[list[bool]], list[Request]]
    clips: bool


def _matrices(
    request: Callable[[list[bool]], list[Request]], chosen: list[bool]
) -> dict[int, Request]:
    """Return the checked requests of the parameters that take part in Muon's stage."""
    requests = request([True] * len(chosen))
    taking = dict(compress(enumerate(requests), map(stage.takes_part, requests, chosen)))
    for each in taking.values():
        stage.check(each)
    return taking


def _is_on_cpu(batch: Batch) -> bool:
    return batch.route.device.type == "cpu"


def _meter(draft: _Draft, chosen: list[bool], params: list[Tensor]) -> Meter:
    known = [member.measured for member in draft.kept if chosen[member.position]]
    return Meter(sorted(filter(None, known + draft.measured), key=itemgetter(0)), params)


class Planner:
    """One optimizer's plans. `step` is the hot path, so its loops over tensors use `map`."""

    def __init__(self, keeper: Keeper, has_matrices: bool = False) -> None:
        self._keeper, self._has_matrices = keeper, has_matrices
        self._plans: list[Plan] = []
        self._reported: set[str] = set()

    def sibling(self) -> "Planner":
        """Return a planner with plans of its own, which repeats none of this one's warnings."""
        other = Planner(self._keeper)
        other._reported = self._reported
        return other

    def step(
        self,
        params: list[Tensor],
        state: dict[Tensor, Entry],
        hyper: Hyper,
        settings: list[Hashable],
        request: Callable[[list[bool]], list[Request]],
        clip: Callable[[Tensor], Tensor] | None = None,
        on_update: Callable[[Sequence[Tensor]], None] | None = None,
        grads: list[Tensor] | None = None,
        scale: Tensor | None = None,
    ) -> None:
        """Update the parameters that have a gradient. An error comes before any change.

        `request` describes the chosen parameters, and its answer depends only on `settings` and
        on the parameters' own metadata. `clip` turns the gradients' norm into their factor, or
        into NaN to skip the step. Without it, `scale` may be such a factor. `on_update` is told
        each batch's parameters once they are updated, with no signal in between. `grads` stand in
        for the parameters' own.
        """
        grads = grads or list(map(_grad_of, params))
        chosen = list(map(is_not, grads, repeat(None)))
        mask = None if all(chosen) else chosen
        weights, grads = shards.local_pairs(params, grads)
        spread = shards.distributions(params) if clip or self._has_matrices else None
        key = [settings, clip is None, spread, list(map(id, params))]
        matrices = None
        if self._has_matrices:  # A wave also covers sharded parameters that have no gradient.
            key.append([param.requires_grad for param in params])
            matrices = cache(partial(_matrices, request, chosen))
        meter: Meter | None = None

        def make_meter(measured: list[Measured | None]) -> Meter:
            # A new plan keeps the one that has just run: a capture could not upload its tables.
            return meter or Meter(list(filter(None, measured)), params)

        choice = chosen, matrices, clip and make_meter

        plan, work, draft = self._plan_for(key), None, None
        has_newcomers = plan is None or any(map(chosen.__getitem__, plan.absent))
        if plan is not None and not has_newcomers:
            selection = plan.selection(*choice)
            work = plans.collect(
                selection.batches, weights, grads, plan.entries(params, state), mask
            )
            if work is None:
                plan.forget_selections()
        if capture.is_active():
            capture.check(None if work is None else list(work), hyper)
            capture.write_edits_through(state.values())
        if work is None:
            if matrices:
                matrices()
            step = _Step(params, weights, grads, state, request, clip is not None)
            with COMPILING:
                draft = self._extension(plan, step, chosen) if plan and has_newcomers else None
                draft = draft or self._draft(step, chosen)

        if clip is not None:
            meter = _meter(draft, chosen, params) if draft else selection.meter
            assert meter is not None
            scale = clip(meter(grads))
        if scale is not None:
            # A GPU skips by itself, so that nothing waits for it. But it cannot undo new state.
            if (work is None or scale.is_cpu or any(map(_is_on_cpu, work))) and scale.isnan():
                if matrices and spread:  # Other ranks may not know, and will exchange matrices.
                    taking = list(matrices().values())
                    stage.run_waves(stage.make_waves(taking, [None] * len(taking)), {}, hyper)
                return
            hyper = hyper.scaled(scale)

        written = params if weights is params else params + weights
        if mask is not None:
            written = list(compress(written, cycle(mask)))
        # Nothing can be refused from here on.
        if work is not None and len(work) == 1 and not (on_update or selection.waves):
            [(batch, tensors)] = work.items()
            if batch.is_atomic():  # Holding signals back would take longer than a small update.
                _mark_written(written)
                batch.run(tensors, hyper)
                return
        with interrupts.Hold():
            if draft:
                plan = self._make_plan(key, draft, len(params), state)
                selection, entries = plan.selection(*choice), plan.entries(params, state)
                work = plans.collect(selection.batches, weights, grads, entries, mask)
            assert work is not None
            _mark_written(written)
            if selection.waves:
                stage.run_waves(selection.waves, work, hyper)
            for batch, tensors in work.items():
                batch.run(tensors, hyper)
                if on_update:
                    on_update(batch.pick(params))

    def _plan_for(self, key: object) -> Plan | None:
        for plan in self._plans:
            if plan.key == key:
                return plan
        return None

    def _make_plan(self, key: object, draft: _Draft, size: int, state: dict[Tensor, Entry]) -> Plan:
        self._make_state(draft.checked, state)
        new = members.remember(draft.checked, draft.positions, draft.turns, draft.measured)
        plan = Plan(key, size, sorted(draft.kept + new, key=itemgetter(0)) if draft.kept else new)
        self._plans = [plan, *(old for old in self._plans if old.key != key)][:_PLANS_KEPT]
        return plan

    def _extension(self, plan: Plan, step: _Step, chosen: list[bool]) -> _Draft | None:
        """Check only the parameters that have their first gradient, if all others still fit."""
        old = [is_so and position in plan.members for position, is_so in enumerate(chosen)]
        entries, known = plan.entries(step.params, step.state), list(plan.members.values())
        alike = make_batches([member for member in known if old[member.position]])
        if plans.collect(alike, step.weights, step.grads, entries, None) is None:
            return None
        draft = self._draft(step, list(map(ne, chosen, old)))
        return (
            draft._replace(kept=known)
            if plan.can_take(draft.checked, step.params, entries)
            else None
        )

    def _draft(self, step: _Step, chosen: list[bool]) -> _Draft:
        requests, state = step.request(chosen), step.state
        entries = [state.get(request.param, {}) if state else {} for request in requests]
        pairs = compress(step.weights, chosen), compress(step.grads, chosen)
        checked = parameters.inspect_all(requests, *pairs, entries, self._keeper)
        turns, positions = aliases.separate(checked), list(compress(range(len(chosen)), chosen))
        for each in checked:
            if each.model is None:
                self._report(each)
                parameters.warn_of_lost_sharing(each.request.label, each.entry, each.renewed)
                parameters.warn_of_lost_residual(each.entry, each.weight)
        measured = (
            map(norm.measured, checked, positions) if step.clips else repeat(None, len(checked))
        )
        return _Draft(checked, positions, turns, list(measured), [])

    def _make_state(self, checked: list[Checked], state: dict[Tensor, Entry]) -> None:
        """Create or convert the state that needs it."""
        with torch.inference_mode(False), torch.no_grad():
            for each in checked:
                if not each.is_ready:
                    if each.entry:  # An older plan would not notice a key that the new format adds.
                        self._plans = []
                    live = self._live_entry(each)
                    each.entry = state.setdefault(each.request.param, {})
                    each.entry.clear()
                    each.entry.update(live)
                residual.mark(each.entry, each.weight)

    def _live_entry(self, each: Checked) -> Entry:
        if each.model is not None:
            return self._keeper.fresh_like(each.model.entry, each.request.format)
        live = parameters.make_state(each.request, each.entry, self._keeper, each.renewed)
        if residual.is_outgrown(each.entry, each.weight) and (
            dtype := residual.counted_dtype(each.entry, each.weight)
        ):
            residual.add_to(each.weight, each.entry, dtype)
        return live

    def _report(self, checked: Checked) -> None:
        reason = checked.route.choice.reason
        if reason is not None and reason not in self._reported:
            warnings.warn(
                f"surestep updates {checked.request.label}, and others like it, with the slower "
                f"portable backend: {reason}. Pass backend='portable' to choose that knowingly.",
                FallbackWarning,
                stacklevel=2,
            )
            self._reported.add(reason)
