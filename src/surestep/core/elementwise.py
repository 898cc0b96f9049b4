"""What the optimizer of any elementwise rule takes from that rule's declarations."""

from collections.abc import Hashable, Sequence
from dataclasses import fields
from typing import Any, ClassVar

from torch import Tensor

from surestep.core.optimizer import FusedOptimizer
from surestep.groups.config import flag
from surestep.groups.options import Group, Options
from surestep.rules.declarations import ElementwiseRule
from surestep.state.formats import Format, slot_format
from surestep.state.slots import SlotKeeper


class ElementwiseOptimizer(FusedOptimizer):
    """A subclass sets `_rule_type`, and has a constructor with its public arguments."""

    _rule_type: ClassVar[type[ElementwiseRule]]
    _flag_keys: ClassVar[list[str]]
    _doctor_variants: ClassVar[Sequence[Group]] = ()
    """Keys of a group with which the doctor reaches the rule's other flags."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._keeper = SlotKeeper(cls._rule_type)
        names = [field.name for field in fields(cls._rule_type)]
        cls._flag_keys = [name for name in names if name not in cls._options_type.names()]

    def _flags(self, group: Group) -> tuple[bool, ...]:
        """Return the rule's fields that are not options. Each is the group's key of that name."""
        return tuple([bool(flag(key, group[key])) for key in self._flag_keys])

    def _structure(self, group: Group, options: Options) -> Hashable:
        if flag("differentiable", group.get("differentiable")):
            raise ValueError(
                "differentiable=True is not supported, since autograd cannot see into a fused "
                "kernel. Use torch.optim to differentiate through a step."
            )
        return self._flags(group)

    def _rule(self, group: Group, options: Options) -> ElementwiseRule:
        own = {k: bool(v) for k, v in vars(options).items() if hasattr(self._rule_type, k)}
        return self._rule_type(*self._flags(group), **own)

    def _format(self, param: Tensor, rule: Any, group: Group, options: Options) -> Format:
        bits, rounding = options.state_bits, options.weight_rounding
        return slot_format(rule.slots, param.dtype, param.numel(), bits, rounding, rule.needs_rows)

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        # Older versions of torch, and other libraries, save fewer flags.
        return {key: live[key] for key in self.defaults if key in live} | saved
