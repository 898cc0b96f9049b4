"""Match a checkpoint's parameters with an optimizer's: by name, where both have names."""

from collections import Counter
from collections.abc import Callable, Container
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor

from surestep.groups.names import named, unwrapped
from surestep.groups.options import Group

_Path = tuple[str, ...]
_Key = tuple[_Path, int]
"""A name, and how often it has come before: two models in one optimizer may share names."""


class Listed(NamedTuple):
    """A parameter in a checkpoint's groups or in an optimizer's."""

    group: int
    value: Any
    """Its id, or the tensor."""
    name: str | None


def listed_in(groups: list[Group]) -> list[Listed]:
    return [Listed(g, *member) for g, group in enumerate(groups) for member in named(group)]


def _keys(paths: list[_Path], skipped: int) -> list[_Key]:
    seen: Counter[_Path] = Counter()
    keys = []
    for path in paths:
        keys.append((path[skipped:], seen[path]))
        seen[path] += 1
    return keys


def _prefix(paths: list[_Path]) -> _Path:
    columns = zip(*(path[:-1] for path in paths))
    return tuple(column[0] for column in takewhile(lambda parts: len({*parts}) == 1, columns))


def _by_name(saved: list[Listed], live: list[Listed]) -> list[Listed | None]:
    """Try the names as they are, and less each prefix that one side has on all its names."""
    exact = {each.name: each for each in saved}
    if len(exact) == len(saved) and Counter(exact.keys()) == Counter(each.name for each in live):
        return [exact[each.name] for each in live]
    old, new = ([(*unwrapped(str(e.name)).split("."),) for e in side] for side in (saved, live))
    cuts = [(n, 0) for n in range(len(_prefix(old)) + 1)]
    cuts += [(0, n) for n in range(1, len(_prefix(new)) + 1)]
    tries = [list(map(dict(zip(_keys(old, a), saved)).get, _keys(new, b))) for a, b in cuts]
    return min(tries, key=lambda found: found.count(None))


def _by_position(
    saved: list[Group], live: list[Group], is_frozen: Callable[[Tensor], bool]
) -> list[Listed | None]:
    sizes, live_sizes = ([len(group["params"]) for group in side] for side in (saved, live))
    theirs, ours = iter(listed_in(saved)), listed_in(live)
    if sizes == live_sizes:
        return list(theirs)
    if sizes == [sum(not is_frozen(param) for param in group["params"]) for group in live]:
        return [None if is_frozen(each.value) else next(theirs) for each in ours]
    raise ValueError(
        f"its parameter groups have sizes {sizes}, which doesn't match the optimizer's "
        f"{live_sizes}. Build the optimizer with the same groups as the one that was saved."
    )


def counterparts(
    saved: list[Group],
    live: list[Group],
    state: Container[Any],
    is_frozen: Callable[[Tensor], bool],
) -> list[Listed | None]:
    """Return each live parameter's entry in the checkpoint, or None for a frozen one that it lacks.

    Raises ValueError if it lacks another, or has state for a parameter that is not here.
    """
    theirs, ours = listed_in(saved), listed_in(live)
    # Distributed checkpoint has names for ids, and reorders those without `param_names`.
    if has_named_ids := all(isinstance(each.value, str) for each in theirs):
        theirs = [each._replace(name=each.value) for each in theirs]
    if any(each.name is None for each in theirs + ours):
        return _by_position(saved, live, is_frozen)
    found = _by_name(theirs, ours)
    used = set(found)
    extra = [each.name for each in theirs if each not in used and each.value in state]
    missing = [a.name for a, b in zip(ours, found) if b is None and not is_frozen(a.value)]
    if not (extra or missing):
        return found
    if has_named_ids:
        return _by_position(saved, live, is_frozen)
    differences = [
        f"only {side} has the parameter '{only[0]}'"
        + f" and {len(only) - 1} more" * (len(only) > 1)
        for side, only in (("it", extra), ("the optimizer", missing))
        if only
    ]
    raise ValueError(
        f"{', and '.join(differences)}. Build the optimizer as the saved run did. To load by "
        "position, delete 'param_names' from the checkpoint's groups."
    )
