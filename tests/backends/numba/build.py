"""Compile the kernels for the CPU that NUMBA_CPU_NAME names, run none, and print their assembly."""

import json

import torch

from surestep.backends.contract import Variant
from surestep.backends.numba import kernel
from surestep.state.formats import adam_format, micro_format

FP32, BF16 = torch.float32, torch.bfloat16
FORMATS = {
    f"{dtype} {bits}-bit": (adam_format(dtype, 4096, bits, "stochastic", False), dtype)
    for dtype, bits in [(FP32, 32), (FP32, 8), (BF16, 16), (BF16, 8), (BF16, 4)]
} | {"MicroAdam": (micro_format(FP32, "stochastic", 10, 0.01, 256), FP32)}


def assembly(form, dtype):
    variant = Variant(form, dtype, dtype, stochastic=dtype == BF16)
    return kernel.load(variant, torch.device("cpu")).compiled.assembly()


if __name__ == "__main__":
    print(json.dumps({name: assembly(*each) for name, each in FORMATS.items()}))
