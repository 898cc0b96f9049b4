"""Each parameter group's options, which are kept beside its keys.

Callers edit `param_groups`: DeepSpeed lists one group at a time, and others list copies. So a group
is recognised by its dict, or else by its parameters, and is remembered while it is not listed.
"""

import sys
from dataclasses import dataclass

from torch.utils.weak import WeakIdKeyDictionary

from surestep.groups import config
from surestep.groups.options import Group, Options, ParamList

_SHAPES = ("matrices", "split_rows")
"""Options that describe the parameters, and so go with them even if the constructor set them."""


@dataclass(eq=False)
class _Known:
    group: Group
    options: Options

    def count_references(self) -> int:
        return sys.getrefcount(self.group)


class GroupTable:
    def __init__(self, default: Options) -> None:
        self.default, self._names = default, default.names()
        self._records: dict[int, _Known] = {}
        """By the id of the group's dict. The most recently listed come last."""
        self._former = WeakIdKeyDictionary()
        """The options of each parameter that is in no dict that still exists."""
        self._signature: list[int] = []
        self._options: list[Options] = []
        self._seen_keys: set[object] = set()

    def options_for(self, group: Group) -> Options:
        """Return a new group's options, with any that it had in another optimizer."""
        carried = getattr(group["params"], "options", {})
        if not group.keys() >= getattr(group["params"], "group_keys", set()):
            carried = {key: carried[key] for key in carried.keys() & {*_SHAPES, "guests"}}
        return self.default.with_overrides(carried | group)

    def warn_of_near_misses(self, groups: list[Group], defaults: Group) -> None:
        new = {key for group in groups for key in group} - self._seen_keys
        self._seen_keys |= new
        ours = self._names - {"guests"} | defaults.keys() | {"max_grad_norm", "param_names"}
        config.warn_of_near_misses(sorted(new, key=str), ours)

    def _take_options(self, group: Group, options: Options) -> None:
        values, usual = vars(options), vars(self.default)
        own = [k for k, v in values.items() if k in group or v != usual[k] or (v and k in _SHAPES)]
        carried = {key: values[key] for key in own}
        if not carried.items() <= getattr(group["params"], "options", {}).items():
            group["params"] = ParamList.of(group["params"], carried)
        options.remove_from(group)
        if isinstance(group["params"], ParamList):
            group["params"].group_keys = frozenset(group) - {"param_names"}

    def add(self, group: Group, options: Options) -> None:
        """Record a group, and take the options' keys out of it."""
        self._records[id(group)], self._signature = _Known(group, options), [-1]
        self._take_options(group, options)

    def groups(self) -> list[Group]:
        return [record.group for record in self._records.values()]

    def read(self, groups: list[Group]) -> list[Options]:
        """Return the groups' options, with any that have been written into one since."""
        signature = list(map(id, groups))
        if signature != self._signature or not all(map(self._names.isdisjoint, groups)):
            self._refresh(groups)
            self._signature = signature
        return self._options

    def options_of(self, group: Group) -> Options | None:
        """Return one group's options, unless only `read` can tell them."""
        record = self._records.get(id(group))
        return record.options if record and self._names.isdisjoint(group) else None

    def _refresh(self, groups: list[Group]) -> None:
        if unknown := [group for group in groups if id(group) not in self._records]:
            known = {id(p): options for p, options in self._former.items()} | self._by_parameter()
            for group in unknown:
                inherited = (known[id(p)] for p in group["params"] if id(p) in known)
                self.add(group, next(inherited, self.default).with_overrides(group))
        listed = [self._records[id(group)] for group in groups]
        for record, options in zip(listed, [r.options.with_overrides(r.group) for r in listed]):
            record.options = options
            self._take_options(record.group, options)
            self._records[id(record.group)] = self._records.pop(id(record.group))
        self._options = [record.options for record in listed]
        self._let_go()

    def _let_go(self) -> None:
        """Free the dicts that nobody else holds, and so their parameters. A dict has no weakref."""
        unheld = _Known({}, self.default).count_references()
        gone = [record for record in self._records.values() if record.count_references() <= unheld]
        for record in gone:
            del self._records[id(record.group)]
        if gone or self._former:
            known = self._by_parameter()
            former = [*self._former.items()]
            former += [(param, r.options) for r in gone for param in r.group["params"]]
            # Keep few: a weak reference stops Module.to from swapping a tensor's contents.
            self._former = WeakIdKeyDictionary()
            self._former.update((p, options) for p, options in former if id(p) not in known)

    def _by_parameter(self) -> dict[int, Options]:
        return {id(p): r.options for r in self._records.values() for p in r.group["params"]}

    def unlisted(self, groups: list[Group]) -> list[tuple[Group, Options]]:
        """Return the arguments of `add` for each group that is remembered, and not among these."""
        listed = set(map(id, groups))
        return [(r.group, r.options) for i, r in self._records.items() if i not in listed]
