"""What LLVM and Triton have to work with here. Either may be missing or broken."""

import importlib
import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Llvm:
    version: str | None = None
    problem: str | None = None
    vector_bits: int | None = None
    """The width of the fp32 vectors in the code that it generates."""
    cpu_runs_its_code: bool = True


@dataclass(frozen=True)
class Triton:
    version: str | None = None
    problem: str | None = None
    c_compiler: str | None = None
    python_headers: bool | None = None


def _problem(package: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == package:
        return "not installed"
    return f"unusable ({type(error).__name__}: {error})"


def _probe_assembly() -> tuple[str, int]:
    """Compile a square root of one vector, never to be run. Return its assembly and its bits."""
    from surestep.backends.llvm.compiler import Compiled
    from surestep.backends.llvm.simd import F32, LANES, Array, Function

    def emit(function: Function) -> None:
        array = Array.at(function.argument, F32)
        array[0] = array.load(0).sqrt()

    return Compiled(emit).assembly(), 32 * LANES


def _cpu_has_registers_of(assembly: str) -> bool:
    from llvmlite import binding

    needs = [name for mark, name in (("%zmm", "avx512f"), ("%ymm", "avx")) if mark in assembly]
    return all(binding.get_host_cpu_features().get(name) for name in needs)


def llvm() -> Llvm:
    version = None
    try:
        version = importlib.import_module("llvmlite").__version__
        # The CPU's flags would not do: environment variables may overrule the target.
        assembly, bits = _probe_assembly()
        parts = len(re.findall(r"^\s+\w*sqrt", assembly, re.MULTILINE))
        width = bits // parts if parts else None
        return Llvm(version, None, width, _cpu_has_registers_of(assembly))
    except Exception as error:
        return Llvm(version, _problem("llvmlite", error))


def triton() -> Triton:
    version = None
    try:
        version = importlib.import_module("triton").__version__
        kernel = importlib.import_module("surestep.backends.triton.kernel")
    except Exception as error:
        return Triton(version, _problem("triton", error))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return Triton(version, kernel.version_problem(), kernel.c_compiler(), has_headers)
