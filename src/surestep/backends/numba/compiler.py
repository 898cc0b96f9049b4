"""Turn emitted vector code into a function that can be called, for the CPU that runs it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from surestep.backends.numba.simd import Function
from surestep.backends.numba.threads import NativeFunction


@cache
def _codegen() -> Any:
    return JITCPUCodegen("surestep")


def has_avx512() -> bool:
    """Say whether code is compiled for a CPU that narrows and widens lanes in one instruction."""
    with global_compiler_lock:
        return "+avx512bw" in _codegen().magic_tuple()[2].split(",")


class Compiled:
    """A native function of one address. It lives as long as the process."""

    _count = 0

    def __init__(self, emit: Callable[[Function], None]) -> None:
        with global_compiler_lock:
            Compiled._count += 1
            name = f"surestep_kernel_{Compiled._count}"
            self._library = _codegen().create_library(name)
            module = self._library.create_ir_module(name)
            with Function(module, name) as function:
                emit(function)
            self._library.add_ir_module(module)
            self.function = NativeFunction(self._library.get_pointer_to_function(name))

    def assembly(self) -> str:
        with global_compiler_lock:
            return str(self._library.get_asm_str())
