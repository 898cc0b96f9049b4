"""A load is right, or is refused with nothing changed."""

import contextlib
import copy
import gc
import inspect
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import Parameter

import surestep
from surestep.groups.names import listing
from tests.support import (
    BF16,
    all_params,
    assert_identical,
    clones,
    gradient,
    needs_torch,
    refused,
    snapshot,
    through_a_file,
    train,
)

COPIED = [{"state_bits": 8}, {"state_bits": 4, "compact_checkpoints": True}]
COPIED.append({"weight_rounding": "compensated"})


def trained(steps=2, kind=surestep.AdamW, shape=(64, 64), **options):
    train(optimizer := kind([Parameter(torch.ones(shape, dtype=BF16))], **options), steps=steps)
    return optimizer


@needs_torch("2.6")
@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("options", COPIED, ids=str)
@pytest.mark.parametrize("is_held", [False, True])
def test_filling_a_copy_stops_the_steps_until_it_is_loaded(options, is_held, tmp_path):
    from torch.distributed import checkpoint

    source, optimizer = trained(3, **options), trained(1, **options)
    checkpoint.save({"o": source.state_dict()}, checkpoint_id=tmp_path)
    checkpoint.load(filled := {"o": optimizer.state_dict()}, checkpoint_id=tmp_path)
    if not is_held:
        filled = copy.deepcopy(filled)
        gc.collect()
    for _ in range(2):
        with refused(optimizer, RuntimeError, "load_state_dict"):
            optimizer.step()
    optimizer.load_state_dict(filled["o"])
    assert_identical(optimizer.state_dict()["state"], source.state_dict()["state"])
    optimizer.step()


WRITES = {
    "one element": lambda x: x[3, 5].zero_(),
    "through .data": lambda x: x.data.zero_(),
    "through NumPy": lambda x: x.view(torch.int16).numpy().fill(0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_held", [False, True])
def test_any_write_into_a_copy_is_noticed(write, is_held):
    optimizer = trained(state_bits=np.int64(8))
    saved = torch.inference_mode()(optimizer.state_dict)()
    assert through_a_file(saved).keys() == saved.keys()
    WRITES[write](saved["state"][0]["exp_avg"])
    saved = saved if is_held else None
    with refused(optimizer, RuntimeError, "load_state_dict"):
        optimizer.step()


def test_a_copy_that_is_only_read_stops_nothing_and_is_freed_at_once():
    saved = (optimizer := trained(state_bits=8)).state_dict()
    storage = weakref.ref(saved["state"][0]["exp_avg"].untyped_storage())
    through_a_file(saved)["state"][0]["exp_avg"].zero_()
    train(optimizer)
    del saved
    assert storage() is None
    train(optimizer)


def named(*groups, prefix="", **options):
    """Return an optimizer whose parameters are all alike, but for their names."""
    listed = [
        {
            "params": [Parameter(torch.ones(64, 64)) for _ in names],
            "param_names": [f"{prefix}{name}.weight" for name in names],
            "lr": 0.01 * (ord(min(names)) - 96),
        }
        for names in groups
    ]
    return surestep.AdamW(listed, **options)


def by_name(optimizer):
    return {
        name[-8]: (group["lr"], entry)
        for group, entries in ((g, iter(g["params"])) for g in optimizer.param_groups)
        for name, entry in zip(group["param_names"], map(optimizer.state.get, entries))
    }


@pytest.mark.parametrize("options", [{}, COPIED[1]], ids=["plain", "compact"])
@pytest.mark.parametrize("groups", [("ab", "c"), ("ba", "c"), ("c", "ba")], ids="-".join)
@pytest.mark.parametrize(
    ("old", "new"), [("", ""), ("module.", "_orig_mod."), ("", "model."), ("task.net.", "net.")]
)
def test_state_goes_to_the_parameter_of_its_name(groups, old, new, options):
    train(source := named("ab", "c", prefix=old, **options))
    optimizer = named(*groups, prefix=new, **options)
    names = [group["param_names"] for group in optimizer.param_groups]
    optimizer.load_state_dict(through_a_file(source.state_dict()))
    assert_identical(by_name(optimizer), by_name(source))
    assert [group["param_names"] for group in optimizer.param_groups] == names


@pytest.mark.parametrize(
    ("groups", "match"),
    [
        (("abc",), "2 parameter groups do not correspond"),
        (("ab", "d"), "only it has the parameter 'c.weight', and only the optimizer.*'d.weight'"),
    ],
)
def test_other_names_or_fewer_groups_are_refused(groups, match):
    train(source := named("ab", "c"), optimizer := named(*groups))
    source.param_groups[1].update(source.param_groups[0] | listing(source.param_groups[1]))
    with refused(optimizer, ValueError, match):
        optimizer.load_state_dict(source.state_dict())


def test_a_parameter_in_another_group_moves_to_its_saved_one():
    train(source := named("ab", "cde"), optimizer := named("abc", "de"))
    with pytest.warns(UserWarning, match=r"'c\.weight' for example in another"):
        optimizer.load_state_dict(source.state_dict())
    assert_identical(by_name(optimizer), by_name(source))


def test_a_run_keeps_its_routing_through_any_number_of_resumes():
    def routed(model, name):
        return surestep.MuonAdamW(model, overrides={name: "adamw"})

    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
    train(unbroken := routed(model, "0"))
    saved = unbroken.state_dict()
    for start in (3, 6):
        resumed = routed(copy.deepcopy(model), "1")
        with pytest.warns(UserWarning, match="takes its groups"):
            resumed.load_state_dict(through_a_file(saved))
        train(unbroken, resumed, start=start)
        assert_identical(snapshot(resumed), snapshot(unbroken))
        saved = resumed.state_dict()


@needs_torch("2.6")
@pytest.mark.filterwarnings("ignore:.*single process")
def test_distributed_checkpoint_may_reorder_named_parameters(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict as helpers

    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    source, optimizer = (surestep.AdamW([*model.named_parameters()][::way]) for way in (1, -1))
    train(source)
    model.zero_grad()
    checkpoint.save(helpers.get_optimizer_state_dict(model, source), checkpoint_id=tmp_path)
    checkpoint.load(
        found := helpers.get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path
    )
    helpers.set_optimizer_state_dict(model, optimizer, found)
    assert_identical(snapshot(optimizer)[::-1], snapshot(source))


def test_compact_state_of_another_shape_with_as_many_blocks_is_refused():
    source, optimizer = (trained(shape=shape, **COPIED[1]) for shape in ((64, 4, 32), (64, 32, 4)))
    with refused(optimizer, ValueError, r"\(64, 4, 32\), where \(64, 32, 4\)"):
        optimizer.load_state_dict(dict(through_a_file(source.state_dict())))


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_torch_refuses_a_compact_checkpoint_and_changes_nothing(name, options):
    source = trained(kind=getattr(surestep, name), **options, **COPIED[1])
    theirs = trained(kind=getattr(torch.optim, name), **options)
    with refused(theirs, ValueError, "doesn't match the size"):
        theirs.load_state_dict(through_a_file(source.state_dict()))


@needs_torch("2.6")
@pytest.mark.filterwarnings("ignore:.*single process")
def test_the_record_is_no_key_that_distributed_checkpoint_would_miss(tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save((theirs := trained(3, torch.optim.AdamW)).state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(found := (optimizer := trained(1)).state_dict(), checkpoint_id=tmp_path)
    optimizer.load_state_dict(found)
    assert_identical(optimizer.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize(
    "change",
    [{"state_bits": 4}, {"weight_rounding": "nearest"}, {"seed": 3}, {"max_grad_norm": 0.5}],
    ids=str,
)
def test_a_load_that_changes_an_option_says_so_once(change):
    def build(**options):
        groups = [{"params": [Parameter(torch.ones(4096, dtype=BF16))]} for _ in range(2)]
        return surestep.AdamW(groups, **options)

    train(source := build(**change))
    [(key, value)], optimizer = change.items(), build()
    with pytest.warns(UserWarning, match=f"{key} from {value!r} to") as caught:
        optimizer.load_state_dict(through_a_file(source.state_dict()))
    assert (len(caught), str(caught[0].message).count(key)) == (1, 1)
    assert surestep.describe(optimizer) == surestep.describe(build())


@pytest.mark.filterwarnings("error")
def test_a_load_with_the_same_options_is_quiet():
    options = {"state_bits": 8, "seed": 3, "max_grad_norm": torch.tensor(0.1)}
    source, optimizer = trained(**options), trained(1, backend="portable", **options)
    optimizer.load_state_dict(through_a_file(source.state_dict()))
    assert_identical(optimizer.state_dict()["state"], source.state_dict()["state"])


@pytest.mark.parametrize("option", [{"split_rows": (32, 32)}, {"matrices": "transposed"}], ids=str)
def test_other_matrices_are_refused(option):
    source, optimizer = trained(kind=surestep.Muon, **option), trained(kind=surestep.Muon)
    with refused(optimizer, ValueError, f"saved with {next(iter(option))}="):
        optimizer.load_state_dict(through_a_file(source.state_dict()))


def torchs():
    others = ("Optimizer", "LBFGS", "SparseAdam", "Muon")  # test_muon.py has Muon's tolerance.
    return {n: c for n, c in vars(torch.optim).items() if isinstance(c, type) and n not in others}


def timms():
    registry, found = pytest.importorskip("timm.optim"), {}
    for name in registry.list_optimizers(exclude_filters=["bnb*", "fused*", "adahessian", "kron*"]):
        found[name] = registry.get_optimizer_class(name)
    return found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("library", "expected"),
    [(torchs, {"Adam", "AdamW", "SGD"}), (timms, {"adamwlegacy", "lion", "sgd"})],
)
def test_every_optimizer_of_a_library_is_refused_or_goes_on_as_it_would_have(library, expected):
    def run(optimizer, steps):
        for step in steps:
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            [param] = all_params(optimizer)
            param.grad = gradient(param, step)
            optimizer.step()
        return param

    accepted = set()
    for name, make in library().items():
        takes_momentum = "momentum" in inspect.signature(make).parameters
        options = {"lr": 0.1, "weight_decay": 0.1} | ({"momentum": 0.9} if takes_momentum else {})
        with contextlib.suppress(TypeError):
            theirs = make([Parameter(torch.randn(8, 8))], **options)
            start, saved = clones([run(theirs, range(2))]), copy.deepcopy(theirs.state_dict())
            end = run(theirs, range(2, 5))
            # Before 2.7, torch's Adam and AdamW save the same keys.
            adam = surestep.AdamW if name == "AdamW" else surestep.Adam
            for kind in (adam, surestep.SGD, surestep.Lion, surestep.Muon, surestep.MicroAdam):
                ours = kind(clones(start))
                try:
                    ours.load_state_dict(saved)
                except ValueError:
                    continue
                torch.testing.assert_close(run(ours, range(2, 5)), end, msg=f"{name} in {kind}")
                accepted.add(name)
    assert accepted >= expected
