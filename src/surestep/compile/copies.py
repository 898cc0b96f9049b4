"""Learn of a module's shallow copies, which take over everything that is set on the instance.

`copy.copy` and `nn.DataParallel` both look their method up on the instance. So the module can keep
its class, on which FSDP2, parametrizations and pickles depend.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from surestep._torch_private import REPLICATE

Listener = Callable[[nn.Module, bool], None]
"""Takes the new copy, and whether it is a replica of `nn.DataParallel`'s."""

_METHODS = ("__reduce_ex__", REPLICATE)


def follow_copies(module: nn.Module, listener: Listener) -> None:
    """Show `listener` each shallow copy of `module`. It does not follow the copies' copies."""
    vars(module)["__reduce_ex__"] = partial(_reduce, module, listener)
    vars(module)[REPLICATE] = partial(_replicate, module, listener)


def unfollow_copies(module: nn.Module) -> None:
    for name in _METHODS:
        vars(module).pop(name, None)


def _announced(twin: nn.Module, listener: Listener, is_replica: bool) -> nn.Module:
    unfollow_copies(twin)
    listener(twin, is_replica)
    return twin


def _replicate(module: nn.Module, listener: Listener) -> nn.Module:
    return _announced(getattr(type(module), REPLICATE)(module), listener, True)


def _reduce(module: nn.Module, listener: Listener, protocol: int) -> Any:
    recipe: Any = type(module).__reduce_ex__(module, protocol)
    # Only the caller tells a shallow copy from a deep one or a pickle.
    if sys._getframe(1).f_code is copy.copy.__code__:
        twin = copy.copy(SimpleNamespace(__reduce_ex__=lambda _: recipe))
        return _announced, (twin, listener, False)
    if len(recipe) < 3 or not isinstance(recipe[2], dict):
        return recipe
    state = {name: value for name, value in recipe[2].items() if name not in _METHODS}
    return (*recipe[:2], state, *recipe[3:])
