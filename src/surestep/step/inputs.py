"""What an optimizer hands to a step."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress, cycle, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.backends.contract import Hyper
from surestep.groups.options import Options
from surestep.rules.declarations import Rule
from surestep.sharding import shards
from surestep.sharding.ranks import Ranks
from surestep.state.formats import Format
from surestep.state.keeper import Entry

_grad_of: Callable[[Tensor], Any] = attrgetter("grad")
_TAKES_LISTS = torch.__version__ >= "2.5"


class Request(NamedTuple):
    """What the optimizer wants for one parameter."""

    param: Tensor
    label: str
    group: int
    rule: Rule
    format: Format
    options: Options


class Step:
    """One step's tensors and numbers. Each list has an item for every parameter, by position."""

    def __init__(
        self,
        params: list[Tensor],
        state: dict[Tensor, Entry],
        hyper: Hyper,
        settings: list[Hashable],
        requests: Callable[[list[bool]], list[Request]],
        grads: list[Any] | None = None,
    ) -> None:
        """`grads` stand in for the parameters' own.

        `requests` describes the chosen parameters. Its answer may depend only on `settings` and
        on the parameters' own metadata.
        """
        self.params, self.state, self.hyper = params, state, hyper
        self.settings, self.requests = settings, requests
        grads = grads or list(map(_grad_of, params))
        self.has_grad = list(map(is_not, grads, repeat(None)))
        self.mask = None if all(self.has_grad) else self.has_grad
        self.weights, self.grads = shards.local_pairs(params, grads)
        self.scale: Tensor | None = None
        """The gradients' factor, or NaN to skip the step."""
        self.clip: Callable[[Tensor], Tensor] | None = None
        """Turns the gradients' norm into that factor."""
        self.on_update: Callable[[Sequence[Tensor]], None] | None = None
        """Is told each pass's parameters once they are updated, with no signal in between."""
        self.on_end: Callable[[Step], None] | None = None
        """The same after all passes, unless the step is known to be skipped."""
        self.across_stages: Callable[[Tensor], Tensor] | None = None
        """Adds a total over ranks that hold other parameters."""
        self.replicas: Ranks | None = None
        """Ranks with the same parameters and gradients, which may share out work."""
        self.known: dict[Any, Any] = {}
        """What passes leave for later ones."""

    def mark_written(self) -> None:
        """Let autograd see writes that are made through raw addresses."""
        written = self.params if self.weights is self.params else self.params + self.weights
        if self.mask is not None:
            written = list(compress(written, cycle(self.mask)))
        if _TAKES_LISTS:
            torch.autograd.graph.increment_version(written)
        else:
            for tensor in written:
                if not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)
