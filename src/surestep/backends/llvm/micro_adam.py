"""MicroAdam's update rule for the CPU. A block is read once, and worked on in scratch."""

import math
from functools import reduce

import torch

from surestep.backends.llvm import halves
from surestep.backends.llvm.driver import Work
from surestep.backends.llvm.noise import FOR_WEIGHT
from surestep.backends.llvm.selection import Selection
from surestep.backends.llvm.simd import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Array,
    Function,
    Value,
    Variable,
    concatenate,
    fma,
    maximum,
    minimum,
    select,
)
from surestep.state.formats import (
    BLOCK,
    BOUNDS,
    ERROR,
    INDICES,
    SMALLEST_RANGE,
    TIE_BREAK,
    VALUES,
    MicroFormat,
)


def update(function: Function, work: Work) -> None:
    """Emit the code that takes one step on `work`."""
    form, hyper = work.variant.format, work.hyper
    assert isinstance(form, MicroFormat)
    scale, sign, lr, beta1, beta2, eps, weight_decay, alpha = (
        hyper[column] for column in range(work.variant.rule.width())
    )
    decay, descent = work.narrow(1.0 - lr * weight_decay, -lr)
    clip, eps, betas = (scale * sign).to(F32), eps.to(F32), (beta1, beta2)
    shares = [(1.0 - beta) / (1.0 - beta.intrinsic("pow", work.step)) for beta in betas]
    newest = (work.step.to(I64) - 1) % form.window
    keep = (work.block_length.to(F64) * form.density).intrinsic("ceil").to(I32)
    a, m, v = (function.scratch(F32, form.block) for _ in range(3))
    for moment in (m, v):
        function.zero_bytes(moment.address, 4 * form.block)
    half = (work.step.to(I32) & 1).to(F32) * (2 * TIE_BREAK) + (0.5 - TIE_BREAK)
    zero = eps.constant(0.0)

    for block in function.loop(0, work.blocks):
        first = block * form.block
        error = _Error(function, form, work.block_of(ERROR, block), work.block_of(BOUNDS, block))
        ring = _Ring(function, form, work.block_of(INDICES, block), work.block_of(VALUES, block))

        selection = Selection(function, form.block, form.keep)
        for run in function.loop(0, form.block, BLOCK):
            for offset in range(0, BLOCK, LANES):
                at = run + offset
                a[at] = x = work.gradient(first + at).to(F32) * clip + error.load(run, offset)
                selection.observe(at, x)
        with function.when(work.block_length < form.block):
            for position in function.loop(work.block_length, form.block):
                a[position] = zero
            selection.forget()
            for at in function.loop(0, form.block, LANES):
                selection.observe(at, a.load(at))

        ring.clear(newest)
        for rank, position in selection.largest(a, keep):
            ring.put(newest, rank, position, a[position])
            a[position] = zero
        ring.add_to(m, v, newest, shares, betas)
        # Padding repeats the last real element, so it moves neither bound.
        for position in function.loop(work.block_length, form.block):
            a[position] = a[work.block_length - 1]

        # The divider bounds this loop, so all else that can is done here, in its shadow.
        for run in function.loop(0, form.block, BLOCK):
            left = []
            for offset in range(0, BLOCK, LANES):
                at = run + offset
                work.arrays["grad"].prefetch(first + at + form.block)
                denominator = v.load(at).sqrt() + eps
                direction = select(denominator.equals(0.0), 0.0, m.load(at) / denominator)
                [direction] = work.narrow(fma(a.load(at), alpha.to(F32), direction))
                w, g = work.weights.load(first + at), work.gradient(first + at)
                salts = (w.to(F32).view(I32) + g.to(F32).view(I32)) >> 16
                hashes = work.noise.hashes((first + run) // BLOCK, salts)
                noise = work.noise.at(offset, FOR_WEIGHT, FOR_WEIGHT.pick(hashes))
                work.weights.store(first + at, fma(direction, descent, w * decay), noise)
                left.append(a.load(at) * (1.0 - alpha).to(F32))
                a[at], m[at], v[at] = left[-1], zero.splat(), zero.splat()
            error.observe(run, left)
        error.store(a, half)


class _Ring:
    """One block's positions and values from the last steps."""

    def __init__(
        self, function: Function, form: MicroFormat, indices: Array, values: Array
    ) -> None:
        self._function, self._form, self._indices, self._values = function, form, indices, values

    def clear(self, turn: Value) -> None:
        for array in (self._indices, self._values):
            self._function.zero_bytes((array + turn * self._form.keep).address, 2 * self._form.keep)

    def put(self, turn: Value, rank: Value, position: Value, value: Value) -> None:
        place = turn * self._form.keep + rank
        self._indices[place] = position.to(I16)
        self._values[place] = halves.round_nearest(value, torch.bfloat16)

    def add_to(
        self, m: Array, v: Array, newest: Value, shares: list[Value], betas: tuple[Value, Value]
    ) -> None:
        """Add up the block's bias-corrected first and second moments, which start at zero."""
        function, form = self._function, self._form
        share1, share2 = (Variable(function, share) for share in shares)
        for age in function.loop(0, form.window):
            start = (newest + form.window - age) % form.window * form.keep
            for place in function.loop(start, start + form.keep):
                # The mask keeps an index that was edited after its check inside the scratch.
                at = self._indices[place] & (form.block - 1)
                value = halves.widen(self._values[place], torch.bfloat16)
                m[at] = fma(value, share1.value.to(F32), m[at])
                v[at] = fma(value * share2.value.to(F32), value, v[at])
            share1.value *= betas[0]
            share2.value *= betas[1]


def _pack_nibbles(levels: list[Value]) -> Value:
    """Return the whole parts of floats, two a byte, as low + 16 * high modulo 256."""
    codes = concatenate([level.to(I32) for level in levels])
    low, high = codes.halves()
    return (low + (high << 4)).to(I8)


def _load_nibbles(codes: Array, offset: int) -> Value:
    half, offset = divmod(offset, BLOCK // 2)
    packed = codes.load(offset).to(I32)
    return packed >> 4 if half else packed & 15


def _poison(so_far: Value, x: Value) -> Value:
    """Stay zero until a value is not finite, and be NaN from then on."""
    return fma(x, 0.0, so_far)


class _Error:
    """One block's 4-bit error, uniform between the bounds of each quantisation block."""

    def __init__(self, function: Function, form: MicroFormat, codes: Array, bounds: Array) -> None:
        self._function, self._form, self._codes, self._bounds = function, form, codes, bounds
        self._count = form.block // form.quant_block
        self._low, self._factor = (function.scratch(F32, self._count) for _ in range(2))
        self._extremes = [
            (function.scratch(F32, self._count * LANES), combine, function.constant(F32, start))
            for combine, start in ((minimum, math.inf), (maximum, -math.inf), (_poison, 0.0))
        ]
        for index in function.loop(0, self._count):
            self._factor[index] = self._read_bounds(index) * (1 / 15)
            for extremes, _, start in self._extremes:
                extremes[index * LANES] = start.splat()

    def _read_bounds(self, index: Value) -> Value:
        """Note the lower bound, and return the range."""
        low, high = (halves.widen(self._bounds[2 * index + i], torch.bfloat16) for i in (0, 1))
        self._low[index] = low
        return high - low

    def load(self, run: Value, offset: int) -> Value:
        index = (run + offset) // self._form.quant_block
        codes = _load_nibbles(self._codes + run // 2, offset).to(F32)
        # Not fused: one different bit here could make two backends select different entries.
        return codes * self._factor[index] + self._low[index]

    def observe(self, run: Value, vectors: list[Value]) -> None:
        """Take note of the extremes of a run of 64."""
        together = min(self._form.quant_block, BLOCK) // LANES
        for first in range(0, len(vectors), together):
            at = (run + first * LANES) // self._form.quant_block * LANES
            for extremes, combine, _ in self._extremes:
                extremes[at] = reduce(combine, vectors[first : first + together], extremes.load(at))

    def store(self, a: Array, half: Value) -> None:
        function, size = self._function, self._form.quant_block
        for index in function.loop(0, self._count):
            low, high, nan_unless_finite = (
                extremes.load(index * LANES).reduce(combine)
                for extremes, combine, _ in self._extremes
            )
            for i, bound in enumerate((low, high)):
                rounded = halves.round_nearest(bound + nan_unless_finite, torch.bfloat16)
                self._bounds[2 * index + i] = rounded
            span = self._read_bounds(index)
            self._factor[index] = select(span > SMALLEST_RANGE, 15.0 / span, span.constant(0.0))

        for run in function.loop(0, self._form.block, BLOCK):
            levels = []
            for offset in range(0, BLOCK, LANES):
                index = (run + offset) // size
                level = (a.load(run + offset) - self._low[index]) * self._factor[index] + half
                levels.append(minimum(select(level > 0.0, level, level.constant(0.0)), 15.0))
            self._codes[run // 2] = _pack_nibbles(levels)
