"""Read a model's structure from its modules alone: its layers, their widths, and its blocks."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor, nn

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WRAPPED_BY_PEFT = ("base_layer", "original_module")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")


def words(name: str) -> list[str]:
    """Split `class_head2` or `ClassHead` into "class" and "head"."""
    return [word.lower() for word in _WORD.findall(name)]


def stores_transposed(module: nn.Module) -> bool:
    """Say whether this is the linear layer of Hugging Face's GPT-2, which is [inputs, outputs]."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__)


def is_from_peft(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def unwrapped(module: nn.Module) -> nn.Module:
    children = dict(module.named_children())
    names = _WRAPPED_BY_PEFT if is_from_peft(module) else _WRAPPED
    inner = next((children[name] for name in names if name in children), None)
    return module if inner is None else unwrapped(inner)


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Return the inputs and outputs of a linear layer or a convolution, also a hand-written one."""
    own = vars(module)
    matrices = [p for p in module.parameters(recurse=False) if p.dim() > 1]
    # Composite modules have such attributes too. A quantized layer may have no parameter.
    if not matrices and {name for name, _ in module.named_children()} - {"parametrizations"}:
        return None
    for unit in ("features", "channels"):
        inputs, outputs = own.get(f"in_{unit}"), own.get(f"out_{unit}")
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    if len(matrices) == 1 and matrices[0].dim() == 2:
        rows, columns = matrices[0].shape
        if stores_transposed(module):
            return rows, columns
        if {"linear", "dense"} & set(words(type(module).__name__)):
            return columns, rows
    return None


@dataclass(eq=False)
class Part:
    """A module in its place in a model. Wrappers and adapters are no parts."""

    name: str
    module: nn.Module
    parent: "Part | None" = None
    children: list["Part"] = field(init=False)

    def __post_init__(self) -> None:
        self.module = unwrapped(self.module)
        self.path: list[Part] = [*(self.parent.path if self.parent else ()), self]
        self.children = [
            Part(name, child, self)
            for name, child in self.module.named_children()
            if all(child is not outer.module for outer in self.path)  # It may refer to its owner.
        ]
        self.own: dict[str, Tensor] = dict(self.module.named_parameters(recurse=False))
        self.kind = type(self.module).__name__.removeprefix("FSDP")
        self.words = words(self.name)
        widths = _widths(self.module)
        self.is_layer = widths is not None
        self.inputs, self.outputs = widths or (0, 0)

    def walk(self) -> Iterator["Part"]:
        """Yield this part and all within it, in the order of their declaration."""
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def layers(self) -> list["Part"]:
        return [part for part in self.walk() if part.is_layer]

    @cached_property
    def is_norm(self) -> bool:
        return not self.layers and "norm" in self.kind.lower()

    @cached_property
    def is_attention(self) -> bool:
        """Say whether this is attention, by its name or those of its projections."""
        if self.layers == self.path[0].layers:
            return False  # It is the whole model, with its heads.
        names = {word for child in self.children if child.is_layer for word in child.words}
        has_projections = {"key", "value"} <= names or {"k", "v"} <= names or "qkv" in names
        last_words = {*self.words[-1:], *words(self.kind)[-1:]}
        return has_projections or bool(last_words & {"attn", "attention"})

    @cached_property
    def _kinds(self) -> Counter[object]:
        return Counter(child._likeness for child in self.children)

    @cached_property
    def _likeness(self) -> object:
        """What a part shares with its repeats. The class of a plain container says nothing."""
        if self.kind in _CONTAINERS:
            return tuple((layer.inputs, layer.outputs) for layer in self.layers)
        return self.kind

    @cached_property
    def is_block(self) -> bool:
        """Say whether this is one of a run of blocks, even if a pipeline stage holds no other."""
        if self.parent is None or self.is_layer or self._is_model:
            return False
        if not self.layers and sum(param.dim() > 1 for param in self.module.parameters()) < 2:
            return False  # It may be one of several tables.
        is_numbered = self.name[-1].isdigit()
        looks_like_one = self.parent._kinds[self._likeness] > 1 or self.keeps_width
        if isinstance(self.parent.module, nn.ModuleList | nn.ModuleDict):
            return is_numbered or looks_like_one
        return is_numbered and looks_like_one

    @property
    def _is_model(self) -> bool:
        """Say whether this is a whole model of Hugging Face's or timm's, as in an ensemble."""
        methods = ("get_output_embeddings", "get_classifier")
        return any(hasattr(type(self.module), method) for method in methods)

    @property
    def keeps_width(self) -> bool:
        """Say whether a later layer returns to the width that the first takes, as in a block."""
        return any(layer.outputs == self.layers[0].inputs for layer in self.layers[1:])

    @cached_property
    def block(self) -> "Part | None":
        """The innermost block or attention module that this part is or lies in."""
        if self.is_block or self.is_attention:
            return self
        return self.parent.block if self.parent and not self._is_model else None
