"""Copies of a block's `forward`: under another name, or with its innermost function replaced."""

from collections.abc import Callable
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any


def is_torchs(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("torch.")


def _copy(function: FunctionType, code: CodeType, cells: Any) -> FunctionType:
    copy = FunctionType(code, function.__globals__, code.co_name, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def renamed(function: FunctionType, name: str) -> FunctionType:
    return _copy(function, function.__code__.replace(co_name=name), function.__closure__)


def _holds(cell: CellType, value: object) -> bool:
    with suppress(ValueError):  # The cell may be empty.
        return cell.cell_contents is value
    return False


class _StandIn:
    """Calls `replacement`, and otherwise acts as the function: decorators read its `__code__`."""

    def __init__(self, function: FunctionType, replacement: Callable[..., Any]) -> None:
        self.__wrapped__, self._replacement = function, replacement

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)


def inside_decorators(
    function: FunctionType, change: Callable[[FunctionType], Callable[..., Any]]
) -> Callable[..., Any]:
    """Return `function` with `change` applied to what its decorators wrap, and not to them.

    Transformers does its activation checkpointing in a decorator. If that were compiled too, one
    graph break inside the checkpoint would leave the whole block eager.
    """
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__ or ()
    if type(inner) is not FunctionType or is_torchs(inner):
        return change(function)
    if not any(_holds(cell, inner) for cell in cells):
        return change(function)
    new = CellType(_StandIn(inner, inside_decorators(inner, change)))
    return _copy(function, function.__code__, tuple(new if _holds(c, inner) else c for c in cells))
