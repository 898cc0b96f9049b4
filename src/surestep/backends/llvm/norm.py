"""The sum of the gradients' squares, for clipping."""

import torch

from surestep.backends.llvm import driver, halves
from surestep.backends.llvm.simd import F64, I64, Array, Function, Value, Variable, fma

_RUN = 32
"""Separate fp64 sums. They fill several registers, which hides the latency of an addition."""


def emit(function: Function, dtype: torch.dtype) -> None:
    """Emit the function that each thread runs. Its job's ADDRESSES are those of the gradients.

    Each task writes its own sum, so the total does not depend on which thread took which.
    """
    job = Array.at(function.argument, I64)
    for task, span, start, length in driver.tasks(function, job):
        grad = Array.at(Array.at(job[driver.ADDRESSES], I64)[span], halves.ELEMENTS[dtype]) + start
        Array.at(job[driver.SUMS], F64)[task] = _sum_of_squares(function, grad, length, dtype)


def _sum_of_squares(function: Function, grad: Array, length: Value, dtype: torch.dtype) -> Value:
    def add_square(total: Variable, index: Value, lanes: int) -> None:
        x = halves.widen(grad.load(index, lanes), dtype).to(F64)
        total.value = fma(x, x, total.value)

    zero, whole = function.constant(F64, 0.0), length - length % _RUN
    sums = Variable(function, zero.splat(_RUN))
    for index in function.loop(0, whole, _RUN):
        add_square(sums, index, _RUN)
    total = Variable(function, sums.value.reduce(Value.__add__))
    for index in function.loop(whole, length):
        add_square(total, index, 0)
    return total.value
