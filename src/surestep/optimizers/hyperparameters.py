"""Check the groups' numbers, floats or tensors, and put them in a table for the kernels."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from surestep.backends.contract import HYPER_COLUMNS, Hyper
from surestep.optimizers.options import Group


class Column(NamedTuple):
    """A number that must be at least 0 and less than `limit`."""

    name: str
    complaint: str
    limit: float = math.inf


COMMON = (
    Column("lr", "Invalid learning rate"),
    Column("betas[0]", "Invalid beta parameter at index 0", 1.0),
    Column("betas[1]", "Invalid beta parameter at index 1", 1.0),
    Column("eps", "Invalid epsilon value"),
    Column("weight_decay", "Invalid weight_decay value"),
)

_SCHEDULE_RESIDUE = 1e-9
"""A schedule that ends at zero may miss it by a rounding error, which must not end the run."""


def common_values(group: Group) -> tuple[Any, ...]:
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"Invalid betas: {group['betas']!r}. Use a pair of numbers.") from None
    return group["lr"], beta1, beta2, group["eps"], group["weight_decay"]


def _check_kind(column: Column, value: object) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"Tensor {column.name} must be 1-element, but has shape {tuple(value.shape)}. "
                "Use parameter groups for different values."
            )
        if value.is_meta or value.is_complex():
            raise ValueError(f"{column.complaint}: {value!r}. The tensor must hold a real number.")
    elif not isinstance(value, Real):
        raise ValueError(f"{column.complaint}: {value!r}. Use a number or a one-element tensor.")


def _as_float(value: Any) -> float:
    """Return a number as the kernels get it. Rounding may take it out of range."""
    try:
        return float(value)
    except OverflowError:
        return math.inf


def check(columns: Sequence[Column], values: Sequence[Any], scheduled: bool = False) -> None:
    """Raise ValueError for the first bad value. This waits for tensors on an accelerator."""
    for column, value in zip(columns, values):
        _check_kind(column, value)
        number = value.item() if isinstance(value, Tensor) else value
        lowest = -_SCHEDULE_RESIDUE if scheduled and column.name == "lr" else 0.0
        if not lowest <= _as_float(number) < column.limit:
            bound = "finite" if column.limit == math.inf else f"less than {column.limit:g}"
            raise ValueError(
                f"{column.complaint}: {number}. {column.name} must be at least 0 and {bound}."
            )


class Reader:
    """Makes each step's table. Values on an accelerator are not read, and so not checked."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._limits = np.array([column.limit for column in columns])
        self._last: tuple[list[float], NDArray[np.float64]] = [], np.empty((0, HYPER_COLUMNS))

    def read(self, rows: Iterable[tuple[Any, ...]]) -> Hyper:
        flat, remote = list(chain.from_iterable(rows)), {}
        for index in [i for i, value in enumerate(flat) if type(value) is not float]:
            value = flat[index]
            _check_kind(self._columns[index % HYPER_COLUMNS], value)
            if not isinstance(value, Tensor):
                flat[index] = _as_float(value)
            elif value.is_cpu:
                flat[index] = value.item()
            else:
                flat[index], remote[divmod(index, HYPER_COLUMNS)] = 0.0, value
        if flat != self._last[0]:
            values = np.array(flat, np.float64).reshape(-1, HYPER_COLUMNS)
            checked = values[:, : len(self._columns)]
            if not ((checked >= 0) & (checked < self._limits)).all():
                for numbers in checked.tolist():
                    check(self._columns, numbers, scheduled=True)
            self._last = flat, values
        return Hyper(self._last[1], remote)
