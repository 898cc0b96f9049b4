"""Build MuonAdamW's groups: which parameters Muon updates, which AdamW, and with what settings."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from surestep.groups import config
from surestep.groups.names import named, names_in, unwrapped
from surestep.groups.options import Group, ParamList
from surestep.models.hidden import hidden_matrices, shape_options
from surestep.models.param_groups import (
    can_train,
    check_model,
    embedding_weights,
    exempt_from_decay,
)

ALGORITHMS = ("muon", "adamw")

_SHAPE_KEYS = ("matrices", "split_rows")
_NOT_HIDDEN = re.compile(
    r"emb|(^|[._])(head|classifier|score|router|pos|token|w[tp]e|bias|norm)s?\d*($|[._])", re.I
)


class _Default(NamedTuple):
    """What a parameter gets, unless its group or an override says otherwise."""

    names: list[str]
    settings: Group
    shape: Group
    """The options that it needs if it goes to Muon."""


def _by_structure(model: nn.Module, embedding_bits: int | None) -> dict[Tensor, _Default]:
    check_model(model)
    exempt, hidden = exempt_from_decay(model), hidden_matrices(model)
    tables = embedding_weights(model) if embedding_bits else set()
    names = defaultdict(list)
    for name, param in model.named_parameters(remove_duplicate=False):
        if can_train(param):
            names[param].append(name)
    defaults: dict[Tensor, _Default] = {}
    for param, own in names.items():
        settings: Group = {
            "algorithm": "muon" if param in hidden and param not in exempt else "adamw"
        }
        settings |= {"weight_decay": 0.0} if param in exempt else {}
        settings |= {"state_bits": embedding_bits} if param in tables else {}
        module = model.get_submodule(own[0].rpartition(".")[0])
        defaults[param] = _Default(own, settings, shape_options(param, module))
    return defaults


def _by_shape(param: Tensor, name: str | None, may_be_hidden: bool) -> _Default:
    is_matrix = sum(size > 1 for size in param.shape) >= 2 and len(param) > 1
    is_hidden = is_matrix and may_be_hidden and not _NOT_HIDDEN.search(name or "")
    settings: Group = {"algorithm": "muon" if is_hidden and not param.is_complex() else "adamw"}
    settings |= {"weight_decay": 0.0} if param.dim() < 2 else {}
    is_stack = param.dim() == 3 and "expert" in (name or "")
    shape = {"matrices": "stacked" if is_stack else "flattened"} if param.dim() > 2 else {}
    return _Default([name] if name else [], settings, shape)


def _matches(pattern: str, name: str) -> bool:
    return any(fnmatchcase(f".{each}.", f"*.{pattern}.*") for each in (name, unwrapped(name)))


def _is_for_matrices(options: Group) -> bool:
    return options.get("algorithm") == "muon" or any(map(options.get, _SHAPE_KEYS))


def with_algorithm(group: Group) -> Group:
    """Replace a group's `use_muon`, as Muon's authors spell it, by `algorithm`."""
    if (use_muon := config.flag("use_muon", group.get("use_muon"))) is not None:
        meant = "muon" if use_muon else "adamw"
        if config.clean("algorithm", group.setdefault("algorithm", meant)) != meant:
            raise ValueError("A group's use_muon contradicts its algorithm. Give only one of them.")
    group.pop("use_muon", None)
    return group


def _checked(overrides: Any, keys: Set[str]) -> dict[str, Group]:
    if not isinstance(overrides, Mapping):
        raise TypeError(
            f"overrides must be a dict such as {{'q_proj': 'adamw'}}, not {overrides!r}."
        )
    result = {}
    for pattern, value in overrides.items():
        options = (
            with_algorithm(dict(value)) if isinstance(value, Mapping) else {"algorithm": value}
        )
        if unknown := options.keys() - keys:
            raise ValueError(
                f"The override for {pattern!r} has the unknown options {sorted(unknown)}. Use some "
                f"of {sorted(keys)}."
            )
        options = config.cleaned(options, options)
        result[pattern] = {"algorithm": "muon"} | options if _is_for_matrices(options) else options
    return result


def _given_groups(params: Iterable[Any]) -> list[Group]:
    """Return parameters, named parameters or groups as groups with lists of tensors."""
    if isinstance(params, Tensor | set | str) or not isinstance(params, Iterable):
        raise TypeError(
            "MuonAdamW takes a model, or a list of parameters, named parameters or groups, not a "
            f"{type(params).__name__}."
        )
    given = list(params)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    for group in groups:
        carried, listed = getattr(group["params"], "options", {}), group["params"]
        listed = [listed] if isinstance(listed, Tensor) else list(listed)
        if listed and isinstance(listed[0], tuple):
            group["param_names"], listed = map(list, zip(*listed))
        if strays := [each for each in listed if not isinstance(each, Tensor)]:
            raise TypeError(f"A parameter is a {type(strays[0]).__name__}, not a tensor.")
        with_algorithm(group)["params"] = ParamList.of(listed, carried)
    return groups


class _Sorter:
    def __init__(self, overrides: dict[str, Group]) -> None:
        self._overrides, self.unused = overrides, dict(overrides)

    def _settings(self, param: Tensor, default: _Default, own: Group) -> Group:
        # A group that names its rule stays whole, with the decay that it has.
        usual = {k: v for k, v in default.settings.items() if k != "weight_decay"}
        settings = (usual if "algorithm" in own else default.settings) | own
        for pattern, options in self._overrides.items():
            # A module's name covers its bias too, which cannot go to Muon.
            fits = param.dim() > 1 or not _is_for_matrices(options)
            if fits and any(_matches(pattern, name) for name in default.names):
                settings |= options
                self.unused.pop(pattern, None)
        return default.shape | settings if settings["algorithm"] == "muon" else settings

    def split(self, group: Group, defaults: Mapping[Tensor, _Default]) -> list[Group]:
        """Return a group for each kind of parameter, Muon's first. With one kind, it is `group`."""
        own = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        own = getattr(group["params"], "options", {}) | own | config.cleaned(own, ["algorithm"])
        found: dict[str, Group] = {}
        kinds = []
        for param in group["params"]:
            settings = self._settings(param, defaults[param], own)
            items = sorted(settings.items())
            kinds.append(repr([(k, id(v) if isinstance(v, Tensor) else v) for k, v in items]))
            found.setdefault(kinds[-1], settings | {"params": []})["params"].append(param)
        if len(found) <= 1:
            group.update(*found.values())
            return [group]
        names = dict(zip(group["params"], names_in(group) or ()))
        for part in found.values() if names else ():
            part["param_names"] = [names[param] for param in part["params"]]
        # Frozen parameters have no say in the order.
        order = dict.fromkeys(
            [k for k, p in zip(kinds, group["params"]) if p.requires_grad] + kinds
        )
        return sorted(map(found.__getitem__, order), key=lambda part: part["algorithm"] != "muon")


def groups(
    params: Iterable[Any] | None,
    model: nn.Module | None,
    overrides: Any,
    keys: Set[str],
    embedding_bits: int | None,
) -> list[Group]:
    """Return the groups for `params`, or for all of `model`. An override may set `keys`."""
    defaults = {} if model is None else _by_structure(model, embedding_bits)
    if params is None:
        given: list[Group] = [
            {"params": [*defaults], "param_names": [r.names[0] for r in defaults.values()]}
        ]
    else:
        given = _given_groups(params)
    if model is None and embedding_bits:
        raise ValueError("embedding_bits needs the model, to find its embeddings. Pass model= too.")
    guessed = set()
    for group in given:
        for param, name in named(group):
            if param not in defaults:
                defaults[param] = _by_shape(param, name, may_be_hidden=model is None)
                guessed |= set() if "algorithm" in group else {param}

    sorter = _Sorter(_checked(overrides, keys))
    found = [part for group in given for part in sorter.split(group, defaults)]
    if sorter.unused:
        example = next(
            (f"Their names are like {r.names[0]!r}" for r in defaults.values() if r.names), ""
        )
        raise ValueError(
            f"The override for {next(iter(sorter.unused))!r} matches no parameter that it could "
            f"apply to. {example or 'They have no names: pass the model, or named parameters'}."
        )
    _report(
        [p for g in found if g.get("algorithm") == "muon" for p in g["params"]], guessed, defaults
    )
    return found


def _report(
    matrices: list[Tensor], guessed: set[Tensor], defaults: Mapping[Tensor, _Default]
) -> None:
    if not matrices:
        warnings.warn(
            "MuonAdamW found no hidden matrix, so AdamW updates every parameter. Name those for "
            "Muon with overrides={'name': 'muon'}.",
            stacklevel=4,
        )
    elif unsure := [param for param in matrices if param in guessed]:
        largest = max(unsure, key=Tensor.numel)
        names = defaults[largest].names
        warnings.warn(
            f"MuonAdamW has no model, so it gives {len(unsure)} matrices to Muon by their shape "
            f"{'and name' if names else 'alone'}, the largest being {' '.join(names)}"
            f"{tuple(largest.shape)}. An embedding or an output head among them should go to "
            "AdamW. Pass the model, or set use_muon in each group.",
            stacklevel=4,
        )
