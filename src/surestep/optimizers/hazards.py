"""Detect what would make stepping in the backward pass train wrongly."""

import warnings
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surestep._torch_private import is_fsdp1_shard
from surestep.optimizers import loss_scaling, wrappers

CLIPPING = (
    "max_grad_norm and step_in_backward cannot be combined: the global norm is known only after "
    "the last gradient, when the weights have been updated. Use one or the other."
)


class _Trainer(NamedTuple):
    """The attributes of a module's class `Trainer`."""

    is_running: str
    model: str
    clipping: str
    accumulation: str


_LIGHTNING = _Trainer(
    "training", "lightning_module", "gradient_clip_val", "accumulate_grad_batches"
)
_TRAINERS = {
    "transformers.trainer": _Trainer(
        "is_in_train", "model", "args.max_grad_norm", "args.gradient_accumulation_steps"
    ),
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
}


class Hooks(Protocol):
    """The handle of `step_in_backward`, as optimizers see it."""

    _hooks: dict[Tensor, RemovableHandle]

    def remove(self) -> None: ...

    def _finish_step(self, params: list[Tensor], values: np.ndarray) -> None: ...

    def _abandon_step(self) -> None: ...

    def _release_signals(self) -> None: ...


ACTIVE: "weakref.WeakSet[Hooks]" = weakref.WeakSet()


def activate(hooks: Hooks) -> None:
    ACTIVE.add(hooks)
    loss_scaling.start_watching()


def deactivate(hooks: Hooks) -> None:
    ACTIVE.discard(hooks)
    if not ACTIVE:
        loss_scaling.stop_watching()


def hooks_on(params: list[Tensor]) -> list[Hooks]:
    return [hooks for hooks in list(ACTIVE) if not hooks._hooks.keys().isdisjoint(params)]


def take_over(params: list[Tensor]) -> None:
    """Stop an earlier optimizer, which a scheduler may keep alive, from taking these gradients."""
    for hooks in hooks_on(params):
        hooks.remove()
        warnings.warn(
            "Another optimizer was given parameters for which step_in_backward was on, so that "
            "mode is now off. Call step_in_backward on the optimizer that you train with.",
            stacklevel=2,
        )


def _read(thing: object, path: str) -> Any:
    """Return None for an attribute that is missing, as after a construction that failed."""
    try:
        return attrgetter(path)(thing)
    except AttributeError:
        return None


def _holds(module: object, params: list[Tensor]) -> bool:
    return isinstance(module, torch.nn.Module) and not set(params).isdisjoint(module.parameters())


def _is_wrapped(module: str, name: str, params: list[Tensor], optimizer: object) -> bool:
    return wrappers.persists(
        lambda: any(
            _holds(_read(wrapper, "module"), params)
            or any(each is optimizer for each in wrappers.layers(wrapper))
            for wrapper in wrappers.instances(module, name)
        )
    )


def refuse_late_reduction(params: list[Tensor], optimizer: object) -> None:
    wrapper = "FSDP1" if any(map(is_fsdp1_shard, params)) else None
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        if _is_wrapped("torch.nn.parallel", "DistributedDataParallel", params, optimizer):
            wrapper = "DistributedDataParallel"
        if _is_wrapped("deepspeed.runtime.engine", "DeepSpeedEngine", params, optimizer):
            wrapper = "DeepSpeed"
    if wrapper:
        raise ValueError(
            f"step_in_backward cannot be used under {wrapper}, which reduces gradients across "
            "ranks only after the weights would have been updated. Use FSDP2 (fully_shard), or "
            "take ordinary steps."
        )


class Trainers:
    """The trainers that run some parameters' backward passes. Their settings may change later."""

    def __init__(self, params: list[Tensor], optimizer: object) -> None:
        self._trainers = [
            (weakref.ref(trainer), names)
            for module, names in _TRAINERS.items()
            for trainer in wrappers.instances(module, "Trainer")
            if _read(trainer, names.is_running) and _holds(_read(trainer, names.model), params)
        ]
        self._accelerated = [
            weakref.ref(wrapper)
            for wrapper in wrappers.instances("accelerate.optimizer", "AcceleratedOptimizer")
            if any(each is optimizer for each in wrappers.layers(wrapper))
        ]

    def _setting(self, name_of: Callable[[_Trainer], str], harmless: int) -> str | None:
        """Return the name of this setting in a trainer that has it above `harmless`."""
        for trainer, names in self._trainers:
            if (_read(trainer(), name_of(names)) or 0) > harmless:
                return name_of(names).removeprefix("args.")
        return None

    @property
    def have_ended(self) -> bool:
        """Say whether there were some and none is running, so that another may have taken over."""
        running = [_read(trainer(), names.is_running) for trainer, names in self._trainers]
        return bool(running) and not any(running)

    def refuse_clipping(self) -> None:
        if setting := self._setting(attrgetter("clipping"), 0):
            raise ValueError(
                "step_in_backward cannot be used with a trainer that clips, which would find no "
                f"gradients. Set {setting}=0, or take ordinary steps."
            )

    def refuse_accumulation(self) -> None:
        setting = self._setting(attrgetter("accumulation"), 1)
        if any((_read(w(), "gradient_state.num_steps") or 1) > 1 for w in self._accelerated):
            setting = setting or "gradient_accumulation_steps"
        if setting:
            raise ValueError(
                "step_in_backward cannot be used with a trainer that accumulates gradients: each "
                f"micro-batch would update the weights. Set {setting}=1, or take ordinary steps. "
                "In a loop of your own, run each backward pass but the step's last under "
                "`with handle.pause():`."
            )


def refuse_scaled_pass() -> None:
    if loss_scaling.is_in_scaled_pass():
        raise ValueError(
            "step_in_backward cannot be used with a GradScaler: the weights would be updated "
            "with scaled gradients, and an overflow could not skip the step. Train in bf16, which "
            "needs no scaler, or take ordinary steps. If this loss is another optimizer's, run its "
            "backward pass under `with handle.pause():`."
        )
