"""Keep the caller's hyperparameter tensors connected to the groups that were given them.

A tensor that one group uses stays that group's value. Where several groups use one tensor, each
gets a copy, so that a scheduler can give them different values, and a write to the caller's
tensor is passed on to the copies. Nothing here holds a group, so one that is dropped is freed.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import version
from surestep.backends import devices
from surestep.groups.options import Group
from surestep.rules.declarations import Hyperparameter
from surestep.state.layout import location

Field = tuple[str, int | None]
_Place = tuple[torch.device, tuple[int, int]]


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


def _place(tensor: Tensor) -> _Place:
    return tensor.device, location(tensor)


@dataclass
class _Link:
    """A tensor that several groups were given, and their copies."""

    key: str
    source: Tensor
    seen: Tensor
    """The source's value when it was last passed on."""
    version: int = 0
    copies: list[tuple["weakref.ref[Tensor]", int]] = field(default_factory=list)
    """Each with its version at that time."""
    is_captured: bool = False

    def alive(self) -> list[tuple[Tensor, int]]:
        return [(copy, old) for ref, old in self.copies if (copy := ref()) is not None]

    def is_contested(self) -> bool:
        """Say whether both the source and a copy have been written since the last step."""
        return self._was_written() and any(version(copy) != old for copy, old in self.alive())

    def _was_written(self) -> bool:
        # A CUDA graph's replays copy values without Python, so versions then tell nothing.
        return not self.is_captured and version(self.source) != self.version

    def propagate(self) -> None:
        # The value shows a write through `.data` too. On an accelerator it is compared there, so
        # nothing waits, and a CUDA graph can replay it.
        changed = (self.source != self.seen) | self._was_written()
        if not changed.is_cpu or changed:
            for copy, _ in self.alive():
                copy.copy_(torch.where(changed, self.source, copy))
        self.settle()

    def settle(self, *more: Tensor) -> None:
        self.seen.copy_(self.source)
        self.version = version(self.source)
        copies = [*(copy for copy, _ in self.alive()), *more]
        self.copies = [(weakref.ref(copy), version(copy)) for copy in copies]


class TensorLinks:
    def __init__(
        self, declared: Sequence[Hyperparameter], known: Callable[[], list[Group]]
    ) -> None:
        """`known` returns all the optimizer's groups, listed or not."""
        self._fields: list[Field] = [(each.key, each.index) for each in declared]
        self._known = known
        self._given: weakref.WeakValueDictionary[_Place, Tensor] = weakref.WeakValueDictionary()
        """The tensors that one group uses as they are."""
        self._shared: dict[_Place, _Link] = {}
        self._has_warned = False

    def _tensors(self, groups: list[Group]) -> Iterator[tuple[Group, Field, Tensor]]:
        for group in groups:
            for where in self._fields:
                if isinstance(value := _get(group, where), Tensor) and value.is_floating_point():
                    yield group, where, value

    def _linked(self, groups: list[Group]) -> list[tuple[Group, Field, Tensor]]:
        """Return where these groups use a tensor that the caller gave, or a copy of one."""
        own = {id(copy) for link in self._shared.values() for copy, _ in link.alive()}
        own.update(map(id, self._given.values()))
        return [use for use in self._tensors(groups) if id(use[2]) in own]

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
        for _, where, value in self._tensors([group]):
            place, uses = _place(value), [(group, where)]
            if (first := self._given.pop(place, None)) is not None:
                self._shared[place] = _Link(where[0], first, first.clone())
                uses += [(g, w) for g, w, tensor in self._tensors(self._known()) if tensor is first]
            if (link := self._shared.get(place)) is None:
                self._given[place] = value
                continue
            for user, spot in uses:
                if _place(_get(user, spot)) == place:
                    _set(user, spot, copy := _get(user, spot).clone())
                    link.settle(copy)

    def propagate(self) -> None:
        """Pass on what the caller has written to shared tensors since the last call."""
        for link in self._shared.values():
            link.is_captured |= devices.is_capturing()
            if not self._has_warned and link.is_contested():
                warnings.warn(
                    f"Since the last step, both the {link.key} tensor that several "
                    "groups were given and a group's own copy of it have been written, the copy "
                    "perhaps by a scheduler. The shared tensor's value now applies to all those "
                    "groups. To set one group, write to its entry in param_groups.",
                    stacklevel=2,
                )
                self._has_warned = True
            link.propagate()

    def check_load(self, old: Group, new: Group, check: Callable[[Group], None]) -> None:
        """Raise ValueError if `follow_load` would round a valid value to one that fails `check`."""
        for _, where, tensor in self._linked([old]):
            value, stored = _get(new, where), dict(new)
            _set(stored, where, _rounded(value, tensor))
            try:
                check(stored)
            except ValueError as error:
                raise ValueError(
                    f"{where[0]} is a {tensor.dtype} tensor here, which cannot hold the saved "
                    f"{value}. {error} Use a float or a wider tensor."
                ) from None

    def follow_load(self, old: list[Group], new: list[Group]) -> None:
        """Move loaded values into the tensors that the old groups used, and use those again."""
        for group in new:
            for where in self._fields:
                if isinstance(value := _get(group, where), Tensor):
                    # In torch's checkpoints, groups may share one tensor.
                    _set(group, where, value.detach().clone())
        successors = {id(before): after for before, after in zip(old, new)}
        for before, where, tensor in self._linked(old):
            group = successors[id(before)]
            _set(group, where, tensor.fill_(_rounded(_get(group, where), tensor)))
        for link in self._shared.values():
            link.settle()

    def export(self) -> list[tuple[Tensor, list[tuple[Group, Field, Tensor]]]]:
        """Return each of the caller's tensors with its uses, for copying and pickling."""
        self.propagate()
        sources = {id(c): link.source for link in self._shared.values() for c, _ in link.alive()}
        uses: dict[Tensor, list[tuple[Group, Field, Tensor]]] = {}
        for use in self._linked(self._known()):
            uses.setdefault(sources.get(id(use[2]), use[2]), []).append(use)
        return list(uses.items())

    def restore(self, exported: list[tuple[Tensor, list[tuple[Group, Field, Tensor]]]]) -> None:
        for source, uses in exported:
            # Release 0.1.0 also linked a tensor that Adam's user kept under the key "alpha".
            if copies := [use for use in uses if use[1] in self._fields and use[2] is not source]:
                link = self._shared[_place(source)] = _Link(copies[0][1][0], source, source.clone())
                link.settle(*(copy for _, _, copy in copies))
            else:
                self._given[_place(source)] = source
