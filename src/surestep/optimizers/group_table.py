"""What an optimizer knows of each parameter group beside its keys.

Callers edit `param_groups`: DeepSpeed lists one group at a time, and others list copies. So a group
is recognised by its dict, or else by its parameters, and is remembered while it is not listed.
"""

import sys
from dataclasses import dataclass
from typing import NamedTuple

from surestep.optimizers.options import NAMES, Group, Options, remove_from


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

    def count_references(self) -> int:
        return sys.getrefcount(self.group)


class GroupTable:
    def __init__(self, default: Options) -> None:
        self.default = default
        self._records: dict[int, _Record] = {}
        """By the id of the group's dict. The most recently listed come last."""
        self._former: dict[int, tuple[_Record, int]] = {}
        """By a parameter's id: its record and its index there, for dicts that no longer exist."""
        self._end = 0
        self._signature: list[int] = []
        self._settings: list[Settings] = []

    def add(self, group: Group, options: Options, start: int | None = None) -> None:
        """Record a group, by default after all others, and take the options' keys out of it."""
        start, size = self._end if start is None else start, len(group["params"])
        self._records[id(group)] = _Record(group, options, start, size)
        self._end, self._signature = max(self._end, start + size), [-1]
        remove_from(group)

    def read(self, groups: list[Group]) -> list[Settings]:
        """Return the groups' settings, with any options that have been written into one since."""
        signature = [*map(id, groups), *[len(group["params"]) for group in groups]]
        if signature != self._signature or not all(map(NAMES.isdisjoint, groups)):
            self._refresh(groups)
            self._signature = signature
        return self._settings

    def _refresh(self, groups: list[Group]) -> None:
        if unknown := [group for group in groups if id(group) not in self._records]:
            homes = self._former | _homes(list(self._records.values()))
            for group in unknown:
                self.add(group, *self._inherited(group, homes))
        listed = [self._records[id(group)] for group in groups]
        for record, options in zip(listed, [r.options.with_overrides(r.group) for r in listed]):
            record.options = options
            remove_from(record.group)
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
        self._former |= _homes(gone)
        for record in gone:
            del self._records[id(record.group)]
            record.group = {}


def _homes(records: list[_Record]) -> dict[int, tuple[_Record, int]]:
    return {id(p): (record, i) for record in records for i, p in enumerate(record.group["params"])}
