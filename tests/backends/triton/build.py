"""Compile kernels for GPUs that need not be present, and print facts about the code as JSON.

It runs in a process of its own, since Triton cannot compile where its interpreter is switched on.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from surestep.backends.contract import Variant
from surestep.backends.triton import norm
from surestep.backends.triton.kernel import Kernel
from surestep.state.formats import adam_format, micro_format

FP32, BF16, FP16, FP64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
POINTERS = {"tiles": "*i32", "coefficients": "*fp64", "sums": "*fp64"}


def adam(dtype, bits, rounding="nearest", amsgrad=False, grad=None):
    form = adam_format(dtype, 4096, bits, rounding, amsgrad)
    return Variant(form, dtype, grad or dtype, rounding == "stochastic")


def micro(dtype, rounding, quant_block):
    form = micro_format(dtype, rounding, 10, 0.01, quant_block)
    return Variant(form, dtype, dtype, rounding == "stochastic")


VARIANTS = {
    "fp64": adam(FP64, None),
    "fp32": adam(FP32, 32),
    "bf16 16-bit": adam(BF16, 16, "stochastic"),
    "fp16 32-bit nearest": adam(FP16, 32, grad=FP32),
    "fp32 8-bit amsgrad": adam(FP32, 8, amsgrad=True),
    "bf16 8-bit": adam(BF16, 8, "stochastic"),
    "bf16 4-bit": adam(BF16, 4, "stochastic"),
    "fp16 4-bit compensated amsgrad": adam(FP16, 4, "compensated", amsgrad=True),
    "micro fp32": micro(FP32, "nearest", 256),
    "micro bf16 compensated": micro(BF16, "compensated", 32),
}


def build(function, constants, options, target):
    names = function.arg_names
    signature = {n: "constexpr" if n in constants else POINTERS.get(n, "*i64") for n in names}
    source = ASTSource(function, signature, {n: constants[n] for n in names if n in constants})
    return triton.compile(source, target=TARGETS[target], options=options)


def facts(name, target):
    kernel = Kernel(VARIANTS[name], None)
    build(kernel.rule.prologue, kernel.constants, {"num_warps": 1}, target)
    build(norm.sum_squares, kernel.constants | norm.OPTIONS, norm.OPTIONS, target)
    code = build(kernel.rule.update, kernel.constants, kernel.rule.OPTIONS, target).asm
    if target == "gfx942":
        return {"size": len(code["hsaco"])}
    with tempfile.NamedTemporaryFile() as file:
        file.write(code["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    result = {key: int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL")}
    # The aligned path has no masks, so its accesses are those without a predicate.
    for kind in ("ld", "st"):
        pattern = rf"^\s*{kind}\.global(?:\.v(\d))?\.[a-z](\d+)"
        found = re.findall(pattern, code["ptx"], re.MULTILINE)
        widths = [int(lanes or 1) * int(bits) // 8 for lanes, bits in found]
        result[kind] = {width: widths.count(width) for width in sorted(set(widths))}
    return {"size": len(code["cubin"]), **result}


if __name__ == "__main__":
    print(json.dumps({name: facts(name, sys.argv[1]) for name in VARIANTS}))
