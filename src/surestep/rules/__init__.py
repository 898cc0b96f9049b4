"""Write an update rule as one function, and get an optimizer class. See the manual's rules page.

The modules of this folder are private. They hold the built-in rules, and import no backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

from surestep.rules.declarations import Slot
from surestep.rules.expressions import where
from surestep.rules.vocabulary import (
    column_mean,
    column_sum,
    exp,
    log,
    maximum,
    mean,
    minimum,
    repair,
    rms,
    row_mean,
    row_sum,
    rsqrt,
    sign,
    sqrt,
    square,
    tensor_sum,
    total,
)

if TYPE_CHECKING:
    from surestep.core.formula import optimizer
    from surestep.tools.conformance import check

__all__ = [
    "Slot", "check", "column_mean", "column_sum", "exp", "log", "maximum", "mean", "minimum",
    "optimizer", "repair", "rms", "row_mean", "row_sum", "rsqrt", "sign", "sqrt", "square",
    "tensor_sum", "total", "where",
]  # fmt: skip

_ABOVE = {"optimizer": "surestep.core.formula", "check": "surestep.tools.conformance"}
"""These need the rest of the package, which needs this folder first."""


def __getattr__(name: str) -> Any:
    if name not in _ABOVE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_ABOVE[name]), name)
