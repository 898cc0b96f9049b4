"""`EMA`: a moving average of weights that keeps moving in 16 bits."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep._torch_private import hidden_from_dynamo
from surestep.backends.contract import Hyper
from surestep.groups import config
from surestep.groups.options import Backend, Options
from surestep.rules.average import Average
from surestep.sharding import shards
from surestep.state import offload, residual
from surestep.state.formats import HALF_DTYPES, RESIDUAL, slot_format
from surestep.state.keeper import Entry
from surestep.state.slots import SlotKeeper
from surestep.step.inputs import Request, Step
from surestep.step.passes import updates
from surestep.step.planner import Planner

Weights = Iterable[Tensor] | torch.nn.Module
_RANGES = {
    "decay": (0, 1),
    "min_decay": (0, 1),
    "optimization_step": (0, 2**53),
    "update_after_step": (-(2**53), 2**53),
    "inv_gamma": (1e-300, 1e300),
    "power": (0, 1e300),
}
_KINDS: dict[str, Any] = {"optimization_step": int, "update_after_step": int}


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict's numbers and its flag, in the types that diffusers wants."""
    found = config.cleaned(dict(settings), _RANGES)
    for key, value in found.items():
        lowest, highest = _RANGES[key]
        if not isinstance(value, Real) or not lowest <= float(value) <= highest:
            raise ValueError(
                f"Invalid {key}: {value!r}. Use a number from {lowest:g} to {highest:g}."
            )
        found[key] = _KINDS.get(key, float)(value)
    flags = settings.keys() & {"use_ema_warmup"}
    return found | {key: bool(config.flag(key, settings[key])) for key in flags}


def _listed(weights: Weights) -> list[Tensor]:
    return list(weights.parameters() if isinstance(weights, torch.nn.Module) else weights)


class EMA:
    """A fused replacement for diffusers' `EMAModel`. It takes 3 bytes for each 16-bit weight.

    `shadow_params` holds the averages, rounded to the weights' dtype. A residual keeps the rest.

    Args:
        parameters: The weights, or a module. Each method takes them again, in the same order.
        decay, min_decay: The largest and the least decay rate.
        update_after_step: Until this step, the average is a copy of the weights.
        use_ema_warmup: Let the rate rise as 1 - (1 + step / inv_gamma) ** -power, and not as
            (1 + step) / (10 + step).
        foreach: Accepted. It changes nothing, since the step is fused.
        seed, backend, offload_state: See `Adam`. The averages themselves are offloaded too.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
        >>> ema = surestep.EMA([weight], decay=0.999, min_decay=0.999)
        >>> ema.optimization_step, weight.data = 1, weight.data * 2
        >>> for _ in range(1000):
        ...     ema.step([weight])
        >>> ema.copy_to([weight])
        >>> round(weight.item(), 1)
        1.6
    """

    decay: float
    min_decay: float
    optimization_step: int
    update_after_step: int
    use_ema_warmup: bool
    inv_gamma: float
    power: float

    def __init__(
        self,
        parameters: Weights,
        decay: float = 0.9999,
        min_decay: float = 0.0,
        update_after_step: int = 0,
        use_ema_warmup: bool = False,
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        foreach: bool = False,
        *,
        seed: int = 0,
        backend: Backend = "auto",
        offload_state: bool = False,
    ) -> None:
        vars(self).update(_checked(locals() | {"optimization_step": 0}))
        self._options = Options(backend, seed=seed, offload_state=offload_state)
        weights = _listed(parameters)
        if not all(isinstance(w, Tensor) and not hasattr(w, "ds_id") for w in weights):
            raise ValueError(
                "EMA takes tensors, such as model.parameters(), which DeepSpeed's ZeRO 3 has not "
                "partitioned. For a sharded model, use FSDP2 (fully_shard)."
            )
        self.foreach, self.cur_decay_value = foreach, 0.0
        self.temp_stored_params: list[Tensor] | None = None
        self.shadow_params = weights
        self._state: dict[Tensor, Entry] = {}
        self._planner = Planner(SlotKeeper(Average), updates)
        self._rebuild(lambda weight: (weight.detach().clone(), {}))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_planner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _planner=Planner(SlotKeeper(Average), updates))

    def _rebuild(self, make: Any, device: Any = None, dtype: torch.dtype | None = None) -> None:
        """Replace each average and its state by what `make` gives for it, one at a time."""
        sizes = []
        for part in map(shards.local, self.shadow_params) if self._options.offload_state else ():
            offload.require(True, home := torch.device(device or part.device))
            size = dtype.itemsize if dtype and part.is_floating_point() else part.itemsize
            sizes += [part.numel() * size] * (home.type == "cuda")
        slab, shadows, state = offload.Slab(sizes), [], {}
        for old in self.shadow_params:
            new, entry = make(old)
            if slab.nbytes and shards.local(new).is_cuda:
                new = shards.wrapper_of(new)(slab.copy_of(shards.local(new)))
            shadows.append(new)
            state[new] = entry
        self.shadow_params, self._state = shadows, state

    def get_decay(self, optimization_step: int) -> float:
        """Return the decay rate of this step."""
        if (step := optimization_step - self.update_after_step - 1) <= 0:
            return 0.0
        warm = 1 - (1 + step / self.inv_gamma) ** -self.power
        rate = warm if self.use_ema_warmup else (1 + step) / (10 + step)
        return float(max(min(rate, self.decay), self.min_decay))

    def _matched(self, weights: Any, is_saved: bool = False) -> list[Tensor]:
        found, own = _listed(weights), self.shadow_params
        if [getattr(x, "shape", None) for x in found] != [x.shape for x in own]:
            raise ValueError(
                f"These {len(found)} tensors do not have the shapes of the {len(own)} that are "
                "averaged. Pass the parameters that EMA was built with, in the same order."
            )
        if not is_saved and list(map(shards.is_dtensor, found)) != list(
            map(shards.is_dtensor, own)
        ):
            raise ValueError(
                "Some of these weights are sharded and their averages are not, or the reverse. "
                "Build EMA after fully_shard, and call model.reshard() after a validation."
            )
        return found

    def _requests(self, chosen: list[bool]) -> list[Request]:
        return [
            Request(x, f"average {i}", 0, Average(), _format(x), self._options)
            for i, x in enumerate(self.shadow_params)
            if chosen[i]
        ]

    @hidden_from_dynamo
    def step(self, parameters: Weights) -> None:
        """Move the averages towards these weights. Frozen ones are copied."""
        weights, shadows = self._matched(parameters), self.shadow_params
        if any(w.device != x.device for w, x in zip(weights, shadows)):
            raise ValueError("The weights are on another device than their averages. Call to().")
        decay = self.get_decay(self.optimization_step + 1)
        hyper, moving = (
            Hyper(np.array([[1, 1, decay]]), {}),
            [w if w.requires_grad else None for w in weights],
        )
        with torch.no_grad():
            self._planner.step(Step(shadows, self._state, hyper, [], self._requests, moving))
            frozen = [(x, w) for x, w in zip(shadows, weights) if not w.requires_grad]
            for shadow, weight in frozen:
                shadow.copy_(weight)
                self._state[shadow] = {"step": self.optimization_step + 1}
        self.optimization_step, self.cur_decay_value = self.optimization_step + 1, decay

    def _exact(self, shadow: Tensor) -> Tensor:
        """Return a 16-bit average as a copy in fp32, and any other as it is."""
        if shadow.dtype not in HALF_DTYPES:
            return shadow
        wide, entry = shadow.float(), self._state.get(shadow, {})
        if RESIDUAL in entry:
            residual.add_to(shards.local(wide), entry, shadow.dtype)
        return wide

    def _narrowed(self, values: Tensor, like: Tensor) -> tuple[Tensor, Entry]:
        """Write local values into a new average, and return it with its state."""
        part, entry = shards.local(like), Entry(step=self.optimization_step)
        if part.dtype in HALF_DTYPES:
            entry[RESIDUAL] = residual.split_into(part, values)
        else:
            part.copy_(values)
        return like, entry

    @torch.no_grad()
    def copy_to(self, parameters: Weights) -> None:
        """Overwrite these weights with the averages."""
        for weight, shadow in zip(self._matched(parameters), self.shadow_params):
            weight.copy_(shadow if weight.dtype == shadow.dtype else self._exact(shadow))

    def store(self, parameters: Weights) -> None:
        """Keep a copy of these weights in host memory, for `restore`."""
        parts = (shards.local(weight.detach()) for weight in self._matched(parameters))
        self.temp_stored_params = [part.to("cpu", copy=True) for part in parts]

    @torch.no_grad()
    def restore(self, parameters: Weights) -> None:
        """Write back what `store` kept, and free that."""
        if self.temp_stored_params is None:
            raise RuntimeError("There are no weights to restore. Call store() first.")
        for weight, kept in zip(self._matched(parameters), self.temp_stored_params):
            shards.local(weight.detach()).copy_(kept)
        self.temp_stored_params = None

    def _map(self, change: Any, device: Any = None) -> None:
        def make(old: Tensor) -> tuple[Tensor, Entry]:
            entry = self._state.get(old, {}).items()
            return change(old), {k: change(v) if k == RESIDUAL else v for k, v in entry}

        self._rebuild(make, device)

    def to(
        self, device: Any = None, dtype: torch.dtype | None = None, non_blocking: bool = False
    ) -> None:
        """Move the averages, or cast the floating ones. Both keep the residuals."""

        def cast(old: Tensor) -> tuple[Tensor, Entry]:
            like = torch.empty_like(
                old, dtype=dtype if old.is_floating_point() else None, device=device
            )
            return self._narrowed(shards.local(self._exact(old)), like)

        if dtype is None:
            self._map(lambda x: x.to(device, non_blocking=non_blocking), device)
        else:
            self._rebuild(cast, device, dtype)

    def pin_memory(self) -> None:
        """Pin the averages that are on the CPU. `offload_state` saves moving them at all."""
        self._map(lambda x: x.pin_memory() if x.is_cpu else x)

    def state_dict(self) -> dict[str, Any]:
        """Return what `EMAModel` would. 16-bit averages are saved as fp32 copies."""
        saved = {key: getattr(self, key) for key in (*_RANGES, "use_ema_warmup")}
        shadows = map(self._exact, self.shadow_params)
        if self._options.offload_state:
            shadows = map(lambda x: x if shards.is_dtensor(x) else x.cpu(), shadows)  # noqa: C417
        return saved | {"shadow_params": list(shadows)}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load this class's or `EMAModel`'s. The averages keep their dtype and device."""
        settings, saved = _checked(state_dict), state_dict.get("shadow_params")
        if saved is not None:
            pairs = zip(self.shadow_params, self._matched(saved, is_saved=True))
            parts = {x: shards.local_part(x, "shadow_params", value) for x, value in pairs}
            self._rebuild(lambda old: self._narrowed(parts[old], torch.empty_like(old)))
        vars(self).update(settings)
        for entry in self._state.values() if saved is not None else ():
            entry["step"] = self.optimization_step


def _format(shadow: Tensor) -> Any:
    return slot_format((), shadow.dtype, 0, None, "compensated")
