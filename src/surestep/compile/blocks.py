"""Compile a model block by block, with one compiled function for each kind of block.

Dynamo keeps its recompile limit and its history of shapes for each code object, and all blocks of
a class share one. So it takes the second kind of block for a change of shape, and gives up on the
ninth. Here each kind gets a copy of the code, under a name of its own, and no limit applies.
"""

import inspect
import itertools
import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from surestep._torch_private import (
    fsdp1_hides_parameters,
    hidden_from_dynamo,
    is_hidden_from_dynamo,
    settings_for_blocks,
)
from surestep.compile import require_recent_torch
from surestep.compile.coverage import BlockReport, measure
from surestep.compile.discovery import Blocks, find_blocks
from surestep.compile.functions import inside_decorators, is_torchs, renamed

Model = TypeVar("Model", bound=nn.Module)

_numbers = itertools.count(1)


def _shapes(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return None if value.is_nested else (tuple(value.shape), value.dtype)
    if isinstance(value, Mapping):
        value = list(value.values())
    return tuple(map(_shapes, value)) if isinstance(value, list | tuple) else None


def _kind(block: nn.Module) -> tuple[Any, ...]:
    """Return what identical blocks have in common. Dynamo's guards tell any finer difference."""
    modules = tuple((name, type(module)) for name, module in block.named_modules())
    return modules, _shapes([*block.parameters(), *block.buffers()])


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _call_forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


class _Compiler:
    """The compiled functions that the blocks of one model share, also with its copies."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Compiler":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiler, (self.options,)

    def compiled(self, function: Any, block: nn.Module, inputs: Any) -> Callable[..., Any]:
        key = function, _kind(block), _shapes(inputs)
        if key not in self._functions:
            options = dict(self.options)
            # After a graph break, the frames of a block's children are compiled on their own.
            if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
                options.setdefault("isolate_recompiles", True)
            name = f"{type(block).__name__}.forward[{next(_numbers)}]"
            self._functions[key] = torch.compile(renamed(function, name), **options)
        compiled = self._functions[key]

        def call(*args: Any, **kwargs: Any) -> Any:
            with settings_for_blocks():
                return compiled(*args, **kwargs)

        return call


class _CompiledForward:
    """Stands in for one block's `forward`. Hooks, FSDP's included, run outside it."""

    def __init__(self, block: nn.Module, compiler: _Compiler, custom: Any) -> None:
        self.__self__, self.compiler = block, compiler
        self.custom = custom
        """A `forward` that had been set on the instance, or None."""
        self._compiled: tuple[type, Callable[..., Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_compiled": None}

    @property
    def __wrapped__(self) -> Any:
        return self.custom or MethodType(type(self.__self__).forward, self.__self__)

    @property
    def has_run(self) -> bool:
        return self._compiled is not None

    @property
    def compiles(self) -> bool:
        is_off = self.compiler.options.get("disable") or is_hidden_from_dynamo(self.__wrapped__)
        return not (is_off or fsdp1_hides_parameters(self.__self__))

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    # A torch.compile around the model stops here, and so cannot take the block for its own.
    @hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_exporting():
            return self.__wrapped__(*args, **kwargs)
        # FSDP2 changes a block's class.
        if self._compiled is None or self._compiled[0] is not type(self.__self__):
            self._compiled = type(self.__self__), self._bind((args, kwargs))
        return self._compiled[1](*args, **kwargs)

    def _bind(self, inputs: Any) -> Callable[..., Any]:
        """Choose the function at the first call, when FSDP shows the parameters whole."""
        block, forward = self.__self__, type(self.__self__).forward
        compiled = partial(self.compiler.compiled, block=block, inputs=inputs)
        if _warn_if_hidden([block]):
            return partial(self.__wrapped__)
        if self.custom or type(forward) is not FunctionType:
            return partial(compiled(_call), self.__wrapped__)
        # Dynamo does not start in torch's own files, but it follows a call into them. The call
        # takes the block, since torch 2.6 would compile again for each bound method.
        if is_torchs(forward):
            return partial(compiled(_call_forward), block)
        return partial(inside_decorators(forward, compiled), block)


def _is_exporting() -> bool:
    is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined]
    return bool(is_tracing or getattr(torch.compiler, "is_exporting", lambda: False)())


def _warn_if_hidden(blocks: list[nn.Module]) -> bool:
    hidden = any(map(fsdp1_hides_parameters, blocks))
    if hidden:
        warnings.warn(
            "These blocks run eagerly, since torch.compile compiles nothing under FSDP1 with "
            "use_orig_params=False. Wrap the model with use_orig_params=True.",
            stacklevel=3,
        )
    return hidden


def _restore(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, _CompiledForward):
        del vars(module)["forward"]
        if forward.custom is not None:
            vars(module)["forward"] = forward.custom


def compile_blocks(model: Model, blocks: Blocks = None, **compile_options: Any) -> Model:
    """Compile each block of `model` in place, and return the model.

    Identical blocks share one graph, and none falls back to eager, however many kinds there are.
    It may be called before or after DDP, FSDP and activation checkpointing are applied.

    Args:
        model: The model, wrapped or not.
        blocks: A module class, several classes, or a predicate on modules. With None, the blocks
            are the FSDP units, those that a Hugging Face model declares, and the children of the
            model's lists. It warns if they hold under half of the parameters.
        compile_options: Passed to `torch.compile`.

    Example:
        >>> import torch, surestep
        >>> layers = [torch.nn.Linear(4, 4) for _ in range(12)]
        >>> model = surestep.compile_blocks(torch.nn.Sequential(*layers), backend="eager")
        >>> with surestep.watch_compiles(quiet=True) as report, torch.no_grad():
        ...     output = model(torch.ones(4))
        >>> [function.compiles for function in report.functions]
        [1]
    """
    require_recent_torch("compile_blocks")
    if not isinstance(model, nn.Module):
        raise TypeError(f"compile_blocks takes a torch.nn.Module, not {type(model).__name__}.")
    found = find_blocks(model, blocks)
    torch.compile(_call, **compile_options)  # Bad options fail now, before the model changes.
    is_hidden = _warn_if_hidden(found)
    compiler = _Compiler(compile_options)
    # Blocks of an earlier call that lie inside the new ones would break their graphs.
    for module in {inner for block in found for inner in block.modules()}.difference(found):
        _restore(module)
    for block in found:
        forward = vars(block).get("forward")
        if not isinstance(forward, _CompiledForward) or forward.compiler.options != compile_options:
            _restore(block)
            vars(block)["forward"] = _CompiledForward(block, compiler, vars(block).get("forward"))
    is_expected = is_hidden or compile_options.get("disable")
    if not is_expected and (report := describe_blocks(model)).share < 0.5:
        warnings.warn(
            f"compile_blocks compiles under half of this model.\n{report}\nTo compile more, name "
            "the blocks' classes, as in compile_blocks(model, blocks=[MyBlock, MyOtherBlock]).",
            stacklevel=2,
        )
    return model


def describe_blocks(model: nn.Module) -> BlockReport:
    """Report which modules `compile_blocks` has compiled, and their share of the parameters.

    Example:
        >>> import torch, surestep
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        >>> report = surestep.describe_blocks(surestep.compile_blocks(model))
        >>> report.blocks, report.share
        ({'0': 'Linear', '1': 'Linear'}, 1.0)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"describe_blocks takes a torch.nn.Module, not {type(model).__name__}.")
    compiled = {
        module: forward.has_run
        for module in model.modules()
        if (forward := compiled_forward(module)) and forward.compiles
    }
    return measure(model, compiled)


def compiled_forward(module: nn.Module) -> _CompiledForward | None:
    """Return a block's compiled `forward`, also if a library's hook has wrapped it since."""
    forward: Any = vars(module).get("forward")
    found = inspect.unwrap(forward, stop=lambda each: isinstance(each, _CompiledForward))
    return found if isinstance(found, _CompiledForward) else None
