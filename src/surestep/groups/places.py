"""Find one parameter's settings, in a time that does not depend on how many there are."""

from typing import Any, NamedTuple

from torch import Tensor

from surestep.groups import guests
from surestep.groups.guests import Row
from surestep.groups.names import labels
from surestep.groups.options import Group, Guests
from surestep.groups.table import GroupTable


class _Place(NamedTuple):
    group: int
    position: int
    label: str
    party: Guests | None


class Places:
    def __init__(self) -> None:
        self._places: dict[int, _Place] = {}
        self.planners: dict[int, Any] = {}
        """For each parameter, by its id."""

    def find(self, param: Tensor, groups: list[Group], table: GroupTable) -> _Place:
        if not self._is_current(param, groups):
            names, settings = iter(labels(groups)), table.read(groups)
            self.planners, self._places = (
                {},
                {
                    id(each): _Place(g, i, next(names), party)
                    for g, (group, options) in enumerate(zip(groups, settings))
                    for i, (each, party) in enumerate(
                        zip(group["params"], guests.parties(group, options))
                    )
                },
            )
        if id(param) not in self._places:
            raise ValueError(
                "step_parameter was given a parameter that is in none of this optimizer's groups. "
                "Call the optimizer that has it, or add it with add_param_group."
            )
        return self._places[id(param)]

    def _is_current(self, param: Tensor, groups: list[Group]) -> bool:
        try:
            g, i, *_ = self._places[id(param)]
            return groups[g]["params"][i] is param
        except LookupError:
            return False


def row_of(place: _Place, groups: list[Group], table: GroupTable, defaults: Group) -> Row:
    """Return the settings of the parameter in this place, with it alone listed."""
    host = groups[place.group]
    options = table.options_of(host) or table.read(groups)[place.group]
    if place.party:
        host, options = guests.settings_of(host, options, place.party, defaults, table.default)
    alone = {"params": [host["params"][place.position]], "param_names": ()}
    return Row(host | alone, options, place.group)
