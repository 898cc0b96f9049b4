"""A rule's graph on whole fp64 tensors, with no kernel, cut or format: a check on all of those."""

import math
from typing import Any

import torch
from torch import Tensor

from surestep.backends.portable.elementwise import OPS
from surestep.core.formula import FormulaOptimizer
from surestep.rules.declarations import SHAPES
from surestep.rules.expressions import GROUP, Axes, Expr


class PlainRun:
    """Follows a new optimizer with one group, on copies of its weights."""

    def __init__(self, optimizer: FormulaOptimizer) -> None:
        [group], (rows, hyper, _) = optimizer.param_groups, optimizer._read_groups()
        self.weights = [param.detach().cpu().double() for param in group["params"]]
        self._rules = [optimizer._rule(*rows[0][:2]).for_ndim(w.dim()) for w in self.weights]
        self._table, self._step = list(torch.tensor(hyper.on_host[0], device="cpu")), 0
        self._state = [
            {s.key: w * (s.start == "weight") for s in rule.slots}
            for w, rule in zip(self.weights, self._rules)
        ]

    def step(self, grads: list[Tensor]) -> None:
        self._step += 1
        self._grads = [grad.cpu().double() for grad in grads]
        self._known: dict[tuple[int, Expr], Tensor] = {}
        graphs = list(enumerate(rule.graph for rule in self._rules))
        weights = [self._value(i, graph.weight) for i, graph in graphs]
        state = [{slot: self._value(i, x) for slot, x in graph.new.items()} for i, graph in graphs]
        self.weights, self._state = weights, [{s.key: x for s, x in new.items()} for new in state]
        for slot in [slot for slot in state[0] if slot.shape not in SHAPES]:
            self._table[self._rules[0].columns()[slot.key]] = state[0][slot]

    def _value(self, index: int, x: Expr) -> Tensor:
        """Every value may be broadcast to the weight's shape."""
        if (index, x) not in self._known:
            self._known[index, x] = torch.as_tensor(
                self._compute(index, x), dtype=torch.float64, device="cpu"
            )
        return self._known[index, x]

    def _compute(self, index: int, x: Expr) -> Any:
        w, rule = self.weights[index], self._rules[index]
        axes = [*[Axes.STACK] * w.dim(), Axes.ROWS, Axes.COLUMNS][2:]
        match x.op:
            case "weight" | "gradient":
                return w if x.op == "weight" else self._grads[index]
            case "step" | "constant" | "remaining":
                return {"step": self._step, "constant": x.detail, "remaining": 1}[x.op]
            case "hyperparameter":
                return self._table[x.detail]
            case "stored":
                return self._state[index][
                    [s.key for s in rule.slots if s.shape == "element"][x.detail]
                ]
            case "small":
                return self._state[index][x.detail] if self._step > 1 else 0
            case "sampled":
                return torch.arange(w.numel(), device="cpu").view(w.shape) % x.detail == 0
            case "repair":
                return self._value(index, x.args[0])
            case "count":
                return math.prod(size for size, axis in zip(w.shape, axes) if axis in x.detail)
            case "sum" if x.axes == GROUP:
                place = rule.parts.totals.index(x)
                terms = (
                    self._value(i, r.parts.totals[place].args[0]) for i, r in enumerate(self._rules)
                )
                return sum(each.sum() for each in terms)
            case "sum":
                shape = [size if axis in x.args[0].axes else 1 for size, axis in zip(w.shape, axes)]
                dims = [dim for dim, axis in enumerate(axes) if axis in x.detail]
                return self._value(index, x.args[0]).expand(shape).sum(dims, keepdim=True)
        return OPS[x.op](*(self._value(index, arg) for arg in x.args))
