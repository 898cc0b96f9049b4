"""The options that torch's optimizers lack.

They are kept beside the parameter groups and not in them: one key more than torch's would break
distributed checkpoints to and from torch.
"""

from dataclasses import dataclass, fields, replace
from functools import cache
from numbers import Integral
from typing import Any, Literal, get_args

from surestep import backends

Group = dict[str, Any]
Backend = Literal["auto", "llvm", "numba", "triton", "portable"]
WeightRounding = Literal["stochastic", "compensated", "nearest"]

_CHOICES = {
    "backend": backends.NAMES,
    "state_bits": (None, 32, 16, 8, 4),
    "weight_rounding": get_args(WeightRounding),
}


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    state_bits: int | None = None
    weight_rounding: str = "stochastic"
    seed: int = 0
    compact_checkpoints: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str | Integral | None) or value not in choices:
                raise ValueError(
                    f"Invalid {name}: {value!r}. Use one of {', '.join(map(repr, choices))}."
                )
        if not isinstance(self.seed, Integral) or isinstance(self.seed, bool):
            raise ValueError(f"Invalid seed: {self.seed!r}. Use an integer.")
        if not isinstance(self.compact_checkpoints, bool):
            raise ValueError(
                f"Invalid compact_checkpoints: {self.compact_checkpoints!r}. Use True or False."
            )

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        return frozenset(field.name for field in fields(cls))

    def with_overrides(self, group: Group) -> "Options":
        given = {name: group[name] for name in group.keys() & self.names()}
        return replace(self, **given) if given else self

    def remove_from(self, group: Group) -> None:
        for name in self.names():
            group.pop(name, None)
