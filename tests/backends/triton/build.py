"""Compile kernels for GPUs that need not be present, and print facts about the code as JSON.

It runs in a process of its own, since Triton cannot compile where its interpreter is switched on.
"""

import json
import re
import sys
import zlib

import torch

import surestep
from benchmarks import instructions, no_gpu
from benchmarks.instructions import variants_of
from surestep.rules.adam import Adam
from surestep.rules.copying import Decode, Encode
from surestep.rules.cuts import NORM
from surestep.rules.declarations import Code, Side
from surestep.rules.lion import Lion
from surestep.rules.muon import Descent, Momentum
from surestep.rules.sgd import SGD
from surestep.step.routes import norm_variant
from tests.rules.every_sum import EverySum
from tests.rules.invented import TwoSpeedRule
from tests.support import BF16, FP16, FP32, micro_variant, variant

FP64, AMSGRAD = torch.float64, Adam(amsgrad=True, decoupled_weight_decay=False)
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
    "lion fp32": variant(FP32, 32, rule=Lion()),
    "sgd fp32 4-bit": variant(FP32, 4, rule=SGD(has_momentum=True, nesterov=True)),
    "sgd bf16": variant(BF16, None, "stochastic", rule=SGD(has_momentum=False, nesterov=False)),
    "muon momentum 8-bit": variant(BF16, 8, rule=Momentum(nesterov=True)),
    "muon descent fp32": variant(FP32, None, grad=BF16, rule=Descent()),
    "decode 8-bit": variant(BF16, 8, rule=Decode(Code.SIGNED)),
    "encode 4-bit": variant(BF16, 4, rule=Encode(Code.UNSIGNED)),
    "muon cautious descent": variant(BF16, None, "stochastic", rule=Descent(True)),
    "invented fp32 8-bit": variant(FP32, 8, rule=TwoSpeedRule()),
    "micro fp32": micro_variant(FP32, "nearest", 256),
    "micro bf16 long ring": micro_variant(BF16, "stochastic", 1024, density=0.05),
    "micro fp64": micro_variant(FP64, "nearest", 16),
    "micro bf16 compensated": micro_variant(BF16, "compensated", 32),
}
VARIANTS |= {
    name: row for name, row in instructions.ROWS.items() if re.match("ema|acc|.*coded", name)
}
VARIANTS["coded norm"] = norm_variant(torch.uint8)
VARIANTS["norm"] = variant(BF16, None, rule=NORM)
for name, kind, dtype, options in [
    ("prodigy 4-bit", surestep.Prodigy, BF16, {"state_bits": 4, "slice_p": 11}),
    ("adafactor fp32", surestep.Adafactor, FP32, {}),
    ("every sum 8-bit", EverySum, FP16, {"state_bits": 8, "weight_rounding": "compensated"}),
    ("every sum fp64", EverySum, FP64, {}),
]:
    VARIANTS |= {f"{name} {i}": each for i, each in enumerate(variants_of(kind, dtype, **options))}


def facts(name, target):
    compiled = no_gpu.compile_kernels(VARIANTS[name], target)
    *_, update = compiled.values()
    if target == "gfx942":
        return {"size": len(update.asm["hsaco"])}
    code = no_gpu.sass(update)
    result = {
        "size": len(code),
        "digest": zlib.crc32(update.asm["cubin"]),
        **no_gpu.resources(update),
    }
    # Triton zeroes a load's result first, so that must not be the register of its address.
    clobbered = r"ld\.global\S* \{ (%rd\d+) \}, \[ \1 "
    result["clobbered"] = re.findall(clobbered, "".join(k.asm["ptx"] for k in compiled.values()))
    opcodes = list(map(instructions.opcode, code.values()))
    for kind in ("LDG", "STG"):
        result[kind] = sum(op.startswith(kind) and ".128" in op for op in opcodes)
    if target == "sm_90" and VARIANTS[name].is_elementwise and VARIANTS[name].rule.side == Side():
        result["shared-memory stores"] = instructions.shared_stores(instructions.fast_path(code))
    return result


if __name__ == "__main__":
    print(json.dumps({name: facts(name, sys.argv[1]) for name in sys.argv[2:] or VARIANTS}))
