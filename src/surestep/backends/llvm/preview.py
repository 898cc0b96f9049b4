"""A first look at a tile's inputs, for the noise's salts and for gradients that are too large."""

import math
from dataclasses import replace
from functools import reduce

import torch

from surestep.backends.contract import Variant
from surestep.backends.llvm import halves
from surestep.backends.llvm.codecs import larger
from surestep.backends.llvm.driver import Work
from surestep.backends.llvm.simd import F32, I32, LANES, Array, Value, Variable, select
from surestep.backends.llvm.tile import TILE, Tile
from surestep.rules import tracing
from surestep.rules.declarations import ElementwiseRule
from surestep.rules.expressions import nodes
from surestep.state.formats import BLOCK


def takes_over_guard(variant: Variant) -> bool:
    """Say whether the program has a square guard that `preview` can apply in its place."""
    assert isinstance(variant.rule, ElementwiseRule)
    is_simple = {variant.grad_dtype, variant.compute_dtype} <= {torch.bfloat16, torch.float32}
    return is_simple and tracing.screened(variant.rule) in nodes(variant.program.outputs)


def preview(work: Work, tile: Tile, limit: Value | None) -> tuple[Value, Work]:
    """Return the tile's salts, and `work` with gradients that are screened at `limit`, and tame."""
    screen = None if limit is None else _Screen(work, tile, limit)
    sums = None
    for block in tile.blocks():
        if bits := _input_bits(work, block):
            sums = tile.gather(reduce(Value.__add__, bits), Value.__add__, 2 * work.order.lanes)
        if screen:
            screen.observe(block)
    total = sums() if sums else tile.function.constant(I32, 0).splat(TILE)
    salts = total.to(I32) >> (total.element.width - 16)
    return salts, replace(work, arrays=work.arrays | {"grad": screen.result()}) if screen else work


def _input_bits(work: Work, block: Value) -> list[Value]:
    """Return the bits of the noise's inputs. If all are bf16, only the upper halves count."""
    variant, places = work.variant, [block * BLOCK + offset for offset in work.order.offsets]
    keys = ["grad" if x is tracing.GRADIENT else "weight" for x in variant.noise_inputs]
    dtypes = {"grad": variant.grad_dtype, "weight": variant.weight_dtype}
    if {dtypes[key] for key in keys} == {torch.bfloat16} and not variant.format.compensated:
        return [work.arrays[key].load(at, work.order.lanes) for at in places for key in keys]
    loads = {"grad": work.gradient, "weight": work.weights.load}
    return [loads[key](at).view(I32) for at in places for key in keys]


class _Screen:
    """Does `tracing.screened` for a whole tile. Nearly always, it finds nothing to change."""

    def __init__(self, work: Work, tile: Tile, limit: Value) -> None:
        self._order, self._tile, self._limit = work.order, tile, limit
        self._grads, self._dtype = work.arrays["grad"], work.variant.grad_dtype
        self._bits = self._grads.view(I32) if self._dtype == torch.float32 else self._grads
        zero = tile.function.constant(self._bits.element, 0)
        self._doubled = Variable(tile.function, zero.splat(work.order.lanes))
        """The largest bits so far, with the sign shifted out."""

    def observe(self, block: Value) -> None:
        order = self._order
        found = (self._bits.load(block * BLOCK + at, order.lanes) << 1 for at in order.offsets)
        self._doubled.value = larger(self._doubled.value, reduce(larger, found))

    def result(self) -> Array:
        """Return the gradients, or a stand-in for this tile's."""
        function, bits = self._tile.function, self._doubled.value.reduce(larger) >> 1
        largest = (bits.to(I32) << (32 - bits.element.width)).view(F32)
        home = Variable(function, self._grads.address)
        with function.when((largest < self._limit) ^ 1, likely=False):
            home.value = self._copy().address
        return Array.at(home.value, self._grads.element)

    def _copy(self) -> Array:
        tile, first = self._tile, self._tile.first * BLOCK
        copy = tile.function.scratch(self._grads.element, TILE * BLOCK) + -first
        for at in tile.function.loop(first, first + tile.count * BLOCK, LANES):
            g = halves.widen(self._grads.load(at), self._dtype)
            finite = select(abs(g) < self._limit, g, g * 0.0)
            g = select(abs(g) < math.inf, finite, g.constant(math.nan))
            # Rounding would give a NaN whose bits are all set.
            copy[at] = g if self._dtype == torch.float32 else (g.view(I32) >> 16).to(copy.element)
        return copy
