"""What an optimizer knows of each parameter group beside its keys.

Callers edit `param_groups`: DeepSpeed lists one group at a time, and others list copies. So a group
is recognised by its dict, or else by its parameters, and is remembered while it is not listed.
"""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from surestep.optimizers.options import Group, Options


class Settings(NamedTuple):
    options: Options
    start: int
    """The position of the group's first parameter among all, which seeds the rounding noise."""


@dataclass(eq=False)
class _Record:
    group: Group
    options: Options
    start: int
    size: int
    """The positions that are set aside for it."""

    def members(self) -> list[tuple[Any, tuple["_Record", int]]]:
        return [(param, (self, index)) for index, param in enumerate(self.group["params"])]

    def count_references(self) -> int:
        return sys.getrefcount(self.group)


class GroupTable:
    def __init__(self, default: Options) -> None:
        self.default, self._names = default, default.names()
        self._records: dict[int, _Record] = {}
        """By the id of the group's dict. The most recently listed come last."""
        self._former = WeakIdKeyDictionary()
        """The record and the index of each parameter that is in no dict that still exists."""
        self._end = 0
        self._signature: list[int] = []
        self._settings: list[Settings] = []

    def add(self, group: Group, options: Options, start: int | None = None) -> None:
        """Record a group, by default after all others, and take the options' keys out of it."""
        start, size = self._end if start is None else start, len(group["params"])
        self._records[id(group)] = _Record(group, options, start, size)
        self._end, self._signature = max(self._end, start + size), [-1]
        options.remove_from(group)

    def read(self, groups: list[Group]) -> list[Settings]:
        """Return the groups' settings, with any options that have been written into one since."""
        signature = [*map(id, groups), *[len(group["params"]) for group in groups]]
        if signature != self._signature or not all(map(self._names.isdisjoint, groups)):
            self._refresh(groups)
            self._signature = signature
        return self._settings

    def _refresh(self, groups: list[Group]) -> None:
        if unknown := [group for group in groups if id(group) not in self._records]:
            homes = {id(param): home for param, home in self._former.items()} | self._homes()
            for group in unknown:
                self.add(group, *self._inherited(group, homes))
        listed = [self._records[id(group)] for group in groups]
        for record, options in zip(listed, [r.options.with_overrides(r.group) for r in listed]):
            record.options = options
            options.remove_from(record.group)
            self._make_room(record)
            self._records[id(record.group)] = self._records.pop(id(record.group))
        self._settings = [Settings(record.options, record.start) for record in listed]
        self._let_go()

    def _inherited(
        self, group: Group, homes: dict[int, tuple[_Record, int]]
    ) -> tuple[Options, int | None]:
        for place, param in enumerate(group["params"]):
            if id(param) in homes:
                source, index = homes[id(param)]
                return source.options.with_overrides(group), source.start + index - place
        return self.default.with_overrides(group), None

    def _make_room(self, record: _Record) -> None:
        """If a group has grown, move the later ones to where a new optimizer would have them."""
        if (more := len(record.group["params"]) - record.size) > 0:
            for other in self._records.values():
                if other is not record and other.start >= record.start + record.size:
                    other.start += more
            record.size += more
            self._end += more

    def _let_go(self) -> None:
        """Free the dicts that nobody else holds, and so their parameters. A dict has no weakref."""
        unheld = _Record({}, self.default, 0, 0).count_references()
        gone = [record for record in self._records.values() if record.count_references() <= unheld]
        for record in gone:
            del self._records[id(record.group)]
        if gone or self._former:
            homes = self._homes()
            former = [*self._former.items(), *(each for r in gone for each in r.members())]
            # Keep few: a weak reference stops Module.to from swapping a tensor's contents.
            self._former = WeakIdKeyDictionary()
            self._former.update((param, home) for param, home in former if id(param) not in homes)
        for record in gone:
            record.group = {}

    def _homes(self) -> dict[int, tuple[_Record, int]]:
        return {id(p): home for record in self._records.values() for p, home in record.members()}

    def unlisted(self, groups: list[Group]) -> list[tuple[Group, Options, int]]:
        """Return the arguments of `add` for each group that is remembered, and not among these."""
        listed = set(map(id, groups))
        return [(r.group, r.options, r.start) for i, r in self._records.items() if i not in listed]
