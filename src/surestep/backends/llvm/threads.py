"""Run one native function on several threads."""

import ctypes
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from surestep._torch_private import extension_path

NativeFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_FIRST_PROCESS = os.getpid()
"""A forked child inherits OpenMP's team without its threads, and would wait for them for ever."""


@cache
def _openmp() -> Any:
    """Return the entry to torch's own OpenMP team, or None where torch has none that we know.

    That team spins for a while after each torch op. Threads of our own would compete with it.
    """
    try:
        parallel = ctypes.CDLL(extension_path()).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [NativeFunction, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's pool. A forked child needs its own, as threads do not fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="surestep")


def describe() -> str:
    return "torch's OpenMP threads" if _openmp() else "a Python thread pool"


def run(function: Any, job: int, threads: int) -> None:
    """Call `function(job)` on up to `threads` threads, and return when all have ended."""
    if threads <= 1:
        function(job)
    elif (parallel := _openmp()) and os.getpid() == _FIRST_PROCESS:
        parallel(function, job, threads, 0)
    else:
        _run_in_pool(function, job, threads)


def _run_in_pool(function: Any, job: int, threads: int) -> None:
    helpers: list[Future[None]] = []
    ready = threading.Event()

    def help_out() -> None:
        # A helper that Ctrl-C kept out of the list must not touch the job: nobody waits for it.
        ready.wait()
        if len(helpers) == threads - 1:
            function(job)

    try:
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid()).submit(help_out))
        ready.set()
        function(job)
    finally:
        ready.set()
        try:
            wait(helpers)
        except KeyboardInterrupt:
            wait(helpers)
            raise
