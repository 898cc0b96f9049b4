"""`grad_bits=8`: hooks that encode each gradient as it arrives."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surestep._torch_private import (
    hidden_from_dynamo,
    identity,
    is_called_by_deepspeed,
    is_fsdp1_shard,
    on_gradient,
)
from surestep.groups.guests import Row
from surestep.sharding import shards
from surestep.state.formats import MIN_QUANTISED
from surestep.state.layout import Layout
from surestep.step.gradients import CodedGradient, Coder, GradientStore, is_encodable
from surestep.step.inputs import Request

IN_BACKWARD = (
    "grad_bits and step_in_backward cannot be combined, since that keeps no gradients. Use one or "
    "the other."
)


def refuse_flat_buffers(params: list[Any]) -> None:
    wrapper = "FSDP1" if any(map(is_fsdp1_shard, params)) else None
    if is_called_by_deepspeed() or any(hasattr(param, "ds_id") for param in params):
        wrapper = "DeepSpeed"
    if wrapper:
        raise ValueError(
            f"grad_bits cannot be used under {wrapper}, which keeps the gradients in flat buffers "
            "of its own. Leave it out, or use FSDP2 (fully_shard)."
        )


class _Hook:
    """It holds neither its parameter nor the optimizer."""

    def __init__(self, request: Request, owner: Callable[[], Any]) -> None:
        self.options, self._is_row_major = request.options, request.format.is_row_major
        self._owner = owner
        self._coders: dict[tuple[Layout, torch.device], Coder] = {}

    @hidden_from_dynamo
    def __call__(self, param: Any) -> None:
        grad, owner = param.grad, self._owner()
        if owner is None or grad is None or grad.requires_grad or param.numel() < MIN_QUANTISED:
            return
        shards.wait_for_offload(param)
        weight, values = shards.local(param), shards.local(grad)
        layout = Layout.of(weight)
        if (
            not (is_encodable(values) and is_encodable(weight) and layout.numel)
            or getattr(param, "placements", None) != getattr(grad, "placements", None)
            or (self._is_row_major and not layout.is_row_major)
        ):
            return
        if (coder := self._coders.get(key := (layout, values.device))) is None:
            first, steps = (
                shards.flat_offset(param, layout.order),
                partial(_count_of, self._owner, id(param)),
            )
            coder = Coder(weight, first, self.options, steps)
            self._coders = {key: coder}
        with torch.no_grad():
            (store := GradientStore(coder, values.dtype)).add(values)
        param.grad = shards.wrapper_of(grad)(CodedGradient(store))


class Narrowing:
    """One optimizer's hooks. It keeps alive no parameter that a wrapper has replaced."""

    def __init__(self, optimizer: Any) -> None:
        self._owner = weakref.ref(optimizer)
        self.hooked: dict[int, RemovableHandle] = {}
        """By the parameter's id."""
        self._followed: list[Any] = []
        self._stepped: tuple[object, dict[int, Tensor]] = None, {}

    def follow(self, rows: list[Row], describe: Callable[[list[Row]], list[Request]]) -> None:
        """Hook exactly the parameters that ask for it, and can get a gradient."""
        rows = [row for row in rows if row.options.grad_bits]
        found = [(identity(p), p.requires_grad, r.options) for r in rows for p in r.group["params"]]
        if rows:
            refuse_flat_buffers([param for row in rows for param in row.group["params"]])
        if found == self._followed:
            return
        requests = [request for request in describe(rows) if request.param.requires_grad]
        _remove(self.hooked)
        if self not in _ACTIVE:
            _ACTIVE.add(self)
            weakref.finalize(self._owner(), _remove, self.hooked).atexit = False
        self._followed = found
        for request in requests:
            self.hooked[id(request.param)] = on_gradient(request.param, _Hook(request, self._owner))

    def take_over(self, params: list[Tensor]) -> None:
        """Unhook these in earlier optimizers. One that is still in use hooks them again."""
        for other in [each for each in _ACTIVE if each is not self]:
            for key in other.hooked.keys() & map(id, params):
                other.hooked.pop(key).remove()
                other._followed = []

    def count_of(self, key: int, state: dict[Tensor, Any]) -> Any:
        """Return a parameter's count of steps, as a number or a tensor with no dimensions."""
        if self._stepped[0] != (mark := (id(state), len(state))):
            self._stepped = mark, {id(param): param for param in state}
        param: Any = self._stepped[1].get(key)
        count = shards.local(state.get(param, {}).get("step", 0))
        return count.reshape(()) if isinstance(count, Tensor) else count


_ACTIVE: "weakref.WeakSet[Narrowing]" = weakref.WeakSet()


def _count_of(owner: Callable[[], Any], key: int) -> Any:
    optimizer = owner()
    return optimizer._narrowing.count_of(key, optimizer.state) if optimizer else 0


def _remove(handles: dict[int, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()
