"""What every rule shares: per-block hyperparameters and noise, and rounding the weights."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surestep.backends.contract import Span, Variant
from surestep.state import counter, halves, noise
from surestep.state.formats import BLOCK, HALF_DTYPES, RESIDUAL


class Work:
    """Blocks from any number of parameters, one a row, for a rule to update."""

    def __init__(
        self,
        variant: Variant,
        spans: list[Span],
        arrays: dict[str, Tensor],
        steps: Tensor,
        hyper: Tensor,
    ) -> None:
        self.variant, self.arrays, self._device = variant, arrays, hyper.device
        self._spans = Span(*np.array(spans, np.int64).T)
        counts = -(-np.asarray(self._spans.length) // variant.format.block)
        self._owner = np.repeat(np.arange(len(spans)), counts)
        self._index = np.arange(counts.sum()) - (counts.cumsum() - counts)[self._owner]

        # With one span, one row of coefficients serves every block.
        owner = self._owner if len(spans) > 1 else np.zeros(1, np.int64)
        self.hyper = hyper[self.column(np.asarray(self._spans.group)[owner])].unbind(-1)
        self.step_number = counter.next_step(steps)[self.column(owner)]
        self.step = self.step_number.to(hyper.dtype)
        """The number of this step, from 1."""

    def column(self, values: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(values).to(self._device).unsqueeze(1)

    @cached_property
    def block_lengths(self) -> NDArray[np.int64]:
        """How many elements of each block are real."""
        block = self.variant.format.block
        left = np.asarray(self._spans.length)[self._owner] - self._index * block
        return np.asarray(np.minimum(left, block))

    def hashes(self, salts: Tensor | int) -> Tensor:
        """Return the weight's hashes. They and the salts are [block, run of 64, 1 or 64]."""
        parts = self.variant.format.block // BLOCK
        first = np.asarray(self._spans.noise_block)[self._owner] + self._index * parts
        key = self.column(np.asarray(self._spans.noise_key)[self._owner].astype(np.int32))
        blocks = (
            self.column(first.astype(np.int32)) + torch.arange(parts, device=self._device).int()
        )
        key, step, blocks = (x.unsqueeze(-1) for x in (key, self.step_number, blocks))
        return noise.block_hashes(key, step, blocks, salts)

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
