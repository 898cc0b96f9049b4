"""Pickle, in `objects/<version>/`, what a release can pickle besides its plain optimizers.

Run `python -m tests.data.make_objects` at each release. A file that exists is never written again.
"""

import copy
import pickle
from pathlib import Path

import torch
from torch import nn

import surestep

FOLDER = Path(__file__).parent / "objects"
TOKENS = torch.arange(8)


def language_model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(nn.Embedding(8, 64), *blocks, nn.Linear(64, 8))


def take_step(model, optimizer):
    nn.functional.cross_entropy(model(TOKENS), TOKENS).backward()
    optimizer.step()
    optimizer.zero_grad()


def with_next_weights(model, optimizer):
    take_step(model, optimizer)
    take_step(*(follower := copy.deepcopy((model, optimizer))))
    return {
        "model": model,
        "optimizer": optimizer,
        "state": copy.deepcopy(optimizer.state_dict()["state"]),
        "next_weights": follower[0].state_dict(),
    }


def muon_adamw():
    model = language_model()
    # The CPU backend, under the name that this release reports.
    backend = surestep.describe(surestep.SGD(model.parameters())).parameters[0].backend
    options = {"overrides": {"1.0.weight": {"split_rows": (16, 48)}}, "max_grad_norm": 0.5}
    return with_next_weights(model, surestep.MuonAdamW(model, lr=0.01, backend=backend, **options))


def in_backward():
    model = language_model()
    optimizer = surestep.AdamW(surestep.param_groups(model, 0.1, embedding_bits=32), lr=0.01)
    model.handle = surestep.step_in_backward(optimizer)
    return with_next_weights(model, optimizer)


def compiled():
    model = language_model()
    surestep.compile_blocks(
        model, blocks=lambda module: module in (model[1], model[2]), backend="eager"
    )
    return {"model": model, "output": model(TOKENS).detach()}


def average():
    model = language_model().bfloat16()
    ema = surestep.EMA(model, decay=0.9)
    for _ in range(3):
        model[1][0].weight.data *= 1.01
        ema.step(model)
    return {"model": model, "ema": ema, "state": copy.deepcopy(ema.state_dict())}


if __name__ == "__main__":
    folder = FOLDER / surestep.__version__
    folder.mkdir(parents=True, exist_ok=True)
    for make in (muon_adamw, in_backward, compiled, average):
        if not (path := folder / f"{make.__name__}.pickle").exists():
            path.write_bytes(pickle.dumps(make()))
            print("Wrote", path.name)
