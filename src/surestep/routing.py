"""Decide which of a model's parameters Muon updates, and which AdamW."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from surestep.groups import param_groups
from surestep.hidden import hidden_matrices, shape_options
from surestep.optimizers.options import Group

ALGORITHMS = ("muon", "adamw")

_SHAPE_KEYS = ("matrices", "split_rows")
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}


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
    hidden = hidden_matrices(model) - exempt
    names = defaultdict(list)
    for name, param in model.named_parameters(remove_duplicate=False):
        if param.requires_grad:
            names[param].append(name)

    found: dict[Any, Group] = {}
    unused = dict(overrides)
    for param, (name, *others) in names.items():
        module = model.get_submodule(name.rpartition(".")[0])
        options: Group = {"algorithm": "muon" if param in hidden else "adamw"}
        options |= {"weight_decay": 0.0} if param in exempt else {}
        applied = [p for p in overrides if any(_matches(p, each) for each in (name, *others))]
        for pattern in applied:
            # A module's name covers its bias too, which cannot go to Muon.
            if param.dim() > 1 or not _is_for_matrices(overrides[pattern]):
                options |= overrides[pattern]
                unused.pop(pattern, None)
        if options["algorithm"] == "muon":
            options = shape_options(param, module) | options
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
