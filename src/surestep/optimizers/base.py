"""All that surestep's optimizers share: groups, the step, copying, saving and loading."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict
from functools import partial
from itertools import chain, repeat
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep._torch_private import hidden_from_dynamo, is_called_by_zero
from surestep.backends.contract import Hyper
from surestep.optimizers import checkpoint, hazards, hyperparameters, options
from surestep.optimizers.checkpoint import StateDict
from surestep.optimizers.clipping import Clipper, Limit
from surestep.optimizers.options import Group, Options, OptionTable
from surestep.optimizers.tensor_links import TensorLinks, detach_values
from surestep.planning import slots
from surestep.planning.planner import Planner
from surestep.state.formats import Format
from surestep.state.keeper import Entry, Keeper

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


def all_params(groups: list[Group]) -> list[Tensor]:
    return list(chain.from_iterable([group["params"] for group in groups]))


class FusedOptimizer(Optimizer):
    """A subclass supplies the meaning of its groups' keys, and a format for each parameter."""

    _keeper: ClassVar[Keeper]
    _columns: ClassVar[tuple[hyperparameters.Column, ...]]

    def _row(self, group: Group) -> tuple[Any, ...]:
        """Return the group's row of the hyperparameter table."""
        raise NotImplementedError

    def _structure(self, group: Group, own: Options) -> Hashable:
        """Check and return the group's settings that decide the format of its state."""
        raise NotImplementedError

    def _format(self, param: Tensor, group: Group, own: Options) -> Format:
        raise NotImplementedError

    def _has_l2(self, group: Group) -> bool:
        """Say whether decay joins the gradient. `_structure` must cover what this depends on."""
        return False

    def _loaded_group(self, saved: Group, live: Group) -> Group:
        """Return the group that a checkpoint's group becomes, or raise ValueError."""
        raise NotImplementedError

    def __init__(self, params: Params, defaults: Group, own: Options, limit: Limit) -> None:
        self._check_group(defaults, own)
        detach_values(defaults)
        self._start(own, is_called_by_zero())
        self._clipper.set_limit(limit, [])
        super().__init__(params, defaults)

    def _start(self, default: Options, under_zero: bool) -> None:
        # These are changed in place and never rebound, since Lightning steps through a proxy.
        self._options = OptionTable(default)
        self._links = TensorLinks()
        self._reader = hyperparameters.Reader(self._columns)
        self._planner = Planner(self._keeper)
        self._clipper = Clipper(under_zero)
        self._in_backward: list[hazards.Hooks] = []
        """The handle of `step_in_backward`, while that is on."""

    @property
    def max_grad_norm(self) -> Limit:
        """The global norm to which each step clips the gradients, or None. It may be set."""
        return self._clipper.limit

    @max_grad_norm.setter
    def max_grad_norm(self, limit: Limit) -> None:
        if limit is not None and self._in_backward:
            raise ValueError(hazards.CLIPPING)
        self._clipper.set_limit(limit, all_params(self.param_groups))

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm before clipping. None without `max_grad_norm`, or before a step."""
        return self._clipper.norm

    @property
    def skipped_steps(self) -> int:
        """How many steps a non-finite norm has skipped. Reading it waits for the device."""
        return int(self._clipper.skipped)

    def _check_group(self, group: Group, own: Options, scheduled: bool = False) -> None:
        hyperparameters.check(self._columns, self._row(group), scheduled)
        self._structure(group, own)

    @hidden_from_dynamo
    def add_param_group(self, param_group: Group) -> None:
        """Add a group as torch does. It may also set this optimizer's own options."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        known = self._options.read(self.param_groups)
        own = self._options.default.with_overrides(param_group)
        self._check_group({**self.defaults, **param_group}, own)
        listed = param_group["params"]
        if not isinstance(listed, Tensor | set):
            listed = param_group["params"] = list(listed)
        params = [listed] if isinstance(listed, Tensor) else list(map(_unnamed, listed))
        _refuse_duplicates(params)
        self._clipper.check([param_group], params)
        if not options.NAMES.isdisjoint(param_group):
            # The options are about to be taken out, and the caller may use this dict again.
            param_group = dict(param_group)
        super().add_param_group(param_group)
        self._options.assign(self.param_groups, [*known, own])
        self._links.add(param_group)
        hazards.take_over(params)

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
        self._update()
        return loss

    # The kernel is already fused. Hidden from Dynamo, a changing lr cannot cause a recompile.
    @hidden_from_dynamo
    def _update(self) -> None:
        groups, params, clipper = self.param_groups, all_params(self.param_groups), self._clipper
        with torch.no_grad():
            clipper.check(groups, params)
            own, hyper, structures = self._read_groups()
            for hooks in self._in_backward:
                hooks._finish_step(params, hyper.values)
            self._planner.step(
                params,
                self.state,
                hyper,
                [*(len(group["params"]) for group in groups), *own, *structures],
                lambda chosen: self._requests(groups, own, chosen),
                None if clipper.limit is None else clipper.scale,
            )

    def _read_groups(self) -> tuple[list[Options], Hyper, list[Hashable]]:
        """Check and return what the groups ask of a step that starts now."""
        groups = self.param_groups
        own = self._options.read(groups)
        self._links.propagate()
        hyper = self._reader.read(map(self._row, groups))
        return own, hyper, list(map(self._structure, groups, own))

    @hidden_from_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients as torch does."""
        if set_to_none:
            super().zero_grad()
            return
        # With `fused` or `foreach` torch zeroes a list in one call, which fails on a mix of meshes.
        for param in all_params(self.param_groups):
            if (grad := param.grad) is not None:
                (grad.requires_grad_(False) if grad.is_leaf else grad.detach_()).zero_()

    def _requests(
        self, groups: list[Group], own: list[Options], chosen: Iterable[bool] | None = None
    ) -> list[slots.Request]:
        """Describe the chosen parameters, or all of them."""
        _refuse_duplicates(all_params(groups))
        places = [(g, i) for g, group in enumerate(groups) for i in range(len(group["params"]))]
        requests = []
        for position, ((g, i), is_chosen) in enumerate(zip(places, chosen or repeat(True))):
            if not is_chosen:
                continue
            group, param = groups[g], groups[g]["params"][i]
            names = group.get("param_names", ())
            label = f"parameter '{names[i]}'" if i < len(names) else f"parameter {i} of group {g}"
            form = self._format(param, group, own[g])
            how = own[g].backend, own[g].weight_rounding, own[g].seed, self._has_l2(group)
            requests.append(slots.Request(param, label, g, position, form, *how))
        return requests

    @hidden_from_dynamo
    def state_dict(self) -> StateDict:
        """Return the state as torch does, in a form that does not depend on the backend."""
        own = self._options.read(self.param_groups)
        self._links.propagate()

        def to_saved_form(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
            with torch.no_grad():
                requests = self._requests(self.param_groups, own)
                return checkpoint.save(state_dict, requests, self._keeper)

        # As the first hook, so that the user's hooks see the saved form.
        with self.register_state_dict_post_hook(to_saved_form, prepend=True):
            return super().state_dict()

    @hidden_from_dynamo
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint, or refuse it and change nothing.

        Hyperparameters come from the checkpoint. `backend`, `state_bits`, `weight_rounding` and
        `seed` stay as they are, and the state is converted to suit them.
        """
        if not isinstance(state_dict, dict):
            raise checkpoint.refusal(f"it is a {type(state_dict).__name__}, not a dict.")
        old_groups: list[Group] = []
        own: list[Options] = []
        entries: list[tuple[slots.Request, Entry]] = []

        # torch would cast the state to the weights' dtypes. So it is taken out after the user's
        # pre-hooks, and put in before their post-hooks, when the old state has been freed.
        def take_out(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
            old_groups.extend(self.param_groups)
            own.extend(self._options.read(old_groups))
            groups = self._checked_groups(state_dict, own)
            live = [{**new, **_members(old)} for new, old in zip(groups, old_groups)]
            with torch.no_grad():
                requests = self._requests(live, own)
                found, others = checkpoint.checked_entries(state_dict, requests, self._keeper)
            entries.extend(found)
            return {**state_dict, "state": others, "param_groups": groups}

        def put_in(optimizer: Optimizer) -> None:
            self._options.assign(self.param_groups, own)
            for hooks in self._in_backward:
                hooks._abandon_step()
            with torch.no_grad():
                self._links.follow_load(old_groups, self.param_groups)
                for request, entry in entries:
                    self.state[request.param] = slots.make_state(request, entry, self._keeper)

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked_groups(self, state_dict: StateDict, own: list[Options]) -> list[Group]:
        checkpoint.check_structure(state_dict, self.param_groups)
        groups = []
        for saved, live, own_options in zip(state_dict["param_groups"], self.param_groups, own):
            try:
                if missing := {"lr", "betas", "eps", "weight_decay"} - saved.keys():
                    raise ValueError(
                        f"a group lacks {sorted(missing)}, so it is another optimizer's."
                    )
                checkpoint.check_values(saved, self.defaults)
                group = self._loaded_group(saved, live)
                check = partial(self._check_group, own=own_options, scheduled=True)
                check(group)
                self._links.check_load(live, group, check)
                self._clipper.check([group], [])
            except ValueError as error:
                raise checkpoint.refusal(str(error)) from None
            options.remove_from(group)
            detach_values(group)
            groups.append(group)
        return groups

    def __getstate__(self) -> dict[str, Any]:
        # Plain data only, so that a pickle does not depend on the names of private classes.
        own = [self._options.default, *self._options.read(self.param_groups)]
        extra = {
            "options": list(map(asdict, own)),
            "links": self._links.export(),
            "clipping": dict(vars(self._clipper), skipped=self._clipper.skipped.clone()),
        }
        return {**super().__getstate__(), "surestep": extra}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        extra = state.pop("surestep", None)
        super().__setstate__(state)
        if extra is not None:
            default, *own = (Options(**fields) for fields in extra["options"])
            self._start(default, under_zero=False)
            vars(self._clipper).update(extra.get("clipping", {}))
            self._options.assign(self.param_groups, own)
            self._links.restore(extra["links"])


def require_ours(optimizer: Optimizer, caller: str) -> FusedOptimizer:
    if not isinstance(optimizer, FusedOptimizer):
        raise TypeError(
            f"{caller}() takes one of surestep's optimizers, not {type(optimizer).__name__}. "
            "If a library has wrapped yours, pass the one inside."
        )
    return optimizer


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
