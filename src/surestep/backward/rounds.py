"""One step of `step_in_backward`, from its first gradient to `step()`."""

import weakref
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep._torch_private import backward_pass, norms, version
from surestep.backends import devices
from surestep.backends.contract import Hyper
from surestep.backward import buckets
from surestep.backward.buckets import Bucket, Taken
from surestep.backward.spent import Ledger, Receipt
from surestep.core import hazards
from surestep.core.optimizer import FusedOptimizer
from surestep.groups.guests import Row
from surestep.groups.names import all_params, labels
from surestep.sharding import shards, subclasses
from surestep.step import checks
from surestep.step.inputs import Request, Step
from surestep.step.planner import Planner


def _settings(rows: list[Row], structures: list[Hashable]) -> dict[int, Hashable]:
    """Return each parameter's options and flags, by its id."""
    pairs = [(row.group["params"], (row.options, flags)) for row, flags in zip(rows, structures)]
    return {id(param): settings for params, settings in pairs for param in params}


class Round:
    """What a step reads from the groups, once, and the gradients that it has taken.

    A trial holds its buckets back until `step()`. So whatever the loop does wrong with the
    gradients in between is refused before any weight changes.
    """

    def __init__(self, optimizer: FusedOptimizer, planners: list[Planner], is_trial: bool) -> None:
        self._optimizer: FusedOptimizer = weakref.proxy(optimizer)
        self._rows, self._hyper, structures = optimizer._read_groups()
        params = all_params(groups := [row.group for row in self._rows])
        hazards.refuse_flat_buffers(params)
        self._remote_versions = list(map(version, self._hyper.remote.values()))
        places = [(g, i) for g, group in enumerate(groups) for i in range(len(group["params"]))]
        self._places: dict[int, tuple[int, Hashable]] = {
            id(param): (index, (g, i, self._rows[g].options, structures[g]))
            for index, (param, (g, i)) in enumerate(zip(params, places))
        }
        """For each parameter: its index among all, and all on which its plan depends."""
        self._labels, self._capacity = labels(groups), buckets.capacity(params)
        self._planners = planners
        """One for the first bucket of a step, one for the second, and so on."""
        self.is_trial, self.ledger = is_trial, Ledger()
        self.taken: dict[int, Taken] = {}
        self._filling: dict[Any, Bucket] = {}
        """By device and stream."""
        self._held: list[Bucket] = []
        self._marks: list[Any] | None = None
        """How the weights and their state stood at the end of the backward pass."""
        self._settings = _settings(self._rows, structures)
        self.is_spoilt: dict[torch.device, Tensor] = {}
        """Whether a non-finite gradient has stopped the step's updates on a device."""

    @cached_property
    def _requests(self) -> list[Request]:
        return self._optimizer._step_requests(self._rows)

    def holds_signals(self, count: int, is_repeated: bool) -> bool:
        """Say whether a signal must wait for `step()`, since some of `count` updates may follow.

        Between passes a repeated one does not, so that Ctrl-C works if `step()` never comes.
        """
        if self.is_trial:
            return False
        is_partial = len(self.taken) < count or bool(self._filling)
        return backward_pass() is not None or (is_partial and not is_repeated)

    def take(self, param: Tensor, grad: Tensor) -> None:
        if id(param) not in self._places:
            return
        label, part = self._labels[self._places[id(param)][0]], shards.local(grad)
        if self.is_trial or part.layout != torch.strided:
            checks.require_sound(label, *map(subclasses.unwrapped, (shards.local(param), part)))
        shards.wait_for_offload(param)
        self._marks = None
        lane = part.device, devices.current_stream(part.device)
        if (bucket := self._filling.get(lane)) is None:
            bucket = self._filling[lane] = Bucket(*lane)
        self.taken[id(param)] = bucket.take(param, grad, Receipt(label, self.ledger, part))
        if bucket.nbytes >= self._capacity:
            self._close(self._filling.pop(lane))

    def close_buckets(self) -> None:
        for lane in list(self._filling):
            self._close(self._filling.pop(lane))

    def end_pass(self) -> None:
        self.close_buckets()
        self._marks = self._current_marks()

    def _current_marks(self) -> list[Any]:
        """Return for each parameter what any edit of it or of its state would change."""
        state, keys = self._optimizer.state, self._optimizer._keeper.keys
        params = [each.param for each in self.taken.values()]
        marks: list[Any] = [
            [version(p)]
            + [
                (id(v), isinstance(v, Tensor) and version(v))
                for v in map(state.get(p, {}).get, keys)
            ]
            for p in params
        ]
        if self.is_trial and params:  # An edit through `.data` has no version.
            with torch.no_grad():
                found = norms([subclasses.unwrapped(shards.local(param)) for param in params])
            return [[*mark, repr(norm.item())] for mark, norm in zip(marks, found)]
        return marks

    def _close(self, bucket: Bucket) -> None:
        if not self.is_trial:
            self._apply(bucket)
            return
        self._held.append(bucket)
        in_memory = [each for each in self._held if each.file is None]
        if sum(each.nbytes for each in in_memory) >= self._capacity:
            for each in in_memory:
                each.park()

    def _apply(self, bucket: Bucket) -> None:
        optimizer, count = self._optimizer, len(self.ledger.withheld)
        if count == len(self._planners):
            self._planners.append(optimizer._planner.sibling())
        params = [each.param for each in bucket.waiting]
        places = [self._places[id(param)] for param in params]
        # A planner looks at all the state that it is given, so it gets this bucket's alone.
        state = {param: optimizer.state[param] for param in params if param in optimizer.state}
        is_new = len(state) < len(params)

        def on_update(updated: Sequence[Tensor]) -> None:
            optimizer.state.update({param: state[param] for param in updated})
            bucket.drop(updated)

        try:
            with torch.no_grad(), bucket.on_its_stream():
                bucket.unpark()
                is_spoilt = bucket.measure() | self.is_spoilt.get(bucket.device, False)
                step = Step(
                    params,
                    state,
                    self._hyper,
                    [settings for _, settings in places],
                    lambda _: [self._requests[index] for index, _ in places],
                    [each.wrap(each.part) for each in bucket.waiting],
                )
                step.scale, step.on_update = torch.where(is_spoilt, torch.nan, 1.0), on_update
                self._planners[count].step(step)
                del step  # Which holds the gradients.
            bucket.drop(params)
            self.ledger.withheld.append(is_spoilt)
            self.is_spoilt[bucket.device] = is_spoilt
        finally:
            # After a refusal or a failure, the parameters that are left keep their gradients.
            for each in bucket.waiting:
                del self.taken[id(each.param)]
            bucket.give_back()
        if is_new:
            bucket.return_free_memory()

    @property
    def is_cleared(self) -> bool:
        """Whether the loop has cleared the gradients, going by the first."""
        return not (self.taken and next(iter(self.taken.values())).is_in_place)

    def refuse_partial_clearing(self) -> None:
        changed = [each for each in self.taken.values() if not each.is_in_place]
        if 0 < len(changed) < len(self.taken):
            raise self.replaced(changed[0])

    def replaced(self, taken: Taken) -> Exception:
        return self.ledger.refusal(
            f"The gradient of {taken.receipt.label} was cleared or replaced after step_in_backward "
            "had taken it. Freeze the parameter, or change its gradient with param.register_hook, "
            "which runs earlier, or take ordinary steps. To go on, call optimizer.zero_grad()."
        )

    def late_change(self, rows: list[Row], hyper: Hyper, structures: list[Hashable]) -> str | None:
        """Say what has changed since the backward pass that should have changed the update."""
        for taken, old, new in zip(self.taken.values(), self._marks or (), self._current_marks()):
            if old != new:
                return f"The value or the state of {taken.receipt.label}"
        now = _settings(rows, structures)
        if any(now.get(key) != self._settings[key] for key in self.taken):
            return "A parameter group"
        before, count = self._hyper, min(len(hyper.values), len(self._hyper.values))
        is_same = np.array_equal(hyper.values[:count], before.values[:count]) and all(
            hyper.remote.get(cell) is tensor and version(tensor) == then
            for (cell, tensor), then in zip(before.remote.items(), self._remote_versions)
        )
        return None if is_same else "A hyperparameter"

    def finish(self) -> None:
        """Apply a trial's buckets, and any that a failed backward pass has left."""
        self.is_trial = False
        while self._held:
            self._apply(self._held.pop(0))
        self.close_buckets()

    def release(self, gives_back: bool) -> None:
        """Let go of the gradients that have not been applied."""
        for bucket in [*self._held, *self._filling.values()]:
            bucket.give_back() if gives_back else bucket.discard()
        self._held, self._filling = [], {}
