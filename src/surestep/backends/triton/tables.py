"""The layout of the tables that the host and the kernels share."""

import torch
import triton.language as tl

from surestep.backends import contract
from surestep.rules import declarations
from surestep.state import formats

# Kernels can read only globals that are marked as constant.
BLOCK = tl.constexpr(formats.BLOCK)
WEIGHT, GRAD = tl.constexpr(contract.WEIGHT), tl.constexpr(contract.GRAD)
STEP, FIRST_BUFFER = tl.constexpr(contract.STEP), tl.constexpr(contract.FIRST_BUFFER)
GRAD_SCALE = tl.constexpr(declarations.GRAD_SCALE)

# A row of the span table is a Span, and then the index of its first tile.
(
    LENGTH, GROUP, NOISE_KEY, NOISE_BLOCK, IS_LAST, MEMBER, START, PHASE, MATRIX_ROWS, ROW_LENGTH,
    FIRST_TILE, SPAN_FIELDS,
) = (tl.constexpr(index) for index in range(len(contract.Span._fields) + 2))  # fmt: skip

# The prologue writes a row of fp64 numbers for each span: these two, and then the rule's.
CLIP, STEP_NUMBER, FIRST_COEFFICIENT = (tl.constexpr(index) for index in range(3))

# A cell of the hyperparameter table is a dtype's code and an address, or IMMEDIATE and an fp64.
FP32, BF16, FP16, FP64, IMMEDIATE, CODED = (tl.constexpr(code) for code in range(6))
DTYPE_CODES = {
    torch.float32: FP32.value,
    torch.bfloat16: BF16.value,
    torch.float16: FP16.value,
    torch.float64: FP64.value,
}

NEAREST, STOCHASTIC, COMPENSATED = (tl.constexpr(code) for code in range(3))
