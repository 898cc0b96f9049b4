"""Runs whose groups come from a model. Run this at each release, as `make_checkpoints`."""

import copy
from pathlib import Path

import torch
from torch import nn

import surestep

FOLDER = Path(__file__).parent / "grouped"


class Marked(nn.Sequential):
    def no_weight_decay(self):
        return {"0.weight"}


def frozen_but_one():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    model.requires_grad_(False)[2].weight.requires_grad_(True)
    return model


def partly_frozen():
    model = frozen_but_one().requires_grad_(True)
    model[1].requires_grad_(False)
    return model


def heads():
    parts = {
        "body": nn.Linear(8, 8),
        "class_head": nn.Linear(8, 5),
        "mask_head": nn.Conv2d(8, 2, 1),
    }
    return nn.ModuleDict(parts | {"box_head": nn.Linear(8, 4)})


def grouped(model):
    return surestep.AdamW(surestep.param_groups(model, 0.5), lr=0.1)


def routed(model):
    return surestep.MuonAdamW(model, lr=0.1, weight_decay=0.5)


RUNS = {
    "frozen-groups": (frozen_but_one, grouped),
    "frozen-muon": (frozen_but_one, routed),
    "partly-frozen-groups": (partly_frozen, grouped),
    "partly-frozen-muon": (partly_frozen, routed),
    "marked-groups": (lambda: Marked(nn.Linear(4, 4), nn.Linear(4, 4)), grouped),
    "heads-muon": (heads, routed),
}


def fit(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in (param for param in model.parameters() if param.requires_grad):
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()


def main(release):
    (FOLDER / release).mkdir(parents=True, exist_ok=True)
    for name, (new_model, new_optimizer) in RUNS.items():
        if not (path := FOLDER / release / f"{name}.pt").exists():
            optimizer = new_optimizer(model := new_model().double())
            fit(model, optimizer, range(2))
            saved = copy.deepcopy(
                {"weights": model.state_dict(), "state_dict": optimizer.state_dict()}
            )
            fit(model, optimizer, range(2, 4))
            torch.save(saved | {"next_weights": model.state_dict()}, path)


if __name__ == "__main__":
    main(surestep.__version__)
