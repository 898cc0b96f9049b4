"""Check the groups' numbers, floats or tensors, and put them in a table for the kernels."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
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


def check(columns: Sequence[Column], values: Sequence[Any], scheduled: bool = False) -> None:
    """Raise ValueError for the first bad value. This waits for tensors on an accelerator."""
    for column, value in zip(columns, values):
        _check_kind(column, value)
        number = value.item() if isinstance(value, Tensor) else value
        lowest = -_SCHEDULE_RESIDUE if scheduled and column.name == "lr" else 0.0
        if not lowest <= number < column.limit:
            bound = "finite" if column.limit == math.inf else f"less than {column.limit:g}"
            raise ValueError(
                f"{column.complaint}: {number}. {column.name} must be at least 0 and {bound}."
            )


def table(columns: Sequence[Column], rows: list[tuple[Any, ...]]) -> Hyper:
    """Return one step's table. Values on an accelerator are not read, and so not checked."""
    flat = [value for row in rows for value in row]
    remote = {}
    for index, value in enumerate(flat):
        if type(value) is float:
            continue
        row, column = divmod(index, HYPER_COLUMNS)
        _check_kind(columns[column], value)
        if not isinstance(value, Tensor):
            flat[index] = float(value)
        elif value.is_cpu:
            flat[index] = value.item()
        else:
            flat[index], remote[row, column] = 0.0, value
    values = np.array(flat, np.float64).reshape(-1, HYPER_COLUMNS)
    checked = values[:, : len(columns)]
    if not ((checked >= 0) & (checked < [column.limit for column in columns])).all():
        for numbers in checked.tolist():
            check(columns, numbers, scheduled=True)
    return Hyper(values, remote)
