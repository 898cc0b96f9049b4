"""`use` and `for_trainer`: the optimizer for the Hugging Face `Trainer`, which is not imported."""

import warnings
from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from surestep.core import wrappers
from surestep.core.optimizer import FusedOptimizer, require_ours
from surestep.groups import guests
from surestep.groups.names import all_params
from surestep.groups.options import Group
from surestep.models.param_groups import embedding_weights, param_groups
from surestep.optimizers.adam import AdamW
from surestep.tools.training_arguments import checked_keywords

Trainer = TypeVar("Trainer")


def _own_groups(params: Any, model: nn.Module) -> list[Any]:
    """Return the user's `params`, which were listed before the trainer had finished the model."""
    given = list(params)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    for group in groups:
        listed = group["params"]
        if not isinstance(listed, list):
            group["params"] = [listed] if isinstance(listed, Tensor) else list(listed)
    known = {each[1] if isinstance(each, tuple) else each for each in all_params(groups)}
    trainable = {name: param for name, param in model.named_parameters() if param.requires_grad}
    missing = [name for name, param in trainable.items() if param not in known]
    if missing and len(missing) == len(trainable):
        recipe = getattr(groups[0]["params"], "recipe", None)
        if recipe and recipe[0] == guests.summary(groups):
            return param_groups(model, *recipe[1:])
        raise ValueError(
            f"params= has none of the parameters that the trainer trains, such as '{missing[0]}', "
            "so nothing would train. It may have been built before adapters were added. Leave it "
            "out, and pass embedding_bits= if you need that."
        )
    if missing:
        warnings.warn(
            f"params= lacks {len(missing)} trainable parameters, such as '{missing[0]}', which "
            "will not train. Add them, or freeze them.",
            stacklevel=2,
        )
    return groups


@dataclass(frozen=True)
class _Factory:
    """`Trainer` calls this with no arguments, and then the result with the model."""

    optimizer: type[FusedOptimizer]

    def __call__(self, *groups: Any, **keywords: Any) -> Any:
        if "embedding_bits" in keywords:  # transformers 4 passes groups at once, and no model.
            raise ValueError("With transformers 4, pass embedding_bits to surestep.use(trainer).")
        kind: Any = self.optimizer
        return kind(*groups, **keywords) if groups else self.build

    def build(
        self,
        model: nn.Module,
        params: Any = None,
        embedding_bits: int | None = None,
        **keywords: Any,
    ) -> FusedOptimizer:
        kind: Any = self.optimizer
        if kind._takes_model:
            given = None if params is None else _own_groups(params, model)
            keywords |= {"model": model, "embedding_bits": embedding_bits}
        elif params is None:
            given = param_groups(model, embedding_bits=embedding_bits)
        else:
            given = _own_groups(params, model)
        return kind(given, **keywords)  # type: ignore[no-any-return]


def for_trainer(
    args: Any, optimizer: type[FusedOptimizer] = AdamW, **options: Any
) -> tuple[Any, MutableMapping[str, Any]]:
    """Return the value for `optimizer_cls_and_kwargs`, with the hyperparameters that `args` has.

    Not every trainer takes that argument. `use` works for all.

    Args:
        args: The `TrainingArguments`, or those of a subclass such as TRL's `SFTConfig`. They are
            read when the optimizer is built.
        optimizer, options: As for `use`.

    Example:
        >>> import types, surestep
        >>> args = types.SimpleNamespace(
        ...     learning_rate=1e-4, adam_beta1=0.9, adam_beta2=0.95, adam_epsilon=1e-8
        ... )
        >>> dict(surestep.for_trainer(args, state_bits=8)[1])
        {'lr': 0.0001, 'betas': (0.9, 0.95), 'eps': 1e-08, 'state_bits': 8}
    """
    if hasattr(args, "learning_rate_mapping"):
        problem = (
            "With for_trainer, sentence-transformers ignores learning_rate_mapping, and trains "
            "none of the loss's own weights, such as SoftmaxLoss's. Call surestep.use(trainer)."
        )
        if args.learning_rate_mapping:
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=2)
    keywords = checked_keywords("for_trainer", args, optimizer, options)
    chooses_groups = optimizer._takes_model or not {"params", "embedding_bits"}.isdisjoint(keywords)
    return _Factory(optimizer) if chooses_groups else optimizer, keywords


@dataclass(frozen=True)
class _Creator:
    """Stands in for a trainer's `create_optimizer`."""

    trainer: Any
    optimizer: type[FusedOptimizer]
    keywords: ChainMap[str, Any]

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        trainer = self.trainer
        if trainer.optimizer is None:
            given = (each for each in (*arguments, named.get("model")) if each is not None)
            model = next(given, trainer.model)
            trainer.optimizer = self._build(model, self._trainers_groups(arguments, named))
        return trainer.optimizer

    def _trainers_groups(self, arguments: Any, named: Any) -> list[Group]:
        """Let the trainer build torch's AdamW, which has no state yet, and take its groups.

        A subclass may choose them anywhere in that call.
        """
        trainer, args = self.trainer, self.trainer.args
        chosen = args.optim, args.optim_args
        args.optim, args.optim_args = type(args.optim)("adamw_torch"), None
        try:
            type(trainer).create_optimizer(trainer, *arguments, **named)
            built = trainer.optimizer
        finally:
            (args.optim, args.optim_args), trainer.optimizer = chosen, None
        # What a subclass has set stays, unless it is a default that our options overrule.
        usual = {key: value for key, value in built.defaults.items() if key != "weight_decay"}
        betas = args.adam_beta1, args.adam_beta2
        for key, value in {
            "lr": args.learning_rate,
            "betas": betas,
            "eps": args.adam_epsilon,
        }.items():
            usual[key] = usual.get(key) if key in self.keywords.maps[0] else value
        return [
            {key: value for key, value in group.items() if key not in usual or value != usual[key]}
            for group in built.param_groups
        ]

    def _build(self, model: nn.Module, groups: list[Group]) -> FusedOptimizer:
        kind: Any = self.optimizer
        keywords = dict(self.keywords)
        if kind._takes_model and "params" not in keywords:
            for group in groups:
                if group.get("weight_decay", 0) in (0, self.trainer.args.weight_decay):
                    group.pop("weight_decay", None)
            trainable = {param for param in model.parameters() if param.requires_grad}
            if set(all_params(groups)) != trainable or any(len(group) > 1 for group in groups):
                keywords["params"] = [group for group in groups if group["params"]]
        if kind._takes_model or "params" in keywords:
            return _Factory(kind).build(model, **keywords)
        if (bits := keywords.pop("embedding_bits", None)) is not None:
            tables = embedding_weights(model)
            for group in list(groups):
                if found := [param for param in group["params"] if param in tables]:
                    groups.append(group | {"params": found, "state_bits": bits})
                    group["params"] = [param for param in group["params"] if param not in tables]
        return kind(groups, **keywords)  # type: ignore[no-any-return]


class _Check:
    """A `TrainerCallback`, for a subclass that builds an optimizer without `create_optimizer`."""

    def __getattr__(self, event: str) -> Any:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *_, **__: None

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if not any(isinstance(each, FusedOptimizer) for each in wrappers.layers(optimizer)):
            raise RuntimeError(
                "This trainer has built an optimizer of its own, and not by create_optimizer(), so "
                "use() has no effect. Build one of surestep's where it does that."
            )
        require_ours(optimizer, "use")._follow_gradients()  # FSDP2 has replaced the parameters.


def use(trainer: Trainer, optimizer: type[FusedOptimizer] = AdamW, **options: Any) -> Trainer:
    """Make a Hugging Face `Trainer`, or any subclass of it, train with one of our optimizers.

    Call it before `train()`. The optimizer is built when the trainer would build its own, with the
    trainer's parameter groups, and with the hyperparameters and `optim_args` of `trainer.args`.

    Args:
        trainer: It is changed, and returned.
        optimizer: One of surestep's classes.
        options: More of its arguments, which overrule `trainer.args`. `embedding_bits=` gives the
            embeddings their own `state_bits`, and `params=` replaces the groups.

    Example:
        >>> surestep.use(trainer, state_bits=8).train()  # doctest: +SKIP
    """
    found: Any = trainer
    if not (hasattr(found, "create_optimizer") and hasattr(found, "args")):
        raise TypeError(f"use() takes a Hugging Face Trainer first, not a {type(found).__name__}.")
    deepspeed = getattr(getattr(found.args, "hf_deepspeed_config", None), "config", {})
    if (
        found.optimizer
        or getattr(found, "optimizer_cls_and_kwargs", None)
        or "optimizer" in deepspeed
    ):
        raise ValueError(
            "This trainer has an optimizer already. Call use() before train(), and leave out "
            'optimizers=, optimizer_cls_and_kwargs= and the "optimizer" of a DeepSpeed config.'
        )
    keywords = checked_keywords("use", found.args, optimizer, options)
    found.create_optimizer = _Creator(found, optimizer, keywords)
    found.add_callback(_Check())
    return trainer
