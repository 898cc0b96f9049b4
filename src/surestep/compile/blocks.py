"""Compile a model block by block, with one compiled function for each kind of block.

Dynamo keeps its recompile limit and its history of shapes for each code object, and all blocks of
a class share one. So it takes the second kind of block for a change of shape, and gives up on the
ninth. Here each kind gets a copy of the code, under a name of its own, and no limit applies.
"""

import inspect
import itertools
import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from surestep._torch_private import (
    fsdp1_hides_parameters,
    hidden_from_dynamo,
    is_hidden_from_dynamo,
    settings_for_blocks,
)
from surestep.compile import require_recent_torch
from surestep.compile.copies import follow_copies, unfollow_copies
from surestep.compile.coverage import BlockReport, measure
from surestep.compile.discovery import Blocks, find_blocks
from surestep.compile.functions import inside_decorators, is_torchs, renamed
from surestep.compile.runs import Outcome, ReportingBackend, Run
from surestep.compile.wrappers import replace_forward, wrapped_method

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


def _on_owner(function: Any, method: MethodType, /, *args: Any, **kwargs: Any) -> Any:
    return function(method.__self__, *args, **kwargs)


class _Compiler:
    """The compiled functions that the blocks of one model share, also with its copies."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Compiler":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiler, (self.options,)

    @cached_property
    def _backend(self) -> ReportingBackend:
        return ReportingBackend(self.options)

    def compiled(self, function: Any, block: nn.Module, inputs: Any) -> Callable[..., Any]:
        key = function, _kind(block), _shapes(inputs)
        if key not in self._functions:
            options = {**self.options, "backend": self._backend}
            # After a graph break, the frames of a block's children are compiled on their own.
            if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
                options.setdefault("isolate_recompiles", True)
            name = f"{type(block).__name__}.forward[{next(_numbers)}]"
            self._backend.forwards.add(name)
            self._functions[key] = torch.compile(renamed(function, name), **options)
        compiled = self._functions[key]

        def call(*args: Any, **kwargs: Any) -> Any:
            with settings_for_blocks():
                return compiled(*args, **kwargs)

        return call


class _Binding(NamedTuple):
    """What the first call of a block settles."""

    block_class: type
    call: Callable[..., Any]
    """Takes the plain `forward` of the block or of a replica, and then the inputs."""
    numel: int


class _CompiledForward:
    """Stands in for one block's `forward`. Hooks, FSDP's included, run outside it.

    Pickles hold this class and `_Compiler` by name, so their names and states have to stay.
    """

    __self__: nn.Module
    custom: Any
    """A `forward` that had been set on the instance, or None."""

    def __init__(self, block: nn.Module, compiler: _Compiler, custom: Any) -> None:
        self.__setstate__({"__self__": block, "compiler": compiler, "custom": custom})

    def __getstate__(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in ("__self__", "compiler", "custom")}
        return {**state, "_compiled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__self__, self.custom = state["__self__"], state["custom"]
        self._origin: _CompiledForward | None = None
        self.use(state["compiler"])
        follow_copies(self.__self__, self._serve_copy)

    def use(self, compiler: _Compiler) -> None:
        self.compiler, self.outcome = compiler, Outcome.NOT_CALLED
        self._compiled: _Binding | None = None

    def _serve_copy(self, twin: nn.Module, is_replica: bool) -> None:
        # A wrapper around this one is tied to the original block, compiled or not.
        if vars(twin).get("forward") is self:
            vars(twin)["forward"] = forward = _CompiledForward(twin, self.compiler, self.custom)
            # A replica lasts for one step and lists no parameters, so its original stands for it.
            forward._origin = (self._origin or self) if is_replica else None

    @property
    def __wrapped__(self) -> Any:
        return self.custom or MethodType(type(self.__self__).forward, self.__self__)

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
        origin = self._origin or self
        binding = origin._compiled
        # FSDP2 changes a block's class.
        if binding is None or binding.block_class is not type(origin.__self__):
            block, call = origin.__self__, origin._bind((args, kwargs))
            numel = sum(param.numel() for param in block.parameters())
            binding = origin._compiled = _Binding(type(block), call, numel)
        with Run(self.__self__, binding.numel) as run:
            output = binding.call(self.__wrapped__, *args, **kwargs)
        # A call that raises does not count. That is how checkpointing cuts its second call short.
        self.outcome = origin.outcome = run.outcome
        return output

    def _bind(self, inputs: Any) -> Callable[..., Any]:
        """Choose the function at the first call, when FSDP shows the parameters whole."""
        block, method = self.__self__, self.__wrapped__
        compiled = partial(self.compiler.compiled, block=block, inputs=inputs)
        if _warn_if_hidden([block]) or not self.compiles:
            return _call
        is_own = isinstance(method, MethodType) and method.__self__ is block
        if not is_own or type(forward := method.__func__) is not FunctionType:
            return compiled(_call)
        if not is_torchs(forward):
            return partial(_on_owner, inside_decorators(forward, compiled))
        # Dynamo does not start in torch's own files, but it follows a call into them. The call
        # takes the block, since torch 2.6 would compile again for each bound method.
        return compiled(_call) if self.custom else partial(_on_owner, compiled(_call_forward))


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


def _install(block: nn.Module, compiler: _Compiler) -> None:
    """Compile beneath any wrappers on the instance, which is where later ones would leave it.

    Traced, a wrapper would take the decorators of `forward` into the graph as well.
    """
    _restore(block)
    custom, method = vars(block).get("forward"), wrapped_method(block)
    if method is not None and not is_hidden_from_dynamo(custom):
        is_plain = method.__func__ is type(block).forward
        forward = _CompiledForward(block, compiler, None if is_plain else method)
        if replace_forward(block, method, forward):
            return
    vars(block)["forward"] = _CompiledForward(block, compiler, custom)


def _restore(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, _CompiledForward):
        del vars(module)["forward"]
        if forward.custom is not None:
            vars(module)["forward"] = forward.custom
    elif forward := compiled_forward(module):
        replace_forward(module, forward, forward.__wrapped__)
    else:
        return
    unfollow_copies(module)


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
        if (forward := compiled_forward(block)) is None:
            _install(block, compiler)
        elif forward.compiler.options != compile_options:
            forward.use(compiler)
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

    A block that has been called counts only if its last call ran mostly in graphs.

    Example:
        >>> import torch, surestep
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        >>> report = surestep.describe_blocks(surestep.compile_blocks(model))
        >>> report.blocks, report.share
        ({'0': 'Linear', '1': 'Linear'}, 1.0)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"describe_blocks takes a torch.nn.Module, not {type(model).__name__}.")
    outcomes = {
        module: forward.outcome
        for module in model.modules()
        if (forward := compiled_forward(module))
        and (forward.compiles or forward.outcome is Outcome.EAGER)
    }
    return measure(model, outcomes)


def compiled_forward(module: nn.Module) -> _CompiledForward | None:
    """Return a block's compiled `forward`, also if a library's hook has wrapped it since."""
    forward: Any = vars(module).get("forward")
    found = inspect.unwrap(forward, stop=lambda each: isinstance(each, _CompiledForward))
    return found if isinstance(found, _CompiledForward) and found.__self__ is module else None
