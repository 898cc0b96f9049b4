"""The layout of the tables that the host and the kernels share."""

import torch
import triton.language as tl

from surestep.backends import contract
from surestep.state import formats

# Kernels can read only globals that are marked as constant.
BLOCK = tl.constexpr(formats.BLOCK)
WEIGHT, GRAD = tl.constexpr(contract.WEIGHT), tl.constexpr(contract.GRAD)
STEP, FIRST_BUFFER = tl.constexpr(contract.STEP), tl.constexpr(contract.FIRST_BUFFER)
LR, BETA1, BETA2 = (tl.constexpr(c) for c in (contract.LR, contract.BETA1, contract.BETA2))
EPS, WEIGHT_DECAY = tl.constexpr(contract.EPS), tl.constexpr(contract.WEIGHT_DECAY)
MAXIMIZE, DECOUPLED = tl.constexpr(contract.MAXIMIZE), tl.constexpr(contract.DECOUPLED)
ALPHA, HYPER_COLUMNS = tl.constexpr(contract.ALPHA), tl.constexpr(contract.HYPER_COLUMNS)
GRAD_SCALE = tl.constexpr(contract.GRAD_SCALE)

# A row of the span table is a Span, and then the index of its first tile.
LENGTH, GROUP, NOISE_KEY, NOISE_BLOCK, IS_LAST, FIRST_TILE, SPAN_FIELDS = (
    tl.constexpr(index) for index in range(len(contract.Span._fields) + 2)
)

COEFFICIENTS = tl.constexpr(12)
"""fp64 numbers for each span, which the prologue writes. Every rule has the last two."""
CLIP, STEP_NUMBER = tl.constexpr(10), tl.constexpr(11)

# A cell of the hyperparameter table is a dtype's code and an address, or IMMEDIATE and an fp64.
FP32, BF16, FP16, FP64, IMMEDIATE = (tl.constexpr(code) for code in range(5))
DTYPE_CODES = {
    torch.float32: FP32.value,
    torch.bfloat16: BF16.value,
    torch.float16: FP16.value,
    torch.float64: FP64.value,
}

NEAREST, STOCHASTIC, COMPENSATED = (tl.constexpr(code) for code in range(3))
