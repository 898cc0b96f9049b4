"""The norm of all gradients, over every device and rank. They are read once, and not written."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from surestep.backends.contract import SideData
from surestep.backends.devices import widest_float
from surestep.sharding import shards, totals
from surestep.state.layout import Layout
from surestep.step import routes, staging
from surestep.step.batches import Batch
from surestep.step.inputs import Step
from surestep.step.members import Member
from surestep.step.passes import InPieces, Pass, in_pieces

_PLAIN = None, True


class Norm(Pass):
    """Sets the step's scale. Every rank joins the same collectives, whatever gradients it has."""

    def __init__(self, batches: list[Batch], step: Step) -> None:
        self._meshes, self._device = shards.meshes(step.params), totals.device_of(step.params)
        alike: dict[Any, list[Member]] = defaultdict(list)
        for batch in batches:
            first, own = batch.routes[0], defaultdict(list)
            for member in batch.active(step):
                param, grad = step.params[member.position], step.grads[member.position]
                # Order does not matter to a sum, so a gradient need not have its weight's strides.
                is_dense = not first.stages_grad or (
                    first.addressable and Layout.of(grad).is_dense(grad)
                )
                own[is_dense, totals.share_of(param) if self._meshes else _PLAIN].append(member)
            for (is_dense, share), members in own.items():
                alike[routes.for_norm(first, is_dense), share] += members
        self._passes: list[tuple[InPieces, torch.device, totals.Share]] = [
            (in_pieces(route, staging.whole(members)), route.device, share)
            for (route, share), members in alike.items()
        ]
        is_wide = any(route.variant.grad_dtype == torch.float64 for route, _ in alike)
        self._dtype = torch.float64 if is_wide else torch.float32

    def run(self, step: Step) -> None:
        parts: list[tuple[totals.Share, Tensor]] = []
        for each, device, share in self._passes:
            squares = torch.zeros(1, 1, dtype=widest_float(device), device=device)
            each.run(step, side=SideData(None, [], [squares]))
            parts.append((share, squares[0]))
        assert step.clip is not None
        total = totals.over_meshes(parts, self._meshes, 1, self._device)
        step.scale = step.clip(total[0].sqrt().to(self._dtype))
