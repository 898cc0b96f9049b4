"""Seeded walks through all that a caller may do between steps, beside the portable backend.

The optimizer under test keeps its tensors and its plans throughout. The walk keeps its own record
of the settings and step counts, and for each step builds a portable optimizer from that record and
from a copy of the state. `make test-all` takes many more walks.
"""

import copy
import io
import os
import pickle
import random

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.backends.agreement import assert_agrees
from tests.support import (
    BF16,
    FAST_TARGETS,
    FP16,
    FP32,
    LAYOUTS,
    all_params,
    assert_guards_intact,
    assert_identical,
    gradient,
    laid_out,
    refused,
    snapshot,
)

SEEDS = range(20 if os.environ.get("SURESTEP_TEST_ALL") else 1)
ACTIONS_PER_WALK = 150

SHAPES = [(67, 65), (3, 5, 17, 19), (4096,), (65, 67), (33,), (5, 1, 7), (), (0, 3)]
NUMBERS = {
    "lr": [0.01, 0.003, 0.0],
    "betas": [(0.9, 0.999), (0.8, 0.95), (0.0, 0.9)],
    "eps": [1e-8, 1e-3],
    # A power of two. Where L2 cancels the gradient, a rounded product would decide the whole step.
    "weight_decay": [0.0, 0.125],
}
ADAM = {**NUMBERS, "maximize": [False, True], "amsgrad": [False, True]}
HYPERPARAMETERS = {
    "Adam": ADAM,
    "AdamW": ADAM,
    "MicroAdam": {**NUMBERS, "alpha": [0.0, 0.5]},
}
FORMATS = {"weight_rounding": ["stochastic", "compensated", "nearest"], "seed": [0, 1, 2]}


class Walk:
    def __init__(self, name, dtypes, target, seed):
        self.random = random.Random(f"{name} {dtypes} {seed}")
        self.kind, self.dtypes, self.target = getattr(surestep, name), dtypes, target
        self.hyperparameters = HYPERPARAMETERS[name]
        self.options = {**FORMATS, "backend": [target.backend] * 3 + ["portable"]}
        self.fixed = {"m": 3} if name == "MicroAdam" else {}
        if name != "MicroAdam":
            self.options["state_bits"] = [None, 32, 16, 8, 8, 4, 4]
        self.settings, self.counts, self.checkpoints, self.steps = [], [], [], 0
        self.optimizer = self.kind([self.new_group()], **self.fixed)

    def pick(self, table):
        return {key: self.random.choice(values) for key, values in table.items()}

    def arranged(self, values):
        return laid_out(values.detach(), self.random.choice(LAYOUTS))

    def new_group(self):
        shapes = self.random.choice(SHAPES[:4]), self.random.choice(SHAPES)
        dtype = self.random.choice(self.dtypes)
        values = [torch.randn(shape, dtype=dtype, device=self.target.device) for shape in shapes]
        self.settings.append(self.pick(self.hyperparameters | self.options))
        self.counts += [0] * len(shapes)
        return {"params": [Parameter(self.arranged(v)) for v in values], **self.settings[-1]}

    def rebuilt(self, params, **overrides):
        """Return a new optimizer with the recorded settings. Each group has two parameters."""
        groups = [
            {**settings, **overrides, "params": params[2 * index : 2 * index + 2]}
            for index, settings in enumerate(self.settings)
        ]
        return self.kind(groups, **self.fixed)

    def any_group(self):
        return self.random.choice(list(zip(self.optimizer.param_groups, self.settings)))

    def any_param(self):
        return self.random.choice(all_params(self.optimizer))

    def any_state(self):
        """Return an entry and one of its keys, or nothing before the first step."""
        places = [(entry, key) for entry in self.optimizer.state.values() for key in entry]
        return self.random.sample(places, min(1, len(places)))

    def step(self):
        self.steps += 1
        params = all_params(self.optimizer)
        for index, param in enumerate(params):
            # The bounds are relative, so they hold only for weights that stay away from zero.
            param.data.copy_(param.data.where(param.data.abs() > 0.5, 1.0))
            if param.grad is not None:
                values = gradient(param, self.steps, index)
                if self.steps % 2:
                    param.grad = torch.empty_like(param.grad)
                param.grad.copy_(values)

        twins = [Parameter(param.detach().to("cpu", copy=True)) for param in params]
        portable = self.rebuilt(twins, backend="portable")
        for param, twin in zip(params, twins):
            twin.grad = None if param.grad is None else param.grad.to("cpu", copy=True)
            entry = self.optimizer.state.get(param, {})
            portable.state[twin] = {key: v.to("cpu", copy=True) for key, v in entry.items()}
            if (key := "weight_residual") in entry:  # It notes the weight's dtype before a cast.
                vars(portable.state[twin][key]).update(vars(entry[key]))
        before = snapshot(self.optimizer)
        self.optimizer.step()
        portable.step()

        after = snapshot(self.optimizer)
        for index, (param, twin) in enumerate(zip(params, twins)):
            if param.grad is None:
                assert_identical(after[index], before[index])
                continue
            self.counts[index] += 1
            assert after[index]["step"] == self.counts[index]
            assert_identical(param.grad, twin.grad)
            assert_guards_intact(param)
            bits = self.settings[index // 2].get("state_bits")
            assert_agrees(self.optimizer, param, portable, twin, bits)

    def give_all_gradients(self):
        for param in all_params(self.optimizer):
            param.grad = torch.empty_like(param)

    def drop_a_gradient(self):
        self.any_param().grad = None

    def lay_out_a_gradient(self):
        param = self.any_param()
        param.grad = self.arranged(param)

    def add_a_group(self):
        if len(self.settings) < 3:
            self.optimizer.add_param_group(self.new_group())

    def change_a_hyperparameter(self):
        group, settings = self.any_group()
        key = self.random.choice(list(self.hyperparameters))
        value = settings[key] = self.random.choice(self.hyperparameters[key])
        if isinstance(group[key], torch.Tensor) and self.random.random() < 0.7:
            group[key].fill_(value)
        elif isinstance(value, float) and self.random.random() < 0.5:
            group[key] = torch.tensor(value, dtype=torch.float64)
        else:
            group[key] = value

    def change_the_format(self):
        group, settings = self.any_group()
        changes = self.pick(self.options)
        changes = dict(self.random.sample(list(changes.items()), 2))
        group.update(changes)
        settings.update(changes)

    def lay_out_a_weight(self):
        param = self.any_param()
        param.data = self.arranged(param)

    def cast_a_weight(self):
        param, dtype = self.any_param(), self.random.choice(self.dtypes)
        if dtype.is_complex == param.is_complex():
            param.grad = None
            param.data = self.arranged(param.detach().to(dtype))
            param.grad = torch.empty_like(param)

    def replace_a_parameter(self):
        params, index = self.any_group()[0]["params"], self.random.randrange(2)
        old = params[index]
        params[index] = Parameter(self.arranged(old))
        params[index].grad = old.grad
        if old in self.optimizer.state:
            self.optimizer.state[params[index]] = self.optimizer.state.pop(old)

    def swap_a_state_tensor(self):
        for entry, key in self.any_state():
            if self.random.random() < 0.5:
                entry[key] = self.arranged(entry[key])
            else:
                entry[key].data = self.arranged(entry[key])

    def free_and_regrow_a_storage(self):
        for tensor in (self.any_param(), *(entry[key] for entry, key in self.any_state())):
            storage = tensor.untyped_storage()
            if storage.resizable():
                contents = storage.clone()
                storage.resize_(0)
                storage.resize_(contents.nbytes())
                storage.copy_(contents)

    def forget_a_state(self):
        index = self.random.randrange(len(self.counts))
        self.optimizer.state.pop(all_params(self.optimizer)[index], None)
        self.counts[index] = 0

    def save(self):
        before, file = snapshot(self.optimizer), io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        assert_identical(snapshot(self.optimizer), before)
        self.checkpoints.append((file.getvalue(), copy.deepcopy(self.settings), self.counts[:]))

    def load(self):
        if not self.checkpoints:
            return
        contents, saved_settings, counts = self.random.choice(self.checkpoints[-3:])
        saved = torch.load(io.BytesIO(contents), weights_only=True)
        if len(counts) != len(self.counts):
            with refused(self.optimizer, ValueError, "doesn't match"):
                self.optimizer.load_state_dict(saved)
            return
        self.optimizer.load_state_dict(saved)
        self.counts = counts[:]
        for settings, loaded in zip(self.settings, saved_settings):
            settings.update({key: loaded[key] for key in self.hyperparameters})
        # Nothing of the optimizer's past may show in what it has loaded.
        fresh = self.rebuilt(all_params(self.optimizer))
        fresh.load_state_dict(saved)
        assert_identical(snapshot(self.optimizer), snapshot(fresh))

    def restart(self):
        saved, self.optimizer = (
            self.optimizer.state_dict(),
            self.rebuilt(all_params(self.optimizer)),
        )
        self.optimizer.load_state_dict(saved)

    def continue_with_a_copy(self):
        before = snapshot(self.optimizer)
        duplicate = self.random.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
        self.optimizer = duplicate(self.optimizer)
        assert_identical(snapshot(self.optimizer), before)
        for param in all_params(self.optimizer):
            param.data = self.arranged(param)
        self.give_all_gradients()


WEIGHTS = {
    Walk.step: 18,
    Walk.give_all_gradients: 3,
    Walk.drop_a_gradient: 2,
    Walk.lay_out_a_gradient: 2,
    Walk.add_a_group: 0.7,
    Walk.change_a_hyperparameter: 4,
    Walk.change_the_format: 3,
    Walk.lay_out_a_weight: 2,
    Walk.cast_a_weight: 1,
    Walk.replace_a_parameter: 1,
    Walk.swap_a_state_tensor: 2,
    Walk.free_and_regrow_a_storage: 1,
    Walk.forget_a_state: 0.5,
    Walk.save: 2,
    Walk.load: 2,
    Walk.restart: 0.5,
    Walk.continue_with_a_copy: 0.5,
}
WALKS = {
    "adamw-fp32": ("AdamW", [FP32]),
    "adamw-bf16": ("AdamW", [BF16]),
    "adam-fp16": ("Adam", [FP16, FP32]),
    "adamw-wide": ("AdamW", [FP32, torch.float64, torch.complex64]),
    "micro": ("MicroAdam", [FP32, BF16]),
    "micro-fp16": ("MicroAdam", [FP16]),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("target", [t for t in FAST_TARGETS if t.backend != "portable"], ids=str)
@pytest.mark.parametrize("name", WALKS)
def test_each_step_agrees_with_the_portable_backend_whatever_came_before(name, target, seed):
    walk = Walk(*WALKS[name], target, seed)
    walk.give_all_gradients()
    for action in walk.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=ACTIONS_PER_WALK):
        print(action.__name__)  # pytest shows the path that led to a failure.
        action(walk)
    assert any(walk.counts)
