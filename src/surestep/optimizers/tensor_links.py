"""Keep the caller's hyperparameter tensors connected to the groups that were given them.

A tensor that one group uses stays that group's value. Where several groups use one tensor, each
gets a copy, so that a scheduler can give them different values, and a write to the caller's
tensor is passed on to the copies.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import version
from surestep.optimizers.options import Group
from surestep.planning import capture
from surestep.rules.declarations import Hyperparameter
from surestep.state.layout import location

Field = tuple[str, int | None]


def _get(group: Group, where: Field) -> Any:
    key, index = where
    return group.get(key) if index is None else group[key][index]


def _set(group: Group, where: Field, value: Any) -> None:
    key, index = where
    if index is not None:
        value = tuple(value if i == index else old for i, old in enumerate(group[key]))
    group[key] = value


def _rounded(value: Any, like: Tensor) -> float:
    """Return a number as `like` would hold it."""
    return float(torch.tensor(float(value), dtype=torch.float64, device="cpu").to(like.dtype))


@dataclass
class _User:
    group: Group
    where: Field
    tensor: Tensor
    version: int = 0

    @property
    def is_current(self) -> bool:
        return _get(self.group, self.where) is self.tensor


@dataclass
class _Link:
    source: Tensor
    users: list[_User] = field(default_factory=list)
    version: int = 0
    seen: Tensor | None = None
    """The source's value when it was last passed on."""
    is_captured: bool = False

    def is_contested(self) -> bool:
        """Say whether both the source and a copy have been written since the last step."""
        return self._was_written() and any(version(u.tensor) != u.version for u in self.users)

    def _was_written(self) -> bool:
        # A CUDA graph's replays copy values without Python, so versions then tell nothing.
        return not self.is_captured and version(self.source) != self.version

    def propagate(self) -> None:
        # The value shows a write through `.data` too. On an accelerator it is compared there, so
        # nothing waits, and a CUDA graph can replay it.
        assert self.seen is not None
        changed = (self.source != self.seen) | self._was_written()
        if not changed.is_cpu or changed:
            for user in self.users:
                if user.is_current:
                    user.tensor.copy_(torch.where(changed, self.source, user.tensor))
        self.settle()

    def settle(self) -> None:
        self.seen = self.source.clone() if self.seen is None else self.seen.copy_(self.source)
        self.version = version(self.source)
        for user in self.users:
            user.version = version(user.tensor)


class TensorLinks:
    def __init__(self, declared: Sequence[Hyperparameter]) -> None:
        self._fields: list[Field] = [(each.key, each.index) for each in declared]
        self._links: dict[tuple[torch.device, tuple[int, int]], _Link] = {}
        self._shared: list[_Link] = []
        self._has_warned = False

    def detach_values(self, group: Group) -> None:
        """Let schedulers write to tensors that require grad. The memory stays the caller's."""
        for where in self._fields:
            value = _get(group, where)
            if isinstance(value, Tensor) and value.requires_grad:
                _set(group, where, value.detach())

    def add(self, group: Group) -> None:
        """Take note of a new group's tensors."""
        self.propagate()
        self.detach_values(group)
        for where in self._fields:
            value = _get(group, where)
            if isinstance(value, Tensor) and value.is_floating_point():
                link = self._links.setdefault((value.device, location(value)), _Link(value))
                link.users.append(_User(group, where, value))
                if len(link.users) == 2:
                    self._shared.append(link)
                    self._give_copy(link.users[0])
                if len(link.users) >= 2:
                    self._give_copy(link.users[-1])
                    link.settle()

    @staticmethod
    def _give_copy(user: _User) -> None:
        if user.is_current:
            user.tensor = user.tensor.clone()
            _set(user.group, user.where, user.tensor)

    def propagate(self) -> None:
        """Pass on what the caller has written to shared tensors since the last call."""
        for link in self._shared:
            link.is_captured |= capture.is_active()
            if not self._has_warned and link.is_contested():
                warnings.warn(
                    f"Since the last step, both the {link.users[0].where[0]} tensor that several "
                    "groups were given and a group's own copy of it have been written, the copy "
                    "perhaps by a scheduler. The shared tensor's value now applies to all those "
                    "groups. To set one group, write to its entry in param_groups.",
                    stacklevel=2,
                )
                self._has_warned = True
            link.propagate()

    def check_load(self, old: Group, new: Group, check: Callable[[Group], None]) -> None:
        """Raise ValueError if `follow_load` would round a valid value to one that fails `check`."""
        for link in self._links.values():
            for user in link.users:
                if user.group is not old or not user.is_current:
                    continue
                value, stored = _get(new, user.where), dict(new)
                _set(stored, user.where, _rounded(value, user.tensor))
                try:
                    check(stored)
                except ValueError as error:
                    raise ValueError(
                        f"{user.where[0]} is a {user.tensor.dtype} tensor here, which cannot hold "
                        f"the saved {value}. {error} Use a float or a wider tensor."
                    ) from None

    def follow_load(self, old: list[Group], new: list[Group]) -> None:
        """Move loaded values into the tensors that the old groups used, and use those again."""
        for group in new:
            for where in self._fields:
                if isinstance(value := _get(group, where), Tensor):
                    # In torch's checkpoints, groups may share one tensor.
                    _set(group, where, value.detach().clone())
        successors = {id(before): after for before, after in zip(old, new)}
        for link in self._links.values():
            for user in link.users:
                if user.is_current and id(user.group) in successors:
                    user.group = successors[id(user.group)]
                    user.tensor.fill_(_rounded(_get(user.group, user.where), user.tensor))
                    _set(user.group, user.where, user.tensor)
        for link in self._shared:
            link.settle()

    def export(self) -> list[tuple[Tensor, list[tuple[Group, Field, Tensor]]]]:
        """Return the links as plain data, for copying and pickling."""
        self.propagate()
        return [
            (link.source, [(user.group, user.where, user.tensor) for user in link.users])
            for link in self._links.values()
        ]

    def restore(self, exported: list[tuple[Tensor, list[tuple[Group, Field, Tensor]]]]) -> None:
        for source, listed in exported:
            # Release 0.1.0 also linked a tensor that Adam's user kept under the key "alpha".
            users = [user for user in listed if user[1] in self._fields]
            link = _Link(source, [_User(*user) for user in users])
            self._links[source.device, location(source)] = link
            if len(users) > 1:
                self._shared.append(link)
                link.settle()
