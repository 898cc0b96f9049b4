"""`for_trainer`: the optimizer for the Hugging Face `Trainer`, which is not imported."""

import inspect
from typing import Any

from surestep.optimizers.adam import AdamW
from surestep.optimizers.base import FusedOptimizer


def for_trainer(
    args: Any, optimizer: type[FusedOptimizer] = AdamW, **options: Any
) -> tuple[type[FusedOptimizer], dict[str, Any]]:
    """Return the value for `optimizer_cls_and_kwargs`, with the hyperparameters that `args` has.

    `Trainer` does not pass its learning rate, betas or epsilon to a class that it is given.

    Args:
        args: The `TrainingArguments`, or those of a subclass such as TRL's `SFTConfig`.
        optimizer: One of surestep's classes. It gets those of the three that it takes.
        options: More of its arguments, which overrule `args`. `params=` replaces the groups.

    Example:
        >>> import types, surestep
        >>> args = types.SimpleNamespace(
        ...     learning_rate=1e-4, adam_beta1=0.9, adam_beta2=0.95, adam_epsilon=1e-8
        ... )
        >>> surestep.for_trainer(args, state_bits=8)[1]
        {'lr': 0.0001, 'betas': (0.9, 0.95), 'eps': 1e-08, 'state_bits': 8}
    """
    if not (isinstance(optimizer, type) and issubclass(optimizer, FusedOptimizer)):
        raise TypeError(
            f"for_trainer() takes one of surestep's optimizer classes, not {optimizer!r:.60}. "
            "Pass optimizer=surestep.AdamW, for example."
        )
    try:
        betas = args.adam_beta1, args.adam_beta2
        offered = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
    except AttributeError as error:
        raise TypeError(f"for_trainer() takes the TrainingArguments first: {error}.") from None
    if "weight_decay" in options and "params" not in options:
        raise ValueError(
            "weight_decay would have no effect here, since Trainer sets it in each group that it "
            "builds. Set it in the TrainingArguments."
        )
    taken = {each.key for each in optimizer._rule_type.hyperparameters}
    keywords = {key: value for key, value in offered.items() if key in taken} | options
    try:
        inspect.signature(optimizer).bind_partial(**keywords)
    except TypeError as error:
        raise TypeError(f"{optimizer.__name__}() {error}.") from None
    return optimizer, keywords
