"""Report what torch.compile compiled, and why it did so again, from Dynamo's logs."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import repeat

from surestep._torch_private import tapped_dynamo_logs
from surestep.compile import require_recent_torch
from surestep.compile.blocks import compiled_forward
from surestep.compile.causes import classify, fix, for_another_module
from surestep.compile.sharing import Sharers, is_forward, running_modules

_STARTED = re.compile(r"torchdynamo start compiling (.+?) (\S.*?:\d+), stack")
_RECOMPILING = re.compile(r"Recompiling function (.+?) in (.+:\d+)\n")
_GAVE_UP = re.compile(r"hit config\..*\n\s*function: '(.+?)' \((.+:\d+)\)")
_LIMIT = re.compile(r"hit config\.\w+ \((\d+)\)")
_REASON = re.compile(r"^\s*- (?:\d+/\d+(?:_\d+)?: )(.+)", re.MULTILINE)


@dataclass
class FunctionReport:
    name: str
    location: str
    compiles: int = 0
    causes: dict[str, int] = field(default_factory=dict)
    """How many recompiles each cause had a part in. An unknown cause is the failed guard's text."""
    hit_limit: bool = False
    """Whether Dynamo gave up, so that calls which fit none of the graphs now run eagerly."""
    eager_modules: list[str] = field(default_factory=list)
    """The names of the modules that are known to run this `forward` eagerly since then."""
    in_block: bool = False
    """Whether it ran inside a block of `compile_blocks`, where no recompile limit applies."""


@dataclass(repr=False)
class CompileReport:
    """What `watch_compiles` has seen so far."""

    functions: list[FunctionReport] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._sharers: dict[tuple[str, ...], Sharers] = defaultdict(Sharers)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the references to modules, so that a report can be sent to another rank."""
        return {"functions": self.functions, "_sharers": defaultdict(Sharers)}

    def _function(self, match: re.Match[str]) -> FunctionReport:
        for function in self.functions:
            if (function.name, function.location) == match.groups():
                return function
        self.functions.append(FunctionReport(match[1], match[2]))
        return self.functions[-1]

    def _read(self, record: logging.LogRecord) -> bool:
        """Take note of a log record, and say whether the report now covers it."""
        message = record.getMessage()
        match = _STARTED.match(message) or _GAVE_UP.search(message) or _RECOMPILING.match(message)
        if match is None:
            return False
        function, sharers = self._function(match), self._sharers[match.groups()]
        running = running_modules()
        function.in_block |= any(map(compiled_forward, running))
        if running and not is_forward(function.name, running[0]):
            running = []
        if match.re is _STARTED:
            function.compiles += 1
            if running:
                sharers.add(running[0])
        elif match.re is _GAVE_UP:
            function.hit_limit = True
            # Graphs from before the watch began may serve any module.
            if running and (limit := _LIMIT.search(message)) and function.compiles >= int(limit[1]):
                names = sharers.left_eager(running, self._is_one_graph(function))
                function.eager_modules = list(dict.fromkeys(function.eager_modules + names))
        else:
            causes = map(classify, _REASON.findall(message))
            # Dynamo names only the first guard that failed, which is often an input's shape.
            if running and sharers.is_another(running[0]):
                causes = map(for_another_module, causes, repeat(sharers.is_alike(running)))
            for cause in dict.fromkeys(causes):
                function.causes[cause] = function.causes.get(cause, 0) + 1
        return True

    def _is_one_graph(self, function: FunctionReport) -> bool:
        """Say whether this is a bare `forward`, in a file where none has had a graph break."""
        file = function.location.rpartition(":")[0]
        resumed = (f for f in self.functions if f.name.startswith("torch_dynamo_resume_in_forward"))
        return function.name == "forward" and not any(f.location.startswith(file) for f in resumed)

    def __repr__(self) -> str:
        rows = [("function", "compiles", "runs eagerly", "cause", "fix")]
        once = [f for f in self.functions if f.compiles <= 1 and not (f.causes or f.hit_limit)]
        for function in (f for f in self.functions if f not in once):
            place = function.location.replace("\\", "/").rpartition("/")[2]
            eager = "yes, hit the limit" if function.hit_limit else "no"
            first = f"{function.name} ({place})", str(function.compiles), eager
            causes = sorted(function.causes.items(), key=lambda item: -item[1])
            for cause, count in causes or [("not logged", function.compiles - 1)]:
                rows.append((*first, f"{cause} ({count})", fix(cause, function.in_block)))
                first = "", "", ""
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        eager_modules = dict.fromkeys(name for f in self.functions for name in f.eager_modules)
        if eager_modules:
            lines.append(f"At least these modules now run eagerly: {', '.join(eager_modules)}.")
        summary = f"Compiled once: {len(once)}. Compiled again: {len(self.functions) - len(once)}."
        return "\n".join([*(lines if len(rows) > 1 else []), summary])


@contextmanager
def watch_compiles(*, quiet: bool = False) -> Iterator[CompileReport]:
    """Record every compile inside the block, and at its end print a table unless `quiet`.

    Example:
        >>> import torch, surestep
        >>> double = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)
        >>> with surestep.watch_compiles(quiet=True) as report:
        ...     results = [double(torch.ones(size)) for size in (2, 3, 4)]
        >>> [(f.compiles, f.causes, f.hit_limit) for f in report.functions]
        [(3, {'shape': 2}, False)]
    """
    require_recent_torch("watch_compiles")
    report = CompileReport()
    try:
        with tapped_dynamo_logs(report._read):
            yield report
    finally:
        if not quiet:
            print(report)
