"""Update parameters during the backward pass, so that gradients never exist all at once."""

import ctypes
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from surestep._torch_private import after_backward, backward_pass, hidden_from_dynamo
from surestep.optimizers import buckets, hazards
from surestep.optimizers.base import FusedOptimizer, all_params, require_ours
from surestep.planning import interrupts, shards
from surestep.planning.parameters import Request
from surestep.planning.planner import Planner

_WORTH_RETURNING = 2**18


def _return_free_memory() -> None:
    """Let glibc give freed gradients back to the system.

    New state lands between them in the heap. The gaps are a little too small for the next
    gradient, and would stay resident: a byte more for each parameter.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class _Round:
    """One step: what it reads from the groups, once, and the gradients that it has taken."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer: FusedOptimizer = weakref.proxy(optimizer)
        groups = optimizer.param_groups
        self._settings, self.hyper, structures = optimizer._read_groups()
        places = [
            (p, g, i) for g, group in enumerate(groups) for i, p in enumerate(group["params"])
        ]
        self.places: dict[int, tuple[int, Hashable]] = {
            id(param): (index, (g, i, self._settings[g], structures[g]))
            for index, (param, g, i) in enumerate(places)
        }
        """For each parameter: its index in `requests`, and all on which its plan depends."""
        self.taken: set[int] = set()
        self.waiting: dict[Any, buckets.Bucket] = {}
        """By stream. Their parameters count as taken, and are still to be updated."""
        self.buckets_applied = 0
        self.capacity = buckets.capacity(all_params(groups))

    @cached_property
    def requests(self) -> list[Request]:
        return self._optimizer._requests(self._optimizer.param_groups, self._settings)

    def holds_signals(self, count: int, is_repeated: bool) -> bool:
        """Say whether a signal must wait for `step()`, since some of `count` updates may follow.

        Between passes a repeated one does not, so that Ctrl-C works if `step()` never comes.
        """
        is_partial = len(self.taken) < count or bool(self.waiting)
        return backward_pass() is not None or (is_partial and not is_repeated)

    def refuse_second_gradient(self, param: Tensor) -> None:
        if id(param) in self.taken:
            label = self.requests[self.places[id(param)][0]].label
            raise RuntimeError(
                f"{label} got a second gradient before optimizer.step(), and step_in_backward has "
                "already taken the first. Run each backward pass but the step's last under "
                "`with handle.pause():`. One pass gives two gradients if reentrant checkpointing "
                "meets a shared weight (use use_reentrant=False), or if an FSDP2 module runs twice "
                "(pause that pass). It also happens under DDP, and if an earlier optimizer of "
                "these parameters still has this mode on. To go on, call zero_grad(), then step()."
            )


class BackwardHandle:
    """What `step_in_backward` returns. The mode lasts until `remove()`, or the optimizer's end."""

    def __init__(self) -> None:
        self._optimizer: Callable[[], FusedOptimizer | None] = lambda: None
        self._listed_in: list[hazards.Hooks] = []
        # Not weak references, which would keep Module.to from swapping a parameter's contents.
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._planners: list[Planner] = []
        """One for the first bucket of a step, one for the second, and so on."""
        self._awaited_pass: int | None = None
        self._round: _Round | None = None
        self._pauses = 0
        # Autograd runs each device's hooks on a thread of its own.
        self._lock = threading.Lock()
        self._trainers: hazards.Trainers | None = None
        """Looked for in the first backward pass, when all has been set up."""
        self._has_paused = False
        self._hold: interrupts.Hold | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy, as of a model that holds the handle, is a removed one. Hooks are not copied."""
        return BackwardHandle, ()

    def _attach(self, optimizer: FusedOptimizer) -> None:
        # Weak, or an optimizer that its owner has dropped would go on updating the weights.
        self._optimizer = weakref.ref(optimizer)
        # Not at exit, when the modules that `remove` needs may be gone.
        weakref.finalize(optimizer, _remove, weakref.ref(self)).atexit = False
        self._follow(all_params(optimizer.param_groups))
        self._listed_in = optimizer._in_backward
        self._listed_in.append(self)
        hazards.activate(self)

    def remove(self) -> None:
        """Go back to ordinary steps. Calling it again does nothing."""
        # Drop a failed backward pass's gradients. If restored, they would outlive `zero_grad()`.
        if self._round is not None and self._round.waiting:
            self._apply_the_rest()
        self._listed_in.clear()
        self._listed_in, self._round, self._planners = [], None, []
        hazards.deactivate(self)
        self._follow([])
        self._release_signals()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Let gradients accumulate. The next unpaused backward pass, or `step()`, applies them."""
        self._pauses += 1
        self._has_paused = True
        try:
            yield
        finally:
            self._pauses -= 1

    def _follow(self, params: list[Tensor]) -> None:
        """Hook exactly those of these parameters that can get a gradient."""
        wanted = {param for param in params if param.requires_grad}
        for param in self._hooks.keys() - wanted:
            self._hooks.pop(param).remove()
        for param in wanted - self._hooks.keys():
            self._hooks[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    @hidden_from_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        optimizer = self._optimizer()
        if optimizer is None or param.grad is None:
            return
        with self._lock:
            if self._round is not None:
                self._round.refuse_second_gradient(param)
            if not self._pauses:
                self._take(optimizer, param, param.grad)

    def _check_surroundings(self, optimizer: FusedOptimizer) -> None:
        # After a refusal, the caller may build another trainer.
        trainers, self._trainers = self._trainers, None
        if trainers is None or trainers.have_ended:
            params = [*self._hooks]
            hazards.refuse_late_reduction(params, optimizer)
            trainers = hazards.Trainers(params, optimizer)
        trainers.refuse_clipping()
        # A caller who uses `pause()` is handling accumulation already.
        if not self._has_paused:
            trainers.refuse_accumulation()
        self._trainers = trainers

    def _take(self, optimizer: FusedOptimizer, param: Tensor, grad: Tensor) -> None:
        if self._round is None:
            self._check_surroundings(optimizer)
        hazards.refuse_scaled_pass()
        this = self._round = self._round or _Round(optimizer)
        self._hold = self._hold or interrupts.Hold(partial(this.holds_signals, len(self._hooks)))
        if id(param) not in this.places:
            return
        shards.wait_for_offload(param)
        stream = buckets.current_stream(shards.local(grad).device)
        if (bucket := this.waiting.get(stream)) is None:
            bucket = this.waiting[stream] = buckets.Bucket(stream)
        bucket.take(param, grad)
        this.taken.add(id(param))
        # FSDP2 calls hooks itself, and not always inside a backward pass.
        if bucket.nbytes >= this.capacity or (running := backward_pass()) is None:
            self._apply(optimizer, this, bucket)
        elif running != self._awaited_pass:
            self._awaited_pass = running
            after_backward(self._apply_the_rest)

    @hidden_from_dynamo
    def _apply_the_rest(self) -> None:
        with self._lock:
            optimizer, this, self._awaited_pass = self._optimizer(), self._round, None
            if optimizer is not None and this is not None:
                for bucket in list(this.waiting.values()):
                    self._apply(optimizer, this, bucket)

    def _apply(self, optimizer: FusedOptimizer, this: _Round, bucket: buckets.Bucket) -> None:
        if this.buckets_applied == len(self._planners):
            self._planners.append(optimizer._planner.sibling())
        params, places = bucket.params, [this.places[id(param)] for param in bucket.params]
        # A planner looks at all the state that it is given, so it gets this bucket's alone.
        state = {param: optimizer.state[param] for param in params if param in optimizer.state}
        is_new = len(state) < len(params)

        def on_update(updated: Sequence[Tensor]) -> None:
            optimizer.state.update({param: state[param] for param in updated})
            bucket.drop(updated)

        try:
            with torch.no_grad(), bucket.on_its_stream():
                self._planners[this.buckets_applied].step(
                    params,
                    state,
                    this.hyper,
                    [settings for _, settings in places],
                    lambda _: [this.requests[index] for index, _ in places],
                    on_update=on_update,
                    grads=bucket.grads,
                )
            this.buckets_applied += 1
        finally:
            # After a refusal or a failure, the parameters that are left keep their gradients.
            del this.waiting[bucket.stream]
            this.taken.difference_update(map(id, bucket.params))
            bucket.give_back()
        if is_new and bucket.stream is None and bucket.nbytes >= _WORTH_RETURNING:
            _return_free_memory()

    def _abandon_step(self) -> None:
        self._round = None
        self._release_signals()

    def _release_signals(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            hold.release()

    def _finish_step(self, params: list[Tensor], values: np.ndarray) -> None:
        """Close the step. `step()` calls this, and then updates whatever still has a gradient."""
        if (this := self._round) is not None:
            for param in params:
                if param.grad is not None:
                    this.refuse_second_gradient(param)
            self._apply_the_rest()  # There is a rest only if the backward pass failed.
            self._round, count = None, min(len(values), len(this.hyper.values))
            if not np.array_equal(values[:count], this.hyper.values[:count]):
                warnings.warn(
                    "A hyperparameter changed between backward() and step(), when "
                    "step_in_backward had already updated the weights with the old value. Set it, "
                    "or call the scheduler, after step() or before backward().",
                    stacklevel=2,
                )
        self._follow(params)


def _remove(reference: "weakref.ref[BackwardHandle]") -> None:
    if (handle := reference()) is not None:
        handle.remove()


def step_in_backward(optimizer: Optimizer) -> BackwardHandle:
    """Update parameters during the backward pass, a bucket at a time, and free their gradients.

    The training loop stays as it is, with `step()` and `zero_grad()`, and gives the same weights.
    No gradient is left after `backward()`, so nothing can clip, unscale or reduce them there.

    Returns:
        A handle with `remove()`, and `pause()`, a context manager for gradient accumulation.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = surestep.Adam([weight], lr=0.25)
        >>> handle = surestep.step_in_backward(optimizer)
        >>> weight.sum().backward()
        >>> weight.detach(), weight.grad
        (tensor([0.7500, 0.7500]), None)
        >>> optimizer.step()
        >>> handle.remove()
    """
    ours = require_ours(optimizer, "step_in_backward")
    params = all_params(ours.param_groups)
    if ours._has_matrices:
        raise ValueError(
            "step_in_backward cannot be used with Muon, which orthogonalises its matrices in "
            "batches and across ranks. Take ordinary steps."
        )
    if ours.max_grad_norm is not None:
        raise ValueError(hazards.CLIPPING)
    if ours._in_backward or hazards.hooks_on(params):
        raise ValueError(
            "step_in_backward is already on for some of these parameters, by this optimizer or "
            "another. Call remove() on its handle first."
        )
    hazards.refuse_late_reduction(params, ours)
    handle = BackwardHandle()
    handle._attach(ours)
    return handle
