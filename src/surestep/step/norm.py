"""The norm of all gradients, over every device and rank. They are read once, and not written."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surestep.backends.contract import Kernel
from surestep.backends.devices import widest_float
from surestep.sharding import shards
from surestep.state.formats import BLOCK
from surestep.state.layout import Layout
from surestep.step import staging
from surestep.step.batches import Batch, picker
from surestep.step.inputs import Step
from surestep.step.members import Member
from surestep.step.passes import Pass

_PLAIN = None, True
_CHUNK_CPU, _CHUNK = 2**17, 2**23
"""They do not follow the free memory, since replicas must sum in one order."""


class _Term(NamedTuple):
    """Gradients that are summed together."""

    kernel: Kernel | None
    dtype: torch.dtype
    device: torch.device
    mesh: Any
    """None for plain tensors, which count as the same on every rank."""
    counts: bool
    """False for all but one of a shard's replicas."""


def _summer(term: _Term, members: list[Member]) -> Callable[[list[Tensor]], Tensor]:
    """Return a function from a step's gradients to the sum of these members' squares."""
    if term.kernel is not None:
        measure = term.kernel.bind_norm([member.span for member in members])
        pick = picker([member.position for member in members])
        return lambda grads: measure(np.array(list(map(Tensor.data_ptr, pick(grads))), np.int64))

    limit = _CHUNK_CPU if term.device.type == "cpu" else _CHUNK
    chunks, wide = staging.chunks(staging.whole(members), BLOCK, limit), widest_float(term.device)

    def of_chunk(chunk: staging.Chunk, grads: list[Tensor]) -> Tensor:
        make = torch.zeros if chunk.is_padded else torch.empty
        chunk.gather(grads, scratch := make(chunk.size, dtype=wide, device=term.device))
        return scratch.square_().sum()

    return lambda grads: torch.stack([of_chunk(chunk, grads) for chunk in chunks]).sum()


class Norm(Pass):
    """Sets the step's scale. Every rank joins the same collectives, whatever gradients it has."""

    def __init__(self, batches: list[Batch], step: Step) -> None:
        self._meshes = shards.meshes(step.params)
        terms: dict[_Term, list[Member]] = defaultdict(list)
        for member in sorted(chain(*(b.active(step) for b in batches)), key=lambda m: m.position):
            route, grad = member.routes[0], step.grads[member.position]
            # Order does not matter to a sum, so a gradient need not have its weight's strides.
            is_dense = not route.stages_grad or (
                route.choice.kernel and Layout.of(grad).is_dense(grad)
            )
            kernel, param = route.choice.kernel if is_dense else None, step.params[member.position]
            where = (
                (shards.mesh_of(param), shards.is_first_replica(param)) if self._meshes else _PLAIN
            )
            terms[_Term(kernel, route.variant.grad_dtype, route.device, *where)].append(member)
        self._summers = [(term, _summer(term, members)) for term, members in terms.items()]
        others = (shards.local(param).device for param in step.params)
        devices = chain((term.device for term in terms), others)
        self._device = next((d for d in devices if d.type != "meta"), torch.device("cpu"))
        is_wide = any(term.dtype == torch.float64 for term in terms)
        self._dtype = torch.float64 if is_wide else torch.float32

    def run(self, step: Step) -> None:
        zero = torch.zeros((), dtype=widest_float(self._device), device=self._device)
        sums = dict.fromkeys([None, *self._meshes], zero)
        for term, summer in self._summers:
            part = summer(step.grads).to(zero)
            # A replica's share is multiplied by zero, not dropped, so its NaN reaches every rank.
            sums[term.mesh] = sums[term.mesh] + (part if term.counts else part * 0)
        total = sums[None]
        for mesh in self._meshes:
            carried = total * 0 if any(mesh.get_coordinate()) else total
            total = shards.sum_over(mesh, carried + sums[mesh]).to(zero)
        assert step.clip is not None
        step.scale = step.clip(total.sqrt().to(self._dtype))
