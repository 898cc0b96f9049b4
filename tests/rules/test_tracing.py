import ast
import math
import re
from dataclasses import dataclass

import pytest
import torch
from torch.nn import Parameter

from surestep.core.elementwise import ElementwiseOptimizer
from surestep.rules import tracing
from surestep.rules.adam import Adam
from surestep.rules.declarations import LR, ElementwiseRule, Slot
from surestep.rules.expressions import Rate, as_expr, where
from surestep.rules.tracing import GRADIENT, STEP, WEIGHT
from surestep.rules.vocabulary import maximum, sqrt
from tests.support import ROOT

SOURCE = ROOT / "src/surestep"


def imports(folder):
    trees = [ast.parse(path.read_text()) for path in (SOURCE / folder).rglob("*.py")]
    found = [node for tree in trees for node in ast.walk(tree)]
    plain = {alias.name for node in found if isinstance(node, ast.Import) for alias in node.names}
    named = [node for node in found if isinstance(node, ast.ImportFrom)]
    return plain | {f"{node.module}.{alias.name}" for node in named for alias in node.names}


def test_rules_know_no_backend_and_backends_know_no_rule_but_micro_adam():
    assert not [
        n
        for n in imports("rules")
        if re.match(r"torch|triton|llvm|surestep\.(?!rules|core.formula|tools.conf)", n)
    ]
    used = {name.split(".")[2] for name in imports("backends") if name.startswith("surestep.rules")}
    # The copies are no optimizer's rule. They are the codecs alone, for saving and loading.
    assert used == {"declarations", "expressions", "vocabulary", "tracing", "copying", "micro_adam"}


def test_scalar_factors_are_gathered_and_equal_expressions_are_shared():
    assert -(2 * (STEP * GRADIENT)) is -(as_expr(2) * STEP) * GRADIENT
    assert sqrt(WEIGHT + 1) is sqrt(WEIGHT + 1)


@pytest.mark.parametrize(("bits", "most"), [(16, 13), (8, 13 + 3)])
def test_adamw_takes_thirteen_operations_an_element_and_three_to_protect_a_block(bits, most):
    program = tracing.trace(Adam(amsgrad=False, decoupled_weight_decay=True), (bits, bits))
    found = tracing.nodes([program.weight, *program.slots])
    assert sum(node.rate == Rate.ELEMENT and bool(node.args) for node in found) <= most
    assert tracing.REMAINING not in found


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, g: (w if g > 0 else g, []), "Use where"),
        (lambda w, g: (w if g == 0 else g, []), "Use where"),
        (lambda w, g: (w, [g]), "each of its slots"),
    ],
)
def test_a_rule_that_cannot_be_traced_is_told_why(update, message):
    @dataclass(frozen=True)
    class Broken(ElementwiseRule):
        hyperparameters, state = [LR], []

        def update(self, w, g, s, h, t):
            return update(w, g)

    with pytest.raises(TypeError, match=message):
        tracing.trace(Broken(), ())


@dataclass(frozen=True)
class OddRule(ElementwiseRule):
    hyperparameters, state = [LR], [Slot("agreement", signed=False)]

    def update(self, w, g, s, h, t):
        scale = (h.lr - 2) ** 3 * 0.5**t * where(h.lr < math.inf, 1, 0)
        return w + scale * (g + s.agreement), [maximum(0, g * w) * 1]


class Odd(ElementwiseOptimizer):
    _rule_type = OddRule


@pytest.mark.parametrize("bits", [8, 4])
def test_negative_bases_infinite_constants_and_minus_zero_work_on_every_backend(target, bits):
    weight = Parameter(-torch.ones(4096, device=target.device))
    optimizer = Odd([weight], {"lr": 0.0}, backend=target.backend, state_bits=bits)
    weight.grad = -torch.ones_like(weight)
    weight.grad[0] = 0
    optimizer.step()
    assert weight[:2].tolist() == pytest.approx([-1, 3])
    assert optimizer.state[weight]["agreement"][:2].tolist() == pytest.approx([0, 1], abs=1e-4)
