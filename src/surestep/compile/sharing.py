"""Follow the modules that share one `forward`, and so share its graphs and its recompile limit."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Hashable
from weakref import WeakSet

from torch import nn

from surestep._torch_private import fsdp1_shapes
from surestep.compile.discovery import callees


def running_modules() -> list[nn.Module]:
    """Return the modules whose calls led here, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [
        frame.f_locals["self"] for frame in frames if frame.f_code is nn.Module.__call__.__code__
    ]


def is_forward(name: str, module: nn.Module) -> bool:
    """Say whether Dynamo's frame of this name is in the module's `forward` or its decorators."""
    name = re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", name)

    def has_name(function: object) -> bool:
        return inspect.isfunction(function) and function.__code__.co_name == name

    return name == "forward" or has_name(inspect.unwrap(type(module).forward, stop=has_name))


def _model(running: list[nn.Module]) -> nn.Module:
    return next(outer for outer in reversed(running) if running[0] in outer.modules())


def _shapes_in(model: nn.Module) -> Callable[[nn.Module], Hashable]:
    """Return a function from a module of `model` to its parameters' shapes before sharding."""
    shapes = fsdp1_shapes(model)
    return lambda module: tuple(tuple(shapes.get(p, p.shape)) for p in module.parameters())


class Sharers:
    """The modules for which one function has been compiled."""

    def __init__(self) -> None:
        self._compiled: WeakSet[nn.Module] = WeakSet()

    def add(self, module: nn.Module) -> None:
        self._compiled.add(module)

    def is_another(self, module: nn.Module) -> bool:
        return bool(self._compiled) and module not in self._compiled

    def is_alike(self, running: list[nn.Module]) -> bool:
        """Say whether the running module has the parameter shapes of one that was compiled."""
        shapes = _shapes_in(_model(running))
        return shapes(running[0]) in map(shapes, self._compiled)

    def left_eager(self, running: list[nn.Module], is_one_graph: bool) -> list[str]:
        """Return the names of the modules that get no graph, now that Dynamo gives up.

        Dynamo tells only of the first. If one graph covers the whole `forward`, it fixes every
        parameter's shape, so a module with other shapes than all the compiled ones is eager too.
        """
        first, model = running[0], _model(running)
        if not self.is_another(first):
            return []
        shapes, seen = _shapes_in(model), {first, *self._compiled}
        served = set(map(shapes, self._compiled))
        # An instance that another module calls may be part of that module's graph.
        families = (set(callees(module)) for module in model.modules())
        siblings = set().union(*(family for family in families if family & seen))

        def fits_no_graph(module: nn.Module) -> bool:
            is_sharer = type(module).forward is type(first).forward and module in siblings
            return is_sharer and "forward" not in vars(module) and shapes(module) not in served

        return [
            name.replace("_orig_mod.", "") or type(module).__name__
            for name, module in model.named_modules()
            if module is first or (is_one_graph and fits_no_graph(module))
        ]
