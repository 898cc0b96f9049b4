"""The first layer of the base class: groups, their options, and what they ask of a step."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, repeat
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep._torch_private import hidden_from_dynamo, is_called_by_zero
from surestep.backends.contract import Hyper
from surestep.checkpoint.copies import Copies
from surestep.core import gradients, hazards
from surestep.core.clipping import Clipper, Limit
from surestep.core.keywords import NormGroup
from surestep.groups import config, guests, hyperparameters
from surestep.groups.guests import Row
from surestep.groups.names import all_params, labels, listing
from surestep.groups.options import Group, Options, ParamList
from surestep.groups.places import Places
from surestep.groups.table import GroupTable
from surestep.groups.tensor_links import TensorLinks
from surestep.rules.declarations import Hyperparameter, Rule
from surestep.state.formats import Format
from surestep.state.keeper import Keeper
from surestep.step.inputs import Request
from surestep.step.passes import PassMaker, updates
from surestep.step.planner import Planner

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class GroupedOptimizer(Optimizer):
    """A subclass supplies its rule, and a format for each parameter."""

    _rule_type: ClassVar[type[Rule]]
    _keeper: ClassVar[Keeper]
    _options_type: ClassVar[type[Options]] = Options
    _takes_model: ClassVar[bool] = False
    """Whether the constructor's first argument is a model, and not its parameters."""
    _trainer_defaults: ClassVar[Group] = {}
    """Arguments that a Hugging Face `Trainer` passes to its own optimizer of this kind."""
    _finds_its_lr: ClassVar[bool] = False
    _make_passes: ClassVar[PassMaker] = updates

    def _structure(self, group: Group, options: Options) -> Hashable:
        """Check and return all of a group's keys on which `_rule` and `_format` depend."""
        raise NotImplementedError

    def _rule(self, group: Group, options: Options) -> Rule:
        return self._rule_type()

    def _format(self, param: Tensor, rule: Rule, group: Group, options: Options) -> Format:
        """It may depend on the parameter only through its dtype and its number of elements."""
        raise NotImplementedError

    def _check_params(self, params: list[Any], group: Group, options: Options) -> None:
        """Raise ValueError if a new group has parameters that its rule cannot update."""

    def __init__(
        self,
        params: Params,
        defaults: Group,
        max_grad_norm: Limit = None,
        grad_norm_group: NormGroup = None,
        **keywords: Any,
    ) -> None:
        self._start(options := self._options_type(**keywords), is_called_by_zero())
        defaults = config.cleaned(defaults, defaults)
        self._check_group(defaults, options)
        self._links.detach_values(defaults)
        self._clipper.set_limit(max_grad_norm, [])
        self._clipper.set_group(grad_norm_group)
        self._is_built = False
        super().__init__(params, defaults)
        self._is_built = True
        self._follow_gradients()

    def _start(self, default: Options, under_zero: bool) -> None:
        # These are changed in place and never rebound, since Lightning steps through a proxy.
        self._table = GroupTable(default)
        self._links = TensorLinks(self._settable(), self._table.groups)
        self._reader = hyperparameters.Reader(self._rule_type)
        self._planner = Planner(self._keeper, type(self)._make_passes)
        self._clipper = Clipper(under_zero)
        self._in_backward: list[hazards.Listener] = []
        """The hooks of `step_in_backward`, while that is on."""
        self._narrowing = gradients.Narrowing(self)
        self._places = Places()
        self._copies = Copies()
        self._listed_frozen: set[int] = set()
        """The ids of the parameters that were frozen when their group was added."""
        self._idle_steps = [0]
        """How many steps have found no gradient. The list is empty once one has found any."""

    @classmethod
    def _settable(cls) -> Sequence[Hyperparameter]:
        """Return the hyperparameters that the user sets, and the rule does not."""
        return cls._rule_type.hyperparameters

    def _check_group(self, group: Group, options: Options, scheduled: bool = False) -> None:
        self._reader.check(group, scheduled)
        self._structure(group, options)

    @hidden_from_dynamo
    def add_param_group(self, param_group: Group) -> None:
        """Add a group as torch does. It may also set this optimizer's own options."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        options = self._table.options_for(param_group)
        values = config.cleaned(param_group, self.defaults)
        self._check_group(self.defaults | values, options)
        self._table.warn_of_near_misses([param_group], self.defaults)
        param_group.update(values)
        listed = param_group["params"]
        if not isinstance(listed, Tensor | set | list):
            listed = param_group["params"] = list(listed)
        params = [listed] if isinstance(listed, Tensor) else list(map(_unnamed, listed))
        _refuse_duplicates(params)
        for row in self._rows([self.defaults | param_group | {"params": params}], [options]):
            self._check_params(row.group["params"], row.group, row.options)
            if row.options.grad_bits:
                gradients.refuse_flat_buffers(row.group["params"])
        self._clipper.check([param_group], params)
        with self._released(params):
            super().add_param_group(param_group)
        if isinstance(listed, ParamList):
            param_group["params"] = ParamList.of(param_group["params"], listed.options)
        self._table.add(param_group, options)
        self._links.add(param_group)
        self._listed_frozen.update(id(param) for param in params if not param.requires_grad)
        hazards.take_over(params)
        self._narrowing.take_over(params)
        if getattr(self, "_is_built", True):
            self._follow_gradients()

    def _follow_gradients(self, rows: list[Row] | None = None) -> None:
        rows = rows or self._rows(self.param_groups, self._table.read(self.param_groups))
        if self._in_backward and any(row.options.grad_bits for row in rows):
            raise ValueError(gradients.IN_BACKWARD)
        self._narrowing.follow(rows, self._requests)

    @contextmanager
    def _released(self, params: list[Tensor]) -> Iterator[None]:
        """Take those that were listed while frozen out of their groups, unless the block fails."""
        moving = self._listed_frozen.intersection(map(id, params))
        before = [(group, listing(group)) for group in self.param_groups] if moving else []
        for group, lists in before:
            stays = [id(param) not in moving for param in group["params"]]
            group.update({key: list(compress(items, stays)) for key, items in lists.items()})
        try:
            yield
        except BaseException:
            for group, lists in before:
                group.update(lists)
            raise
        self._listed_frozen -= moving

    def _is_frozen(self, param: Tensor) -> bool:
        return not param.requires_grad or id(param) in self._listed_frozen

    def _rows(self, groups: list[Group], settings: list[Options]) -> list[Row]:
        return guests.rows(groups, settings, self.defaults, self._table.default)

    def _refresh(self, groups: list[Group]) -> None:
        """Bring these groups up to date for a step, or raise if none may be taken."""
        self._copies.require_unwritten()
        self._links.propagate()

    def _read_groups(self) -> tuple[list[Row], Hyper, list[Hashable]]:
        """Check and return what the groups ask of a step that starts now."""
        self._refresh(self.param_groups)
        settings = self._table.read(self.param_groups)
        rows = self._rows(self.param_groups, settings)
        hyper = self._reader.read([row.group for row in rows])
        return rows, hyper, [self._structure(row.group, row.options) for row in rows]

    def _step_requests(
        self, rows: list[Row], chosen: Iterable[bool] | None = None
    ) -> list[Request]:
        _refuse_duplicates(all_params(self.param_groups))
        self._table.warn_of_near_misses(self.param_groups, self.defaults)
        return self._requests(rows, chosen)

    def _listed_requests(self, groups: list[Group], settings: list[Options]) -> list[Request]:
        """Describe all parameters, in the groups' order and with their groups' indices."""
        rows = self._rows(groups, settings)
        found = {id(r.param): r._replace(group=rows[r.group].host) for r in self._requests(rows)}
        return [found[id(param)] for param in all_params(groups)]

    def _requests(self, rows: list[Row], chosen: Iterable[bool] | None = None) -> list[Request]:
        """Describe the chosen parameters, or all of them."""
        requests, labelled = [], zip(labels([row.group for row in rows]), chosen or repeat(True))
        for g, (group, options, _) in enumerate(rows):
            rule = self._rule(group, options)
            kinds: dict[tuple[torch.dtype, int, int], tuple[Rule, Format]] = {}
            for param, (label, is_chosen) in zip(group["params"], labelled):
                if not is_chosen:
                    continue
                if (found := kinds.get(kind := (param.dtype, param.numel(), param.dim()))) is None:
                    own = rule.for_ndim(param.dim())
                    found = kinds[kind] = own, self._format(param, own, group, options)
                requests.append(Request(param, label, g, *found, options))
        return requests


def _unnamed(param: Any) -> Any:
    return param[1] if isinstance(param, tuple) else param


def _refuse_duplicates(params: list[Tensor]) -> None:
    if len(set(map(id, params))) != len(params):
        raise ValueError(
            "A parameter is listed twice, so it would be updated twice. Remove the duplicate; "
            "model.parameters() lists tied weights once."
        )
