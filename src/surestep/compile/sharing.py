"""Follow the modules that share one `forward`, and so share its graphs and its recompile limit."""

import sys
import traceback
from collections.abc import Hashable
from weakref import WeakSet

from torch import nn

from surestep._torch_private import fsdp1_shapes


def running_modules() -> list[nn.Module]:
    """Return the modules whose calls led here, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [
        frame.f_locals["self"] for frame in frames if frame.f_code is nn.Module.__call__.__code__
    ]


class Sharers:
    """The modules for which one function has been compiled."""

    def __init__(self) -> None:
        self._compiled: WeakSet[nn.Module] = WeakSet()

    def add(self, module: nn.Module) -> None:
        self._compiled.add(module)

    def is_another(self, module: nn.Module) -> bool:
        return bool(self._compiled) and module not in self._compiled

    def left_eager(self, running: list[nn.Module], is_one_graph: bool) -> list[str]:
        """Return the names of the modules that get no graph, now that Dynamo gives up.

        Dynamo tells only of the first. If one graph covers the whole `forward`, it fixes every
        parameter's shape, so a module with other shapes than all the compiled ones is eager too.
        """
        first = running[0]
        model = next(outer for outer in reversed(running) if first in outer.modules())
        shapes = fsdp1_shapes(model)

        def kind(module: nn.Module) -> Hashable:
            return tuple(tuple(shapes.get(param, param.shape)) for param in module.parameters())

        def fits_no_graph(module: nn.Module) -> bool:
            is_sharer = type(module).forward is type(first).forward
            return is_sharer and "forward" not in vars(module) and kind(module) not in served

        served = set(map(kind, self._compiled))
        is_known = is_one_graph and self.is_another(first)
        return [
            name or type(module).__name__
            for name, module in model.named_modules()
            if module is first or (is_known and fits_no_graph(module))
        ]
