"""Find a model's hidden matrices, which are the ones that suit Muon."""

import re

from torch import Tensor, nn

from surestep.groups import MATRIX_LAYERS
from surestep.heads import declared_heads
from surestep.optimizers.options import Group

_HEADS = {"lm_head", "head", "classifier", "score", "embed_out"}
_MATRIX_NAME = re.compile(r"weight|proj|kernel|^w", re.IGNORECASE)
_TABLE_NAME = re.compile(r"emb|pos|^w[tp]e$", re.IGNORECASE)
_EXPERTS_NAME = re.compile(r"expert|moe", re.IGNORECASE)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, MATRIX_LAYERS) or _stores_transposed(module)


def _stores_transposed(module: nn.Module) -> bool:
    """Say whether this is the linear layer of Hugging Face's GPT-2, which is [inputs, outputs]."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__)


def _heads(model: nn.Module) -> list[nn.Module]:
    """Return the output heads: those that the model names, or else its last layer."""
    modules = dict(model.named_modules())
    found = [module for name, module in modules.items() if name.rpartition(".")[2] in _HEADS]
    found += declared_heads(model)
    if not found and (layers := [name for name, module in modules.items() if _is_layer(module)]):
        # If it is in one of several repeated blocks, it is a hidden layer, and there is no head.
        path = layers[-1].split(".")
        outer = (modules[".".join(path[:depth])] for depth in range(len(path) - 1))
        if not any(isinstance(module, nn.ModuleList) for module in outer):
            found.append(modules[layers[-1]])
    return found


def _routers(model: nn.Module) -> list[nn.Module]:
    """A gate is a router only beside experts. Elsewhere it is the gate of an MLP."""
    found = []
    for module in model.modules():
        children = dict(module.named_children())
        has_experts = any("expert" in name for name in children)
        for name, child in children.items():
            is_gate = has_experts and "gat" in name and "proj" not in name
            if is_gate or name == "router" or type(child).__name__.endswith("Router"):
                found.append(child)
    return found


def shape_options(param: Tensor, module: nn.Module) -> Group:
    if param.dim() > 2:
        is_stack = not _is_layer(module) and param.dim() == 3
        return {"matrices": "stacked" if is_stack else "flattened"}
    return {"matrices": "transposed"} if _stores_transposed(module) else {}


def _suits_muon(param: Tensor, module: nn.Module, name: str) -> bool:
    """Judge a weight that is no embedding, head, router, norm or bias."""
    if param.is_complex() or sum(size > 1 for size in param.shape) < 2:
        return False
    if _is_layer(module):
        return len(param) > 1  # A convolution is taken as [outputs, the rest].
    # A bare parameter may be a table, such as learned positions. AdamW is the safe choice.
    own_name = ".".join(name.split(".")[-2 if isinstance(module, nn.ParameterDict) else -1 :])
    if _TABLE_NAME.search(own_name):
        return False
    if param.dim() == 2:
        return bool(_MATRIX_NAME.search(own_name))
    return param.dim() == 3 and bool(_EXPERTS_NAME.search(f"{name} {type(module).__name__}"))


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return the weights that are no embedding, head or router, whether or not they are frozen.

    The caller takes out biases and norms.
    """
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    kept = {p for m in [*tables, *_heads(model), *_routers(model)] for p in m.parameters()}
    return {
        param
        for name, param in model.named_parameters()
        if param not in kept
        and _suits_muon(param, model.get_submodule(name.rpartition(".")[0]), name)
    }
