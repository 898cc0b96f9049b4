"""Check the groups' numbers, floats or tensors, and put them in a table for the kernels."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from surestep.backends.contract import Hyper
from surestep.groups.config import clean, flag
from surestep.groups.options import Group
from surestep.rules.declarations import FIRST_DECLARED, Hyperparameter, Rule

_SCHEDULE_RESIDUE = 1e-9
"""A schedule that ends at zero may miss it by a rounding error, which must not end the run."""


def _complaint(declared: Hyperparameter) -> str:
    return f"Invalid {declared.noun or declared.label + ' value'}"


def _check_kind(declared: Hyperparameter, value: object) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"Tensor {declared.label} must be 1-element, but has shape {tuple(value.shape)}. "
                "Use parameter groups for different values."
            )
        if value.is_meta or value.is_complex():
            raise ValueError(
                f"{_complaint(declared)}: {value!r}. The tensor must hold a real number."
            )
    elif not isinstance(value, Real):
        raise ValueError(
            f"{_complaint(declared)}: {value!r}. Use a number or a one-element tensor."
        )


def _as_float(value: Any) -> float:
    """Return a number as the kernels get it. Rounding may take it out of range."""
    try:
        return float(value)
    except OverflowError:
        return math.inf


def check(
    columns: Sequence[Hyperparameter], values: Sequence[Any], scheduled: bool = False
) -> None:
    """Raise ValueError for the first bad value. This waits for tensors on an accelerator."""
    for declared, value in zip(columns, values):
        _check_kind(declared, value)
        number = value.item() if isinstance(value, Tensor) else value
        lowest, highest, text = declared.range
        slack = _SCHEDULE_RESIDUE if scheduled and declared.key == "lr" else 0.0
        if not lowest - slack <= _as_float(number) <= highest:
            raise ValueError(f"{_complaint(declared)}: {number}. {declared.label} must be {text}.")


def _items(key: str, value: Any, count: int) -> tuple[Any, ...]:
    try:
        items = () if isinstance(value, Mapping | Set) else tuple(value)
    except TypeError:
        items = ()
    if len(items) != count:
        wanted = "a pair of" if count == 2 else f"a tuple of {count}"
        raise ValueError(f"Invalid {key}: {value!r}. Use {wanted} numbers.")
    return items


class Reader:
    """Makes each step's table. Values on an accelerator are not read, and so not checked."""

    def __init__(self, rule: type[Rule]) -> None:
        self._columns, self._width = rule.hyperparameters, rule.width()
        counts = Counter(each.key for each in self._columns if each.index is not None)
        self._keys = list({each.key: counts[each.key] for each in self._columns}.items())
        """Each key, with the length of its tuple, or 0 for a single number."""
        self._optional = {each.key for each in self._columns if each.is_optional}
        self._lowest, self._highest = np.array([each.range[:2] for each in self._columns]).T
        self._last: tuple[list[float], NDArray[np.float64]] = [], np.empty((0, self._width))
        self._uploads: dict[Any, Any] = {}

    def _cells(self, groups: list[Group]) -> list[Any]:
        flat: list[Any] = []
        for group in groups:
            flat += 1.0, -1.0 if flag("maximize", group.get("maximize")) else 1.0
            for key, count in self._keys:
                value = group[key]
                if not count:
                    flat.append(0.0 if value is None and key in self._optional else value)
                elif type(value) is tuple and len(value) == count:
                    flat += value
                else:
                    flat += _items(key, clean(key, value), count)
        return flat

    def check(self, group: Group, scheduled: bool) -> None:
        check(self._columns, self._cells([group])[FIRST_DECLARED:], scheduled)

    def read(self, groups: list[Group]) -> Hyper:
        flat, remote = self._cells(groups), {}
        for index in [i for i, value in enumerate(flat) if type(value) is not float]:
            value = flat[index]
            is_plain = type(value) is Tensor and value.is_cpu and value.numel() == 1
            if is_plain and type(number := value.item()) is float:  # It would pass every check.
                flat[index] = number
                continue
            value = clean("", value) if isinstance(value, str) else value
            _check_kind(self._columns[index % self._width - FIRST_DECLARED], value)
            if not isinstance(value, Tensor):
                flat[index] = _as_float(value)
            elif value.is_cpu:
                flat[index] = value.item()
            else:
                lowest = self._columns[index % self._width - FIRST_DECLARED].range.lowest
                flat[index], remote[divmod(index, self._width)] = max(lowest, 0.0), value
        if flat != self._last[0]:
            values = np.array(flat, np.float64).reshape(-1, self._width)
            checked = values[:, FIRST_DECLARED:]
            if not ((checked >= self._lowest) & (checked <= self._highest)).all():
                for numbers in checked.tolist():
                    check(self._columns, numbers, scheduled=True)
            self._last = flat, values
        return Hyper(self._last[1], remote, self._uploads)
