"""A batch of many tensors is checked in one native loop, which must miss nothing."""

import warnings
from itertools import product

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep import backends
from surestep.step import batches
from tests.abuse.damage import TENSOR_DAMAGE
from tests.support import (
    BF16,
    FAST_TARGETS,
    all_params,
    assert_follows,
    assert_identical,
    clones,
    needs_torch,
    refused,
    set_gradients,
    snapshot,
    train,
)

pytestmark = needs_torch("2.10")


class Foreign(torch.Tensor):
    """It has the memory of a plain tensor, with another meaning."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def resized_storage(size):
    def change(tensor):
        tensor.untyped_storage().resize_(size)
        return tensor

    return change


AT_THE_SAME_ADDRESS = {
    "alias": lambda t: t.detach(),
    "transposed": lambda t: t.detach().transpose(0, -1),
    "last two swapped": lambda t: t.detach().mT,
    "fewer rows": lambda t: t.detach()[:1],
    "more dimensions": lambda t: t.detach()[(..., *[None] * 7)],
    "integers": lambda t: t.detach().view(torch.int32),
    "negated": lambda t: t.detach()._neg_view(),
    "conjugated": lambda t: t.detach().conj(),
    "subclass": lambda t: torch.Tensor._make_subclass(Foreign, t.detach()),
    "storage freed": resized_storage(0),
    "storage shrunk": resized_storage(2),
}
CHANGES = AT_THE_SAME_ADDRESS | TENSOR_DAMAGE | {"clone": torch.clone, "none": lambda _: None}


def change_tensor(optimizer, role, in_place, change):
    param = all_params(optimizer)[1]
    entry = optimizer.state[param]
    old = {"weight": param, "grad": param.grad}.get(role, entry.get(role))
    if in_place:
        old = getattr(old, "packed", old)
        old.data = change(old.data)
    elif role == "grad":
        param.grad = change(old)
    else:
        entry[role] = change(old)


def outcome(dtype, options, is_masked, *change):
    """Return the next step's error or its result, or None if torch refuses the change."""
    generator = torch.Generator().manual_seed(0)
    params = [Parameter(torch.randn(16, 16, 16, generator=generator).to(dtype)) for _ in range(3)]
    train(optimizer := surestep.AdamW(params, **options), steps=2)
    set_gradients(optimizer, 2)
    params[0].grad = None if is_masked else params[0].grad
    try:
        change_tensor(optimizer, *change)
    except (RuntimeError, TypeError, IndexError, ValueError):
        return None
    try:
        optimizer.step()
    except Exception as error:
        return str(error).partition("0x")[0]
    return snapshot(optimizer)


PLACES = [("weight", True), *product(["grad", "exp_avg", "step"], [False, True])]
# By whether it is state, and is changed in place. "opaque" and "nested" crash torch itself there,
# and "in a graph" cannot be copied. Only a private function can negate dense state where it lies.
LEFT_OUT = {
    (False, False): (),
    (False, True): ("opaque",),
    (True, False): ("nested", "in a graph"),
    (True, True): ("opaque", "negated"),
}
FORMATS = {
    "fp32": (torch.float32, {}, False),
    "8-bit, one idle": (BF16, {"state_bits": 8}, True),
    "complex": (torch.complex64, {}, False),
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("role", "in_place"), PLACES)
def test_any_change_ends_as_without_a_snapshot(form, role, in_place, monkeypatch):
    warnings.simplefilter("ignore")
    compared = 0
    for name, change in (CHANGES if form == "fp32" else AT_THE_SAME_ADDRESS).items():
        if name in LEFT_OUT[role in ("exp_avg", "step"), in_place]:
            continue
        outcomes = []
        for least in (1, 100):
            monkeypatch.setattr(batches, "_WORTH_A_SNAPSHOT", least)
            outcomes.append(outcome(*FORMATS[form], role, in_place, change))
        if isinstance(outcomes[1], list):
            assert isinstance(outcomes[0], list), name
            assert_identical(*outcomes)
        else:
            assert outcomes[0] == outcomes[1], name
        compared += outcomes[1] is not None
    assert compared >= 3


@pytest.mark.parametrize("target", [t for t in FAST_TARGETS if t.backend != "portable"], ids=str)
def test_steady_steps_check_no_tensor_in_python_and_follow_torch(target, monkeypatch):
    shapes = [(), (0, 3), (5,), (4, 3), (2, 1, 2, 1, 2, 3)] * 5
    params = [Parameter(torch.randn(shape, device=target.device)) for shape in shapes]
    ours, theirs = surestep.AdamW(params), torch.optim.AdamW(clones(params), foreach=False)
    train(ours, theirs, steps=1)
    monkeypatch.setattr(batches.Batch, "_checked_one_by_one", None)
    for step in range(1, 6):
        for optimizer in (ours, theirs):
            set_gradients(optimizer, step)
            for param in all_params(optimizer)[step :: step + 1] if step < 5 else ():
                param.grad = None
            optimizer.step()
    assert_follows(ours, theirs)


def test_a_torch_without_the_api_checks_in_python(monkeypatch):
    monkeypatch.setattr("surestep.backends.llvm.snapshot.scanner", lambda: None)
    monkeypatch.setattr(backends, "_snapshot_maker", backends._snapshot_maker.__wrapped__)
    params = [Parameter(torch.randn(5)) for _ in range(300)]
    ours, theirs = surestep.AdamW(params), torch.optim.AdamW(clones(params), foreach=False)
    train(ours, theirs)
    assert_follows(ours, theirs)


def test_an_error_from_a_signal_handler_is_not_swallowed():
    def scan_and_raise(job):
        scan(job)
        raise RuntimeError("pre-empted")

    train(optimizer := surestep.AdamW([Parameter(torch.randn(5)) for _ in range(20)]))
    [batch] = optimizer._planner._plans[0].batches
    scan, batch._snapshot._scan = batch._snapshot._scan, scan_and_raise
    with refused(optimizer, RuntimeError, "pre-empted"):
        optimizer.step()


@pytest.mark.parametrize(("dtype", "backend"), [(torch.complex64, "auto"), (BF16, "portable")])
def test_where_it_cannot_serve_the_batch_has_one_guard_instead(dtype, backend):
    params = [Parameter(torch.randn(5, dtype=dtype)) for _ in range(20)]
    train(optimizer := surestep.AdamW(params, backend=backend))
    [batch] = optimizer._planner._plans[0].batches
    assert batch._snapshot is None
    assert batch._whole_guard is not None
