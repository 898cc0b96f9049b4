"""Decide which of a model's parameters Muon updates, and which AdamW."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from surestep.groups import MATRIX_LAYERS, param_groups
from surestep.heads import declared_heads
from surestep.optimizers.options import Group

ALGORITHMS = ("muon", "adamw")

_SHAPE_KEYS = ("matrices", "split_rows")
_HEADS = {"lm_head", "head", "classifier", "score", "embed_out"}
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}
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


def _shape_options(param: Tensor, module: nn.Module) -> Group:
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


def _matches(pattern: str, name: str) -> bool:
    bare = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return any(fnmatchcase(f".{each}.", f"*.{pattern}.*") for each in (name, bare))


def _is_for_matrices(options: Group) -> bool:
    return options.get("algorithm") == "muon" or not options.keys().isdisjoint(_SHAPE_KEYS)


def _checked(overrides: Any, keys: Set[str]) -> dict[str, Group]:
    if not isinstance(overrides, Mapping):
        raise TypeError(
            f"overrides must be a dict such as {{'q_proj': 'adamw'}}, not {overrides!r}."
        )
    result = {}
    for pattern, value in overrides.items():
        options = dict(value) if isinstance(value, Mapping) else {"algorithm": value}
        if unknown := options.keys() - keys:
            raise ValueError(
                f"The override for {pattern!r} has the unknown options {sorted(unknown)}. Use some "
                f"of {sorted(keys)}."
            )
        result[pattern] = {"algorithm": "muon"} | options if _is_for_matrices(options) else options
    return result


def groups(model: nn.Module, overrides: Any, keys: Set[str]) -> list[Group]:
    """Return groups, Muon's first. `keys` are the options that an override may set."""
    usual, overrides = param_groups(model, weight_decay=1.0), _checked(overrides, keys)
    exempt = {param for group in usual if not group["weight_decay"] for param in group["params"]}
    tables = [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ]
    kept = exempt.union(*(m.parameters() for m in [*tables, *_heads(model), *_routers(model)]))
    names = defaultdict(list)
    for name, param in model.named_parameters(remove_duplicate=False):
        if param.requires_grad:
            names[param].append(name)

    found: dict[Any, Group] = {}
    unused = dict(overrides)
    for param, (name, *others) in names.items():
        module = model.get_submodule(name.rpartition(".")[0])
        is_hidden = param not in kept and _suits_muon(param, module, name)
        options: Group = {"algorithm": "muon" if is_hidden else "adamw"}
        options |= {"weight_decay": 0.0} if param in exempt else {}
        applied = [p for p in overrides if any(_matches(p, each) for each in (name, *others))]
        for pattern in applied:
            # A module's name covers its bias too, which cannot go to Muon.
            if param.dim() > 1 or not _is_for_matrices(overrides[pattern]):
                options |= overrides[pattern]
                unused.pop(pattern, None)
        if options["algorithm"] == "muon":
            options = _shape_options(param, module) | options
        group = found.setdefault(
            repr(
                [(key, id(v) if isinstance(v, Tensor) else v) for key, v in sorted(options.items())]
            ),
            {**options, "params": [], "param_names": []},
        )
        group["params"].append(param)
        group["param_names"].append(name)

    if unused:
        raise ValueError(
            f"The override for {next(iter(unused))!r} matches no trainable parameter that it could "
            f"apply to. Their names are like {next(iter(names.values()))[0]!r}."
        )
    if not any(group["algorithm"] == "muon" for group in found.values()):
        warnings.warn(
            "MuonAdamW found no hidden matrix, so AdamW updates every parameter. Name those for "
            "Muon with overrides={'name': 'muon'}.",
            stacklevel=3,
        )
    return sorted(found.values(), key=lambda group: group["algorithm"] != "muon")
