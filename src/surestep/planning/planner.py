"""Take a step: reuse a recent plan if it still fits the tensors, or else make a new one."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.backends.contract import Hyper
from surestep.planning import aliases, capture, interrupts, parameters, shards
from surestep.planning.batches import Batch, Member, make_batches
from surestep.planning.matrices import stage
from surestep.planning.norm import Meter
from surestep.planning.parameters import Checked, Request
from surestep.state import residual
from surestep.state.keeper import Entry, Keeper

_grad_of: Callable[[Tensor], Any] = attrgetter("grad")
_TAKES_LISTS = torch.__version__ >= "2.5"
_PLANS_KEPT = 4
"""A model with several heads or phases takes turns among a few sets of gradients."""


class FallbackWarning(UserWarning):
    """`backend="auto"` could not use a fused kernel, and uses the slower portable backend."""


def _mark_written(tensors: list[Tensor]) -> None:
    """Let autograd see writes that were made through raw addresses."""
    if _TAKES_LISTS:
        torch.autograd.graph.increment_version(tensors)
    else:
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)


class _Plan(NamedTuple):
    key: object
    batches: list[Batch]
    """All of them, also those that a wave runs."""
    meter: Meter | None
    waves: list[stage.Wave]


_NO_PLAN: tuple[None, None, None, list[stage.Wave]] = None, None, None, []


def _collect(
    batches: list[Batch], weights: list[Tensor], grads: list[Tensor], state: dict[Tensor, Entry]
) -> dict[Batch, list[Tensor]] | None:
    """Return each batch with its tensors, or None if any batch no longer fits."""
    entries, work = list(state.values()), {}
    for batch in batches:
        tensors = batch.collect(weights, grads, entries)
        if tensors is None:
            return None
        work[batch] = tensors
    return work


class Planner:
    """One optimizer's plans. `step` is the hot path, so its loops over tensors use `map`."""

    def __init__(self, keeper: Keeper, has_matrices: bool = False) -> None:
        self._keeper, self._has_matrices = keeper, has_matrices
        self._plans: list[_Plan] = []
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
    ) -> None:
        """Update the parameters that have a gradient. An error comes before any change.

        `request` describes the chosen parameters, and its answer depends only on `settings` and
        on the parameters' own metadata. `clip` turns the gradients' norm into their factor, or
        into NaN to skip the step. `on_update` is told each batch's parameters once they are
        updated, with no signal in between. `grads` stand in for the parameters' own.
        """
        everyone, grads = params, grads or list(map(_grad_of, params))
        chosen = list(map(is_not, grads, repeat(None)))
        spread = None if clip is None and not self._has_matrices else shards.distributions(params)
        if self._has_matrices:  # A wave also covers sharded parameters that have no gradient.
            settings = [*settings, *(param.requires_grad for param in params)]
        key = [settings, spread, chosen, list(map(id, params)), list(map(id, state))]
        if not all(chosen):
            params, grads = list(compress(params, chosen)), list(compress(grads, chosen))
        weights, grads = shards.local_pairs(params, grads)

        _, batches, meter, waves = next((p for p in self._plans if p.key == key), _NO_PLAN)
        work = None if batches is None else _collect(batches, weights, grads, state)
        if capture.is_active():
            capture.check(None if work is None else batches, hyper)
        if work is None:
            matrices = self._matrices(everyone, chosen, request)
            checked, turns = self._inspect(request(chosen), weights, grads, state)
            meter = None if clip is None else Meter(checked, everyone)

        if clip is not None and meter is not None:
            scale = clip(meter(grads))
            # Triton's kernels skip by themselves, so that nothing waits for the device.
            # Before collectives every rank must decide alike, also one whose plan is new.
            is_shared = bool(waves and spread)
            must_know = (
                work is None or is_shared or any(b.route.choice.name != "triton" for b in work)
            )
            if must_know and scale.isnan():
                return
            hyper = hyper.scaled(scale)

        # Nothing can be refused from here on.
        with interrupts.Hold():
            if work is None:
                others = [plan for plan in self._plans if plan.key != key]
                members = self._make_members(checked, turns, state)
                by_param = {id(member.checked.request.param): member for member in members}
                waves = stage.make_waves(matrices, [by_param.get(id(r.param)) for r in matrices])
                batches = make_batches([m for m in members if m.checked.route.then is None])
                batches += [batch for wave in waves for batch in wave.batches]
                key[-1] = list(map(id, state))
                self._plans = [_Plan(key, batches, meter, waves), *others[: _PLANS_KEPT - 1]]
                work = _collect(batches, weights, grads, state)
                assert work is not None
            _mark_written(params if weights is params else params + weights)
            if waves:
                stage.run_waves(waves, work, hyper)
            for batch, tensors in work.items():
                batch.run(tensors, hyper)
                if on_update:
                    on_update(batch.pick(params))

    def _matrices(
        self,
        params: list[Tensor],
        chosen: list[bool],
        request: Callable[[list[bool]], list[Request]],
    ) -> list[Request]:
        """Return the checked requests of the parameters that take part in Muon's stage."""
        if not self._has_matrices:
            return []
        requests = request([True] * len(params))
        matrices = list(compress(requests, map(stage.takes_part, requests, chosen)))
        for each in matrices:
            stage.check(each)
        return matrices

    def _inspect(
        self,
        requests: list[Request],
        weights: list[Tensor],
        grads: list[Tensor],
        state: dict[Tensor, Entry],
    ) -> tuple[list[Checked], list[int]]:
        """Return the checked parameters, and the turn in which each is updated."""
        checked = [
            parameters.inspect(request, weight, grad, state.get(request.param, {}), self._keeper)
            for request, weight, grad in zip(requests, weights, grads)
        ]
        turns = aliases.separate(checked)
        for each in checked:
            self._report(each)
            parameters.warn_of_lost_sharing(each.request.label, each.entry, each.renewed)
            parameters.warn_of_lost_residual(each.entry, each.weight)
        return checked, turns

    def _make_members(
        self, checked: list[Checked], turns: list[int], state: dict[Tensor, Entry]
    ) -> list[Member]:
        """Create or convert the state that needs it."""
        for each in checked:
            if not each.is_ready:
                live = parameters.make_state(each.request, each.entry, self._keeper, each.renewed)
                if residual.is_outgrown(each.entry, each.weight) and (
                    dtype := residual.counted_dtype(each.entry, each.weight)
                ):
                    residual.add_to(each.weight, each.entry, dtype)
                each.entry = state.setdefault(each.request.param, {})
                each.entry.clear()
                each.entry.update(live)
            residual.mark(each.entry, each.weight)

        places = {id(param): place for place, param in enumerate(state)}
        return [
            Member(each, index, places[id(each.request.param)], turns[index])
            for index, each in enumerate(checked)
        ]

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
