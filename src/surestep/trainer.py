"""`for_trainer`: the optimizer for the Hugging Face `Trainer`, which is not imported."""

import inspect
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from surestep.optimizers.adam import AdamW
from surestep.optimizers.base import FusedOptimizer


class _FromArguments(Mapping[str, Any]):
    """Reads `args` when the optimizer is built, since a hyperparameter search changes them."""

    def __init__(self, args: Any, keys: set[str]) -> None:
        self._args, self._keys = args, keys

    def _current(self) -> dict[str, Any]:
        args = self._args
        betas = args.adam_beta1, args.adam_beta2
        offered = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
        if "weight_decay" in self._keys:
            offered["weight_decay"] = args.weight_decay
        return {key: value for key, value in offered.items() if key in self._keys}

    def __getitem__(self, key: str) -> Any:
        return self._current()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())


@dataclass(frozen=True)
class _Factory:
    """`Trainer` calls this with no arguments, and then the result with the model."""

    optimizer: type[FusedOptimizer]

    def __call__(self) -> type[FusedOptimizer]:
        return self.optimizer


def for_trainer(
    args: Any, optimizer: type[FusedOptimizer] = AdamW, **options: Any
) -> tuple[Any, MutableMapping[str, Any]]:
    """Return the value for `optimizer_cls_and_kwargs`, with the hyperparameters that `args` has.

    `Trainer` does not pass its learning rate, betas or epsilon to a class that it is given.

    Args:
        args: The `TrainingArguments`, or those of a subclass such as TRL's `SFTConfig`. They are
            read when the optimizer is built.
        optimizer: One of surestep's classes. It gets those of the three that it takes.
        options: More of its arguments, which overrule `args`. `params=` replaces the groups.

    Example:
        >>> import types, surestep
        >>> args = types.SimpleNamespace(
        ...     learning_rate=1e-4, adam_beta1=0.9, adam_beta2=0.95, adam_epsilon=1e-8
        ... )
        >>> dict(surestep.for_trainer(args, state_bits=8)[1])
        {'lr': 0.0001, 'betas': (0.9, 0.95), 'eps': 1e-08, 'state_bits': 8}
    """
    if not (isinstance(optimizer, type) and issubclass(optimizer, FusedOptimizer)):
        raise TypeError(
            f"for_trainer() takes one of surestep's optimizer classes, not {optimizer!r:.60}. "
            "Pass optimizer=surestep.AdamW, for example."
        )
    chooses_groups = optimizer._takes_model or "params" in options
    if "weight_decay" in options and not chooses_groups:
        raise ValueError(
            "weight_decay would have no effect here, since Trainer sets it in each group that it "
            "builds. Set it in the TrainingArguments."
        )
    keys = {each.key for each in optimizer._rule_type.hyperparameters}
    given: Any = _FromArguments(args, keys if chooses_groups else keys - {"weight_decay"})
    keywords = ChainMap(options, given)
    try:
        inspect.signature(optimizer).bind_partial(**dict(keywords))
    except AttributeError as error:
        raise TypeError(f"for_trainer() takes the TrainingArguments first: {error}.") from None
    except TypeError as error:
        raise TypeError(f"{optimizer.__name__}() {error}.") from None
    optimizer._options_type().with_overrides(options)
    return _Factory(optimizer) if optimizer._takes_model else optimizer, keywords
