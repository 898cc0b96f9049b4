"""See how much of a block's call runs in graphs, through a backend whose graphs report each run."""

from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from surestep._torch_private import chosen_backend, function_compiled_whole


class Outcome(Enum):
    NOT_CALLED = auto()
    WHOLE = auto()
    """One graph held the whole `forward`."""
    SPLIT = auto()
    """There were graph breaks, but graphs took at least half of the parameter elements."""
    EAGER = auto()


class Run:
    """A context for one call of a block, whose parameters have `numel` elements."""

    def __init__(self, block: nn.Module, numel: int) -> None:
        self._block, self._numel = block, numel
        self._is_whole = self._has_parts = False
        self._taken = 0

    def __enter__(self) -> "Run":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    @cached_property
    def _held(self) -> set[int]:
        """The plain tensors that FSDP1 and DataParallel put in the parameters' places."""
        attributes = (value for module in self._block.modules() for value in vars(module).values())
        weights = (value for value in attributes if isinstance(value, Tensor))
        return set(map(id, [*self._block.parameters(), *weights]))

    @cached_property
    def _seen(self) -> WeakValueDictionary[int, Tensor]:
        """Weak, since an offloaded weight is to be freed as soon as its layer has run."""
        return WeakValueDictionary()

    def add_graph(self, is_whole: bool, inputs: tuple[Any, ...]) -> None:
        if is_whole:
            self._is_whole = True
            return
        self._has_parts = True
        for value in inputs:
            is_weight = isinstance(value, nn.Parameter) or id(value) in self._held
            if is_weight and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._taken += value.numel()

    @property
    def outcome(self) -> Outcome:
        if self._is_whole:
            return Outcome.WHOLE
        is_mostly_compiled = self._has_parts and 2 * self._taken >= self._numel
        return Outcome.SPLIT if is_mostly_compiled else Outcome.EAGER


_current: ContextVar[Run | None] = ContextVar("run", default=None)


class ReportingBackend:
    """The backend that these options of `torch.compile` choose. Its graphs tell the current run."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._backend = chosen_backend(options)
        self.__name__ = self._backend.compiler_name
        self.forwards: set[str] = set()
        """The names of the functions that are a block's whole `forward`."""

    def __call__(self, graph: Any, examples: Any, **_: Any) -> Callable[..., Any]:
        is_whole = function_compiled_whole() in self.forwards
        compiled = self._backend(graph, examples)

        def call(*inputs: Any) -> Any:
            # There is none when activation checkpointing repeats a graph in the backward pass.
            if run := _current.get():
                run.add_graph(is_whole, inputs)
            return compiled(*inputs)

        return call

    def reset(self) -> None:
        """Dynamo calls this in `torch.compiler.reset`, on which Inductor frees its CUDA graphs."""
        self._backend.reset()
