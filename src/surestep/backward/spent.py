"""What stands in `.grad` once `step_in_backward` has taken the gradient.

Whatever a loop, a trainer or a wrapper then does with the gradient reaches this tensor. It has no
memory. It knows the gradient's norm, can be zeroed, and refuses all else with a cause and a fix.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from surestep._torch_private import (
    DispatchOnly,
    backward_pass,
    clipping_limit,
    hidden_from_dynamo,
    l2_power,
    map_tensors,
    new_wrapper,
    one_by_one,
)
from surestep.sharding import shards

_ORDINARY = "or take ordinary steps"
_CLIPPING = (
    "step_in_backward cannot be used with a loop or a trainer that clips, since weights are "
    "updated before the norm is known. Remove the clipping (max_grad_norm=0 in Trainer, "
    f"gradient_clip_val=0 in Lightning), {_ORDINARY}. To log the norm, clip to float('inf')."
)
_SCALER = (
    "step_in_backward cannot be used with a GradScaler, since weights are updated before their "
    f"gradients are unscaled. Train in bf16, which needs no scaler, {_ORDINARY}."
)
_SECOND = (
    "{} got a second gradient before optimizer.step(), and step_in_backward has already taken the "
    "first. Run each backward pass but the step's last under `with handle.pause():`. In a trainer, "
    "set gradient_accumulation_steps=1 (accumulate_grad_batches=1 in Lightning). One pass gives "
    "two gradients if reentrant checkpointing meets a shared weight (use use_reentrant=False), or "
    "if an FSDP2 module runs twice (pause that pass). To go on, call zero_grad()."
)
STALE = (
    "{} still has the last step's gradient, which step_in_backward has freed. Call zero_grad() "
    "between step() and the next backward pass."
)
_OTHER = (
    "The gradient of {} was used ({}) after step_in_backward had taken it. Only its L2 norm can "
    "still be read. To read, scale or edit a gradient, use param.register_hook, which runs "
    f"earlier, {_ORDINARY}. DistributedDataParallel reduces gradients too late as well: use FSDP2 "
    "(fully_shard)."
)


@dataclass(eq=False)
class Ledger:
    """What has happened in one step."""

    withheld: list[Tensor] = field(default_factory=list)
    """For each bucket that was sent to its kernels: whether they left the weights alone."""
    is_closed: bool = False
    was_refused: bool = False

    def has_updated(self) -> bool:
        return not all(self.withheld)

    def refusal(self, reason: str, kind: type[Exception] = ValueError) -> Exception:
        """Return an error that also says where the weights stand."""
        self.was_refused = True
        if self.is_closed:
            return kind(reason)
        if self.has_updated():
            return kind(f"{reason} Weights have already been updated with this step's gradients.")
        return kind(f"{reason} No weight has been updated in this step.")


@dataclass(eq=False, slots=True)
class Receipt:
    """All that is left of one gradient on this rank."""

    label: str
    ledger: Ledger
    grad: Tensor | None
    """The gradient, until its norm is known."""
    norm: Tensor | None = None
    is_zeroed: bool = False
    values: Tensor | None = None
    """Once it is zeroed: the zeros, made when an op first needs them, and whatever is added."""


class SpentGradient(DispatchOnly):
    __slots__ = ("receipt",)
    receipt: Receipt

    def __new__(cls, receipt: Receipt, like: Tensor, **changes: Any) -> "SpentGradient":
        device, dtype = changes.get("device") or like.device, changes.get("dtype") or like.dtype
        self = new_wrapper(cls, device, like.shape, like.stride(), 0, dtype)
        self.receipt = receipt
        return self

    def __init__(self, receipt: Receipt, like: Tensor, **changes: Any) -> None:
        """It has the metadata of `like`, but for a `device` or a `dtype` among the changes."""

    def zeroed_values(self) -> Tensor:
        if self.receipt.values is None:
            how: Any = {"dtype": self.dtype, "device": self.device}
            with torch.inference_mode(False):
                self.receipt.values = torch.empty_strided(self.shape, self.stride(), **how).zero_()
        return self.receipt.values

    def _norm(self, dtype: torch.dtype | None) -> Tensor:
        receipt = self.receipt
        if receipt.is_zeroed:
            return torch.linalg.vector_norm(self.zeroed_values(), dtype=dtype)  # type: ignore[no-any-return]
        norm = torch.linalg.vector_norm(receipt.grad) if receipt.norm is None else receipt.norm
        return norm.to(self.device, dtype or self.dtype.to_real(), copy=True)

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if (result := one_by_one(name, args, kwargs)) is not NotImplemented:
            return result
        self = args[0] if args else None
        if isinstance(self, SpentGradient) and self.receipt.values is None:
            result = self._without_values(name, args[1:], kwargs)
        if result is not NotImplemented:
            return result

        def values(marker: SpentGradient) -> Tensor:
            if not marker.receipt.is_zeroed:
                raise marker._refusal(name)
            return marker.zeroed_values()

        kwargs = {key: map_tensors(value, cls, values) for key, value in kwargs.items()}
        return op(*map_tensors(args, cls, values), **kwargs)

    def _without_values(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("detach", "alias", "_to_copy"):
            return SpentGradient(self.receipt, self, **kwargs)
        if name == "zero_":
            self.receipt.is_zeroed = True
            return self
        if (power := l2_power(name, self, args)) is not None:
            return self._norm(kwargs.get("dtype")) ** power
        if name == "mul_":
            # Clipping multiplies by 1 until the step at which it matters, so its limit decides.
            limit, factor = clipping_limit(), args[0]
            if limit == math.inf or (limit is None and bool(torch.as_tensor(factor == 1).all())):
                return self
        return NotImplemented

    def _refusal(self, name: str) -> Exception:
        label, ledger = self.receipt.label, self.receipt.ledger
        if name in ("add", "add_") and backward_pass() is not None:
            reason = STALE if ledger.is_closed else _SECOND
            return ledger.refusal(reason.format(label), RuntimeError)
        if name.startswith("_amp_"):
            return ledger.refusal(_SCALER)
        is_clipping = "clamp" in name or clipping_limit() not in (None, math.inf)
        return ledger.refusal(_CLIPPING if is_clipping else _OTHER.format(label, name))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if receipt_of(new) is not self.receipt:
            if not self.receipt.is_zeroed:
                raise self._refusal("assigning to .data")
            self.receipt.values = new
        Tensor.data.__set__(self, SpentGradient(self.receipt, new))  # type: ignore[attr-defined]

    def untyped_storage(self) -> UntypedStorage:
        """Its own has a size and no memory, so sharing or reading that would crash."""
        return UntypedStorage(0, device=self.device)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.zeroed_values().clone() if self.receipt.is_zeroed else None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.receipt.label}, which step_in_backward has taken>"


def receipt_of(grad: Tensor | None) -> Receipt | None:
    """Return the receipt, if `grad` is a SpentGradient or a DTensor around one."""
    part = grad if grad is None else shards.local(grad)
    return part.receipt if isinstance(part, SpentGradient) else None


def restore_zeroed(param: Tensor) -> None:
    """Replace a SpentGradient that has been zeroed by the plain tensor that it stands for."""
    grad: Any = param.grad
    if (receipt := receipt_of(grad)) is not None and receipt.is_zeroed:
        marker: Any = shards.local(grad)
        param.grad = shards.wrapper_of(grad)(marker.zeroed_values())
