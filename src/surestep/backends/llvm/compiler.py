"""Turn emitted vector code into a function that can be called, for the CPU that runs it."""

import errno
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding, ir

from surestep.backends.contract import UnavailableError
from surestep.backends.llvm.simd import Function
from surestep.backends.llvm.threads import NativeFunction
from surestep.backends.lock import COMPILING

_NAME = "surestep_kernel"
_ENGINES: list[Any] = []
"""Each owns a kernel's code, which a thread may still be running when Python exits."""


@cache
def _cpu() -> tuple[str, str]:
    """Return LLVM's names for the CPU to compile for, and for its features.

    A CPU that is named in the environment has its own features, and not those of this one.
    """
    name = os.environ.get("SURESTEP_CPU_NAME")
    features = os.environ.get("SURESTEP_CPU_FEATURES", "" if name else None)
    if features is None:
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # On some platforms LLVM knows only the name.
            features = ""
    return name or binding.get_host_cpu_name(), features


def _has(feature: str, *bases: str) -> bool:
    """LLVM drops a feature if one that it builds on is switched off."""
    listed = _cpu()[1].split(",")
    return f"+{feature}" in listed and not any(f"-{each}" in listed for each in (feature, *bases))


def has_avx2() -> bool:
    return _has("avx2", "avx") or has_avx512()


def has_avx512() -> bool:
    """Say whether code is compiled for a CPU whose registers hold 32 lanes of 16 bits."""
    return _has("avx512bw", "avx512f", "evex512", "avx2", "avx", "fma", "f16c")


def converts_fp16() -> bool:
    """Say whether the CPU has instructions for it. Without them, LLVM would call a helper."""
    is_arm = binding.get_process_triple().startswith(("aarch64", "arm64"))
    return is_arm or (_has("f16c") and _has("avx"))


def _require_executable_memory() -> None:
    try:
        binding.check_jit_execution()
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise
        raise UnavailableError(
            "this process may not make memory executable, so no kernel can be compiled; allow it, "
            "as with MemoryDenyWriteExecute=no under systemd or deny_execmem=off under SELinux"
        ) from error


def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(*_cpu(), opt=3, reloc=relocation, jit=True)


def _optimise(module: Any, machine: Any) -> None:
    if hasattr(binding, "PassManagerBuilder"):  # Before llvmlite 0.45.
        builder, passes = binding.PassManagerBuilder(), binding.ModulePassManager()
        builder.opt_level = 3
        machine.add_analysis_passes(passes)
        builder.populate(passes)
        passes.run(module)
    else:
        tuning = binding.create_pipeline_tuning_options(speed_level=3)
        tuning.slp_vectorization = False
        builder = binding.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)


class Compiled:
    """A native function of one address. It lives as long as the process."""

    def __init__(self, emit: Callable[[Function], None]) -> None:
        with COMPILING:
            _require_executable_memory()
            machine, source = _machine(), ir.Module(_NAME, ir.Context())
            source.triple, source.data_layout = machine.triple, str(machine.target_data)
            with Function(source, _NAME) as function:
                emit(function)
            module = binding.parse_assembly(str(source))
            module.verify()
            _optimise(module, machine)
            self._optimised = module.as_bitcode()
            _ENGINES.append(engine := binding.create_mcjit_compiler(module, machine))
            engine.finalize_object()
            self.function = NativeFunction(engine.get_function_address(_NAME))

    def assembly(self) -> str:
        with COMPILING:
            return str(_machine().emit_assembly(binding.parse_bitcode(self._optimised)))
