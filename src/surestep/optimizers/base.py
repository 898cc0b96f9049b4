"""All that surestep's optimizers share: groups, the step, copying, saving and loading."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, compress, repeat
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep._torch_private import hidden_from_dynamo, is_called_by_zero
from surestep.backends.contract import Hyper
from surestep.optimizers import (
    config,
    foreign,
    guests,
    hazards,
    hyperparameters,
    loading,
    pairing,
    record,
    saving,
    wrappers,
)
from surestep.optimizers.clipping import Clipper, Limit, NormGroup
from surestep.optimizers.copies import Copies
from surestep.optimizers.group_table import GroupTable
from surestep.optimizers.guests import Row
from surestep.optimizers.names import names_in
from surestep.optimizers.options import Group, Members, Options
from surestep.optimizers.saving import StateDict
from surestep.optimizers.tensor_links import TensorLinks
from surestep.planning import interrupts
from surestep.planning.parameters import Request, warn_of_lost_sharing
from surestep.planning.planner import Planner
from surestep.planning.shards import local
from surestep.rules.declarations import Rule
from surestep.state import compact
from surestep.state.formats import Format
from surestep.state.keeper import Entry, Keeper

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]

_PATIENCE = 3


def all_params(groups: list[Group]) -> list[Tensor]:
    return list(chain.from_iterable([group["params"] for group in groups]))


def labels(groups: list[Group]) -> list[str]:
    """Return what messages call each parameter."""
    found = []
    for g, group in enumerate(groups):
        if (names := names_in(group)) is not None:
            found += [f"parameter '{name}'" for name in names]
        else:
            found += [f"parameter {i} of group {g}" for i in range(len(group["params"]))]
    return found


class FusedOptimizer(Optimizer):
    """A subclass supplies its rule, and a format for each parameter."""

    _rule_type: ClassVar[type[Rule]]
    _keeper: ClassVar[Keeper]
    _options_type: ClassVar[type[Options]] = Options
    _takes_model: ClassVar[bool] = False
    """Whether the constructor's first argument is a model, and not its parameters."""
    _has_matrices: ClassVar[bool] = False
    """Whether some groups may take Muon's steps."""

    def _structure(self, group: Group, options: Options) -> Hashable:
        """Check and return all of a group's keys on which `_rule` and `_format` depend."""
        raise NotImplementedError

    def _rule(self, group: Group, options: Options) -> Rule:
        return self._rule_type()

    def _format(self, param: Tensor, rule: Rule, group: Group, options: Options) -> Format:
        """It may depend on the parameter only through its dtype and its number of elements."""
        raise NotImplementedError

    def _check_members(self, params: list[Any], group: Group, options: Options) -> None:
        """Raise ValueError if a new group has parameters that its rule cannot update."""

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        """Return the group that a checkpoint's group becomes, or raise ValueError."""
        raise NotImplementedError

    def __init__(
        self,
        params: Params,
        defaults: Group,
        options: Options,
        limit: Limit,
        norm_group: NormGroup = None,
    ) -> None:
        self._start(options, is_called_by_zero())
        defaults = config.cleaned(defaults, defaults)
        self._check_group(defaults, options)
        self._links.detach_values(defaults)
        self._clipper.set_limit(limit, [])
        self._clipper.set_group(norm_group)
        super().__init__(params, defaults)

    def _start(self, default: Options, under_zero: bool) -> None:
        # These are changed in place and never rebound, since Lightning steps through a proxy.
        self._table = GroupTable(default)
        self._links = TensorLinks(self._rule_type.hyperparameters, self._table.groups)
        self._reader = hyperparameters.Reader(self._rule_type)
        self._planner = Planner(self._keeper, self._has_matrices)
        self._clipper = Clipper(under_zero)
        self._in_backward: list[hazards.Hooks] = []
        """The handle of `step_in_backward`, while that is on."""
        self._copies = Copies()
        self._listed_frozen: set[int] = set()
        """The ids of the parameters that were frozen when their group was added."""
        self._idle_steps = [0]
        """How many steps have found no gradient. The list is empty once one has found any."""

    @property
    def max_grad_norm(self) -> Limit:
        """The global norm to which each step clips the gradients, or None. It may be set."""
        return self._clipper.limit

    @max_grad_norm.setter
    def max_grad_norm(self, limit: Limit) -> None:
        if self._in_backward and config.clean("max_grad_norm", limit):
            raise ValueError(hazards.CLIPPING)
        self._clipper.set_limit(limit, all_params(self.param_groups))

    @property
    def grad_norm_group(self) -> NormGroup:
        """The process group over which `max_grad_norm` sums the norm, or None. It may be set."""
        return getattr(self._clipper.ranks, "group", None)

    @grad_norm_group.setter
    def grad_norm_group(self, group: NormGroup) -> None:
        self._clipper.set_group(group)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm before clipping. None without `max_grad_norm`, or before a step."""
        return self._clipper.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps a non-finite norm has skipped. Reading it waits for the device."""
        return int(self._clipper.skipped)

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
            self._check_members(row.group["params"], row.group, row.options)
        self._clipper.check([param_group], params)
        with self._released(params):
            super().add_param_group(param_group)
        if isinstance(listed, Members):
            param_group["params"] = Members.of(param_group["params"], listed.options)
        self._table.add(param_group, options)
        self._links.add(param_group)
        self._listed_frozen.update(id(param) for param in params if not param.requires_grad)
        hazards.take_over(params)

    @contextmanager
    def _released(self, params: list[Tensor]) -> Iterator[None]:
        """Take those that were listed while frozen out of their groups, unless the block fails."""
        moving = self._listed_frozen.intersection(map(id, params))
        before = [(group, _members(group)) for group in self.param_groups] if moving else []
        for group, members in before:
            stays = [id(param) not in moving for param in group["params"]]
            group.update({key: list(compress(items, stays)) for key, items in members.items()})
        try:
            yield
        except BaseException:
            for group, members in before:
                group.update(members)
            raise
        self._listed_frozen -= moving

    def _is_frozen(self, param: Tensor) -> bool:
        return not param.requires_grad or id(param) in self._listed_frozen

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._update()
        finally:
            for hooks in self._in_backward:
                hooks._release_signals()
        return loss

    # The kernel is already fused. Hidden from Dynamo, a changing lr cannot cause a recompile.
    @hidden_from_dynamo
    def _update(self) -> None:
        clipper = self._clipper
        with torch.no_grad():
            rows, hyper, structures = self._read_groups()
            params = all_params([row.group for row in rows])
            clipper.check(self.param_groups, params)
            clipper.check_ranks(params)
            if self._idle_steps:
                self._watch_for_gradients(params)
            grads = None
            for hooks in self._in_backward:
                grads = hooks._finish_step(params, rows, hyper, structures)
            self._planner.step(
                params,
                self.state,
                hyper,
                [*((len(row.group["params"]), row.options) for row in rows), *structures],
                partial(self._step_requests, rows),
                None if clipper.limit is None else partial(clipper.scale, self._not_finite),
                grads=grads,
            )

    def _watch_for_gradients(self, params: list[Tensor]) -> None:
        if any(param.grad is not None for param in params):
            self._idle_steps.clear()
        elif any(param.numel() for param in params):  # A rank may hold only empty shards.
            self._idle_steps[0] += 1
            if self._idle_steps[0] == _PATIENCE:
                warnings.warn(
                    f"None of this optimizer's parameters has had a gradient in its first "
                    f"{_PATIENCE} steps, so nothing is training. Build it after the model is "
                    "complete, with its adapters and wrappers, and call backward() before step().",
                    stacklevel=2,
                )

    def _not_finite(self) -> list[str]:
        """Name the parameters whose gradients are not finite on this rank."""
        groups = self.param_groups
        grads = zip(labels(groups), (param.grad for param in all_params(groups)))
        return [label for label, g in grads if g is not None and not local(g).isfinite().all()]

    def _rows(self, groups: list[Group], settings: list[Options]) -> list[Row]:
        return guests.rows(groups, settings, self.defaults, self._table.default)

    def _read_groups(self) -> tuple[list[Row], Hyper, list[Hashable]]:
        """Check and return what the groups ask of a step that starts now."""
        self._copies.require_unwritten()
        settings = self._table.read(self.param_groups)
        self._links.propagate()
        rows = self._rows(self.param_groups, settings)
        hyper = self._reader.read([row.group for row in rows])
        return rows, hyper, [self._structure(row.group, row.options) for row in rows]

    @hidden_from_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients as torch does."""
        if set_to_none:
            super().zero_grad()
        else:
            # With `fused` or `foreach` torch zeroes a list at once, which fails on mixed meshes.
            for param in all_params(self.param_groups):
                if (grad := param.grad) is not None:
                    (grad.requires_grad_(False) if grad.is_leaf else grad.detach_()).zero_()
        for hooks in self._in_backward:
            hooks._after_zero_grad()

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
        requests, members = [], zip(labels([row.group for row in rows]), chosen or repeat(True))
        for g, (group, options, _) in enumerate(rows):
            rule = self._rule(group, options)
            how = (
                options.backend,
                options.weight_rounding,
                options.seed,
                options.compact_checkpoints,
            )
            formats: dict[tuple[torch.dtype, int], Format] = {}
            for param, (label, is_chosen) in zip(group["params"], members):
                if not is_chosen:
                    continue
                if (form := formats.get(kind := (param.dtype, param.numel()))) is None:
                    form = formats[kind] = self._format(param, rule, group, options)
                requests.append(Request(param, label, g, rule, form, *how))
        return requests

    @hidden_from_dynamo
    def state_dict(self) -> StateDict:
        """Return the state as torch does, in a form that does not depend on the backend."""
        settings = self._table.read(self.param_groups)
        self._links.propagate()

        def to_saved_form(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
            # Tensors from inference mode have no version, so a write to a copy would go unseen.
            with torch.inference_mode(False), torch.no_grad():
                requests = self._listed_requests(self.param_groups, settings)
                saved = saving.save(state_dict, requests, self._keeper, self._copies)
            if not self._clipper.under_zero:  # Which counts the ids, and saves groups of its own.
                saving.add_guards(saved)
            return record.attached(saved, settings, self._clipper.limit)

        # As the first hook, so that the user's hooks see the saved form.
        with self.register_state_dict_post_hook(to_saved_form, prepend=True):
            return super().state_dict()

    @hidden_from_dynamo
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint, or refuse it and change nothing.

        Hyperparameters come from the checkpoint. The options and `max_grad_norm` stay as they are,
        and the state is converted to suit them. The checkpoint may be in torch's form or the
        compact one, or be from bitsandbytes or torchao. Where both sides have names, those decide
        which parameter gets which state.
        """
        if not isinstance(state_dict, dict):
            raise loading.refusal(f"it is a {type(state_dict).__name__}, not a dict.")
        recorded, commit = record.Record(state_dict), ExitStack()
        old_groups: list[Group] = []
        settings: list[Options] = []
        state: dict[Tensor, Entry] = {}

        # torch would cast the state to the weights' dtypes. So it is taken out after the user's
        # pre-hooks, and put in before their post-hooks.
        def take_out(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
            saved, live = loading.saved_groups(state_dict), self.param_groups
            try:
                pairs, moved = pairing.paired(
                    saved, live, self._table.read(live), state_dict["state"], self._is_frozen
                )
                recorded.check_moves(moved)
                old_groups.extend(pair.live for pair in pairs)
                settings.extend(pair.options for pair in pairs)
                changes = recorded.compare(pairs, self._clipper.limit)
                groups = self._checked_groups(state_dict["state"], pairs)
            except ValueError as error:
                raise loading.refusal(str(error)) from None
            live = [new | _members(old) for new, old in zip(groups, old_groups)]
            with torch.no_grad():
                requests = self._listed_requests(live, settings)
                entries, others = loading.checked_entries(
                    state_dict, groups, requests, self._keeper
                )
                for request, entry in entries:
                    state[request.param] = loading.live_entry(request, entry, self._keeper)
            record.warn_of_changes(changes)
            if moved:
                warnings.warn(
                    f"This checkpoint has other parameter groups, with '{moved[0]}' for example in "
                    "another. The optimizer takes its groups, so that the run goes on as it was.",
                    stacklevel=2,
                )
            for request in requests:
                entry = self.state.get(request.param, {})
                warn_of_lost_sharing(request.label, entry, self._keeper.keys)
            # All that can fail or take long is done, and nothing has changed yet.
            commit.enter_context(interrupts.Hold())
            self.param_groups[:] = old_groups
            return {**state_dict, "state": others, "param_groups": groups}

        def put_in(optimizer: Optimizer) -> None:
            self.state.update(state)
            with torch.no_grad():
                for group, options in zip(self.param_groups, settings):
                    self._table.add(group, options)
                self._links.follow_load(old_groups, self.param_groups)
            self._copies.forget()
            for hooks in self._in_backward:
                hooks._abandon_step()
            commit.close()

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
            commit,
        ):
            super().load_state_dict(state_dict)

    def _checked_groups(self, state: dict[Any, Any], pairs: list[pairing.Pair]) -> list[Group]:
        """Return the groups that the saved ones become, or raise ValueError."""
        groups, needed = [], {each.key for each in self._rule_type.hyperparameters}
        is_bitsandbytes = foreign.is_bitsandbytes(state, [pair.saved for pair in pairs])
        for _, saved, live, options in pairs:
            loading.check_values(saved, self.defaults)
            if is_bitsandbytes:
                saved = foreign.bitsandbytes_group(saved, self._rule_type)
                loading.check_values(saved, self.defaults)
            foreign.refuse_other_rules(saved, live)
            group = self._loaded_group(saved, live)
            if missing := needed - saved.keys():
                raise ValueError(f"a group lacks {sorted(missing)}, so it is another optimizer's.")
            group |= config.cleaned(group, self.defaults)
            check = partial(self._check_group, options=options, scheduled=True)
            check(group)
            self._links.check_load(live, group, check)
            self._clipper.check([group], [])
            options.remove_from(group)
            if group.pop(compact.VERSION_KEY, None) and "fused" in live:
                group["fused"] = live["fused"]
            if "param_names" in live:
                group["param_names"] = live["param_names"]
            self._links.detach_values(group)
            groups.append(group)
        return groups

    def __getstate__(self) -> dict[str, Any]:
        # Plain data, so that a pickle depends on the names of few private classes.
        settings = self._table.read(self.param_groups)
        extra = {
            "options": [dict(vars(each)) for each in (self._table.default, *settings)],
            "unlisted": [(g, dict(vars(o))) for g, o in self._table.unlisted(self.param_groups)],
            "links": self._links.export(),
            "clipping": self._clipper.export(),
        }
        return {**super().__getstate__(), "surestep": extra}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        extra = state.pop("surestep", None)
        super().__setstate__(state)
        if extra is None:
            return
        for fields in [*extra["options"], *(each[1] for each in extra.get("unlisted", ()))]:
            fields["backend"] = fields["backend"].replace("numba", "llvm")
        default, *options = (self._options_type(**fields) for fields in extra["options"])
        self._start(default, under_zero=False)
        vars(self._clipper).update(extra.get("clipping", {}))
        for group, fields, *_ in extra.get("unlisted", ()):  # 0.2.0 has a third item.
            self._table.add(group, self._options_type(**fields))
        for arguments in zip(self.param_groups, options):
            self._table.add(*arguments)
        self._links.restore(extra["links"])
        for param, entry in self.state.items():
            if isinstance(param, Tensor):
                self.state[param] = self._keeper.upgraded(entry, tuple(local(param).shape))


def require_ours(optimizer: object, caller: str) -> FusedOptimizer:
    """Return the optimizer inside any wrappers. The innermost, since Lightning's poses as ours."""
    found = [each for each in wrappers.layers(optimizer) if isinstance(each, FusedOptimizer)]
    if not found:
        *_, innermost = wrappers.layers(optimizer)
        raise TypeError(
            f"{caller}() takes one of surestep's optimizers, not {type(innermost).__name__}. "
            "If a library has wrapped yours, pass the one inside."
        )
    return found[-1]


def _unnamed(param: Any) -> Any:
    return param[1] if isinstance(param, tuple) else param


def _members(group: Group) -> Group:
    return {key: group[key] for key in ("params", "param_names") if key in group}


def _refuse_duplicates(params: list[Tensor]) -> None:
    if len(set(map(id, params))) != len(params):
        raise ValueError(
            "A parameter is listed twice, so it would be updated twice. Remove the duplicate; "
            "model.parameters() lists tied weights once."
        )
