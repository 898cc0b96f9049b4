"""`fp32_state_dict`: a model's weights at the precision to which they were trained."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep._torch_private import is_fsdp1_shard
from surestep.core.optimizer import FusedOptimizer, require_ours
from surestep.groups.names import all_params
from surestep.sharding import shards
from surestep.state import residual
from surestep.state.formats import RESIDUAL
from surestep.state.keeper import Entry


def fp32_state_dict(model: torch.nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Return a copy of `model.state_dict()` with floating tensors in fp32, compensation included.

    Tied weights stay tied, and DTensors stay sharded. The model and the optimizer do not change.

    Example:
        >>> import torch, surestep
        >>> model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        >>> _ = torch.nn.init.ones_(model.weight)
        >>> optimizer = surestep.SGD(model.parameters(), lr=2**-10, weight_rounding="compensated")
        >>> model.weight.sum().backward()
        >>> optimizer.step()
        >>> model.weight.item(), surestep.fp32_state_dict(model, optimizer)["weight"].item()
        (1.0, 0.9990234375)
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"fp32_state_dict() takes a model first, not a {type(model).__name__}.")
    ours = require_ours(optimizer, "fp32_state_dict")
    state_dict = model.state_dict(keep_vars=True)
    _check_view(model, ours, {id(value) for value in state_dict.values()})
    copies: dict[int, Tensor] = {}
    with torch.no_grad():
        for value in state_dict.values():
            if isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = _widened(value, ours.state.get(value, {}))
    state_dict.update({k: copies[id(v)] for k, v in state_dict.items() if isinstance(v, Tensor)})
    return state_dict


def _check_view(model: torch.nn.Module, optimizer: FusedOptimizer, listed: set[int]) -> None:
    """Raise if the optimizer has precision that cannot be matched with the model's tensors."""
    trained = set(all_params(optimizer.param_groups)).intersection(model.parameters())
    if not trained:
        raise ValueError(
            "The optimizer has none of this model's parameters. Pass the model that it trains. "
            "DeepSpeed's ZeRO trains fp32 copies, which its zero_to_fp32.py exports."
        )
    compensated = [param for param in trained if RESIDUAL in optimizer.state.get(param, {})]
    if compensated and optimizer._clipper.under_zero:
        raise ValueError(
            "Under ZeroRedundancyOptimizer each rank has the compensation of only some weights. "
            "Load its consolidated state dict into a surestep optimizer, and export with that."
        )
    if any(id(param) not in listed or is_fsdp1_shard(param) for param in compensated):
        raise ValueError(
            "model.state_dict() does not hold the compensated parameters themselves, as under "
            "FSDP1, so their compensation cannot be added. Load the model's and the optimizer's "
            "checkpoints without the wrapper and export there, or use FSDP2 (fully_shard)."
        )


def _widened(value: Tensor, entry: Entry) -> Tensor:
    dtype = torch.float32 if value.is_floating_point() else value.dtype
    copy = value.detach().to(dtype, copy=True)
    if RESIDUAL in entry:
        weight = shards.local(value)
        entry = entry | {RESIDUAL: shards.local(entry[RESIDUAL])}
        if counted := residual.counted_dtype(entry, weight):
            residual.add_to(shards.local(copy), entry, counted)
        else:
            residual.warn_if_lost(entry, weight)
    return copy
