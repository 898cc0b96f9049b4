"""Turn what callers put in groups and state into data that loads with `weights_only=True`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor


def plain(value: Any, each_tensor: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Return `value` in Python's own containers and numbers. Other objects stay as they are.

    A list from a library such as OmegaConf would otherwise take its whole config into the file.
    """
    if isinstance(value, Tensor):
        return each_tensor(value)
    if isinstance(value, np.generic):
        return value.item()
    # Subclasses of these, and containers such as a deque, have behaviour that a list lacks.
    is_ordinary = type(value) in (dict, list, tuple)
    is_foreign = type(value).__module__ not in ("builtins", "collections", "torch")
    if is_ordinary or (is_foreign and not isinstance(value, str | tuple | list | dict)):
        if isinstance(value, Mapping):
            return {key: plain(item, each_tensor) for key, item in value.items()}
        if isinstance(value, Sequence):
            items = [plain(item, each_tensor) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
    return value
