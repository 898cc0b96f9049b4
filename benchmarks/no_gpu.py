"""Compile the Triton kernels for a GPU that need not be present, and read their machine code.

The kernels go through the launch that a step makes, and through Triton's own launch path as far as
the call to the driver. Triton cannot compile while TRITON_INTERPRET is set.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from surestep.backends.contract import Hyper, SideData, Span, Variant
from surestep.backends.triton.kernel import build
from surestep.backends.triton.port import InterpreterPort
from surestep.rules.expressions import COLUMN, ROW

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class _Driver:
    """What Triton asks of a driver before it compiles. Each target poses as another device."""

    def __init__(self, target: str) -> None:
        self._target = target

    def get_current_device(self) -> int:
        return list(TARGETS).index(self._target)

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self._target]


class _CompilingPort(InterpreterPort):
    def __init__(self, target: str) -> None:
        super().__init__(torch.device("cpu"))
        self.is_nvidia = TARGETS[target].backend == "cuda"
        self.compiled: list[Any] = []

    def launch(self, kernel: Any, programs: int, *tables: torch.Tensor, **options: Any) -> None:
        compiled = kernel.run(*tables, grid=(programs,), warmup=True, **options)
        self.compiled.append(compiled)


def compile_kernels(variant: Variant, target: str) -> dict[str, Any]:
    """Return an update's kernels, "prologue" and "update", or one for each sum."""
    triton.runtime.driver.set_active(_Driver(target))
    side, span = variant.rule.side, Span(5000, 0, 0, 0, True, rows=50, columns=100)
    sums = [torch.zeros(1, {ROW: 50, COLUMN: 100}.get(each.kept, 1)) for each in side.sums]
    data = SideData(torch.zeros(1, 1), [torch.zeros(1, 100) for _ in side.vectors], sums)
    launch = build(variant, port := _CompilingPort(target)).bind([span])
    launch(
        np.zeros((1, variant.width), np.int64), Hyper(np.zeros((1, variant.rule.width())), {}), data
    )
    names = [f"sum {index}" for index in range(len(side.sums))] or ["prologue", "update"]
    return dict(zip(names, port.compiled, strict=True))


def _cuobjdump(compiled: Any, option: str) -> str:
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        environment = os.environ | {"NVDISASM_PATH": str(tools)}
        command = [tools / "cuobjdump", option, file.name]
        return subprocess.check_output(command, text=True, env=environment, stderr=subprocess.PIPE)


def sass(compiled: Any) -> dict[int, str]:
    """Return an NVIDIA kernel's instructions, by their addresses."""
    found = re.findall(r"^\s+/\*(\w+)\*/\s+(.+?)\s*;", _cuobjdump(compiled, "--dump-sass"), re.M)
    return {int(address, 16): text for address, text in found}


def resources(compiled: Any) -> dict[str, int]:
    """Return a thread's registers, and the bytes that it spills."""
    usage = dict(re.findall(r"(\w+):(\d+)", _cuobjdump(compiled, "--dump-resource-usage")))
    return {"registers": int(usage["REG"]), "spilled": int(usage["STACK"]) + int(usage["LOCAL"])}
