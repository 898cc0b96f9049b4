"""Find a model's hidden matrices, which are the ones that suit Muon."""

import re
from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from surestep.groups.options import Group
from surestep.models.heads import is_in_head, output_layers
from surestep.models.param_groups import MATRIX_LAYERS
from surestep.models.structure import Part, is_from_peft, stores_transposed, unwrapped, words

_MATRIX_NAME = re.compile(r"weight|proj|kernel|^w", re.IGNORECASE)
_TABLE_NAME = re.compile(r"emb|pos|table|^w[tp]e$", re.IGNORECASE)
_EXPERTS_NAME = re.compile(r"expert|moe", re.IGNORECASE)


def shape_options(param: Tensor, module: nn.Module) -> Group:
    """Return the options that tell Muon where a parameter's matrices are."""
    if param.dim() > 2:
        is_stack = not isinstance(module, MATRIX_LAYERS) and param.dim() == 3
        return {"matrices": "stacked" if is_stack else "flattened"}
    return {"matrices": "transposed"} if stores_transposed(module) else {}


def _is_matrix(param: Tensor) -> bool:
    """A convolution is taken as [outputs, the rest]."""
    return not param.is_complex() and sum(size > 1 for size in param.shape) > 1 and len(param) > 1


def _expert_counts(part: Part) -> set[int]:
    """Return the number of experts in a module, whether they are a list or a stack of matrices."""
    experts = [child for child in part.children if "experts" in child.words]
    counts = {len(each.children) for each in experts if isinstance(each.module, nn.ModuleList)}
    stacks = (param for each in experts for param in each.own.values() if param.dim() == 3)
    return counts | set(map(len, stacks))


def _is_router(part: Part) -> bool:
    """A gate is a router only beside experts. Elsewhere it is the gate of an MLP."""
    if part.parent is None:
        return False
    if "router" in (*part.words, *words(part.kind)[-1:]):
        return True
    if part.is_layer and part.outputs in _expert_counts(part.parent):
        return True
    is_gate = "gat" in part.name and "proj" not in part.name
    return is_gate and any("expert" in each.name for each in part.parent.children)


def _is_table(part: Part) -> bool:
    """Say whether a module's own parameters are looked up, also in a hand-written embedding."""
    if isinstance(part.module, nn.Embedding | nn.EmbeddingBag):
        return True
    names = (*part.words[-1:], *words(part.kind)[-1:])
    return not part.is_layer and any(map(_TABLE_NAME.match, names))


def _bare_matrices(part: Part, sides: Counter[int]) -> Iterator[Tensor]:
    """Yield the hidden ones among the parameters of a module that is no layer."""
    own = {name: param for name, param in part.own.items() if _is_matrix(param)}
    for name, param in own.items():
        if isinstance(part.module, nn.ParameterDict):
            name = f"{part.name}.{name}"
        if _TABLE_NAME.search(name):
            continue
        if param.dim() == 3:
            place = " ".join([*(each.name for each in part.path), name, part.kind])
            if _EXPERTS_NAME.search(place):
                yield param
        elif param.dim() == 2 and _MATRIX_NAME.search(name):
            if "router" in words(name) or not _expert_counts(part).isdisjoint(param.shape):
                continue
            # Outside blocks, a lone matrix may be a table, and a side that no other has, a head's.
            is_linked = len(own) > 1 and all(sides[size] > 1 for size in param.shape)
            if part.block or (is_linked and not is_in_head(part)):
                yield param


def _adapters(model: nn.Module, hidden: set[Tensor], kept: set[nn.Module]) -> Iterator[Tensor]:
    """Yield the matrices that PEFT has added to hidden layers, and its copies of hidden ones."""
    for module in filter(is_from_peft, model.modules()):
        children = dict(module.named_children())
        if "original_module" in children and "modules_to_save" in children:
            for copy in children["modules_to_save"].children():
                pairs = zip(copy.parameters(), children["original_module"].parameters())
                yield from (param for param, original in pairs if original in hidden)
        elif "base_layer" in children and unwrapped(module) not in kept:
            del children["base_layer"]
            for child in children.items():
                for layer in Part(*child).layers:
                    yield from filter(_is_matrix, layer.own.values())


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return the weights that are no embedding, head or router, whether or not they are frozen.

    The caller takes out biases and norms.
    """
    root = Part("", model)
    parts = list(root.walk())
    routers = [inner for part in filter(_is_router, parts) for inner in part.walk()]
    kept = {*output_layers(root), *routers, *filter(_is_table, parts)}
    matrices = {part: list(filter(_is_matrix, part.own.values())) for part in parts}
    sides = Counter(size for each in matrices.values() for param in each for size in param.shape)
    hidden: set[Tensor] = set()
    for part in parts:
        hidden.update(matrices[part] if part.is_layer else _bare_matrices(part, sides))
    # Afterwards, so that a tied weight goes to AdamW if any of its uses does.
    hidden -= {param for part in kept for param in part.own.values()}
    return hidden | set(_adapters(model, hidden, {part.module for part in kept}))
