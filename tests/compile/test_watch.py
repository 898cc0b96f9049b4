import functools
import logging
import pickle

import pytest
import torch
from torch import nn

import surestep
from tests.support import needs_torch

pytestmark = needs_torch("2.6")
X = torch.ones(4)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch._dynamo.config.patch(cache_size_limit=8):  # Importing timm raises it.
        yield


def scale(x, factor=2):
    return x * (len(factor) if isinstance(factor, str) else factor)


def apply(layer, x):
    return layer(x)


def watched(function, calls, **options):
    compiled = torch.compile(function, backend="eager", dynamic=False)
    with surestep.watch_compiles(**options) as report:
        for arguments in calls:
            compiled(*arguments)
    [only] = report.functions
    return only


@pytest.mark.parametrize(
    ("function", "calls", "cause"),
    [
        (scale, [(torch.ones(n),) for n in (2, 3, 4)], "shape"),
        (scale, [(torch.ones(2, n),) for n in (2, 3, 4)], "shape"),
        (scale, [(torch.ones(2, 4, 8),), (torch.ones(2, 8, 4).transpose(1, 2),)], "strides"),
        (scale, [(X,), (X.double(),), (X.half(),)], "dtype"),
        (scale, [(X, n) for n in (3, -4, 5)], "Python number"),
        # Two calls each, since torch 2.6 makes a float symbolic in its second compile.
        (scale, [(X, 0.5), (X, 2.5)], "Python number"),
        (scale, [(X, 1e-7), (X, 2.5)], "Python number"),
        (apply, [(nn.Linear(4, n), X) for n in (2, 3, 4)], "another module"),
    ],
)
def test_each_cause_is_named_and_counted(function, calls, cause, capfd):
    report = watched(function, calls, quiet=True)
    assert (report.name, report.compiles) == (function.__name__, len(calls))
    assert (report.causes, report.hit_limit) == ({cause: len(calls) - 1}, False)
    assert capfd.readouterr() == ("", "")


def test_the_table_has_the_limit_and_the_fix(capfd):
    report = watched(scale, [(torch.ones(n),) for n in range(2, 14)])
    assert (report.compiles, report.hit_limit) == (8, True)
    printed = capfd.readouterr()
    _, row, _ = printed.out.splitlines()
    assert row.startswith("scale (test_watch.py:")
    assert row.split("  ")[-2:] == ["shape (8)", "pad to a few sizes, or pass dynamic=True"]
    assert "yes, hit the limit" in row
    assert not printed.err


def test_an_unknown_cause_is_shown_as_it_is(capsys):
    [cause] = watched(scale, [(X, "one"), (X, "three")]).causes
    assert "== 'one'" in cause
    assert cause in capsys.readouterr().out


def test_causes_are_found_under_verbose_logging_too():
    torch._logging.set_logs(recompiles_verbose=True)
    try:
        assert watched(scale, [(torch.ones(n),) for n in (2, 3)]).causes == {"shape": 1}
    finally:
        torch._logging.set_logs()


def test_watchers_nest_and_logging_is_restored_after_an_error():
    def settings():
        loggers = [logging.getLogger(n) for n in logging.root.manager.loggerDict if "_dynamo" in n]
        artifacts = set(torch._logging._internal.log_state.artifact_names)
        return artifacts, {
            log.name: (log.level, sorted(vars(log)))
            for log in loggers
            if log.level or "handle" in vars(log)
        }

    watched(scale, [(X,)], quiet=True)
    before = settings()
    with surestep.watch_compiles(quiet=True) as outer:
        inner = watched(scale, [(X.double(),)], quiet=True)
    assert outer.functions == [inner]
    with pytest.raises(KeyError), surestep.watch_compiles(quiet=True):
        raise KeyError
    assert settings() == before


@pytest.mark.parametrize("how", ["disable", "disable inside", "disabled loggers"])
def test_compiles_are_counted_while_logging_is_switched_off(how, monkeypatch, capfd):
    compiled = torch.compile(scale, backend="eager", dynamic=False)
    if how == "disabled loggers":  # As after logging.config.dictConfig.
        for name in [name for name in logging.root.manager.loggerDict if "_dynamo" in name]:
            monkeypatch.setattr(logging.getLogger(name), "disabled", True)
    try:
        logging.disable(logging.WARNING if how == "disable" else logging.NOTSET)
        with surestep.watch_compiles(quiet=True) as report:
            if how == "disable inside":
                logging.disable()
            for size in range(2, 14):
                compiled(torch.ones(size))
    finally:
        logging.disable(logging.NOTSET)
    assert [(f.compiles, f.causes, f.hit_limit) for f in report.functions] == [
        (8, {"shape": 8}, True)
    ]
    assert capfd.readouterr() == ("", "")


class Widen(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.layer(x).tanh()


def compiled_one_by_one(widths, kind=Widen):
    model = nn.Sequential(*map(kind, widths, widths[1:]))
    for block in model:
        block.compile(backend="eager", dynamic=False)
    return model


def test_blocks_that_share_a_forward_are_recognised_and_the_eager_ones_named(capsys):
    # Blocks 8, 9 and 10 get no graph. The last has the shapes of the first, and reuses that one's.
    model = compiled_one_by_one([*range(2, 13), 2, 3])
    with surestep.watch_compiles() as report, torch.no_grad():
        model(torch.ones(2))
    [function] = report.functions
    assert (function.causes, function.eager_modules) == ({"another module": 8}, ["8", "9", "10"])
    printed = capsys.readouterr().out
    assert "use surestep.compile_blocks" in printed
    assert "now run eagerly: 8, 9, 10." in printed
    assert "pad" not in printed
    assert pickle.loads(pickle.dumps(report)) == report


def test_blocks_that_share_a_decorated_forward_are_recognised():
    class Decorated(Widen):
        @functools.wraps(Widen.forward)
        def wrapper(self, *args):
            return Widen.forward(self, *args)

        forward = wrapper

    model = compiled_one_by_one(range(2, 13), Decorated)
    with surestep.watch_compiles(quiet=True) as report, torch.no_grad():
        model(torch.ones(2))
    [function] = report.functions
    assert (function.name, function.causes) == ("wrapper", {"another module": 8})
    assert function.eager_modules == ["8"]


def test_one_module_that_sees_many_shapes_is_still_told_to_pad():
    model = compiled_one_by_one([2, 2])
    with surestep.watch_compiles(quiet=True) as report:
        for rows in range(2, 14):
            model(torch.ones(rows, 2))
    assert [(f.causes, f.eager_modules) for f in report.functions] == [({"shape": 8}, [])]


def test_no_module_is_called_eager_if_its_graph_may_be_older_than_the_watch():
    model = compiled_one_by_one(range(2, 13))
    with torch.no_grad():
        model[:3](torch.ones(2))
        with surestep.watch_compiles(quiet=True) as report:
            model(torch.ones(2))
    assert [(f.hit_limit, f.eager_modules) for f in report.functions] == [(True, [])]


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_an_instance_inside_another_modules_graph_is_not_called_eager():
    model = compiled_one_by_one(range(2, 12)).append(Outer(Widen(11, 20)))
    model[-1].compile(backend="eager")
    with surestep.watch_compiles(quiet=True) as report, torch.no_grad():
        model(torch.ones(2))
    assert [f.eager_modules for f in report.functions] == [["8"], []]


def test_strides_stay_the_cause_for_an_identical_block():
    model = compiled_one_by_one([4, 4, 4])
    with surestep.watch_compiles(quiet=True) as report:
        model[0](torch.ones(4, 4))
        model[1](torch.ones(4, 4).T)
    assert [function.causes for function in report.functions] == [{"strides": 1}]


def test_compile_blocks_is_not_advised_to_those_who_use_it():
    class Broken(Widen):
        def forward(self, x):
            torch._dynamo.graph_break()
            return self.layer(x)

    model = nn.Sequential(*(Outer(Broken(n, n + 1)) for n in (2, 3, 4)))
    surestep.compile_blocks(model, backend="eager")
    with surestep.watch_compiles(quiet=True) as report:
        model(torch.ones(2))
    assert all(function.in_block for function in report.functions)
    assert "compile_blocks" not in repr(report)
