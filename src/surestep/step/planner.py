"""Take a step: find or build a plan, then run its passes."""

from contextlib import nullcontext

from surestep.backends import devices
from surestep.backends.lock import COMPILING
from surestep.sharding import shards
from surestep.state.keeper import Keeper
from surestep.step import aliases, capture, checks, interrupts, live_state
from surestep.step.inputs import Step
from surestep.step.passes import PassMaker, updates
from surestep.step.plan import Plan

_PLANS_KEPT = 4
"""An engine that lists one group at a time takes turns among a few lists of parameters."""


class Planner:
    """One optimizer's plans."""

    def __init__(self, keeper: Keeper, make_passes: PassMaker) -> None:
        self._keeper, self._make_passes = keeper, make_passes
        self._plans: list[Plan] = []
        self._reported: set[str] = set()

    def sibling(self) -> "Planner":
        """Return a planner with plans of its own, which repeats none of this one's warnings."""
        other = Planner(self._keeper, self._make_passes)
        other._reported = self._reported
        return other

    def step(self, step: Step) -> None:
        """Update the parameters that have a gradient. An error comes before any change."""
        key = self._key(step)
        plan = self._find(key, step)
        is_new = plan is None or plan.lacks_some(step)
        if devices.is_capturing():
            capture.admit(None if is_new else plan, step)
        if plan is None or is_new:
            plan = self._build(key, step, plan)
        reads, writes = plan.passes(step, self._make_passes)

        for each in reads:
            each.run(step)
        if step.scale is not None:
            # A GPU skips by itself, so that nothing waits for it. But it cannot undo new state.
            if (is_new or plan.uses_cpu or step.scale.is_cpu) and step.scale.isnan():
                for each in writes:
                    each.stand_by(step)
                return
            step.hyper = step.hyper.scaled(step.scale)

        # Holding signals back would take longer than a small update.
        is_atomic = (
            len(writes) == 1
            and writes[0].is_atomic
            and not (is_new or step.on_update or step.on_end)
        )
        with nullcontext() if is_atomic else interrupts.Hold():
            if is_new:
                self._adopt(plan, step)
            step.mark_written()
            for each in writes:
                each.run(step)
                if step.on_update:
                    step.on_update([step.params[member.position] for member in each.members])
            if step.on_end:
                step.on_end(step)

    def _key(self, step: Step) -> list[object]:
        """Return all that a plan depends on, other than what its batches guard."""
        key: list[object] = [step.settings, step.clip is None, list(map(id, step.params))]
        if step.clip or self._make_passes is not updates:
            # Collectives also cover parameters without a gradient, which another rank may have.
            key += [shards.distributions(step.params), [p.requires_grad for p in step.params]]
            key.append(step.replicas)
        return key

    def _find(self, key: object, step: Step) -> Plan | None:
        for plan in self._plans:
            if plan.key == key:
                return plan if plan.fits(step) else None
        return None

    def _build(self, key: object, step: Step, old: Plan | None) -> Plan:
        """Check the parameters that `old` lacks, or else all. This changes no weight or state."""
        kept = old.members if old else {}
        chosen = [has_grad and i not in kept for i, has_grad in enumerate(step.has_grad)]
        with COMPILING:
            requests = step.requests(chosen)
            new = checks.members(step, chosen, requests, self._keeper)
        if kept and not aliases.stay_apart(list(kept.values()), new, step):
            return self._build(key, step, None)
        aliases.separate(new, step)
        checks.warn(new, requests, step, self._reported)
        return Plan(key, step, [*kept.values(), *new], dict(zip(new, requests)))

    def _adopt(self, plan: Plan, step: Step) -> None:
        """Make the state that a new plan needs, and keep the plan."""
        if any(live_state.is_converted(member, step) for member in plan.newcomers):
            self._plans = []  # An older plan would not notice a key that a new format adds.
        live_state.prepare(plan.newcomers, step, self._keeper)
        plan.remember(step)
        self._plans = [plan, *(old for old in self._plans if old.key != plan.key)][:_PLANS_KEPT]
