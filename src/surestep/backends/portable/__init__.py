"""The backend of plain torch ops: the fallback on any device, and the check on the kernels."""

from typing import Any

import torch
from torch import Tensor

from surestep.backends.contract import SideData, Variant
from surestep.backends.portable import elementwise, micro_adam
from surestep.backends.portable.driver import SpanTable, Work
from surestep.rules.declarations import GRAD_SCALE
from surestep.state import counter

__all__ = ["SpanTable", "Update", "scratch_bytes"]


def _module(variant: Variant) -> Any:
    return elementwise if variant.is_elementwise else micro_adam


def scratch_bytes(variant: Variant) -> float:
    """Return the most memory that `Update.apply` holds for each element, with its arrays."""
    block = variant.format.block
    arrays = sum(stream.nbytes(block, block) for stream in variant.streams.values()) / block
    return arrays + max(float(_module(variant).temporary_bytes(variant)), 2 * arrays)


class Update:
    """One step of some parameters. What is the same for all of one's elements is computed once."""

    def __init__(
        self, variant: Variant, hyper: Tensor, counters: Tensor, may_skip: bool, side: SideData
    ) -> None:
        """`hyper` and `counters` have a row for each parameter.

        With `may_skip`, a NaN as the gradients' scale leaves all as it is, and nothing waits.
        """
        self._variant, self._counters, self._side = variant, counters, side
        self._skips = hyper[0, GRAD_SCALE].isnan() if may_skip else None
        self._numbers = counter.next_step(counters).unsqueeze(1)
        step = self._numbers.to(hyper.dtype)
        self._coefficients = _module(variant).coefficients(variant, hyper, step, side)

    def _unless_skipped(self, new: Tensor, old: Tensor) -> Tensor:
        return new if self._skips is None else torch.where(self._skips, old, new.view_as(old))

    def apply(self, spans: SpanTable, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return what is written for spans that lie one after another, or add to the sums.

        `arrays` has a matrix with one block a row for each of the variant's streams. Each span is
        padded with zeros to whole blocks, and a sampled slot is spread out among zeros. The arrays
        are not written to.
        """
        variant = self._variant
        work = Work(variant, spans, dict(arrays), self._numbers, self._coefficients, self._side)
        (elementwise.add_sums if variant.rule.side.sums else _module(variant).update)(work)
        keys = [b.key for column, b in variant.streams.items() if column not in variant.read_only]
        return {key: self._unless_skipped(work.arrays.pop(key), arrays[key]) for key in keys}

    def counters(self) -> Tensor:
        """Return the step counters as they are after the step."""
        return self._unless_skipped(counter.advanced(self._counters), self._counters)
