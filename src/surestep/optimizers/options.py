"""The options that torch's optimizers lack.

They are kept beside the parameter groups and not in them: one key more than torch's would break
distributed checkpoints to and from torch.
"""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, get_args

from surestep import backends

Group = dict[str, Any]
Backend = Literal["auto", "numba", "triton", "portable"]
WeightRounding = Literal["stochastic", "compensated", "nearest"]

_CHOICES = {
    "backend": backends.NAMES,
    "state_bits": (None, 32, 16, 8, 4),
    "weight_rounding": get_args(WeightRounding),
}
NAMES = frozenset((*_CHOICES, "seed"))


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    state_bits: int | None = None
    weight_rounding: str = "stochastic"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str | Integral | None) or value not in choices:
                raise ValueError(
                    f"Invalid {name}: {value!r}. Use one of {', '.join(map(repr, choices))}."
                )
        if not isinstance(self.seed, Integral) or isinstance(self.seed, bool):
            raise ValueError(f"Invalid seed: {self.seed!r}. Use an integer.")

    def with_overrides(self, group: Group) -> "Options":
        return replace(self, **{name: group[name] for name in group.keys() & NAMES})


def remove_from(group: Group) -> None:
    for name in NAMES:
        group.pop(name, None)


class OptionTable:
    """Each group's options, which follow the group if the list of groups is edited."""

    def __init__(self, default: Options) -> None:
        self.default = default
        self._groups: list[Group] = []
        self._options: list[Options] = []

    def assign(self, groups: list[Group], options: list[Options]) -> None:
        """Record the groups' options, and take the keys that set them out of the groups."""
        self._groups, self._options = list(groups), options
        for group in groups:
            remove_from(group)

    def read(self, groups: list[Group]) -> list[Options]:
        """Return the groups' options, with any that have been written into a group since."""
        options = self._options
        if list(map(id, groups)) != list(map(id, self._groups)):
            options = [self._inherited(group) for group in groups]
        elif all(group.keys().isdisjoint(NAMES) for group in groups):
            return options
        self.assign(groups, [own.with_overrides(group) for own, group in zip(options, groups)])
        return self._options

    def _inherited(self, group: Group) -> Options:
        """Return the options of this group, or of the one that it is a copy of."""
        known = list(zip(self._groups, self._options))
        for old, options in known:
            if old is group:
                return options
        params = set(map(id, group["params"]))
        for old, options in known:
            if not params.isdisjoint(map(id, old["params"])):
                return options
        return self.default
