"""Take a step: reuse a recent plan if it still fits the tensors, or else make a new one."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from surestep.backends.contract import Hyper
from surestep.planning import aliases, capture, shards, slots
from surestep.planning.batches import Batch, make_batch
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


def _collect(
    batches: list[Batch], weights: list[Tensor], grads: list[Tensor], state: dict[Tensor, Entry]
) -> list[tuple[Batch, list[Tensor]]] | None:
    """Return each batch with its tensors, or None if any batch no longer fits."""
    entries, work = list(state.values()), []
    for batch in batches:
        tensors = batch.collect(weights, grads, entries)
        if tensors is None:
            return None
        work.append((batch, tensors))
    return work


class Planner:
    """One optimizer's plans. `step` is the hot path, so its loops over tensors use `map`."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._plans: list[tuple[object, list[Batch]]] = []
        self._reported: set[str] = set()

    def step(
        self,
        params: list[Tensor],
        state: dict[Tensor, Entry],
        hyper: Hyper,
        settings: list[Hashable],
        request: Callable[[list[bool]], list[slots.Request]],
    ) -> None:
        """Update the parameters that have a gradient. An error comes before any change.

        `request` describes the chosen parameters, and its answer depends only on `settings` and
        on the parameters' own metadata.
        """
        grads = list(map(_grad_of, params))
        chosen = list(map(is_not, grads, repeat(None)))
        key = [settings, chosen, list(map(id, params)), list(map(id, state))]
        if not all(chosen):
            params, grads = list(compress(params, chosen)), list(compress(grads, chosen))
        weights, grads = shards.local_pairs(params, grads)

        batches = next((batches for known, batches in self._plans if known == key), None)
        work = None if batches is None else _collect(batches, weights, grads, state)
        if capture.is_active():
            capture.check(None if work is None else batches, hyper)
        if work is None:
            others = [plan for plan in self._plans if plan[0] != key]
            batches = self._plan(request(chosen), weights, grads, state)
            key[-1] = list(map(id, state))
            self._plans = [(key, batches), *others[: _PLANS_KEPT - 1]]
            work = _collect(batches, weights, grads, state)
            assert work is not None

        _mark_written(params if weights is params else params + weights)
        for batch, tensors in work:
            batch.run(tensors, hyper)

    def _plan(
        self,
        requests: list[slots.Request],
        weights: list[Tensor],
        grads: list[Tensor],
        state: dict[Tensor, Entry],
    ) -> list[Batch]:
        checked = [
            slots.inspect(request, weight, grad, state.get(request.param, {}), self._keeper)
            for request, weight, grad in zip(requests, weights, grads)
        ]
        for slot in checked:
            self._report(slot)
        turns = aliases.separate(checked)

        # Nothing can be refused from here on.
        members: dict[tuple[int, slots.Route], list[int]] = defaultdict(list)
        for index, slot in enumerate(checked):
            if slot.needs_state:
                live = slots.make_state(slot.request, slot.entry, self._keeper)
                slot.entry = state.setdefault(slot.request.param, {})
                slot.entry.clear()
                slot.entry.update(live)
            members[turns[index], slot.route].append(index)

        places = {id(param): place for place, param in enumerate(state)}
        return [
            make_batch(
                [checked[i] for i in indices],
                indices,
                [places[id(requests[i].param)] for i in indices],
            )
            for _, indices in sorted(members.items(), key=lambda item: item[0][0])
        ]

    def _report(self, slot: slots.Slot) -> None:
        reason = slot.route.choice.reason
        if reason is not None and reason not in self._reported:
            warnings.warn(
                f"surestep updates {slot.request.label}, and others like it, with the slower "
                f"portable backend: {reason}. Pass backend='portable' to choose that knowingly.",
                FallbackWarning,
                stacklevel=2,
            )
            self._reported.add(reason)
