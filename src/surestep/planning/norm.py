"""The norm of all gradients, over every device and rank. They are read once, and not written."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surestep.backends.contract import Kernel, Span
from surestep.backends.devices import widest_float
from surestep.planning import shards, staging
from surestep.planning.parameters import Checked
from surestep.state.formats import BLOCK
from surestep.state.layout import Layout


class _Kind(NamedTuple):
    """Gradients of one kind are summed together."""

    kernel: Kernel | None
    dtype: torch.dtype
    device: torch.device
    mesh: Any
    """None for plain tensors, which count as the same on every rank."""
    counts: bool
    """False for all but one of a shard's replicas."""


class Measured(NamedTuple):
    """What the norm needs to know of one gradient."""

    position: int
    kind: _Kind
    span: Span
    layout: Layout


def measured(member: Checked, position: int) -> Measured:
    route, param, layout = member.route, member.request.param, Layout.of(member.grad)
    # Order does not matter to a sum, so a gradient need not have its weight's strides.
    kernel = route.choice.kernel if layout.is_dense(member.grad) else None
    mesh = getattr(param, "device_mesh", None) if shards.is_dtensor(param) else None
    kind = _Kind(
        kernel, route.variant.grad_dtype, route.device, mesh, shards.is_first_replica(param)
    )
    return Measured(
        position, kind, Span(member.request.format.count(layout), 0, 0, 0, True), layout
    )


def _summer(kind: _Kind, members: list[Measured]) -> Callable[[list[Tensor]], Tensor]:
    """Return a function from these members' gradients to the sum of their squares."""
    spans = [member.span for member in members]
    if kind.kernel is not None:
        measure = kind.kernel.bind_norm(spans)
        return lambda grads: measure(np.array(list(map(Tensor.data_ptr, grads)), np.int64))

    limit = staging.chunk_limit(kind.device, 2 * kind.dtype.itemsize + 16)
    chunks = staging.split([member.layout for member in members], spans, BLOCK, limit)

    def with_torch_ops(grads: list[Tensor]) -> Tensor:
        total = torch.zeros((), dtype=widest_float(kind.device), device=kind.device)
        for chunk in chunks:
            scratch = torch.zeros(chunk.size, dtype=kind.dtype, device=kind.device)
            chunk.gather(grads, scratch)
            total += scratch.to(total.dtype).square_().sum()
        return total

    return with_torch_ops


class Meter:
    """Measures gradients that are like those of `members` in all but their addresses and values."""

    def __init__(self, members: list[Measured], params: list[Tensor]) -> None:
        """`params` are all the optimizer's, so that every rank joins the same collectives."""
        self._meshes = shards.meshes(params)
        kinds: dict[_Kind, list[Measured]] = defaultdict(list)
        for member in members:
            kinds[member.kind].append(member)
        self._parts = [
            (kind, [member.position for member in alike], _summer(kind, alike))
            for kind, alike in kinds.items()
        ]
        others = (shards.local(param).device for param in params)
        devices = chain((kind.device for kind in kinds), others)
        self._device = next(
            (device for device in devices if device.type != "meta"), torch.device("cpu")
        )
        is_wide = any(kind.dtype == torch.float64 for kind in kinds)
        self._dtype = torch.float64 if is_wide else torch.float32

    def __call__(self, grads: list[Tensor]) -> Tensor:
        zero = torch.zeros((), dtype=widest_float(self._device), device=self._device)
        sums = dict.fromkeys([None, *self._meshes], zero)
        for kind, indices, summer in self._parts:
            part = summer([grads[i] for i in indices]).to(zero)
            # A replica's share is multiplied by zero, not dropped, so its NaN reaches every rank.
            sums[kind.mesh] = sums[kind.mesh] + (part if kind.counts else part * 0)
        total = sums[None]
        for mesh in self._meshes:
            carried = total * 0 if any(mesh.get_coordinate()) else total
            total = shards.sum_over(mesh, carried + sums[mesh]).to(zero)
        return total.sqrt().to(self._dtype)
