"""Reach the `forward` beneath the wrappers that libraries set on a module's instance.

Accelerate's and Diffusers' hooks are such wrappers. Each names what it wraps in `__wrapped__`, and
calls it through a reference of its own, which may be on the module, in a closure or on a helper.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_Slot = tuple[Any, Callable[[Any], None]]
"""A value, and a function that puts another in its place."""

_DEPTH = 4
"""Diffusers needs three: a partial, the function in it, and the helper in that one's closure."""


def _layers(module: nn.Module) -> list[Any]:
    """Return the instance's `forward`, then what that wraps, and so on."""
    layers: list[Any] = []
    innermost = inspect.unwrap(vars(module).get("forward"), stop=layers.append)  # type: ignore[arg-type]
    return [*layers, innermost]


def wrapped_method(module: nn.Module) -> MethodType | None:
    """Return the innermost method of the module that its instance's `forward` is or wraps."""
    methods = (each for each in reversed(_layers(module)) if isinstance(each, MethodType))
    return next((method for method in methods if method.__self__ is module), None)


def _in_dict(values: dict[str, Any]) -> Iterator[_Slot]:
    for name, value in list(values.items()):
        if name != "__wrapped__":
            yield value, partial(values.__setitem__, name)


def _in_tuple(values: tuple[Any, ...], put: Callable[[Any], None]) -> Iterator[_Slot]:
    for index, value in enumerate(values):
        yield value, lambda new, i=index: put((*values[:i], new, *values[i + 1 :]))  # type: ignore[misc]


def _slots(holder: Any) -> Iterator[_Slot]:
    if isinstance(holder, MethodType):
        holder = holder.__func__
    if isinstance(holder, FunctionType):
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # The cell may be empty.
                yield cell.cell_contents, partial(setattr, cell, "cell_contents")
        yield from _in_tuple(holder.__defaults__ or (), partial(setattr, holder, "__defaults__"))
        yield from _in_dict(holder.__kwdefaults__ or {})
    elif isinstance(holder, partial):
        yield from _in_tuple((holder.func, *holder.args), partial(_refill, holder))
        yield from _in_dict(holder.keywords)
    elif not isinstance(holder, nn.Module | Tensor | ModuleType | type):
        yield from _in_dict(getattr(holder, "__dict__", {}))


def _refill(holder: Any, parts: tuple[Any, ...]) -> None:
    """Change a partial's function and arguments, which are read-only except to pickle."""
    holder.__setstate__((parts[0], parts[1:], holder.keywords, vars(holder)))


def replace_forward(module: nn.Module, old: Any, new: Any) -> bool:
    """Put `new` in the place of `old`, which the instance's `forward` is or wraps.

    Return False, and change nothing, if no reference through which `old` is called can be found.
    """

    def is_old(value: Any) -> bool:
        # Each look-up of a method makes another object.
        return value is old or (isinstance(value, MethodType) and value == old)

    layers = _layers(module)
    wrappers = layers[: [*map(is_old, layers)].index(True)]
    slots, holders = list(_in_dict(vars(module))), wrappers
    for _ in range(_DEPTH):
        found = [slot for holder in holders for slot in _slots(holder)]
        holders = list({id(value): value for value, _ in found if not is_old(value)}.values())
        slots += found
    places = [put for value, put in slots if is_old(value)]
    for put in places:
        put(new)
    if places and wrappers:
        last = wrappers[-1]
        vars(last.__func__ if isinstance(last, MethodType) else last)["__wrapped__"] = new
    return bool(places)
