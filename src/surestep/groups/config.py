"""Take values as configs and command lines give them, and notice misspelt keys."""

import ast
import difflib
import warnings
from collections.abc import Iterable, Set
from typing import Any

from surestep.groups.plain import plain

_FLAGS = {"amsgrad", "decoupled_weight_decay", "maximize", "nesterov", "compact_checkpoints"}
_FLAGS |= {"capturable", "differentiable", "foreach", "fused"}
_FLAGS |= {"decouple", "fsdp_in_use", "safeguard_warmup", "use_bias_correction"}
_FLAGS |= {"cautious_decay", "offload_state", "relative_step", "scale_parameter", "warmup_init"}
_WHOLE = {"m", "ns_steps", "quant_block_size", "seed", "slice_p", "split_rows", "state_bits"}
_WHOLE |= {"grad_bits"}
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null"), None),
    **dict.fromkeys(("inf", ".inf"), float("inf")),
}
_ELSEWHERE = {
    "optim_bits": "state_bits",
    "learning_rate": "lr",
    "wd": "weight_decay",
    "epsilon": "eps",
    "beta1": "betas",
    "beta2": "betas",
}
"""What other libraries call our keys."""


def _parsed(text: str) -> Any:
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return word


def clean(key: str, value: Any) -> Any:
    """Return the value that the user meant. Text that means nothing is left for the key's check."""
    value = plain(_parsed(value) if isinstance(value, str) else value)
    if key in _FLAGS:
        return flag(key, value)
    if isinstance(value, list | tuple):
        return tuple(clean(key, item) for item in value)
    return int(value) if key in _WHOLE and type(value) is float and value.is_integer() else value


def flag(key: str, value: Any) -> bool | None:
    value = _parsed(value) if isinstance(value, str) else value
    if value is None or type(value) is bool:
        return value
    if isinstance(value, str | list | tuple) or value not in (0, 1):
        raise ValueError(f"Invalid {key}: {value!r}. Use True or False.")
    return bool(value)


def cleaned(values: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return the clean values of those of these keys that are there."""
    return {key: clean(key, values[key]) for key in keys if key in values}


def warn_of_near_misses(keys: Iterable[Any], known: Set[str]) -> None:
    """A group may hold keys of the user's own, so one that looks like ours is not refused."""
    for key in keys:
        word = str(key).strip().lower().replace("-", "_")
        near = difflib.get_close_matches(_ELSEWHERE.get(word, word), known, 1, cutoff=0.85)
        if near and key not in known:
            warnings.warn(
                f"A parameter group has the key {key!r}, which has no effect here. Did you mean "
                f"{near[0]!r}?",
                stacklevel=2,
            )
