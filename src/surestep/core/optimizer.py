"""The base class of surestep's optimizers, and its step."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import overload

import torch
from torch import Tensor

from surestep._torch_private import hidden_from_dynamo, note_step
from surestep.core import hazards, wrappers
from surestep.core.checkpointed import CheckpointedOptimizer
from surestep.core.clipping import Limit
from surestep.core.keywords import NormGroup
from surestep.groups import config, places
from surestep.groups.guests import Row
from surestep.groups.names import all_params, labels
from surestep.groups.options import Group
from surestep.sharding.shards import local
from surestep.step.inputs import Request, Step

_PATIENCE = 3


class FusedOptimizer(CheckpointedOptimizer):
    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._update()
        finally:
            for hooks in self._in_backward:
                hooks.release_signals()
        return loss

    # The kernel is already fused. Hidden from Dynamo, a changing lr cannot cause a recompile.
    @hidden_from_dynamo
    def _update(self) -> None:
        clipper = self._clipper
        with torch.no_grad():
            rows, hyper, structures = self._read_groups()
            params = all_params([row.group for row in rows])
            clipper.check(self.param_groups, params)
            if clipper.limit is not None:
                clipper.checked_ranks(params)
            self._follow_gradients(rows)
            if self._idle_steps:
                self._watch_for_gradients(params)
            grads = None
            for hooks in self._in_backward:
                grads = hooks.finish_step(params, rows, hyper, structures)
            settings = [(len(group["params"]), options) for group, options, _ in rows] + structures
            requests = partial(self._step_requests, rows)
            step = Step(params, self.state, hyper, settings, requests, grads)
            self._prepare(step, rows)
            self._planner.step(step)

    @hidden_from_dynamo
    def step_parameter(
        self, p: Tensor, group: Group | None = None, index: int | None = None
    ) -> None:
        """Update one parameter at once, as `step()` would, and leave its gradient in place.

        `group` and `index` are what OneTrainer and sd-scripts pass. They are not needed, since the
        optimizer knows where each parameter stands.
        """
        if self._in_backward or self._clipper.limit is not None:
            raise ValueError(
                "step_parameter cannot be combined with step_in_backward, which steps by itself, "
                "or with max_grad_norm, which needs all gradients. Leave those out, or call step()."
            )
        place = self._places.find(p, self.param_groups, self._table)
        if p.grad is not None:
            with torch.no_grad():
                self._refresh([self.param_groups[place.group]])
                row = places.row_of(place, self.param_groups, self._table, self.defaults)
                if bool(row.options.grad_bits and p.requires_grad) != (
                    id(p) in self._narrowing.hooked
                ):
                    self._follow_gradients()
                self._step_alone(row, place.label)
            self._idle_steps.clear()
            note_step(self)

    step_param = step_parameter

    def _step_alone(self, row: Row, label: str) -> None:
        [param], planners = row.group["params"], self._places.planners
        if (planner := planners.get(id(param))) is None:
            planner = planners[id(param)] = self._planner.sibling()

        def requests(chosen: list[bool]) -> list[Request]:
            return [each._replace(label=label) for each in self._requests([row], chosen)]

        settings = [row.options, self._structure(row.group, row.options)]
        state = {param: self.state.get(param, {})}
        planner.step(Step([param], state, self._reader.read([row.group]), settings, requests))
        self.state.update(state)

    def _prepare(self, step: Step, rows: list[Row]) -> None:
        if self._clipper.limit is not None:
            step.clip = partial(self._clipper.scale, self._not_finite)

    def _why_not_in_backward(self) -> str | None:
        """Say what keeps the step from being taken for a few parameters at a time."""
        return None

    def _watch_for_gradients(self, params: list[Tensor]) -> None:
        if any(param.grad is not None for param in params):
            self._idle_steps.clear()
        elif any(param.numel() for param in params):  # A rank may hold only empty shards.
            self._idle_steps[0] += 1
            if self._idle_steps[0] == _PATIENCE:
                warnings.warn(
                    f"None of this optimizer's parameters has had a gradient in its first "
                    f"{_PATIENCE} steps, so nothing is training. Build it after the model is "
                    "complete, with its adapters and wrappers, and call backward() before step().",
                    stacklevel=2,
                )

    def _not_finite(self) -> list[str]:
        """Name the parameters whose gradients are not finite on this rank."""
        groups = self.param_groups
        grads = zip(labels(groups), (param.grad for param in all_params(groups)))
        return [label for label, g in grads if g is not None and not local(g).isfinite().all()]

    @hidden_from_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients as torch does."""
        if set_to_none:
            super().zero_grad()
        else:
            # With `fused` or `foreach` torch zeroes a list at once, which fails on mixed meshes.
            for param in all_params(self.param_groups):
                if (grad := param.grad) is not None:
                    (grad.requires_grad_(False) if grad.is_leaf else grad.detach_()).zero_()
        for hooks in self._in_backward:
            hooks.after_zero_grad()
        if self._narrowing.hooked:  # A wrapper may have replaced the parameters.
            self._follow_gradients()

    @property
    def max_grad_norm(self) -> Limit:
        """The global norm to which each step clips the gradients, or None. It may be set."""
        return self._clipper.limit

    @max_grad_norm.setter
    def max_grad_norm(self, limit: Limit) -> None:
        if self._in_backward and config.clean("max_grad_norm", limit):
            raise ValueError(hazards.CLIPPING)
        self._clipper.set_limit(limit, all_params(self.param_groups))

    @property
    def grad_norm_group(self) -> NormGroup:
        """The process group over which `max_grad_norm` sums the norm, or None. It may be set."""
        return getattr(self._clipper.ranks, "group", None)

    @grad_norm_group.setter
    def grad_norm_group(self, group: NormGroup) -> None:
        self._clipper.set_group(group)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm before clipping. None without `max_grad_norm`, or before a step."""
        return self._clipper.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps a non-finite norm has skipped. Reading it waits for the device."""
        return int(self._clipper.skipped)


def require_ours(optimizer: object, caller: str) -> FusedOptimizer:
    """Return the optimizer inside any wrappers. The innermost, since Lightning's poses as ours."""
    found = [each for each in wrappers.layers(optimizer) if isinstance(each, FusedOptimizer)]
    if not found:
        *_, innermost = wrappers.layers(optimizer)
        raise TypeError(
            f"{caller}() takes one of surestep's optimizers, not {type(innermost).__name__}. "
            "If a library has wrapped yours, pass the one inside."
        )
    return found[-1]
