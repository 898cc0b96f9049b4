"""Pair a checkpoint's groups with an optimizer's. Where they differ, the checkpoint's prevail."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from surestep.checkpoint import matching
from surestep.checkpoint.matching import Listed
from surestep.groups.options import Group, Options

_TOLD = ("lr", "weight_decay", "betas")
_Match = tuple[Listed, Listed | None]
"""A live parameter, and its entry in the checkpoint."""


class Pair(NamedTuple):
    place: int
    """The saved group's index in the checkpoint."""
    saved: Group
    """It has an id for each live parameter, in their order."""
    live: Group
    options: Options


def paired(
    saved: list[Group],
    live: list[Group],
    settings: list[Options],
    state: Container[Any],
    is_frozen: Callable[[Tensor], bool],
) -> tuple[list[Pair], list[str]]:
    """Return the pairs, and the saved names of the parameters that change their groups."""
    found = matching.counterparts(saved, live, state, is_frozen)
    matches = list(zip(matching.listed_in(live), found))
    homes = _homes(saved, live, matches)
    if homes is None:
        return _regrouped(saved, live, settings, matches)
    own: list[list[_Match]] = [[] for _ in live]
    for match in matches:
        own[match[0].group].append(match)
    pairs = [
        Pair(home, saved[home] | _ids(own[g]), live[g], settings[g]) for g, home in enumerate(homes)
    ]
    return pairs, []


def _ids(matches: list[_Match]) -> Group:
    return {"params": [theirs.value if theirs else object() for _, theirs in matches]}


def _homes(saved: list[Group], live: list[Group], matches: list[_Match]) -> list[int] | None:
    """Return each live group's saved one, if they correspond one to one."""
    links = {(ours.group, theirs.group) for ours, theirs in matches if theirs}
    homes = dict(links)
    if not len(links) == len(homes) == len({*homes.values()}) or len(saved) != len(live):
        return None
    spare = (s for s in range(len(saved)) if s not in homes.values())
    return [homes[g] if g in homes else next(spare) for g in range(len(live))]


def _regrouped(
    saved: list[Group], live: list[Group], settings: list[Options], matches: list[_Match]
) -> tuple[list[Pair], list[str]]:
    """Give each saved group the options of the live one that shares most with it, if any does."""
    by_id = {match[1].value: match for match in matches if match[1]}
    own = [[by_id[i] for i in group["params"] if i in by_id] for group in saved]
    shared = Counter(
        (s, ours.group)
        for s, found in enumerate(own)
        for ours, _ in found
        if live[ours.group].get("algorithm") == saved[s].get("algorithm")
    )
    models: dict[int, int] = {}
    for (s, g), _ in shared.most_common():
        if s not in models and g not in models.values():
            models[s] = g
    absent = [match for match in matches if match[1] is None]
    # Saved groups that are alike in all that they tell must have differed in some option.
    sources = {s: g for (s, g), _ in reversed(shared.most_common())} | models
    told = {(g, repr([saved[s].get(key) for key in _TOLD])) for s, g in sources.items()}
    is_merged, models = len(told) < len(sources), sources
    if is_merged or not all(own) or any(ours.group not in models.values() for ours, _ in absent):
        raise ValueError(
            f"its {len(saved)} parameter groups do not correspond to the optimizer's {len(live)}. "
            "Build the groups, or pass the overrides, as the saved run did."
        )
    pairs, moved, homes = [], [], {g: s for s, g in models.items()}
    for s, model in enumerate(map(models.get, range(len(saved)))):
        moved += [str(b.name) for a, b in own[s] if b and homes.get(a.group) != s]
        listed = own[s] + [match for match in absent if homes[match[0].group] == s]
        params, source = (
            [m[0].value for m in listed],
            listed[0][0].group if model is None else model,
        )
        group = live[source] | {"params": params, "param_names": [m[0].name for m in listed]}
        options = settings[source]
        if model is None and "algorithm" in group:
            group["algorithm"] = saved[s].get("algorithm")
            is_wide = group["algorithm"] == "muon" and params[0].dim() > 2
            shapes: Any = {"matrices": "flattened" if is_wide else None, "split_rows": None}
            options = replace(options, guests=(), **shapes)
        pairs.append(Pair(s, saved[s] | _ids(listed), group, options))
    return pairs, moved
