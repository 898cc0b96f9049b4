"""Pickle an optimizer of each format in `pickles/<version>/`, for later releases to load.

Run `python -m tests.data.make_pickles` at each release, and after adding a format. A file that
exists is never written again: it is the record of what a release saved.
"""

import copy
import pickle
from pathlib import Path

import torch

import surestep
from tests.data.make_checkpoints import FORMATS, build, take_steps

FOLDER = Path(__file__).parent / "pickles"


def record(name):
    """Return a trained optimizer with two groups and all options in use, and plain facts on it."""
    lr = torch.tensor(0.03125)
    optimizer, random = build(name, lr=lr, seed=3, max_grad_norm=50.0)
    bias = optimizer.param_groups[0]["params"].pop()
    optimizer.add_param_group({"params": [bias], "seed": 4, "weight_rounding": "nearest"})
    take_steps(optimizer, random)
    optimizer.zero_grad()
    follower = copy.deepcopy(optimizer)
    params = take_steps(follower, random, 1)
    return {
        "optimizer": optimizer,
        "lr": lr,
        "formats": [row.format for row in surestep.describe(optimizer).parameters],
        "state_dict": copy.deepcopy(optimizer.state_dict()),
        "next_gradients": [param.grad for param in params],
        "next_weights": [param.detach() for param in params],
    }


if __name__ == "__main__":
    folder = FOLDER / surestep.__version__
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder / f"{name}.pickle" for name in FORMATS):
        if not path.exists():
            path.write_bytes(pickle.dumps(record(path.stem)))
            print("Wrote", path.name)
