"""The options that torch's optimizers lack.

They are kept beside the parameter groups and not in them: one key more than torch's would break
distributed checkpoints to and from torch.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cache
from numbers import Integral
from typing import Any, Literal, get_args

from surestep import backends
from surestep.groups import config

Group = dict[str, Any]
Backend = Literal["auto", "llvm", "triton", "portable"]
WeightRounding = Literal["stochastic", "compensated", "nearest"]
Guests = tuple[tuple[str, ...], tuple[tuple[str, Any], ...], tuple[str, ...], tuple[str, ...]]
"""Some parameters' names, their own settings, the keys for which they take the optimizer's, and
the names that their group was built with, in case its `param_names` are deleted."""

_CHOICES = {
    "backend": backends.NAMES,
    "state_bits": (None, 32, 16, 8, 4),
    "grad_bits": (None, 8),
    "weight_rounding": get_args(WeightRounding),
}


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    state_bits: int | None = None
    weight_rounding: str = "stochastic"
    seed: int = 0
    compact_checkpoints: bool = False
    grad_bits: int | None = None
    offload_state: bool = False
    guests: tuple[Guests, ...] = field(default=(), kw_only=True)
    """Frozen parameters that the group lists, and that have other settings. See `guests.py`."""

    def __post_init__(self) -> None:
        for name, value in config.cleaned(vars(self), self.names() - {"guests"}).items():
            object.__setattr__(self, name, value)
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str | Integral | None) or value not in choices:
                raise ValueError(
                    f"Invalid {name}: {value!r}. Use one of {', '.join(map(repr, choices))}."
                )
        if not isinstance(self.seed, Integral) or isinstance(self.seed, bool):
            raise ValueError(f"Invalid seed: {self.seed!r}. Use an integer.")
        object.__setattr__(self, "compact_checkpoints", bool(self.compact_checkpoints))

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        return frozenset(each.name for each in fields(cls))

    def with_overrides(self, group: Group) -> "Options":
        given = {name: group[name] for name in group.keys() & self.names()}
        return replace(self, **given) if given else self

    def remove_from(self, group: Group) -> None:
        for name in self.names():
            group.pop(name, None)


@dataclass(frozen=True)
class DecayOptions(Options):
    cautious_decay: bool = False


def checked_bits(embedding_bits: Any) -> int | None:
    try:
        return Options(state_bits=embedding_bits).state_bits
    except ValueError as error:
        raise ValueError(str(error).replace("state_bits", "embedding_bits")) from None


class ParamList(list[Any]):
    """A group's list of parameters. It carries the group's options to any other optimizer.

    Pickles name this class, so it must stay here.
    """

    options: Group
    group_keys: frozenset[str] = frozenset()
    """Those that its group had in an optimizer. A dict that lacks some is another group."""
    recipe: tuple[Any, ...] = ()
    """What `guests.summary` gave for the result of `param_groups`, and then its arguments."""

    @classmethod
    def of(cls, params: Iterable[Any], options: Group) -> "ParamList":
        """Return `params` with these options added to any that it has."""
        listed = cls(params)
        listed.options = getattr(params, "options", {}) | options
        return listed
