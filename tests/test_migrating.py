"""The recipes in docs/migrating.md carry a peer's state over. They need the `peers` extra."""

import re

import pytest
import torch
from torch.nn import Parameter

import surestep
from tests.support import ROOT, clones, refused, train

RECIPES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)


@pytest.mark.parametrize(("package", "recipe"), [("bitsandbytes", 0), ("torchao", 1)])
def test_a_recipe_takes_the_step_that_the_peer_would_have(package, recipe):
    peer = pytest.importorskip(f"{package}.optim")
    params = [Parameter(torch.zeros(64, 128)), Parameter(torch.zeros(33))]
    old, names = peer.AdamW8bit(params, lr=0.01), {}
    with torch.compiler.set_stance("force_eager"):
        train(old, steps=5)
        fresh = surestep.AdamW(clones(params))
        with refused(fresh, ValueError, "cannot be loaded"):
            fresh.load_state_dict(old.state_dict())

        names["old"], start = old, clones(params)
        exec(RECIPES[recipe], names)
        train(names["optimizer"], steps=1, start=5)
        ours = clones(params)
        for param, before in zip(params, start):
            param.data.copy_(before)
        train(old, steps=1, start=5)
    for before, mine, theirs in zip(start, ours, params):
        # The moments are rounded once more, to 3 and 4 bits of mantissa.
        assert (mine - theirs).norm() < 0.05 * (theirs - before).norm()
