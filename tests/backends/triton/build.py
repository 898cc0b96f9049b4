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

from surestep.backends.triton import driver, norm
from surestep.backends.triton.kernel import Kernel
from surestep.rules.adam import Adam
from surestep.rules.lion import Lion
from surestep.rules.sgd import SGD
from tests.rules.invented import TwoSpeedRule
from tests.support import BF16, FP16, FP32, micro_variant, variant

FP64, AMSGRAD = torch.float64, Adam(amsgrad=True, decoupled_weight_decay=False)
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
POINTERS = {"tiles": "*i32", "table": "*fp64", "sums": "*fp64"}


VARIANTS = {
    "fp64": variant(FP64, None),
    "fp32": variant(FP32, 32),
    "bf16 16-bit": variant(BF16, 16, "stochastic"),
    "fp16 32-bit nearest": variant(FP16, 32, grad=FP32),
    "fp32 8-bit amsgrad": variant(FP32, 8, rule=AMSGRAD),
    "bf16 8-bit": variant(BF16, 8, "stochastic"),
    "bf16 4-bit": variant(BF16, 4, "stochastic"),
    "fp16 4-bit compensated amsgrad": variant(FP16, 4, "compensated", rule=AMSGRAD),
    "lion bf16 4-bit": variant(BF16, 4, "stochastic", rule=Lion()),
    "sgd bf16": variant(BF16, None, "stochastic", rule=SGD(has_momentum=False, nesterov=False)),
    "invented fp32 8-bit": variant(FP32, 8, rule=TwoSpeedRule()),
    "micro fp32": micro_variant(FP32, "nearest", 256),
    "micro bf16 compensated": micro_variant(BF16, "compensated", 32),
}


def build(function, constants, options, target):
    names = function.arg_names
    signature = {n: "constexpr" if n in constants else POINTERS.get(n, "*i64") for n in names}
    source = ASTSource(function, signature, {n: constants[n] for n in names if n in constants})
    return triton.compile(source, target=TARGETS[target], options=options)


def facts(name, target):
    kernel = Kernel(VARIANTS[name], None)
    prologue = build(driver.prologue, kernel.prologue, {"num_warps": 1}, target).asm
    build(norm.sum_squares, kernel.constants | norm.OPTIONS, norm.OPTIONS, target)
    code = build(kernel.module.update, kernel.constants, kernel.module.OPTIONS, target).asm
    if target == "gfx942":
        return {"size": len(code["hsaco"])}
    with tempfile.NamedTemporaryFile() as file:
        file.write(code["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    result = {key: int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL")}
    # Triton zeroes a load's result first, so that must not be the register of its address.
    clobbered = r"ld\.global\S* \{ (%rd\d+) \}, \[ \1 "
    result["clobbered"] = re.findall(clobbered, prologue["ptx"] + code["ptx"])
    # The aligned path has no masks, so its accesses are those without a predicate.
    for kind in ("ld", "st"):
        pattern = rf"^\s*{kind}\.global(?:\.v(\d))?\.[a-z](\d+)"
        found = re.findall(pattern, code["ptx"], re.MULTILINE)
        widths = [int(lanes or 1) * int(bits) // 8 for lanes, bits in found]
        result[kind] = {width: widths.count(width) for width in sorted(set(widths))}
    return {"size": len(code["cubin"]), **result}


if __name__ == "__main__":
    print(json.dumps({name: facts(name, sys.argv[1]) for name in sys.argv[2:] or VARIANTS}))
