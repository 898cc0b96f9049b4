"""Find the blocks of a model."""

from collections.abc import Callable, Iterable, Iterator

from torch import nn

from surestep._torch_private import checkpointed_module

Predicate = Callable[[nn.Module], bool]
Blocks = type[nn.Module] | Iterable[type[nn.Module]] | Predicate | None

_LISTS = (nn.ModuleList, nn.ModuleDict)
_DECLARATIONS = ("_repeated_blocks", "_no_split_modules")
"""The attributes in which Diffusers and Transformers models name their blocks' classes."""


def _class_names(module: nn.Module) -> set[str]:
    # By name, since importing FSDP is slow, and builds without torch.distributed lack it.
    return {kind.__name__ for kind in type(module).__mro__}


def _own_class(module: nn.Module) -> type:
    """Return the class that a module had before FSDP2 gave it a subclass."""
    return next(
        k for k in type(module).__mro__ if "FSDPModule" not in {b.__name__ for b in k.__mro__}
    )


def _unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any FSDP1, DDP and activation checkpointing wrappers."""
    wrappers = {"FullyShardedDataParallel", "DistributedDataParallel"}
    inner = module.module if wrappers & _class_names(module) else checkpointed_module(module)
    return _unwrapped(inner) if isinstance(inner, nn.Module) else module


def _outermost(module: nn.Module, matches: Predicate) -> Iterator[nn.Module]:
    module = _unwrapped(module)
    if matches(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, matches)


def _inside(model: nn.Module, matches: Predicate) -> list[nn.Module]:
    """Return the outermost matches below the model, each once. Lists have nothing to compile."""

    def is_block(module: nn.Module) -> bool:
        return type(module).forward is not nn.Module.forward and matches(module)

    found = (block for child in model.children() for block in _outermost(child, is_block))
    return list(dict.fromkeys(found))


def _fsdp_units(model: nn.Module) -> list[nn.Module]:
    markers = {"FullyShardedDataParallel", "FSDPModule"}
    units = [_unwrapped(module) for module in model.modules() if markers & _class_names(module)]
    return [unit for unit in dict.fromkeys(units) if unit is not model]


def _declared(model: nn.Module) -> list[nn.Module]:
    for attribute in _DECLARATIONS:
        names = {n for module in model.modules() for n in getattr(module, attribute, None) or ()}
        if names:
            return _inside(model, lambda module: bool(names & _class_names(module)))  # noqa: B023
    return []


def _listed(model: nn.Module, containers: tuple[type[nn.Module], ...]) -> list[nn.Module]:
    lists = _outermost(model, lambda module: isinstance(module, containers))
    classes = {_own_class(child) for each in lists for child in _inside(each, lambda _: True)}
    return _inside(model, lambda module: _own_class(module) in classes)


def _predicate(blocks: Blocks) -> Predicate:
    if callable(blocks) and not isinstance(blocks, type | nn.Module):
        return blocks
    classes = tuple(blocks) if isinstance(blocks, Iterable) else (blocks,)
    if not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in classes):
        raise TypeError(
            f"blocks must be a module class, several such classes, or a function that takes a "
            f"module and returns a bool, not {blocks!r}."
        )
    return lambda module: isinstance(module, classes)  # type: ignore[arg-type]


def find_blocks(model: nn.Module, blocks: Blocks) -> list[nn.Module]:
    root = _unwrapped(model)
    if blocks is not None:
        matches = _predicate(blocks)
        found = _inside(root, matches) or list(_outermost(root, matches))
    else:
        found = (
            _fsdp_units(root)
            or _declared(root)
            or _listed(root, _LISTS)
            or _listed(root, (nn.Sequential,))
        )
    if not found:
        names = sorted({type(module).__name__ for module in root.modules()})
        raise ValueError(
            "compile_blocks found no block. Name them with a class, several classes or a "
            "predicate, as in compile_blocks(model, blocks=MyBlock) or blocks=lambda module: "
            f"isinstance(module, MyBlock). This model's classes are: {', '.join(names)}."
        )
    return found
