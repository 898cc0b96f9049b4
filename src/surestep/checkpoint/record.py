"""What a state dict records beside torch's keys: the options that the run had.

The record is the dict's attribute `_metadata`, as with a module's state dict. As a key, distributed
checkpoint would demand it of every checkpoint, and so refuse torch's and those of earlier releases.
"""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from surestep.checkpoint.pairing import Pair
from surestep.groups.options import Options

Limit = float | Tensor | None
_KEY = "surestep"
_KEPT = ("state_bits", "weight_rounding", "seed", "grad_bits", "cautious_decay", "normuon_beta")
"""A run may change these at a restart, but should not do so by mistake."""
_FIXED = ("matrices", "split_rows")
"""With other values, the saved momentum would belong to another rule."""


def _number(limit: Limit) -> float | None:
    return None if limit is None else float(limit)


def attached(state_dict: dict[str, Any], settings: list[Options], limit: Limit) -> dict[str, Any]:
    """Return the state dict with its record, which is plain data."""
    result: Any = OrderedDict(state_dict)
    groups = [{k: v for k, v in vars(each).items() if k != "guests"} for each in settings]
    guests = [name for each in settings for party in each.guests for name in party[0]]
    found = {"groups": groups, "guests": guests, "max_grad_norm": _number(limit)}
    result._metadata = {_KEY: found}
    return result  # type: ignore[no-any-return]


class Record:
    """A loaded record. It is empty for another library's checkpoint, or an earlier release's."""

    def __init__(self, state_dict: object) -> None:
        self._found: Mapping[str, Any] = getattr(state_dict, "_metadata", {}).get(_KEY, {})

    def check_moves(self, names: list[str]) -> None:
        """Raise ValueError if one of these, which would join its saved group, was a guest there."""
        if found := {*names}.intersection(self._found.get("guests", ())):
            raise ValueError(
                f"'{min(found)}' was frozen when the saved run built its groups, and was not here, "
                "which gives other groups. Freeze the same layers before you build them."
            )

    def compare(self, pairs: list[Pair], limit: Limit) -> list[str]:
        """Return the settings that differ, or raise ValueError for one that must not."""
        changes = []
        saved = self._found.get("groups", ())
        # Whoever has added or removed a group has left the record behind.
        for index, _, live, options in pairs if len(saved) == len(pairs) else ():
            for key, new in vars(options).items():
                if (old := saved[index].get(key, new)) == new:
                    continue
                is_flat = key == "matrices" and all(p.dim() <= 2 for p in live["params"])
                if is_flat and "transposed" not in (old, new):
                    continue  # One matrix is the same, flattened or stacked.
                if key in _FIXED:
                    raise ValueError(
                        f"it was saved with {key}={old!r}, and this optimizer has {key}={new!r}, "
                        "which gives other updates. Construct it with the saved value."
                    )
                if key in _KEPT:
                    changes.append(f"{key} from {old!r} to {new!r}")
        if self._found and (old := self._found["max_grad_norm"]) != (new := _number(limit)):
            changes.append(f"max_grad_norm from {old} to {new}")
        return list(dict.fromkeys(changes))


def warn_of_changes(changes: list[str]) -> None:
    if changes:
        warnings.warn(
            f"Loading this checkpoint changes the run's {', and '.join(changes)}, since the "
            "optimizer keeps what it was constructed with. To go on as before, construct it with "
            "the saved values.",
            stacklevel=2,
        )
