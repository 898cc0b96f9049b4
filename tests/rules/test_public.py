"""`surestep.rules`, as a researcher uses it."""

import inspect
import math
import pickle
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import Parameter

import surestep
from examples.ademamix import AdEMAMix
from examples.came import CAME
from examples.cautious_adamw import CautiousAdamW
from surestep import rules
from surestep.rules import Slot
from tests.rules.problem import Run
from tests.support import INTERPRETER, ROOT, assert_identical, snapshot

PAGE = (ROOT / "docs/rules.md").read_text()


def one(function, *slots, **options):
    """Return an optimizer of one matrix, whose rule is `function(w, g, s, t)`."""
    kind = rules.optimizer(*slots)(lambda w, g, s, t, lr=1.0: function(w, g, s, t))
    return kind([Parameter(torch.ones(64, 64))], **options)


def words(f, x, y):
    """`f` is `rules`, or torch."""
    return [
        f.exp(x), f.log(abs(x)), f.log(x), f.rsqrt(x), f.minimum(x, y), f.maximum(x, y), x**3,
        x**-2, abs(x) ** 1.5, abs(x) ** 0.3, 2**x, (x >= y) * x, (x <= y) * y, (x == y) * x,
        (x != y) * x, ((x > 0) & (y > 0)) * x, ((x > 0) | (y < 0)) * x, (~(x < y)) * x,
        f.where(x >= 1, x, y),
    ]  # fmt: skip


def test_the_vocabulary_means_what_it_does_in_torch(target):
    count = len(words(torch, torch.ones(1), torch.ones(1)))

    @rules.optimizer(*(Slot(f"slot{index}") for index in range(count)))
    def Words(w, g, s, t, lr=0.0):
        vars(s).update({f"slot{index}": x for index, x in enumerate(words(rules, g, w))})
        return w

    x = torch.cat([torch.linspace(-20, 20, 401), torch.tensor([1e-30, 80, -80, 1e-7])])
    weight = Parameter(x.roll(3).where(x < 10, x).to(target.device))
    weight.grad = x.to(target.device)
    (optimizer := Words([weight], backend=target.backend)).step()
    found = [optimizer.state[weight][f"slot{index}"].cpu() for index in range(count)]
    expected = [each.float() for each in words(torch, x.double(), weight.detach().cpu().double())]
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=1e-37, equal_nan=True)


def set_slot(key, value):
    return lambda w, g, s, t: (setattr(s, key, value(g, s)), w - g)[1]


V = Slot("v", signed=False)
MISTAKES = {
    "not tensors.*torch.sqrt": (lambda w, g, s, t: w - torch.sqrt(g),),
    r"not tensors.*\.abs": (lambda w, g, s, t: w - g.abs(),),
    "not tensors.*math": (lambda w, g, s, t: w - g / math.sqrt(t),),
    "not tensors.*numpy.sign": (lambda w, g, s, t: w - np.sign(g),),
    "known only when the step runs": (lambda w, g, s, t: w if t == 1 else w - g,),
    r"known only.*maximum\(\)": (lambda w, g, s, t: w - max(g, 0),),
    "must return the new weight alone": (lambda w, g, s, t: (w - g, []),),
    "must return the new weight": (lambda w, g, s, t: None,),
    r"uses s\.m, but declares only": (lambda w, g, s, t: w - s.m,),
    r"sets s\.m, but does not": (set_slot("m", lambda g, s: g), V),
    "may become negative": (set_slot("v", lambda g, s: 0.9 * s.v + 0.1 * g), V),
    "'v' is declared with signed=False": (set_slot("v", lambda g, s: s.v - g**2), V),
    "one value for each row": (set_slot("r", lambda g, s: g), Slot("r", shape="row")),
    "shape='rows'. Use one of": (lambda w, g, s, t: w, Slot("r", shape="rows")),
    "'step' is taken": (lambda w, g, s, t: w, Slot("step")),
    "Declare each slot as": (lambda w, g, s, t: w, "exp_avg"),
    "a value for each element": (lambda w, g, s, t: w - rules.total(rules.mean(g)),),
}


@pytest.mark.parametrize("match", MISTAKES)
def test_a_mistake_gets_a_clear_error_before_any_step(match):
    with pytest.raises((TypeError, ValueError), match=match):
        one(*MISTAKES[match])


@pytest.mark.parametrize(
    "new",
    [
        lambda g, s: 0.9 * s.v + 0.1 * g * g,
        lambda g, s: rules.maximum(0.9 * s.v, abs(g)),
        lambda g, s: rules.minimum(s.v + g**2, 5),
        lambda g, s: rules.where(g > 0, s.v, 1) + rules.mean((g - 1) ** 2),
    ],
)
def test_what_is_never_negative_may_be_unsigned(new):
    optimizer = one(set_slot("v", new), V, state_bits=8)
    [weight] = optimizer.param_groups[0]["params"]
    weight.grad = -torch.ones(64, 64)
    optimizer.step()
    assert optimizer.state[weight]["v"].min() > 0


def test_hyperparameters_that_would_make_an_unsigned_slot_negative_are_refused():
    @rules.optimizer(V)
    def Averager(w, g, s, t, lr=0.1, rho=0.9):
        s.v = rho * s.v + (1 - rho) * g**2
        return w - lr * s.v

    with pytest.raises(ValueError, match="With these hyperparameters"):
        Run(Averager, rho=1.5)


def test_rows_of_a_vector_get_an_error_that_names_the_branch():
    kind = rules.optimizer()(lambda w, g, s, t, lr=1.0: w - rules.row_mean(g))
    with pytest.raises(TypeError, match=r"if w\.ndim < 2"):
        Run(kind)


def adam(repairs, least_bits=4, beta1=0.9):
    @rules.optimizer(Slot("m", least_bits=least_bits), V)
    def Adam(w, g, s, t, lr=1e-3, beta=beta1):
        s.m = (
            beta * (rules.repair(s.m, repairs * rules.sqrt(s.v)) if repairs else s.m)
            + (1 - beta) * g
        )
        s.v = 0.99 * s.v + 0.01 * g**2
        return w - lr * s.m * rules.rsqrt(s.v + 1e-16)

    return Adam


def test_a_quotient_of_4_bit_slots_needs_a_repair():
    with pytest.raises(ValueError, match=r"repair\(s\.m, limit \* sqrt\(s\.v\)\)"):
        Run(adam(None), state_bits=4)
    for kind, bits in ((adam(None), 8), (adam(None, least_bits=8), 4), (adam(3), 4)):
        assert Run(kind, state_bits=bits).train(3).progress() > 0


def test_check_finds_a_wrong_formula_and_a_missing_eps():
    @rules.optimizer(V)
    def Adagrad(w, g, s, t, lr=0.01):
        s.v = s.v + g**2
        return w - lr * g / s.v

    with pytest.raises(AssertionError, match=r"(?s)differs from the reference.*Add an eps"):
        rules.check(Adagrad, torch.optim.Adagrad)


def test_check_finds_a_slot_that_is_too_slow_for_its_bits():
    @rules.optimizer(Slot("sum"))
    def Integrator(w, g, s, t, lr=1e-3):
        s.sum = s.sum + g - 0.25
        return w - lr * s.sum

    with pytest.raises(AssertionError, match="least_bits=16"):
        rules.check(Integrator)


def test_the_class_has_the_functions_arguments_and_the_shared_keywords_and_pickles():
    names = list(inspect.signature(CautiousAdamW).parameters)
    assert names[:5] == ["params", "lr", "betas", "eps", "weight_decay"]
    assert {"state_bits", "max_grad_norm", "backend"} < {*names}
    run = Run(CautiousAdamW, lr=torch.tensor(0.01), betas="(0.8, 0.9)", state_bits=8).train(2)
    copied = pickle.loads(pickle.dumps(run))
    assert_identical(snapshot(copied.train(2).optimizer), snapshot(run.train(2).optimizer))
    with pytest.raises(TypeError, match="'lr'"):
        Run(CAME)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        Run(CAME, lr=-1)


class PlainAdEMAMix(torch.optim.Optimizer):
    """Algorithm 1 of the paper."""

    def __init__(self, params, lr, betas, alpha, slow_warmup, alpha_warmup, weight_decay):
        super().__init__(params, {})
        self.numbers = lr, *betas, alpha, slow_warmup, alpha_warmup, weight_decay

    @torch.no_grad()
    def step(self):
        lr, b1, b2, b3, alpha, t3, t_alpha, decay = self.numbers
        for param in self.param_groups[0]["params"]:
            t, m1, m2, v = self.state[param].get("all", (0, 0, 0, 0))
            t, g = t + 1, param.grad.double()
            mixed = (1 - t / t3) * math.log(b3) + t / t3 * math.log(b1)
            slow = b3 if t >= t3 else math.exp(math.log(b1) * math.log(b3) / mixed)
            m1, m2, v = (
                m1 * b1 + (1 - b1) * g,
                m2 * slow + (1 - slow) * g,
                v * b2 + (1 - b2) * g * g,
            )
            self.state[param]["all"] = t, m1, m2, v
            top = m1 / (1 - b1**t) + min(t * alpha / t_alpha, alpha) * m2
            param -= lr * (top / ((v / (1 - b2**t)).sqrt() + 1e-8) + decay * param)


EXAMPLES = {
    AdEMAMix: (
        lambda: PlainAdEMAMix,
        {"lr": 0.01, "betas": (0.8, 0.9, 0.99), "alpha": 5.0, "slow_warmup": 20, "alpha_warmup": 9},
    ),
    CAME: (lambda: pytest.importorskip("came_pytorch").CAME, {"lr": 1e-3, "clip_threshold": 0.5}),
    CautiousAdamW: (
        lambda: partial(pytest.importorskip("timm.optim").AdamWLegacy, caution=True),
        {"lr": 0.03, "eps": 1e-3},
    ),
}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_an_example_follows_its_package_or_paper(kind, target):
    reference, options = EXAMPLES[kind][0](), EXAMPLES[kind][1] | {"weight_decay": 0.3}
    steps = 2 if target == INTERPRETER else 30
    ours = Run(kind, device=target.device, backend=target.backend, **options).train(steps)
    assert ours.error(Run(reference, **options).train(steps)) < 1e-4


@pytest.mark.parametrize(
    "kind", [*EXAMPLES, surestep.Prodigy, surestep.Adafactor, surestep.AdamWScheduleFree]
)
def test_it_passes_the_conformance_checks(kind, kernel_target):
    options = {CAME: {"lr": 1e-4}, surestep.Prodigy: {"growth_rate": 1.02}}.get(kind, {})
    assert rules.check(kind, device=kernel_target.device, **options) is None


@pytest.mark.parametrize("name", ["ademamix", "came", "cautious_adamw"])
def test_an_example_uses_public_names_alone(name):
    source = (ROOT / f"examples/{name}.py").read_text()
    assert set(re.findall(r"^from (\S+)", source, re.MULTILINE)) == {"surestep", "surestep.rules"}
    used = re.findall(r"rules\.(\w+)", source) + re.findall(r"rules import (.*)", source)[0].split(
        ", "
    )
    assert {*used} <= {*rules.__all__}


def test_the_manuals_page_runs_and_lists_the_whole_vocabulary():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(code, names)
    assert names["optimizer"].state
    assert [name for name in rules.__all__ if not re.search(rf"`(rules\.)?{name}\(", PAGE)] == []
