"""Frozen parameters, which may be unfrozen later, without any more groups for them.

A group of frozen parameters alone would break DeepSpeed, and the saved state of schedulers, which
has an item for each group. So they are listed in another group as its guests. They follow its
learning rate, and keep their own decay, format and algorithm.
"""

from itertools import compress
from typing import Any, NamedTuple

from surestep.groups.options import Group, Guests, Options, ParamList

_MEMBER_KEYS = ("params", "param_names")


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _MEMBER_KEYS}


def summary(groups: list[Group]) -> str:
    """Return text that changes with any setting of these groups."""
    return repr(list(map(_settings, groups)))


def lodged(groups: list[Group]) -> list[Group]:
    """Return named groups, with each that has only frozen parameters moved into another."""
    # Another lr needs another group, for a scheduler to see it.
    for lr in {id(group.get("lr")): group.get("lr") for group in groups}.values():
        groups = _lodged(groups, [group for group in groups if group.get("lr") is lr])
    return groups


def _lodged(groups: list[Group], movable: list[Group]) -> list[Group]:
    frozen = [g for g in movable if not any(param.requires_grad for param in g["params"])]
    host = next((group for group in movable if not any(group is g for g in frozen)), None)
    if host is None or not frozen:
        return groups
    for key in _MEMBER_KEYS:
        host[key] = [each for group in (host, *frozen) for each in group[key]]
    parties = tuple(
        (
            tuple(g["param_names"]),
            tuple(item for item in _settings(g).items() if item[0] != "lr"),
            tuple(_settings(host).keys() - g),
            tuple(host["param_names"]),
        )
        for g in frozen
    )
    host["params"] = ParamList.of(host["params"], {"guests": parties})
    return [group for group in groups if not any(group is g for g in frozen)]


class Row(NamedTuple):
    """Parameters that share all their settings: a group, or its guests."""

    group: Group
    options: Options
    host: int
    """The index of the group that lists them."""


def rows(
    groups: list[Group], settings: list[Options], defaults: Group, usual: Options
) -> list[Row]:
    """Return each group less its guests, and after them the guests."""
    found = list(map(Row, groups, settings, range(len(groups))))
    for group, options, index in [row for row in found if row.options.guests]:
        names = group.get("param_names", options.guests[0][3])
        group = group | {"param_names": names}
        if len(names) == len(group["params"]):
            own = set(names)
            for party in options.guests:
                own.difference_update(party[0])
                theirs, their_options = settings_of(group, options, party, defaults, usual)
                found.append(Row(theirs | _members(group, {*party[0]}), their_options, index))
            found[index] = Row(group | _members(group, own), options, index)
    return found


def _members(group: Group, names: set[str]) -> Group:
    chosen = list(map(names.__contains__, group["param_names"]))
    return {key: list(compress(group[key], chosen)) for key in _MEMBER_KEYS}


def parties(group: Group, options: Options) -> list[Guests | None]:
    """Return, for each of a group's parameters, the guests that it is among."""
    names = group.get("param_names", options.guests[0][3]) if options.guests else ()
    by_name = {name: party for party in options.guests for name in party[0]}
    count = len(group["params"])
    return list(map(by_name.get, names)) if len(names) == count else [None] * count


def settings_of(
    host: Group, options: Options, party: Guests, defaults: Group, usual: Options
) -> tuple[Group, Options]:
    _, own, as_usual, _ = party
    known: dict[str, Any] = vars(usual) | defaults
    settings = {key: known[key] for key in as_usual if key in known} | dict(own)
    return host | settings, options.with_overrides(settings)
