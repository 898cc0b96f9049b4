"""A damaged state dict loads and works, or is refused with its cause and changes nothing."""

import copy
import os
import random
import re
import threading
from fractions import Fraction

import pytest
import torch
from torch.nn import Parameter

import surestep
from surestep.state.coded import stored_tensors
from tests.abuse.damage import TENSOR_DAMAGE, damaged
from tests.support import (
    BF16,
    FP16,
    SETUPS,
    Setup,
    all_params,
    assert_identical,
    clones,
    compact,
    laid_out,
    snapshot,
    train,
)

# torch warns of the rarer kinds of tensor as they are made.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(tests.abuse.damage|torch)")

SAMPLE = 150
"""Of several thousand for each setup. `make test-all` tries them all."""

COMPENSATED = Setup(
    "micro-fp16", surestep.MicroAdam, FP16, {"m": 3, "weight_rounding": "compensated"}
)


def trained(setup, tensor_lr=False):
    large, small = setup.params()
    params = [Parameter(laid_out(large.detach(), "transposed")), small]
    optimizer = setup.build(params, lr=torch.tensor(0.05) if tensor_lr else 0.05)
    train(optimizer, steps=2)
    return optimizer


def kernels_tensors(entry, keys):
    """Leave out what a damaged checkpoint has brought under keys that are taken for a wrapper's."""
    return stored_tensors({key: value for key, value in entry.items() if key in keys}).values()


def fingerprint(optimizer):
    """Return the identity of all that is in the groups and the state, and the kernels' bytes."""
    params = all_params(optimizer)
    entries = [optimizer.state.get(param, {}) for param in params]
    dicts = [optimizer.state, *optimizer.param_groups, *entries]
    tensors = [
        *params,
        *(value for entry in entries for value in kernels_tensors(entry, optimizer._keeper.keys)),
    ]
    return (
        [(id(each), *map(id, each), *map(id, each.values())) for each in dicts],
        [float(group["lr"]) for group in optimizer.param_groups],
        [t.detach().flatten().view(torch.uint8).numpy().tobytes() for t in tensors],
    )


def loads_or_is_refused(optimizer, saved):
    """Return the reason for a refusal, or None after a load from which the optimizer works."""
    before = fingerprint(optimizer)
    try:
        optimizer.load_state_dict(saved)
    except ValueError as error:
        reason = re.fullmatch("This checkpoint .* nothing was changed: (.+)", str(error), re.DOTALL)
        if reason is None:
            raise
        assert fingerprint(optimizer) == before
        return reason[1]
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    return None


def with_live_state(optimizer):
    """Return a state dict with the live tensors, as `ZeroRedundancyOptimizer` may pass one."""
    entries = [optimizer.state[param] for param in all_params(optimizer)]
    return {**optimizer.state_dict(), "state": dict(enumerate(entries))}


CASES = {
    **{str(setup): (setup, False, lambda o: o.state_dict()) for setup in SETUPS},
    "adamw8-live": (SETUPS[2], True, with_live_state),
    "adamw4-live": (SETUPS[3], False, with_live_state),
    "micro-live": (COMPENSATED, True, with_live_state),
    "adamw8-compact": (compact(SETUPS[2]), False, lambda o: o.state_dict()),
    "adamw4-compact": (compact(SETUPS[3]), False, lambda o: o.state_dict()),
    "micro-compact": (compact(COMPENSATED), False, lambda o: o.state_dict()),
}


@pytest.mark.parametrize("name", CASES)
def test_any_damage_loads_or_is_refused(name):
    setup, tensor_lr, save = CASES[name]
    saved = copy.deepcopy(save(trained(setup, tensor_lr)))
    assert_any_damage_loads_or_is_refused(trained(setup, tensor_lr), saved, name)


def assert_any_damage_loads_or_is_refused(optimizer, saved, seed):
    damages, refusals = list(damaged(saved)), 0
    if not os.environ.get("SURESTEP_TEST_ALL"):
        damages = random.Random(seed).sample(damages, SAMPLE)
    for label, make in damages:
        try:
            refusals += loads_or_is_refused(optimizer, make()) is not None
        except Exception as error:
            raise AssertionError(label) from error
    assert 0 < refusals < len(damages)


def test_any_damage_to_compact_rows_loads_or_is_refused():
    optimizer = compact(SETUPS[3]).build(SETUPS[3].params(shapes=[(33, 128)]))
    train(optimizer)
    assert_any_damage_loads_or_is_refused(optimizer, optimizer.state_dict(), "rows")


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_any_damage_to_bitsandbytes_checkpoint_loads_or_is_refused(name):
    old = getattr(pytest.importorskip("bitsandbytes.optim"), f"{name}8bit")(SETUPS[0].params())
    optimizer = getattr(surestep, name)(SETUPS[0].params(), state_bits=8)
    train(old, optimizer)
    assert_any_damage_loads_or_is_refused(optimizer, old.state_dict(), name)


@pytest.mark.parametrize("part", ["codes", "scale", "qmap"])
def test_any_damage_to_torchaos_tensors_loads_or_is_refused(part):
    params = SETUPS[0].params(shapes=[(64, 128)])
    old = pytest.importorskip("torchao.optim").AdamW4bit(params)
    optimizer = surestep.AdamW(clones(params), state_bits=8)
    with torch.compiler.set_stance("force_eager"):
        train(old, optimizer)
    saved = old.state_dict()
    whole, reasons = getattr(moment := saved["state"][0]["exp_avg_sq"], part), []
    for _, make in damaged(whole):
        setattr(moment, part, make())
        reasons.append(loads_or_is_refused(optimizer, saved))
    assert None in reasons
    assert any(reasons)


def spoilt(name, value=1):
    return lambda: TENSOR_DAMAGE[name](torch.tensor(value))


ADAM, MICRO = SETUPS[2], SETUPS[-1]
GROUP, ENTRY, STATE = ("param_groups", 0), ("state", 0), ("state",)
CAUSES = [
    (MICRO, GROUP, "m", spoilt("freed"), "storage of 'm' has been freed"),
    (MICRO, GROUP, "format_version", lambda: torch.ones(2), "single number"),
    (ADAM, GROUP, "amsgrad", lambda: torch.ones(2), "'amsgrad' is a Tensor of shape"),
    (ADAM, GROUP, "maximize", lambda: "False", "'maximize' is a str"),
    (ADAM, GROUP, "maximize", spoilt("meta"), "'maximize' is not a dense tensor"),
    (ADAM, GROUP, "lr", spoilt("shrunk"), "storage of 'lr'"),
    (ADAM, GROUP, "lr", spoilt("in a graph"), "'lr' is part of an autograd graph"),
    (ADAM, GROUP, "eps", lambda: 10**400, "Invalid epsilon"),
    (ADAM, GROUP, "betas", lambda: (0.5, 1 - Fraction(1, 10**30)), "Invalid beta"),
    (ADAM, GROUP, "betas", lambda: {0.25, 0.5}, "'betas' is a set"),
    (ADAM, GROUP, "betas", lambda: (0.5, spoilt("csr")()), "'betas' is not a dense tensor"),
    (ADAM, GROUP, "param_names", lambda: 3, "list of names"),
    (ADAM, GROUP, "note", threading.Lock, "'note' cannot be copied"),
    (ADAM, STATE, 2, lambda: 3, "state for 2"),
    (ADAM, STATE, torch.ones(2), lambda: 3, "state for tensor"),
    (ADAM, ENTRY, "step", lambda: 10**400, "count of steps"),
    (ADAM, ENTRY, "step", lambda: 2**63 - 2**20, "count of steps"),
    (ADAM, ENTRY, "step", spoilt("nested"), "'step' is not a dense tensor"),
    (ADAM, ENTRY, "exp_avg", spoilt("opaque"), "not a plain tensor"),
    (ADAM, ENTRY, "exp_avg", spoilt("bits8"), "dtype torch.bits8"),
    (MICRO, ENTRY, "memory_order", lambda: torch.tensor([1j, 0]), "no order"),
    (MICRO, ENTRY, "shard", spoilt("meta"), "'shard' is not a dense tensor"),
]


@pytest.mark.parametrize(
    ("setup", "path", "key", "make", "cause"), CAUSES, ids=[c[-1] for c in CAUSES]
)
def test_a_refusal_names_its_cause(setup, path, key, make, cause):
    optimizer = trained(setup)
    place = saved = copy.deepcopy(optimizer.state_dict())
    for name in path:
        place = place[name]
    place[key] = make()
    assert cause in loads_or_is_refused(optimizer, saved)


@pytest.mark.parametrize(
    ("key", "own", "loaded"),
    [
        ("lr", torch.tensor(0.5), 1e39),
        ("betas", (0.5, torch.tensor(0.5, dtype=BF16)), (0.5, 0.999)),
    ],
)
def test_a_value_that_the_callers_tensor_cannot_hold_is_refused(key, own, loaded):
    optimizer = ADAM.build(ADAM.params(), **{key: own})
    train(optimizer)
    saved = optimizer.state_dict()
    saved["param_groups"][0][key] = loaded
    assert "cannot hold the saved" in loads_or_is_refused(optimizer, saved)


def test_keys_of_the_users_own_survive_a_load():
    optimizer = trained(ADAM)
    saved = optimizer.state_dict()
    saved["state"]["epoch"] = 3
    saved["param_groups"][0]["notes"] = {"name": "decayed", "layers": [1, 2]}
    assert loads_or_is_refused(optimizer, saved) is None
    assert optimizer.state["epoch"] == 3
    assert optimizer.param_groups[0]["notes"] == {"name": "decayed", "layers": [1, 2]}


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_a_checkpoint_from_just_after_amsgrad_was_switched_on_resumes(bits):
    setup = Setup("", surestep.AdamW, options={"state_bits": bits})
    unbroken = trained(setup)
    unbroken.param_groups[0]["amsgrad"] = True
    resumed = setup.build(clones(all_params(unbroken)))
    resumed.load_state_dict(unbroken.state_dict())
    train(unbroken, resumed, start=2)
    assert_identical(snapshot(resumed), snapshot(unbroken))
