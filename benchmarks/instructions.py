"""Count the machine instructions that a GPU thread issues for each element. It needs no GPU.

    python -m benchmarks.instructions [--target sm_90] [--listing] [ROW ...]

The count is along the path of a whole and aligned tile, with loops unrolled. It includes the
thread's set-up, and instructions that a predicate switches off, since those are issued too.
"""

import argparse
import heapq
import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import torch
import triton
import triton.language as tl

import surestep
from benchmarks import no_gpu
from surestep.backends.contract import Variant
from surestep.backends.triton import elementwise, micro_adam
from surestep.rules.adam import Adam
from surestep.rules.average import Average
from surestep.rules.declarations import ElementwiseRule
from surestep.rules.lion import Lion
from surestep.rules.micro_adam import MicroAdam
from surestep.rules.sgd import SGD
from surestep.state.formats import CODED, MIN_QUANTISED, micro_format, slot_format
from surestep.state.layout import Layout
from surestep.step.gradients import adding
from surestep.step.routes import routes

FP32, BF16 = torch.float32, torch.bfloat16
_BRANCH = re.compile(r"BRA\S* (?P<condition>.*, )?(?P<to>0x\w+)$")


def _elementwise(rule: ElementwiseRule, dtype: torch.dtype, bits: int) -> Variant:
    form = slot_format(rule.slots, dtype, MIN_QUANTISED, bits, "stochastic")
    return Variant(rule, form, dtype, dtype, dtype == BF16)


def _micro(dtype: torch.dtype) -> Variant:
    form = micro_format(dtype, "stochastic", 10, 0.01, 256)
    return Variant(MicroAdam(), form, dtype, dtype, dtype == BF16)


def variants_of(kind: type, dtype: torch.dtype, **options: object) -> list[Variant]:
    """Return the kernels with which an optimizer steps on a matrix, in their order."""
    weight = torch.zeros(64, 128, dtype=dtype)
    optimizer = kind([weight], backend="portable", **options)
    groups = optimizer.param_groups
    [request] = optimizer._listed_requests(groups, optimizer._table.read(groups))
    return [route.variant for route in routes(request, weight, weight, Layout.of(weight))]


_RULES = {
    "adamw": Adam(amsgrad=False, decoupled_weight_decay=True),
    "lion": Lion(),
    "sgd": SGD(has_momentum=True, nesterov=False),
}
_FORMATS = {
    "fp32-32": (FP32, 32),
    "fp32-8": (FP32, 8),
    "bf16-16": (BF16, 16),
    "bf16-8": (BF16, 8),
    "bf16-4": (BF16, 4),
}
ROWS = {
    **{f"{a}-{b}": _elementwise(r, *f) for a, r in _RULES.items() for b, f in _FORMATS.items()},
    "micro-fp32": _micro(FP32),
    "micro-bf16": _micro(BF16),
    "adamw-bf16-8-coded-grad": replace(_elementwise(_RULES["adamw"], BF16, 8), grad_dtype=CODED),
    "accumulate-bf16": adding(BF16),
    "ema-bf16": Variant(
        Average(), slot_format((), BF16, 0, None, "compensated"), BF16, BF16, False
    ),
    # The kernels that write. Those of sums have loops.
    **{
        f"{kind.__name__.lower()}-bf16": variants_of(kind, BF16)[-1]
        for kind in (surestep.Prodigy, surestep.Adafactor, surestep.AdamWScheduleFree)
    },
}


def opcode(instruction: str) -> str:
    return instruction.split()[instruction.startswith("@")]


def _successors(address: int, instruction: str) -> list[int]:
    """Return where a thread may go next. Calls, to the slow cases of exact division, are rare."""
    name, is_predicated = opcode(instruction), instruction.startswith("@")
    onward = [address + 16]
    if branch := _BRANCH.search(instruction):
        return [int(branch["to"], 16), *onward * bool(is_predicated or branch["condition"])]
    return onward if is_predicated or not name.startswith(("EXIT", "CALL", "RET")) else []


def _shortest(code: dict[int, str], start: int, goals: set[int]) -> list[int]:
    queue, before = [(0, start, -1)], {}
    while queue:
        length, address, source = heapq.heappop(queue)
        if address not in before:
            before[address] = source
            if address in goals:
                path = [address]
                while path[-1] != start:
                    path.append(before[path[-1]])
                return path[::-1]
            for following in _successors(address, code[address]):
                heapq.heappush(queue, (length + 1, following, address))
    raise ValueError("The kernel's wide accesses do not lie on one path.")


def fast_path(code: dict[int, str]) -> list[str]:
    """Return the shortest way through a kernel that makes every one of its 16-byte accesses."""
    wide = [{at} for at, text in code.items() if re.match(r"(LDG|STG)\S*\.128", opcode(text))]
    path = [0]
    for goals in [*wide, {at for at, text in code.items() if text == "EXIT"}]:
        path += _shortest(code, path[-1], goals)[1:]
    for at in path:
        if any(to <= at and to in path for to in _successors(at, code[at])):
            raise ValueError("The path has a loop, whose instructions would be counted once.")
    return [code[at] for at in path]


def shared_stores(path: list[str]) -> int:
    """Count the stores to shared memory, which layout conversions and wide reductions need."""
    return sum(opcode(text).startswith("STS") for text in path)


def measure(variant: Variant, target: str = "sm_90") -> tuple[list[str], float, dict[str, int]]:
    """Return the fast path, its length for each element, and the kernel's resources."""
    compiled = no_gpu.compile_kernels(variant, target)["update"]
    used = no_gpu.resources(compiled)
    if not variant.is_elementwise:
        # Another fingerprint, or Triton would hand back the kernel that it has just compiled.
        with (
            mock.patch.object(micro_adam, "range", tl.static_range, create=True),
            mock.patch("surestep.backends.triton.source.fingerprint", return_value="unrolled"),
        ):
            compiled = no_gpu.compile_kernels(variant, target)["update"]
    path, threads = fast_path(no_gpu.sass(compiled)), 32 * compiled.metadata.num_warps
    used["shared-memory stores"] = shared_stores(path)
    tile = (elementwise if variant.is_elementwise else micro_adam).TILE
    return path, len(path) * threads / tile, used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--target", default="sm_90", choices=list(no_gpu.TARGETS)[:-1])
    parser.add_argument("--listing", action="store_true", help="print the path itself")
    options = parser.parse_args()
    print(f"Triton {triton.__version__}, {options.target}")
    for name in options.rows or ROWS:
        path, count, used = measure(ROWS[name], options.target)
        common = Counter(opcode(text).partition(".")[0] for text in path).most_common(14)
        print(
            f"{name}: {count:.1f} instructions an element,", *(f"{k} {n}" for k, n in used.items())
        )
        print("   ", *(f"{op} {n * count / len(path):.1f}" for op, n in common), flush=True)
        if options.listing:
            print(*path, sep="\n")


if __name__ == "__main__":
    main()
