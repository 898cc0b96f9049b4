"""What every rule shares: per-block hyperparameters and noise, and rounding the weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from surestep.backends import devices
from surestep.backends.contract import SideData, Span, Variant, table_of
from surestep.state import halves, noise
from surestep.state.formats import BLOCK, HALF_DTYPES, RESIDUAL, Format, MicroFormat

_ROW, _FIRST_BLOCK, _END_BLOCK, _LENGTH, _NOISE_KEY, _NOISE_BLOCK, _LAST_KEEP, _PHASE = range(8)


class SpanTable:
    """Spans on their device. Making it may wait for the device, and using it never does."""

    def __init__(self, form: Format, spans: Sequence[Span], device: torch.device) -> None:
        lengths, _, keys, noise_blocks, _, rows, starts, phases, *_ = table_of(spans).T
        counts = -(-lengths // form.block)
        ends, density = counts.cumsum(), form.density if isinstance(form, MicroFormat) else 0
        keep = np.ceil(density * ((lengths - 1) % form.block + 1)).astype(np.int64)
        phases = (phases + starts) % form.every
        self.spans, self.offsets = spans, ((ends - counts) * form.block).tolist()
        fields = np.stack([rows, ends - counts, ends, lengths, keys, noise_blocks, keep, phases])
        self.blocks, self.only_row = int(ends[-1]), int(rows[0]) if len(rows) == 1 else None
        self._fields = torch.from_numpy(fields.astype(np.int32)).to(device)

    def by_block(self) -> tuple[Tensor, Tensor]:
        """Return each block's place in its span, and that span's fields, as columns."""
        fields, device = devices.in_use(self._fields), self._fields.device
        places = torch.arange(self.blocks, dtype=torch.int32, device=device)
        if self.only_row is None:
            fields = fields.index_select(1, torch.bucketize(places, fields[_END_BLOCK], right=True))
            places = places - fields[_FIRST_BLOCK]
        return places.unsqueeze(1), fields.unsqueeze(2)


class Work:
    """Blocks from any number of parameters, one a row, for a rule to update."""

    def __init__(
        self,
        variant: Variant,
        spans: SpanTable,
        arrays: dict[str, Tensor],
        step_numbers: Tensor,
        coefficients: Tensor,
        side: SideData,
    ) -> None:
        self.side = side
        self.variant, self.arrays, self.device = variant, arrays, coefficients.device
        self.spans, self._step_numbers = spans, step_numbers
        self._table = coefficients

    @cached_property
    def _blocks(self) -> tuple[Tensor, Tensor]:
        return self.spans.by_block()

    @property
    def _places(self) -> Tensor:
        return self._blocks[0]

    @property
    def _fields(self) -> Tensor:
        return self._blocks[1]

    def coefficients(self) -> Iterator[Tensor]:
        """Yield each as a column. A program that needs none costs no launch."""
        yield from self._by_block(self._table).unsqueeze(1).unbind(2)

    def _by_block(self, rows: Tensor) -> Tensor:
        """Return each block's row of a table of parameters, or the one row that serves all."""
        if (only := self.spans.only_row) is not None:
            return rows[only : only + 1]
        return rows.index_select(0, self._fields[_ROW, :, 0])

    @cached_property
    def step_number(self) -> Tensor:
        """The number of this step, from 1."""
        return self._by_block(self._step_numbers)

    @cached_property
    def block_lengths(self) -> Tensor:
        """How many elements of each block are real."""
        block = self.variant.format.block
        return (self._fields[_LENGTH] - self._places * block).clamp(max=block)

    @property
    def last_keep(self) -> Tensor:
        """How many entries MicroAdam keeps of the last block of each block's span."""
        return self._fields[_LAST_KEEP]

    def is_sampled(self, every: int) -> Tensor:
        """Return 1 for the elements that a sampled slot keeps, and 0 for the others."""
        lanes = torch.arange(BLOCK, dtype=torch.int32, device=self.device)
        return ((self._fields[_PHASE] + self._places * BLOCK + lanes) % every == 0).to(torch.int32)

    def hashes(self, salts: Tensor | int) -> Tensor:
        """Return the weight's hashes. They and the salts are [block, run of 64, 1 or 64]."""
        parts = self.variant.format.block // BLOCK
        first = self._fields[_NOISE_BLOCK] + self._places * parts
        blocks = first + torch.arange(parts, dtype=torch.int32, device=self.device)
        key, step = self._fields[_NOISE_KEY], self.step_number
        return noise.block_hashes(key[..., None], step[..., None], blocks[..., None], salts)

    def noise(self, hashes: Tensor) -> Tensor:
        """Return each element's noise, with one block a row."""
        return (hashes ^ noise.element_noise(hashes.new_zeros(()))).flatten(1)

    def narrow(self, *values: Tensor) -> list[Tensor]:
        """Convert values to the precision of the arithmetic."""
        return [value.to(self.variant.compute_dtype) for value in values]

    def load_weights(self) -> Tensor:
        if self.variant.format.compensated:
            return halves.join(self.arrays["weight"], self.arrays[RESIDUAL])
        return self.arrays["weight"].to(self.variant.compute_dtype)

    def store_weights(self, w: Tensor, hashes: Callable[[], Tensor]) -> None:
        dtype = self.variant.weight_dtype
        if self.variant.format.compensated:
            w, self.arrays[RESIDUAL] = halves.split(
                w, dtype, noise.for_weight(self.noise(hashes()))
            )
        elif self.variant.stochastic:
            w = halves.round_stochastic(w, dtype, noise.for_weight(self.noise(hashes())))
        elif dtype in HALF_DTYPES:
            w = halves.round_nearest(w, dtype)
        self.arrays["weight"] = w
