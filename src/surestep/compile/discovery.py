"""Find the blocks of a model."""

from collections.abc import Callable, Iterable, Iterator

from torch import nn

from surestep._torch_private import checkpointed_module

Predicate = Callable[[nn.Module], bool]
Containers = tuple[type[nn.Module], ...]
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


def callees(module: nn.Module) -> list[nn.Module]:
    """Return the modules that `module` would call itself, looking through lists and wrappers."""
    return _inside(module, lambda _: True)


def _fsdp_units(model: nn.Module) -> list[nn.Module]:
    markers = {"FullyShardedDataParallel", "FSDPModule"}
    units = [_unwrapped(module) for module in model.modules() if markers & _class_names(module)]
    return [unit for unit in dict.fromkeys(units) if unit is not model]


def _declared(model: nn.Module, attribute: str, is_free: Predicate) -> list[nn.Module]:
    names = {name for module in model.modules() for name in getattr(module, attribute, None) or ()}

    def is_declared(module: nn.Module) -> bool:
        return is_free(module) and bool(names & _class_names(module))

    # Diffusers declares both a UNet's stages and the residual blocks in them. Users shard and
    # checkpoint the inner ones, which would break the graph of a whole stage.
    classes = set(map(_own_class, _inside(model, is_declared)))
    return _inside(
        model, lambda m: is_declared(m) and not _inside(m, lambda each: _own_class(each) in classes)
    )


def _listed(model: nn.Module, containers: Containers, is_free: Predicate) -> list[nn.Module]:
    lists = (module for module in model.modules() if isinstance(module, containers))
    listed = {child for each in lists for child in callees(each)}
    classes = set(map(_own_class, _inside(model, lambda m: is_free(m) and m in listed)))
    return _inside(model, lambda module: is_free(module) and _own_class(module) in classes)


def _beside(found: list[nn.Module]) -> Predicate:
    """Return a test for modules that overlap none of `found`, and are worth adding to them."""
    taken = set(found)
    inner = {module for block in found for module in block.modules()}

    def is_free(module: nn.Module) -> bool:
        # A lone layer, such as an adapter's, has nothing to fuse.
        has_layers = any(True for child in module.children() for _ in child.parameters())
        is_apart = module not in inner and taken.isdisjoint(module.modules())
        return not taken or (has_layers and is_apart)

    return is_free


def _default_blocks(model: nn.Module) -> list[nn.Module]:
    """Try each source in turn. A later one adds what the earlier ones have left out."""
    found = _fsdp_units(model)
    for attribute in _DECLARATIONS:
        found += _declared(model, attribute, _beside(found))
    for containers in (_LISTS, (nn.Sequential,)):
        found += _listed(model, containers, _beside(found))
    return found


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
        found = _default_blocks(root)
    if not found:
        names = sorted({type(module).__name__ for module in root.modules()})
        raise ValueError(
            "compile_blocks found no block. Name them with a class, several classes or a "
            "predicate, as in compile_blocks(model, blocks=MyBlock) or blocks=lambda module: "
            f"isinstance(module, MyBlock). This model's classes are: {', '.join(names)}."
        )
    return found
