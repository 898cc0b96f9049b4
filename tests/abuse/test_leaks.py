"""A long run holds no more memory at its end than near its start."""

import ctypes
import gc
import os
import sys
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch

import surestep
from tests.support import ADAM_SETUPS, SETUPS, all_params, gradient

STATM = Path("/proc/self/statm")
LIBC = ctypes.CDLL(None) if STATM.exists() else None
STEPS, WARM_UP, TRACED = 10_000, 300, 500


def resident_bytes():
    # glibc keeps freed pages, and how many depends on what ran before.
    if hasattr(LIBC, "malloc_trim"):
        LIBC.malloc_trim(0)
    return int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def collect():
    """Free garbage, and the names in Python's cache of attribute look-ups, which fills slowly."""
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()


def every_adam_format():
    groups = [{"params": setup.params(), **setup.options} for setup in ADAM_SETUPS]
    return surestep.AdamW(groups, backend="llvm")


def micro_adam():
    return SETUPS[-1].build(SETUPS[-1].params())


def holdings():
    collect()
    return sys.getallocatedblocks(), len(gc.get_objects()), resident_bytes()


def traced_bytes():
    """Count what is traced, less the table of the process's finalizers.

    Python moves that table as entries come and go, and its first move looks like growth by its
    whole size. An entry that stayed in it would show in `holdings`.
    """
    collect()
    others = [tracemalloc.Filter(False, module.__file__) for module in (weakref, tracemalloc)]
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(others).traces)


@pytest.mark.skipif(not STATM.exists(), reason="reads Linux's resident memory")
@pytest.mark.parametrize("build", [every_adam_format, micro_adam])
def test_ten_thousand_steps_leak_nothing(build):
    optimizer = build()
    params, taken = all_params(optimizer), 0
    gradients = [gradient(param, 0) for param in params]

    def run(steps):
        nonlocal taken
        for step in range(taken, taken + steps):
            optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            for param, values in zip(params, gradients):
                param.grad = values.clone()
            if step % 7 == 0:
                params[1].grad = None
            if step % 100 == 0:
                # New state, and so new plans.
                optimizer.load_state_dict(optimizer.state_dict())
            optimizer.step()
        taken += steps

    run(WARM_UP)
    before = holdings()
    run(STEPS)
    blocks, objects, resident = (now - then for now, then in zip(holdings(), before))
    # One object left by each of the 100 loads would show, let alone one by each step.
    assert blocks < 50
    assert objects < 50
    assert resident < 2**20

    # A list that grows is one block and one object. Tracing sees its size, but is slow.
    tracemalloc.start()
    try:
        # Python recycles small objects, so it takes a while until all that are in use are traced.
        for _ in range(2):
            run(TRACED)
            traced = traced_bytes()
        run(TRACED)
        assert traced_bytes() - traced < 4 * TRACED
    finally:
        tracemalloc.stop()
    assert optimizer.state[params[0]]["step"] == taken
    assert torch.isfinite(params[0]).all()
