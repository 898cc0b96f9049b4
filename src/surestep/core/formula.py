"""The optimizer of a rule that is one function, and the decorator that makes one."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor

from surestep._torch_private import (
    copy_all,
    hidden_from_dynamo,
    is_called_by_deepspeed,
    is_fsdp1_shard,
)
from surestep.backends import devices
from surestep.checkpoint.saving import StateDict
from surestep.core import keywords
from surestep.core.elementwise import ElementwiseOptimizer
from surestep.groups import config
from surestep.groups.guests import Row
from surestep.groups.names import all_params
from surestep.groups.options import Group, Options
from surestep.rules import mistakes
from surestep.rules.declarations import Hyperparameter, Slot
from surestep.rules.formula import Formula, Function, formula, own_parameters
from surestep.sharding import shards
from surestep.state.formats import Format
from surestep.step.inputs import Request, Step
from surestep.step.sums import families, passes


def _number(slot: Slot, value: Any) -> float:
    return int(value) if type(slot.start) is int and float(value).is_integer() else float(value)


class FormulaOptimizer(ElementwiseOptimizer):
    """The keys of its groups are its function's arguments, and any slots that groups hold."""

    _rule_type: ClassVar[type[Formula]] = Formula
    _make_passes = passes.with_sums

    def __init__(self, params: Any, defaults: Group, **shared: Any) -> None:
        starts = {s.key: defaults.get(str(s.start), s.start) for s in self._rule_type.group_state}
        super().__init__(params, defaults | starts, **shared)

    @classmethod
    def _settable(cls) -> Sequence[Hyperparameter]:
        columns = cls._rule_type.hyperparameters
        return columns[: len(columns) - len(cls._rule_type.group_state)]

    def _flags(self, group: Group) -> tuple[Any, ...]:
        flags = []
        for key, default in self._rule_type.flag_defaults.items():
            value = config.clean(key, group[key]) if isinstance(group[key], str) else group[key]
            if isinstance(default, bool):
                value = bool(config.flag(key, value))
            elif default is None:
                value = None if value is None else True
            elif isinstance(default, int) and not (isinstance(value, Integral) and int(value) > 0):
                raise ValueError(f"Invalid {key}: {value!r}. Use an integer of at least 1.")
            flags.append(value)
        return tuple(flags)

    def _rule(self, group: Group, options: Options) -> Formula:
        return self._rule_type(self._flags(group))

    def _format(self, param: Tensor, rule: Any, group: Group, options: Options) -> Format:
        if options.state_bits == 4:
            mistakes.check_repairs(*rule.graph)
        return super()._format(param, rule, group, options)

    def _check_params(self, params: list[Any], group: Group, options: Options) -> None:
        rule, tensors = self._rule(group, options), [p for p in params if isinstance(p, Tensor)]
        for param in {param.dim(): param for param in tensors}.values():
            self._format(param, own := rule.for_ndim(param.dim()), group, options)
            self._check_signs(own, group)
        for param in tensors:
            self._check_param(param, rule.for_ndim(param.dim()))

    def _check_signs(self, rule: Formula, group: Group) -> None:
        row = torch.from_numpy(self._reader.read([group]).on_host[0])
        for slot, x in mistakes.assumed_signs(rule.graph.new):
            read = lambda leaf: row.new_ones(()) if leaf.op == "step" else row[leaf.detail]  # noqa: E731
            if families.evaluate([x], {}, read, row)[0] < 0:
                raise ValueError(
                    f"With these hyperparameters, slot '{slot.key}' may become negative, though it "
                    "is declared with signed=False. Check them, or declare it as signed."
                )

    def _check_param(self, param: Tensor, rule: Formula) -> None:
        """Raise if the rule needs to see more of a parameter, or of the model, than it would."""
        parts, problem = rule.parts, None
        is_shared = bool(parts.totals or rule.group_state)
        if param.is_complex() and (parts.needs_tensors or is_shared):
            problem = "complex parameters. Give them to another optimizer"
        elif (parts.needs_tensors or is_shared) and (
            hasattr(param, "ds_id") or is_called_by_deepspeed()
        ):
            problem = (
                "DeepSpeed's ZeRO, which steps on flat parts of one group at a time. Use FSDP2"
            )
        elif parts.needs_tensors and is_fsdp1_shard(param):
            problem = "FSDP1, whose flat buffers hide the parameters' shapes. Use FSDP2"
        elif is_shared and self._clipper.under_zero:
            problem = "ZeroRedundancyOptimizer, where each rank's would go its own way. Use FSDP2"
        elif any(slot.is_sampled for slot in rule.slots) and not shards.is_one_run(param):
            problem = "slice_p above 1 and a parameter that is sharded along a later dimension"
        if problem:
            raise ValueError(f"{type(self).__name__} cannot be used with {problem}.")

    def _requests(self, rows: list[Row], chosen: Iterable[bool] | None = None) -> list[Request]:
        requests: list[Any] = super()._requests(rows, chosen)
        for request in requests:
            self._check_param(request.param, request.rule)
        return requests

    def _why_not_in_backward(self) -> str | None:
        requests: list[Any] = self._listed_requests(
            groups := self.param_groups, self._table.read(groups)
        )
        if any(request.rule.parts.totals for request in requests):
            return "needs a sum over all gradients before any weight changes"
        if any(r.rule.parts.levels and shards.is_dtensor(r.param) for r in requests):
            return "sums across the ranks of sharded parameters"
        return None

    def _refresh(self, groups: list[Group]) -> None:
        super()._refresh(groups)
        for slot in self._rule_type.group_state:
            for group in groups if slot.shape == "optimizer" else ():
                group[slot.key] = self.param_groups[0][slot.key]

    def _start(self, default: Options, under_zero: bool) -> None:
        super()._start(default, under_zero)
        self._stepped: set[Tensor] = set()
        """The parameters that `step_parameter` has updated in this round."""
        self._before: list[Group] = []
        """The groups' own state when that round began."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stepped.clear()

    def _step_alone(self, row: Row, label: str) -> None:
        """The groups' state advances at a round's first parameter. A repeat starts a round."""
        [param], slots = row.group["params"], self._rule_type.group_state
        if self._rule(*row[:2]).for_ndim(param.dim()).parts.totals:
            raise ValueError(
                f"step_parameter cannot be used with {type(self).__name__}, which needs a sum over "
                "all gradients before any weight changes. Call step()."
            )
        is_first = param in self._stepped or not self._stepped or row.host >= len(self._before)
        before = self._before[row.host] if slots and not is_first else {}
        super()._step_alone(row._replace(group=row.group | before), label)
        if slots and is_first:
            self._stepped.clear()
            self._before[:] = [{s.key: g[s.key] for s in slots} for g in self.param_groups]
            self._update_groups(Step([param], {}, self._read_groups()[1], [], lambda _: []))
        self._stepped.update([param] if slots else ())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients as torch does. That also ends a round of `step_parameter`."""
        self._stepped.clear()
        super().zero_grad(set_to_none)

    @hidden_from_dynamo
    def _update(self) -> None:
        # After a round of `step_parameter`, this is the rest of the same step.
        if self._stepped and all(param.grad is None for param in self._stepped):
            for group, before in zip(self.param_groups, self._before):
                group.update(before)
        self._stepped.clear()
        super()._update()

    def _prepare(self, step: Step, rows: list[Row]) -> None:
        super()._prepare(step, rows)
        if self._rule(*rows[0][:2]).parts.totals:
            step.across_stages = self._total_ranks()
        if self._rule_type.group_state:
            step.on_end = self._update_groups

    def _total_ranks(self) -> Callable[[Tensor], Tensor] | None:
        """Return what adds a total across ranks that no DTensor's mesh tells of."""
        params = all_params(self.param_groups)
        if self._clipper.ranks is None and any(map(is_fsdp1_shard, params)):
            raise ValueError(
                f"Under FSDP1, {type(self).__name__} must know over which ranks to take its total. "
                "Pass grad_norm_group=, the process group over which the model is sharded."
            )
        ranks = self._clipper.checked_ranks(params)
        return ranks.total if ranks else None

    def _update_groups(self, step: Step) -> None:
        rules = [self._rule(group, self._table.default) for group in self.param_groups]
        found: dict[Formula, dict[Slot, Any]] = {}
        for rule in dict.fromkeys(rules):
            values = passes.group_values(rule, step)
            found[rule] = {
                slot: x.tolist() if x.is_cpu else x.unbind() for slot, x in values.items()
            }
        for index, (group, rule) in enumerate(zip(self.param_groups, rules)):
            for slot in found[rule]:
                source = index if slot.shape == "group" else 0
                value = found[rules[source]][slot][source]
                if devices.is_capturing():  # Replays read the tensor that is there now.
                    copy_all([group[slot.key]], [value])
                else:
                    group[slot.key] = value if isinstance(value, Tensor) else _number(slot, value)

    def state_dict(self) -> StateDict:
        """Return the state as torch does. On a GPU, the groups' own state is copied from there."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group.update({s.key: _number(s, group[s.key]) for s in self._rule_type.group_state})
        return saved


def optimizer(*slots: Slot) -> Callable[[Function], type[FormulaOptimizer]]:
    """Turn a function into an optimizer class, with every format, backend and shared keyword.

    The function takes the weight, the gradient, the slots and the step, and then its
    hyperparameters with their defaults. It sets its slots, and returns the new weight.

    Example:
        >>> import torch
        >>> from surestep import rules
        >>> @rules.optimizer(rules.Slot("square_avg", signed=False))
        ... def RMSprop(w, g, s, t, lr=1e-2, beta=0.99, eps=1e-8):
        ...     s.square_avg = beta * s.square_avg + (1 - beta) * g**2
        ...     return w - lr * g / (rules.sqrt(s.square_avg) + eps)
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> weight.grad = torch.tensor([3.0, -0.5])
        >>> RMSprop([weight], lr=0.025).step()
        >>> weight.detach()
        tensor([0.7500, 1.2500])
    """
    if any(map(inspect.isfunction, slots)):
        raise TypeError("Write @rules.optimizer(), with the rule's slots in the brackets.")

    def decorate(function: Function) -> type[FormulaOptimizer]:
        rule, own = formula(*slots)(function), own_parameters(function)
        shared = keywords.parameters_of(keywords.Keywords)
        if taken := {each.name for each in own} & {"params", *(each.name for each in shared)}:
            raise TypeError(f"Every optimizer has an argument '{min(taken)}'. Choose another name.")
        first = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for name in ("self", "params")
        ]
        signature = inspect.Signature(first + own + shared)

        def __init__(*arguments: Any, **named: Any) -> None:
            (bound := signature.bind(*arguments, **named)).apply_defaults()
            self, params = map(bound.arguments.pop, ("self", "params"))
            defaults = {each.name: bound.arguments.pop(each.name) for each in own}
            FormulaOptimizer.__init__(self, params, defaults, **bound.arguments)

        __init__.__signature__ = signature  # type: ignore[attr-defined]
        names = {
            name: getattr(function, name) for name in ("__module__", "__qualname__", "__doc__")
        }
        body = names | {"_rule_type": rule, "__init__": __init__}
        return type(function.__name__, (FormulaOptimizer,), body)

    return decorate
