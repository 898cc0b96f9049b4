"""Compile the kernels for the CPU that the environment names, and only print their assembly."""

import json

from surestep.backends.llvm import elementwise, kernel, micro_adam
from tests.support import BF16, FP32, micro_variant, variant

VARIANTS = {
    f"{dtype} {bits}-bit": variant(dtype, bits, "stochastic" if dtype == BF16 else "nearest")
    for dtype, bits in [(FP32, 32), (FP32, 8), (BF16, 16), (BF16, 8), (BF16, 4)]
} | {"MicroAdam": micro_variant(FP32, "nearest", 256)}


def assembly(each):
    module = elementwise if each.is_elementwise else micro_adam
    return kernel.Kernel(each, module.update).compiled.assembly()


if __name__ == "__main__":
    print(json.dumps({name: assembly(each) for name, each in VARIANTS.items()}))
