"""Every private name of torch's that surestep uses, each with its reason. All have tests."""

import importlib
import logging
import platform
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

# A DTensor's local tensor, and its mesh and placements. The public accessors are Python functions,
# which would add half again to the time of a step over many small tensors.
local_tensor: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
distribution: Callable[[Tensor], object] = attrgetter("_spec.mesh", "_spec.placements")

_Tensor = TypeVar("_Tensor", bound=Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def dtensor_maker(like: Any) -> Callable[[Tensor], Tensor]:
    """Return a function from a local tensor to a DTensor like this one, which it does not keep.

    The public `from_local` would take a view of the tensor, and move it to the mesh's device.
    """
    kind, spec = type(like), like._spec
    return lambda part: cast(Tensor, kind(part, spec, requires_grad=False))


def hidden_from_dynamo(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, which would import Dynamo and Triton along with surestep."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def extension_path() -> str:
    """Return torch's extension module, through which its own OpenMP library can be found."""
    return str(torch._C.__file__)


MetadataGuard = Any
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
matches: Callable[..., bool] = _TensorGuards.check
"""`matches(guard, *tensors)` says whether they differ only in address and values."""


def metadata_guard(tensors: Sequence[Tensor]) -> MetadataGuard:
    """Return a record of these tensors' metadata, for `matches`.

    That covers type, dtype, device, layout, shape, strides and the lazy conjugate and negative
    bits. Dynamo's guard does it five times as fast as the public attributes, and holds no tensor.
    """
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy many tensors in one call, which on an accelerator is one kernel launch."""
    if any(t.is_conj() or t.is_neg() for t in targets):
        for target, source in zip(targets, sources):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(targets, sources)


def norms(tensors: list[Any], order: float = 2) -> list[Tensor]:
    """Return each tensor's norm. On an accelerator that is one kernel launch."""
    return list(torch._foreach_norm(tensors, order))


class DispatchOnly(Tensor):
    """A base for subclasses that act in `__torch_dispatch__` alone, and return plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


_META = torch.device("meta")


def _forbid_storage(tensor: Tensor) -> None:
    """For torch 2.3, which has this call only in builds with CUDA."""
    if forbid := getattr(torch._C, "_set_storage_access_error_msg", None):
        forbid(tensor, "Cannot access data pointer of a tensor that has no memory. Use a clone().")


_forbid_data_pointer = getattr(torch._C, "_set_throw_on_mutable_data_ptr", _forbid_storage)


def new_wrapper(
    kind: type[_Tensor],
    device: torch.device,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: Any,
    dtype: torch.dtype,
) -> _Tensor:
    """Return a tensor of a subclass, with this metadata and no memory. There is no public way.

    C++ code that reaches for its memory raises, where it would otherwise crash. It has the meta
    device's dispatch keys, so torch also refuses `other.data = wrapper`, which would give a plain
    tensor with no memory. The one call that does both exists only in builds with CUDA.
    """
    bare = Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=device)
    with torch._C._DisableTorchDispatch():
        made = Tensor._make_subclass(kind, bare, device_for_backend_keys=_META)
    _forbid_data_pointer(made)
    return made


def map_tensors(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Change each `kind` in what `__torch_dispatch__` gets as arguments, or in an op's results."""
    if isinstance(value, list | tuple):
        return [map_tensors(item, kind, change) for item in value]
    return change(value) if isinstance(value, kind) else value


_FOREACH: dict[str, Any] = {
    "_foreach_norm": torch.linalg.vector_norm,
    "_foreach_powsum": lambda *args, **kwargs: torch.ops.aten.linalg__powsum(*args, **kwargs),
    "_foreach_mul_": Tensor.mul_,
    "_foreach_zero_": Tensor.zero_,
}


def one_by_one(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run clipping's or `zero_grad`'s op on each tensor of its list, which may mix kinds."""
    if name not in _FOREACH or any(isinstance(arg, list | tuple) for arg in args[1:]):
        return NotImplemented
    results = [_FOREACH[name](each, *args[1:], **kwargs) for each in args[0]]
    return None if name.endswith("_") else results


def l2_power(name: str, tensor: Tensor, args: Sequence[Any]) -> int | None:
    """If an op gives the L2 norm of the whole tensor, or its square, return 1 or 2."""
    if (power := {"linalg_vector_norm": 1, "linalg__powsum": 2}.get(name)) is None:
        return None
    defaults: list[Any] = [2, None, False]
    order, dims, keeps_dims = [*args, *defaults[len(args) :]][:3]
    is_whole = not keeps_dims and len(dims or tensor.shape) == tensor.dim()
    return power if order == 2 and is_whole else None


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """Return a storage that does not own its memory. Public ways choose the device for it."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an op writes to, which only its schema tells.

    The schemas of torch.distributed's collectives do not, so any of their arguments may be.
    """
    formal = op._schema.arguments
    given = {argument.name: value for argument, value in zip(formal, args)} | kwargs
    return [
        given.get(argument.name)
        for argument in formal
        if op.namespace == "c10d" or (argument.alias_info and argument.alias_info.is_write)
    ]


def backward_pass() -> int | None:
    """Return a number that identifies the backward pass that this thread is running, if any.

    One that is compiled counts as none, since it would not call back at its end.
    """
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(compiled, "in_compiled_autograd_region", False):
        return None
    number: int = torch._C._current_graph_task_id()
    return None if number == -1 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends. If that fails, it is dropped uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def identity(tensor: Tensor) -> tuple[int, int]:
    """Tell tensors apart without holding them. `swap_tensors` keeps the id, and drops the hooks."""
    return id(tensor), tensor._cdata


def on_gradient(param: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Register a post-accumulate hook. After `swap_tensors`, the public call alone does nothing."""
    handle = param.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
    return handle


def note_step(optimizer: Any) -> None:
    """Tell torch's schedulers, old and new, that a step was taken. They watch only `step()`."""
    optimizer._opt_called, optimizer._step_count = True, getattr(optimizer, "_step_count", 0) or 1


def version(tensor: Tensor) -> int:
    """Return a count of in-place writes: the only way to see one without waiting for a device."""
    return 0 if tensor.is_inference() else tensor._version


def is_fsdp1_shard(param: Tensor) -> bool:
    """Say whether FSDP1 manages `param`. It is a plain tensor that bears no other sign of that."""
    return bool(getattr(param, "_fsdp_flattened", False))


_DEEPSPEED_PARTITIONERS = [
    f"deepspeed.runtime.{name}" for name in ("zero.stage_1_and_2", "zero.stage3", "bf16_optimizer")
]


def is_called_by(*modules: str) -> bool:
    """Say whether code of one of these modules is among the callers."""
    if sys.modules.keys().isdisjoint(modules):
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") in modules for frame, _ in frames)


def clipping_limit() -> float | None:
    """Return the `max_norm` of torch's clipping, if that is among the callers."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_clipping = frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad"
        if is_clipping and "max_norm" in frame.f_locals:
            return float(frame.f_locals["max_norm"])
    return None


def is_called_by_zero() -> bool:
    """Say whether ZeroRedundancyOptimizer is among the callers. It tells its optimizer nothing."""
    return is_called_by("torch.distributed.optim.zero_redundancy_optimizer")


def is_called_by_deepspeed() -> bool:
    """Say whether one of DeepSpeed's optimizers that step on flat partitions is a caller."""
    return is_called_by(*_DEEPSPEED_PARTITIONERS)


def cpu_multiplies_bfloat16() -> bool:
    """Say whether matrix products are faster in bf16. Elsewhere torch emulates them, slowly."""
    # On Arm the last test is for the instructions themselves. On x86 it passes for emulation too.
    is_arm = platform.machine() == "aarch64"
    has_instructions = is_arm or getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    has_instructions = has_instructions and torch.backends.mkldnn.is_available()
    return bool(has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def fsdp1_hides_parameters(module: torch.nn.Module) -> bool:
    """Say whether FSDP1 has `module` with use_orig_params=False. It marks that for Dynamo alone."""
    return vars(module).get("_fsdp_use_orig_params") is False


def fsdp1_shapes(model: torch.nn.Module) -> dict[Tensor, tuple[int, ...]]:
    """Return the shapes that parameters had before the FSDP1 wrappers in `model` flattened them.

    The public way, `summon_full_params`, would gather the whole model on every rank.
    """
    handles = (vars(module).get("_handle") for module in model.modules())
    flats: list[Any] = [getattr(handle, "flat_param", None) for handle in handles]
    return {
        param: tuple(shape)
        for flat in flats
        if flat is not None
        for param, shape in zip(flat._params or (), flat._shapes)
    }


def is_hidden_from_dynamo(function: object) -> bool:
    """Say whether `torch.compiler.disable` has wrapped a function. Nothing public tells that."""
    return bool(getattr(function, "_torchdynamo_disable", False))


def checkpointed_module(module: torch.nn.Module) -> object:
    """Return the module inside torch's activation checkpointing wrapper, or None."""
    return dict(module.named_children()).get("_checkpoint_wrapped_module")


REPLICATE = "_replicate_for_data_parallel"
"""The method by which `nn.DataParallel` copies each module. No hook tells of such a copy."""


def chosen_backend(options: dict[str, Any]) -> Any:
    """Return the backend that `torch.compile(**options)` would use, with its settings applied.

    Nothing public applies a `mode` to Inductor, short of compiling a function with it.
    """
    private: Any = torch
    default = getattr(torch.compiler, "get_default_backend", lambda: "inductor")
    backend = default() if options.get("backend") is None else options["backend"]
    settings = [options.get(name) for name in ("mode", "options", "dynamic")]
    if backend != "inductor":
        return private._TorchCompileWrapper(backend, *settings)
    name = [options["name"]] if "name" in options else []  # Older torch has no such option.
    return private._TorchCompileInductorWrapper(*settings, *name)


def function_compiled_whole() -> str | None:
    """In a backend, return the name of the graph's function, or None if a break ends the graph.

    The graph itself does not name its function, and DDP hands the backend pieces of it.
    """
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return None if tracer.output.compile_subgraph_reason.graph_break else tracer.f_code.co_name


_idle_patches: list[AbstractContextManager[None]] = []
"""Making a patch defines a class, which is too slow for every call of a block."""


@contextmanager
def settings_for_blocks() -> Iterator[None]:
    """Change, for a while, the Dynamo settings that `torch.compile` has no option for.

    The limits are lifted. Hooks are guarded, or a block whose child has one would reuse the graph
    of an otherwise identical block, and skip the hook.
    """
    try:
        patch = _idle_patches.pop()
    except IndexError:
        config: Any = torch._dynamo.config
        limit = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
        limits = {limit: 2**30, f"accumulated_{limit}": 2**30}
        patch = config.patch({**limits, "skip_nnmodule_hook_guards": False})
    with patch:
        yield
    _idle_patches.append(patch)


@contextmanager
def tapped_dynamo_logs(listener: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Show `listener` Dynamo's records of compiles and recompiles, then restore the logging.

    The public `set_logs` would reset all of the user's settings, and cannot restore them. Records
    that the user had not asked for stay hidden, and so does a warning for which it returns True.
    """
    from unittest import mock

    importlib.import_module("torch._dynamo")
    artifacts = torch._logging._internal.log_state.artifact_names

    def tap(logger: logging.Logger) -> AbstractContextManager[object]:
        is_wanted, show = logger.isEnabledFor, logger.handle

        def handle(record: logging.LogRecord) -> None:
            is_covered = listener(record) and record.levelno >= logging.WARNING
            # An outer tap wants every level, and must see the record too.
            if is_wanted(logging.DEBUG) or (is_wanted(record.levelno) and not is_covered):
                show(record)

        # A level or a filter would not get past `logging.disable`, or a disabled logger.
        return mock.patch.multiple(logger, isEnabledFor=lambda level: True, handle=handle)

    with ExitStack() as undo:
        if "recompiles" not in artifacts:
            artifacts.add("recompiles")
            undo.callback(artifacts.discard, "recompiles")
        for name in ("convert_frame", "guards.__recompiles", "guards.__recompiles_verbose"):
            undo.enter_context(tap(logging.getLogger(f"torch._dynamo.{name}")))
        yield
