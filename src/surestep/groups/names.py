"""The parameters that groups list, and their names."""

from itertools import chain, zip_longest
from typing import Any

from torch import Tensor

from surestep.groups.options import Group

_WRAPPERS = frozenset(
    ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
)


def all_params(groups: list[Group]) -> list[Tensor]:
    return list(chain.from_iterable([group["params"] for group in groups]))


def listing(group: Group) -> Group:
    """Return the keys that say which parameters a group has."""
    return {key: group[key] for key in ("params", "param_names") if key in group}


def names_in(group: Group) -> list[str] | None:
    """Return a group's names, unless an engine such as DeepSpeed has replaced its parameters."""
    names = group.get("param_names", ())
    return list(names) if len(names) == len(group["params"]) else None


def unwrapped(name: str) -> str:
    """Return a dotted name without the parts that DDP, FSDP and the like add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def named(group: Group) -> list[tuple[Any, str | None]]:
    """Return each of a group's parameters with its name, if it has one."""
    return list(zip_longest(group["params"], names_in(group) or ()))


def labels(groups: list[Group]) -> list[str]:
    """Return what messages call each parameter."""
    found = []
    for g, group in enumerate(groups):
        if (names := names_in(group)) is not None:
            found += [f"parameter '{name}'" for name in names]
        else:
            found += [f"parameter {i} of group {g}" for i in range(len(group["params"]))]
    return found
