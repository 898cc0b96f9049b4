import logging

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
            log.name: (log.level, log.filters[:]) for log in loggers if log.level or log.filters
        }

    watched(scale, [(X,)], quiet=True)
    before = settings()
    with surestep.watch_compiles(quiet=True) as outer:
        inner = watched(scale, [(X.double(),)], quiet=True)
    assert outer.functions == [inner]
    with pytest.raises(KeyError), surestep.watch_compiles(quiet=True):
        raise KeyError
    assert settings() == before
