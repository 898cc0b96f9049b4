"""From the Hugging Face `TrainingArguments` to an optimizer's keywords."""

import inspect
import math
import re
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

from surestep.core.optimizer import FusedOptimizer
from surestep.groups import config
from surestep.groups.options import checked_bits

_ADAMS_BETAS, _USUAL_LIMIT = (0.9, 0.999), 1.0
"""The defaults of `TrainingArguments`. It does not record whether the user wrote them."""
_SETTING = re.compile(r"\s*(\w+)\s*=([^=]+?)\s*(?:,(?=\s*\w+\s*=)|,?\s*$)")


class _FromArguments(Mapping[str, Any]):
    """Reads `args` when the optimizer is built, since a hyperparameter search changes them."""

    def __init__(self, args: Any, optimizer: type[FusedOptimizer], keys: set[str]) -> None:
        self._args, self._keys = args, keys
        betas = inspect.signature(optimizer).parameters.get("betas")
        self._own_betas = betas.default if betas else _ADAMS_BETAS
        self._own_lr = (
            inspect.signature(optimizer).parameters["lr"].default
            if optimizer._finds_its_lr
            else None
        )

    def _current(self) -> dict[str, Any]:
        args = self._args
        choices = zip((args.adam_beta1, args.adam_beta2), _ADAMS_BETAS, self._own_betas)
        betas = tuple(own if given == usual else given for given, usual, own in choices)
        is_usual = args.learning_rate == getattr(type(args), "learning_rate", None)
        lr = self._own_lr if self._own_lr and is_usual else args.learning_rate
        offered = {"lr": lr, "betas": (*betas, *self._own_betas[2:]), "eps": args.adam_epsilon}
        if "weight_decay" in self._keys:
            offered["weight_decay"] = args.weight_decay
        return {key: value for key, value in offered.items() if key in self._keys}

    def __getitem__(self, key: str) -> Any:
        return self._current()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())


def _optim_args(args: Any) -> dict[str, Any]:
    """Read text such as "state_bits=8, betas=(0.9, 0.95)"."""
    text = getattr(args, "optim_args", None) or ""
    if not isinstance(text, Mapping) and _SETTING.sub("", text).strip():
        raise ValueError(f'Invalid optim_args: {text!r}. Write them as "state_bits=8, seed=1".')
    found = dict(text if isinstance(text, Mapping) else _SETTING.findall(text))
    return config.cleaned(found, found)


def _written(args: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return what the user wrote in `optim_args` and as options."""
    found = _optim_args(args)
    for key in found.keys() & options.keys():
        if config.clean(key, options[key]) != found[key]:
            raise ValueError(
                f"optim_args has {key}={found[key]!r}, and the option is {options[key]!r}. Give "
                "only one of them."
            )
    return found | options


def _clip_once(args: Any, limit: Any) -> None:
    """Turn the trainer's clipping off, if the optimizer is to clip."""
    theirs, ours = getattr(args, "max_grad_norm", None), config.clean("max_grad_norm", limit)
    if not theirs or not ours or ours == math.inf:
        return
    if theirs not in (ours, _USUAL_LIMIT):
        raise ValueError(
            f"The optimizer would clip to {ours}, after the trainer has clipped to {theirs}. Leave "
            "out the option max_grad_norm, or set it to 0 in the TrainingArguments."
        )
    args.max_grad_norm = 0.0
    warnings.warn(
        f"The optimizer clips to {ours}, so the trainer's own clipping to {theirs} is now off. "
        "Set max_grad_norm=0 in the TrainingArguments to say so yourself.",
        stacklevel=4,
    )


def checked_keywords(
    caller: str, args: Any, optimizer: type[FusedOptimizer], options: dict[str, Any]
) -> ChainMap[str, Any]:
    """Return the optimizer's keywords, with any `params` and `embedding_bits`."""
    if not (isinstance(optimizer, type) and issubclass(optimizer, FusedOptimizer)):
        raise TypeError(
            f"{caller}() takes one of surestep's optimizer classes, not {optimizer!r:.60}. "
            "Pass optimizer=surestep.AdamW, for example."
        )
    options = _written(args, options)
    if checked_bits(options.get("embedding_bits")) is None:
        options.pop("embedding_bits", None)
    elif "params" in options:
        raise ValueError("embedding_bits has no effect beside params=. Give it to param_groups.")
    sets_decay = optimizer._takes_model or "params" in options
    if "weight_decay" in options and not sets_decay:
        raise ValueError(
            "weight_decay would have no effect here, since Trainer sets it in each group that it "
            "builds. Set it in the TrainingArguments."
        )
    # An eps that is a pair is not Adam's.
    keys = {each.key for each in optimizer._settable() if each.key != "eps" or each.index is None}
    usual = (
        {}
        if config.flag("relative_step", options.get("relative_step"))
        else optimizer._trainer_defaults
    )
    keys -= set() if usual is optimizer._trainer_defaults else {"lr"}
    if not (sets_decay or "embedding_bits" in options):
        keys.discard("weight_decay")
    given: Any = _FromArguments(args, optimizer, keys)
    keywords = ChainMap(options, given, dict(usual))
    try:
        own = {key: value for key, value in keywords.items() if key != "embedding_bits"}
        inspect.signature(optimizer).bind_partial(**own)
    except AttributeError as error:
        raise TypeError(f"{caller}() takes the TrainingArguments first: {error}.") from None
    except TypeError as error:
        raise TypeError(f"{optimizer.__name__}() {error}.") from None
    optimizer._options_type().with_overrides(options)
    _clip_once(args, options.get("max_grad_norm"))
    return keywords
