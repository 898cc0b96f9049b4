"""Match a checkpoint's parameters with an optimizer's by their names, where both have names."""

from collections import Counter
from itertools import chain, takewhile

from surestep.optimizers.options import Group

_WRAPPERS = frozenset(
    ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
)
_BY_POSITION = "To load by position, delete 'param_names' from the checkpoint's groups."

_Path = tuple[str, ...]
_Key = tuple[_Path, int]
"""A name, and how often it has come before: two models in one optimizer may share names."""


def names_in(group: Group) -> list[str] | None:
    """Return a group's names, unless an engine such as DeepSpeed has replaced its parameters."""
    names = group.get("param_names", ())
    return list(names) if len(names) == len(group["params"]) else None


def _paths(names: list[str]) -> list[_Path]:
    return [tuple(part for part in str(name).split(".") if part not in _WRAPPERS) for name in names]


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


def _comparable(saved: list[str], live: list[str]) -> tuple[list[_Key], list[_Key]]:
    """Return both sides' keys, less any prefix that only one side has on all its names."""
    sides = _paths(saved), _paths(live)
    old, new = (_prefix(side) for side in sides)
    shared = min(len(old), len(new))
    if old[len(old) - shared :] == new[len(new) - shared :] and Counter(sides[0]) != Counter(
        sides[1]
    ):
        return _keys(sides[0], len(old) - shared), _keys(sides[1], len(new) - shared)
    return _keys(sides[0], 0), _keys(sides[1], 0)


def matched(saved: list[Group], live: list[Group]) -> list[tuple[int, Group]]:
    """Return, for each live group, the saved one's index, and that group in the live order.

    Without names on both sides, that is the saved groups as they are. Raises ValueError if the
    names show other parameters, or other groups.
    """
    ids = [each for group in saved for each in group["params"]]
    # Distributed checkpoint has names for ids, and reorders those without `param_names`.
    has_named_ids = all(isinstance(each, str) for each in ids)
    theirs = [group["params"] if has_named_ids else names_in(group) for group in saved]
    ours = list(map(names_in, live))
    if None in theirs or None in ours or not ids:
        return list(enumerate(saved))
    old_names, new_names = ([*chain(*filter(None, side))] for side in (theirs, ours))
    old, new = _comparable(old_names, new_names)
    if set(old) != set(new):
        if has_named_ids:
            return list(enumerate(saved))
        raise ValueError(_difference(dict(zip(old, old_names)), dict(zip(new, new_names))))

    homes = [g for g, group in enumerate(saved) for _ in group["params"]]
    places, members = dict(zip(old, zip(homes, ids))), iter(zip(new, new_names))
    empty = (g for g, group in enumerate(saved) if not group["params"])
    result = []
    for group in live:
        own = [(*places[key], name) for _, (key, name) in zip(group["params"], members)]
        home = own[0][0] if own else next(empty, None)
        strays = [name for g, _, name in own if g != home]
        if home is None or strays or len(own) != len(saved[home]["params"]):
            which = f"the group of '{(strays or [own[0][2]])[0]}'" if own else "an empty group"
            raise ValueError(
                f"{which} has other parameters there than here, so the saved settings do not fit "
                "it. Build the groups, or pass the overrides, as the saved run did."
            )
        result.append((home, saved[home] | {"params": [each for _, each, _ in own]}))
    return result


def _difference(old: dict[_Key, str], new: dict[_Key, str]) -> str:
    found = [
        f"{side} has the parameter '{only[0]}'" + f" and {len(only) - 1} more" * (len(only) > 1)
        for side, mine, other in (("only it", old, new), ("only the optimizer", new, old))
        if (only := [name for key, name in mine.items() if key not in other])
    ]
    return f"{', and '.join(found)}. Build the optimizer as the saved run did. {_BY_POSITION}"
