"""What a plan remembers of one parameter. It holds no tensor, so it keeps no memory alive."""

from typing import Any, NamedTuple

from torch import Tensor

from surestep._torch_private import MetadataGuard, matches, metadata_guard
from surestep.backends.contract import Span
from surestep.planning.norm import Measured
from surestep.planning.parameters import Checked, Route
from surestep.state.formats import Format
from surestep.state.keeper import Entry
from surestep.state.layout import Layout, extent


class Window(NamedTuple):
    """A run of a parameter, for which scratch stands in for the weight or for the gradient.

    A pass that writes scratch in place of the weight does not end the step, and leaves its counter.
    """

    column: int
    start: int
    stop: int
    place: int
    """Where the run starts in the scratch."""


class Traits(NamedTuple):
    """All but the addresses. Parameters of one shape and format mostly share this."""

    route: Route
    format: Format
    layout: Layout
    guard: MetadataGuard
    """For the weight, each of the format's keys, and the gradient."""
    encodings: tuple[Any, ...]
    """For each of those keys, or None where it is a plain tensor."""
    grad_extent: int
    grad_itemsize: int


class Member(NamedTuple):
    position: int
    """Its index among all the parameters of a step, with or without a gradient."""
    turn: int
    traits: Traits
    span: Span
    pointers: tuple[int, ...]
    """Those of the weight and of each key's tensor."""
    measured: Measured | None
    window: Window | None = None


def written_tensors(form: Format, weight: Tensor, entry: Entry) -> list[Tensor]:
    """Return the weight, and the tensor that holds each of the format's keys."""
    coded = form.coded_keys
    return [weight, *[entry[key].packed if key in coded else entry[key] for key in form.keys]]


def pointers_of(tensors: list[Tensor], route: Route) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, tensors)) if route.addressable else ()


def remember(
    checked: list[Checked], positions: list[int], turns: list[int], measured: list[Any]
) -> list[Member]:
    """Return a member for each parameter, whose state must be ready."""
    members = []
    latest: dict[tuple[int, ...], Traits] = {}
    for each, position, turn, measure in zip(checked, positions, turns, measured):
        form, layout = each.request.format, each.layout
        tensors = written_tensors(form, each.weight, each.entry)
        # Keyed by identity: these are slow to hash, and similar parameters share the objects.
        traits = latest.get(key := (id(each.route), id(form), id(layout)))
        if traits is None or not matches(traits.guard, *tensors, each.grad):
            traits = latest[key] = Traits(
                each.route,
                form,
                layout,
                metadata_guard([*tensors, each.grad]),
                tuple(getattr(each.entry[name], "encoding", None) for name in form.keys),
                extent(each.grad),
                each.grad.itemsize if layout.numel else 0,
            )
        pointers = pointers_of(tensors, each.route)
        members.append(Member(position, turn, traits, each.span, pointers, measure))
    return members
