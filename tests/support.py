"""The tables of backends, formats and layouts that tests run over, and helpers for them."""

import copy
import inspect
import io
import itertools
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
from torch.nn import Parameter
from torch.torch_version import TorchVersion

import surestep
from surestep.backends.contract import Variant
from surestep.cli.machine import version_of
from surestep.rules.adam import Adam
from surestep.rules.micro_adam import MicroAdam
from surestep.state.coded import stored_tensors
from surestep.state.formats import micro_format, slot_format
from surestep.step import passes, staging
from tests.rules.invented import PlainTwoSpeed, TwoSpeed
from tests.rules.plain_lion import PlainLion

ROOT = Path(__file__).parent.parent
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
ADAMW_RULE = Adam(amsgrad=False, decoupled_weight_decay=True)


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"

    def __str__(self):
        return f"{self.backend}-{self.device}"


def _targets():
    """Return the backends that can run here. SURESTEP_TEST_DEVICE keeps those of one device."""
    targets = [LLVM, PORTABLE]
    if torch.cuda.is_available():
        targets += [Target("triton", "cuda"), Target("portable", "cuda")]
    elif TRITON >= "3.3":  # Older interpreters lack some of what the compiler has.
        targets.append(INTERPRETER)
    return [t for t in targets if t.device == os.environ.get("SURESTEP_TEST_DEVICE", t.device)]


LLVM, PORTABLE, INTERPRETER = Target("llvm"), Target("portable"), Target("triton")
TRITON = TorchVersion(version_of("triton") or "0")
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

    def build(self, params, target=LLVM, **options):
        defaults = {"lr": 0.05, "weight_decay": 0.1, "backend": target.backend}
        return self.optimizer(params, **self.accepted({**defaults, **self.options, **options}))

    def accepted(self, options):
        """Leave out eps, which tests raise to steady Adam's steps, if the rule has none."""
        has_eps = any(each.key == "eps" for each in self.optimizer._rule_type.hyperparameters)
        return {key: value for key, value in options.items() if key != "eps" or has_eps}

    def step_error(self, error):
        """Return the relative error of the steps that such an error of the state may give.

        Lion's step is a sign. That share of them may flip, each by twice the step's size.
        """
        return 2 * error**0.5 if self.optimizer is surestep.Lion else error

    def reference(self, params, **options):
        """Return the plain loop with the same hyperparameters."""
        [kind] = [kind for kind in KINDS if kind.optimizer is self.optimizer]
        maths = {
            k: v for k, v in self.options.items() if k not in ("state_bits", "weight_rounding")
        }
        return kind.plain(params, **self.accepted({"weight_decay": 0.1, **maths, **options}))

    def params(self, target=LLVM, shapes=((67, 65), (33,))):
        generator = torch.Generator().manual_seed(1)
        values = [torch.randn(shape, generator=generator) for shape in shapes]
        return [Parameter(value.to(target.device, self.dtype)) for value in values]


def compact(setup):
    options = setup.options | {"compact_checkpoints": True}
    return replace(setup, name=f"{setup.name}-compact", options=options)


@dataclass(frozen=True)
class Kind:
    """A row of the table of elementwise optimizers, from which the conformance tests follow."""

    optimizer: type
    reference: type
    """An implementation that shares no code with it."""
    axes: dict
    """Values for each of its options."""
    formats: dict
    """The dtype and the options of each setup in which all other tests try it, by a name."""
    stateful: dict = field(default_factory=dict)
    """Options without which it would keep no state."""

    def __str__(self):
        return self.optimizer.__name__

    def plain(self, params, **options):
        """Build the reference. For torch's classes that is the plain loop."""
        is_torchs = "foreach" in inspect.signature(self.reference).parameters
        return self.reference(params, **options, **({"foreach": False} if is_torchs else {}))


_COMMON = {"maximize": [False, True], "weight_decay": [0.0, 0.5]}
_ADAM = {
    **_COMMON,
    "amsgrad": [False, True],
    "betas": [(0.9, 0.999), (0.0, 0.0), (0.3, 0.5)],
    "eps": [1e-8, 0.1],
}
KINDS = [
    Kind(surestep.Adam, torch.optim.Adam, _ADAM, {"adam32": (FP32, {})}),
    Kind(
        surestep.AdamW,
        torch.optim.AdamW,
        _ADAM,
        {
            "adamw16-bf16": (BF16, {}),
            "adamw8-amsgrad": (FP32, {"state_bits": 8, "amsgrad": True}),
            "adamw4-fp16": (FP16, {"state_bits": 4, "weight_rounding": "compensated"}),
        },
    ),
    Kind(
        surestep.Lion,
        PlainLion,
        {**_COMMON, "betas": [(0.9, 0.99), (0.0, 1.0), (0.317, 0.6)]},
        {"lion8-bf16": (BF16, {"state_bits": 8})},
    ),
    Kind(
        surestep.SGD,
        torch.optim.SGD,
        {**_COMMON, "momentum": [0.0, 0.9], "dampening": [0.0, 0.3], "nesterov": [False, True]},
        {"sgd4": (FP32, {"state_bits": 4, "momentum": 0.9, "dampening": 0.25})},
        {"momentum": 0.9, "dampening": 0.25},
    ),
    Kind(
        TwoSpeed,
        PlainTwoSpeed,
        {**_COMMON, "alpha": [0.0, 2.0], "cap": [0.5, 8.0], "offset": [0.0, -0.3], "eps": [0.01]},
        {"invented8-bf16": (BF16, {"state_bits": 8})},
    ),
]

ELEMENTWISE_SETUPS = [
    Setup(name, kind.optimizer, *how) for kind in KINDS for name, how in kind.formats.items()
]
ADAM_SETUPS = [s for s in ELEMENTWISE_SETUPS if issubclass(s.optimizer, surestep.Adam)]
SETUPS = [*ELEMENTWISE_SETUPS, Setup("micro-bf16", surestep.MicroAdam, BF16, {"m": 3})]
QUICK_PAIRS = [
    (setup, target)
    for setup, target in itertools.product(SETUPS, TARGETS)
    if target != INTERPRETER or setup == SETUPS[0] or os.environ.get("SURESTEP_TEST_ALL")
]
"""Every setup on every target, but one alone in Triton's interpreter, which is slow."""


def _every_pair(rows):
    pairs = {row: set(itertools.combinations(enumerate(row), 2)) for row in rows}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        chosen.append(max(pairs, key=lambda row: len(pairs[row] & missing)))
        missing -= pairs[chosen[-1]]
    return chosen


def _cases(axes, interprets_all):
    """Return dicts that hold every pair of values, or with `make test-all` every combination.

    Triton's interpreter takes seconds a case. So it gets every combination only in the tests that
    compare it with the portable backend, which gets every combination everywhere.
    """
    rows = itertools.product(*(range(len(values)) for values in axes.values()))
    cases = {row: {name: axes[name][i] for name, i in zip(axes, row)} for row in rows}
    chosen = _every_pair(cases)
    if os.environ.get("SURESTEP_TEST_ALL"):
        chosen += [r for r in cases if interprets_all or cases[r].get("target") != INTERPRETER]
    return [cases[row] for row in dict.fromkeys(chosen)]


def _name(*values):
    return "-".join(str(value).replace("torch.", "") for value in values)


def combinations(*, interprets_all=False, **axes):
    """Parametrize `case` over the values on these axes."""
    cases = _cases(axes, interprets_all)
    return pytest.mark.parametrize("case", cases, ids=[_name(*case.values()) for case in cases])


def cases_for(kinds, axes_of, interprets_all=False):
    """Parametrize `kind`, and `case` over the axes that a function gives for that kind."""
    pairs = [(kind, case) for kind in kinds for case in _cases(axes_of(kind), interprets_all)]
    names = [_name(kind, *case.values()) for kind, case in pairs]
    return pytest.mark.parametrize(("kind", "case"), pairs, ids=names)


def nan_with_every_bit_set(dtype, sign):
    integer = torch.int32 if dtype == FP32 else torch.int16
    return torch.tensor(-1 if sign else torch.iinfo(integer).max, dtype=integer).view(dtype)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def gradient(param, step, index=0):
    """Return a gradient that depends only on the shape, with scales that differ and drift."""
    generator = torch.Generator().manual_seed(1000 * step + index)
    dtype = torch.complex64 if param.is_complex() else FP32
    values = torch.randn(param.shape, generator=generator, dtype=dtype)
    values = values * torch.randn(param.shape, generator=generator).exp() * 0.5 ** (step % 3)
    return values.to(param.device, param.dtype)


def all_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(passes, "_STAGED_CHUNK", 2048)
    monkeypatch.setattr(staging, "chunk_limit", lambda *_: 2048)


def last_passes(optimizer):
    return [*optimizer._planner._plans[0]._passes.values()][-1][1]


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
    """Return a copy of the weights and of the live state, with codes and scales as they are."""
    params = all_params(optimizer)
    entries = [{"weight": p.detach(), **stored_tensors(optimizer.state.get(p, {}))} for p in params]
    return [{key: copy.deepcopy(value) for key, value in entry.items()} for entry in entries]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def by_value(state):
    """Return saved state with MicroAdam's indices, whose dtype is no part of them, as int64."""
    return {i: e | {k: e[k].long() for k in e.keys() & {"indices"}} for i, e in state.items()}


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


def variant(dtype, bits, rounding="nearest", grad=None, rule=ADAMW_RULE):
    """Return what a kernel is compiled for."""
    form = slot_format(rule.slots, dtype, 4096, bits, rounding)
    return Variant(rule, form, dtype, grad or dtype, rounding == "stochastic")


def micro_variant(dtype, rounding, quant_block, density=0.01):
    form = micro_format(dtype, rounding, 10, density, quant_block)
    return Variant(MicroAdam(), form, dtype, dtype, rounding == "stochastic")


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


def reset_accelerate():
    """Any Trainer leaves its settings in singletons, which then refuse another's."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
