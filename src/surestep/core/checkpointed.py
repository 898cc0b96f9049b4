"""The second layer of the base class: saving, loading and pickling, through torch's hooks."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep._torch_private import hidden_from_dynamo
from surestep.checkpoint import foreign, loading, migrations, pairing, record, saving
from surestep.checkpoint.saving import StateDict
from surestep.core.grouped import GroupedOptimizer
from surestep.groups import config
from surestep.groups.names import listing
from surestep.groups.options import Group, Options
from surestep.sharding.shards import local
from surestep.state import compact
from surestep.state.keeper import Entry
from surestep.step import interrupts
from surestep.step.live_state import slab_for, warn_of_lost_sharing

_SCHEDULERS = (
    " Their number differs too, which a scheduler that exists already cannot follow. Build it "
    "after this load, or build the saved run's groups. For MuonAdamW, overrides= does that."
)


class CheckpointedOptimizer(GroupedOptimizer):
    def _loaded_group(self, saved: Group, live: Group) -> Group:
        """Return the group that a checkpoint's group becomes, or raise ValueError."""
        raise NotImplementedError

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
            live = [new | listing(old) for new, old in zip(groups, old_groups)]
            with torch.no_grad():
                requests = self._listed_requests(live, settings)
                entries, others = loading.checked_entries(
                    state_dict, groups, requests, self._keeper
                )
                slab = slab_for((request, request.format.keys) for request, _ in entries)
                for request, entry in entries:
                    state[request.param] = loading.live_entry(request, entry, self._keeper, slab)
            record.warn_of_changes(changes)
            if moved:
                warnings.warn(
                    f"This checkpoint has other parameter groups, with '{moved[0]}' for example in "
                    "another. The optimizer takes its groups, so that the run goes on as it was."
                    + _SCHEDULERS
                    * (len(groups) != len(self.param_groups)),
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
                hooks.abandon_step()
            commit.close()

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
            commit,
        ):
            super().load_state_dict(state_dict)

    def _checked_groups(self, state: dict[Any, Any], pairs: list[pairing.Pair]) -> list[Group]:
        """Return the groups that the saved ones become, or raise ValueError."""
        groups, needed = [], {each.key for each in self._settable()}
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
        extra = migrations.pickled_settings(extra)
        default, *options = (self._options_type(**fields) for fields in extra["options"])
        self._start(default, under_zero=False)
        vars(self._clipper).update(extra["clipping"])
        for group, fields in extra["unlisted"]:
            self._table.add(group, self._options_type(**fields))
        for arguments in zip(self.param_groups, options):
            self._table.add(*arguments)
        self._links.restore(extra["links"])
        for param, entry in self.state.items():
            if isinstance(param, Tensor):
                self.state[param] = migrations.pickled_state(entry, self._rule_type, local(param))
        self._follow_gradients()
