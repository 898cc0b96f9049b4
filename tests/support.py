"""The tables of backends, formats and layouts that tests run over, and helpers for them."""

import copy
import itertools
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.cli.machine import version_of

ROOT = Path(__file__).parent.parent
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"

    def __str__(self):
        return f"{self.backend}-{self.device}"


def _targets():
    """Return the backends that can run here. SURESTEP_TEST_DEVICE keeps those of one device."""
    targets = [NUMBA, PORTABLE]
    if torch.cuda.is_available():
        targets += [Target("triton", "cuda"), Target("portable", "cuda")]
    elif HAS_TRITON:
        targets.append(INTERPRETER)
    return [t for t in targets if t.device == os.environ.get("SURESTEP_TEST_DEVICE", t.device)]


NUMBA, PORTABLE, INTERPRETER = Target("numba"), Target("portable"), Target("triton")
HAS_TRITON = (version_of("triton") or "0") >= "3.3"
TARGETS = _targets()
FAST_TARGETS = [target for target in TARGETS if target != INTERPRETER]
KERNEL_TARGETS = [target for target in TARGETS if target.backend != "portable"]


@dataclass(frozen=True)
class Setup:
    name: str
    optimizer: type
    dtype: torch.dtype = FP32
    options: dict = field(default_factory=dict)

    def __str__(self):
        return self.name

    def build(self, params, target=NUMBA, **options):
        defaults = {"lr": 0.05, "weight_decay": 0.1, "backend": target.backend}
        return self.optimizer(params, **{**defaults, **self.options, **options})

    def params(self, target=NUMBA, shapes=((67, 65), (33,))):
        generator = torch.Generator().manual_seed(1)
        values = [torch.randn(shape, generator=generator) for shape in shapes]
        return [Parameter(value.to(target.device, self.dtype)) for value in values]


ADAM_SETUPS = [
    Setup("adam32", surestep.Adam),
    Setup("adamw16-bf16", surestep.AdamW, BF16),
    Setup("adamw8-amsgrad", surestep.AdamW, FP32, {"state_bits": 8, "amsgrad": True}),
    Setup("adamw4-fp16", surestep.AdamW, FP16, {"state_bits": 4, "weight_rounding": "compensated"}),
]
SETUPS = [*ADAM_SETUPS, Setup("micro-bf16", surestep.MicroAdam, BF16, {"m": 3})]
QUICK_PAIRS = [
    (setup, target)
    for setup, target in itertools.product(SETUPS, TARGETS)
    if target != INTERPRETER or setup == SETUPS[0] or os.environ.get("SURESTEP_TEST_ALL")
]
"""Every setup on every target, but one alone in Triton's interpreter, which is slow."""


def combinations(**axes):
    """Parametrize `case` over dicts that hold every pair of values, or with `make test-all` all."""
    rows = list(itertools.product(*(range(len(values)) for values in axes.values())))
    if rows and not os.environ.get("SURESTEP_TEST_ALL"):
        pairs = {row: set(itertools.combinations(enumerate(row), 2)) for row in rows}
        missing, rows = set().union(*pairs.values()), []
        while missing:
            rows.append(max(pairs, key=lambda row: len(pairs[row] & missing)))
            missing -= pairs[rows[-1]]
    cases = [{name: axes[name][i] for name, i in zip(axes, row)} for row in rows]
    names = ["-".join(str(v).removeprefix("torch.") for v in case.values()) for case in cases]
    return pytest.mark.parametrize("case", cases, ids=names)


def gradient(param, step, index=0):
    """Return a gradient that depends only on the shape, with scales that differ and drift."""
    generator = torch.Generator().manual_seed(1000 * step + index)
    dtype = torch.complex64 if param.is_complex() else FP32
    values = torch.randn(param.shape, generator=generator, dtype=dtype)
    values = values * torch.randn(param.shape, generator=generator).exp() * 0.5 ** (step % 3)
    return values.to(param.device, param.dtype)


def all_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(optimizer, step):
    for index, param in enumerate(all_params(optimizer)):
        param.grad = gradient(param, step, index)


def train(*optimizers, steps=3, start=0):
    """Step each optimizer on the same gradients."""
    for step in range(start, start + steps):
        for optimizer in optimizers:
            set_gradients(optimizer, step)
            optimizer.step()


def clones(params, dtype=None):
    return [Parameter(param.detach().to(dtype or param.dtype, copy=True)) for param in params]


def snapshot(optimizer):
    """Return a copy of the weights and of the live state."""
    params = all_params(optimizer)
    return copy.deepcopy([{"weight": p.detach(), **optimizer.state.get(p, {})} for p in params])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_follows(optimizer, reference):
    """Assert that the weights are those of torch's loop, to the rounding of a few fp32 steps."""
    for ours, theirs in zip(all_params(optimizer), all_params(reference), strict=True):
        tolerance = 1e-12 if ours.dtype in (torch.float64, torch.complex128) else 2e-6
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_device=False)


@contextmanager
def refused(optimizer, error, match):
    """Assert that the block raises, and changes no weight or state."""
    before = snapshot(optimizer)
    with pytest.raises(error, match=match):
        yield
    assert_identical(snapshot(optimizer), before)


GUARD = 77


def laid_out(values, kind):
    """Return a copy of `values` in a layout, as a view of a larger buffer full of GUARD."""
    shape, dims = list(values.shape), list(range(values.dim()))
    order = {"transposed": dims[::-1], "channels_last": dims[:1] + dims[2:] + dims[1:2]}
    order = order.get(kind, dims)
    outer = [shape[dim] for dim in order]
    if kind in ("every_second", "inset") and shape:
        outer[-1] = 2 * outer[-1] if kind == "every_second" else outer[-1] + 3
    margin = 65 if kind == "misaligned" else 64
    buffer = values.new_full((torch.Size(outer).numel() + 2 * margin,), GUARD)
    view = buffer[margin:-margin].view(outer)
    if kind in ("every_second", "inset") and shape:
        view = view[..., ::2] if kind == "every_second" else view[..., 1:-2]
    return view.permute([order.index(dim) for dim in dims]).copy_(values).detach()


LAYOUTS = ["dense", "misaligned", "transposed", "channels_last", "every_second", "inset"]


def assert_guards_intact(view):
    """Assert that all of the buffer behind a `laid_out` view, bar the view, is untouched."""
    length = view.untyped_storage().nbytes() // view.element_size()
    buffer = view.detach().as_strided((length,), (1,), 0).clone()
    buffer.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(GUARD)
    assert (buffer == GUARD).all()


def run_python(*arguments, timeout=600, **environment):
    """Run Python on this source tree, and return what it printed."""
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
