"""Update parameters during the backward pass, so that gradients never exist all at once."""

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surestep._torch_private import after_backward, backward_pass, hidden_from_dynamo
from surestep.backward import spent
from surestep.backward.rounds import Round
from surestep.core import gradients, hazards
from surestep.core.optimizer import FusedOptimizer
from surestep.groups.names import all_params
from surestep.step import interrupts
from surestep.step.planner import Planner
from surestep.step.polling import Poll

_DROPPED = (
    "The gradients were cleared without optimizer.step(), as if to skip a batch. But "
    "step_in_backward holds back only gradients that are not finite. Decide before backward(), or "
    "take ordinary steps. If the pass was for another model's loss, run it under "
    "`with handle.pause():`."
)
_PARTLY_FINITE = (
    "The gradients were cleared without optimizer.step(), to skip a batch. step_in_backward held "
    "back those from the first that was not finite, but the earlier ones were finite. Check the "
    "loss before backward(), or take ordinary steps with max_grad_norm."
)
_NOT_FINITE = (
    "step_in_backward met a gradient that is not finite, and step() was called all the same. "
    "That gradient and the later ones of its step were not applied. To skip such a batch, call "
    "zero_grad() in place of step()."
)


class Hooks:
    """Follows one optimizer's steps: when each starts, ends or is dropped."""

    def __init__(self) -> None:
        self._optimizer: Callable[[], FusedOptimizer | None] = lambda: None
        self._listed_in: list[hazards.Listener] = []
        # Not weak references, which would keep Module.to from swapping a parameter's contents.
        self.hooked: dict[Tensor, RemovableHandle] = {}
        self._planners: list[Planner] = []
        self._awaited_pass: int | None = None
        self._round: Round | None = None
        self._last: spent.Ledger | None = None
        """That of the last step which ended, or was refused."""
        self.pauses = 0
        # Autograd runs each device's hooks on a thread of its own.
        self._lock = threading.Lock()
        self._hold: interrupts.Hold | None = None
        self._is_ending = False
        self._poll = Poll()

    def attach(self, optimizer: FusedOptimizer) -> None:
        _check(optimizer)
        # Weak, or an optimizer that its owner has dropped would go on updating the weights.
        self._optimizer = weakref.ref(optimizer)
        # Not at exit, when the modules that `remove` needs may be gone.
        weakref.finalize(optimizer, _remove, weakref.ref(self)).atexit = False
        self._follow(all_params(optimizer.param_groups))
        self._listed_in = optimizer._in_backward
        self._listed_in.append(self)
        hazards.ACTIVE.add(self)

    def remove(self) -> None:
        """Go back to ordinary steps. Gradients that have not been applied return to `.grad`."""
        if self._round is not None:
            self._round.release(gives_back=True)
        self._listed_in.clear()
        self._listed_in, self._round, self._planners = [], None, []
        hazards.ACTIVE.discard(self)
        self._follow([])
        self.release_signals()

    def _follow(self, params: list[Tensor]) -> None:
        """Hook exactly those of these parameters that can get a gradient."""
        wanted = {param for param in params if param.requires_grad}
        for param in self.hooked.keys() - wanted:
            self.hooked.pop(param).remove()
            _unmark(param)
        for param in wanted - self.hooked.keys():
            self.hooked[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    @hidden_from_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        spent.restore_zeroed(param)
        optimizer, grad = self._optimizer(), param.grad
        if optimizer is None or grad is None or spent.receipt_of(grad):
            return
        with self._lock:
            # The model's own zero_grad() tells the optimizer nothing, so look for its effect.
            if (this := self._round) and (this.is_cleared or id(param) in this.taken):
                this.refuse_partial_clearing()
                self._drop(this)
            if not self.pauses:
                self._take(optimizer, param, grad)

    def _take(self, optimizer: FusedOptimizer, param: Tensor, grad: Tensor) -> None:
        if (this := self._round) is None:
            is_trial = self._last is None or self._last.was_refused
            this = self._round = Round(optimizer, self._planners, is_trial)
        if not this.is_trial:
            self._watch_signals()
        this.take(param, grad)
        # FSDP2 calls hooks itself, and not always inside a backward pass.
        if (running := backward_pass()) is None:
            this.close_buckets()
        elif running != self._awaited_pass:
            self._awaited_pass = running
            after_backward(self._end_pass)

    @hidden_from_dynamo
    def _end_pass(self) -> None:
        with self._lock:
            self._awaited_pass = None
            if self._round is not None and self._optimizer() is not None:
                self._round.end_pass()

    def _drop(self, this: Round) -> None:
        """End a step whose gradients the loop has cleared. Complain if that comes too late."""
        ledger, has_failed = this.ledger, self._awaited_pass is not None
        is_late = not ledger.was_refused and ledger.has_updated()
        reason = _PARTLY_FINITE if is_late and any(ledger.withheld) else _DROPPED
        error = ledger.refusal(reason, RuntimeError) if is_late and not has_failed else None
        self.abandon_step()
        if error:
            raise error
        if is_late:
            warnings.warn(
                "A backward pass failed after step_in_backward had updated some of the weights. "
                "They keep that update. The other gradients of that pass are dropped.",
                stacklevel=2,
            )

    def after_zero_grad(self) -> None:
        if self._round is not None:
            self._drop(self._round)
        self.release_signals()  # To stand in front of any handler that has been set since.

    def abandon_step(self) -> None:
        this, self._round, self._awaited_pass = self._round, None, None
        if this is not None:
            this.release(gives_back=False)
            self._last = this.ledger if this.ledger.was_refused else self._last
            for taken in this.taken.values():
                if taken.is_in_place:
                    taken.param.grad = None
        self.release_signals()

    def _watch_signals(self) -> None:
        if self._hold is None and interrupts.is_main_thread():
            self._hold = interrupts.Hold(self._holds_signals)

    def _holds_signals(self, is_repeated: bool) -> bool:
        this = self._round
        return self._is_ending or bool(this and this.holds_signals(len(self.hooked), is_repeated))

    def release_signals(self) -> None:
        self._is_ending = False
        if not interrupts.is_main_thread():
            return
        hold, self._hold = self._hold, None
        try:
            if hold is not None:
                hold.release()
        finally:
            # A GPU's hooks run on another thread, where no handler can be set. So it is set now.
            if not all(param.is_cpu for param in self.hooked):
                self._watch_signals()

    def finish_step(self, params: list[Tensor], *read: Any) -> list[Any]:
        """Close the step. Return the gradients that `step()` has yet to apply, or None for each.

        `read` is what `step()` has read from the groups.
        """
        hazards.refuse_flat_buffers(params)
        if this := self._round:
            this.refuse_partial_clearing()
        if this and this.is_cleared:
            for taken in this.taken.values():
                if taken.param.grad is not None and not spent.receipt_of(taken.param.grad):
                    raise this.replaced(taken)
            self._drop(this)
        ledger = self._round and self._round.ledger
        for param in params:
            receipt = spent.receipt_of(param.grad)
            if receipt and not receipt.is_zeroed and receipt.ledger is not ledger:
                raise RuntimeError(spent.STALE.format(receipt.label))
        flags = self._close(self._round, read) if self._round else []
        if any(self._poll.exchange(*flags)):
            raise RuntimeError(_NOT_FINITE)
        self._follow(params)
        for param in params:
            spent.restore_zeroed(param)
        return [None if spent.receipt_of(param.grad) else param.grad for param in params]

    def _close(self, this: Round, read: Any) -> list[Tensor]:
        """Apply what is left. Return, for each device, whether a gradient was not finite."""
        if what := this.late_change(*read):
            raise this.ledger.refusal(
                f"{what} changed between backward() and step(), which is too late for "
                "step_in_backward. Change it, or call the scheduler, after step() or before "
                "backward(), and not in a step pre-hook. To go on, call zero_grad()."
            )
        self._watch_signals()
        self._is_ending = True
        this.finish()
        self._round, self._awaited_pass, self._last = None, None, this.ledger
        this.ledger.is_closed = True
        return list(this.is_spoilt.values())


def _check(optimizer: FusedOptimizer) -> None:
    params = all_params(optimizer.param_groups)
    if reason := optimizer._why_not_in_backward():
        raise ValueError(
            f"step_in_backward cannot be used with {type(optimizer).__name__}, which {reason}. "
            "Take ordinary steps."
        )
    if optimizer.max_grad_norm is not None:
        raise ValueError(hazards.CLIPPING)
    if optimizer._narrowing.hooked:
        raise ValueError(gradients.IN_BACKWARD)
    if optimizer._in_backward or hazards.hooks_on(params):
        raise ValueError(
            "step_in_backward is already on for some of these parameters, by this optimizer or "
            "another. Call remove() on its handle first."
        )
    hazards.refuse_flat_buffers(params)


def _unmark(param: Tensor) -> None:
    spent.restore_zeroed(param)
    if spent.receipt_of(param.grad):
        param.grad = None


def _remove(reference: "weakref.ref[Hooks]") -> None:
    if (hooks := reference()) is not None:
        hooks.remove()
