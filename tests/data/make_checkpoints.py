"""Save a checkpoint of each format in `checkpoints/<version>/`, for later releases to load.

Run `python -m tests.data.make_checkpoints` at each release, and after adding a format. A file that
exists is never written again: it is the record of what a release saved.
"""

import copy
from pathlib import Path

import torch
from torch.nn import Parameter

import surestep

FOLDER = Path(__file__).parent / "checkpoints"
FP64, FP32, BF16, FP16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
# All end in a partial block. CODED is just large enough to be quantised.
SMALL, CODED, SPARSE = (13, 21), (41, 101), (3, 19, 23)
COMPENSATED = {"weight_rounding": "compensated"}
# The compact form has rows of blocks for such a shape, and is flat for others.
ROWS, COMPACT = (33, 128), {"compact_checkpoints": True}
MANUAL = {"relative_step": False, "scale_parameter": False, "eps": (1e-3, 1e-3)}
_STEPS = 5

# The optimizer, the weight's dtype and shape, whether its dimensions are reversed in memory, and
# the options. MicroAdam's default window is partly filled, and one of 3 has wrapped around.
FORMATS = {
    "adam-64": ("Adam", FP64, SMALL, False, {}),
    "adam-32": ("Adam", FP32, SMALL, False, {}),
    "adam-32-amsgrad": ("Adam", FP32, SMALL, False, {"amsgrad": True}),
    "adam-8": ("Adam", FP32, CODED, False, {"state_bits": 8}),
    "adamw-32": ("AdamW", FP32, SMALL, False, {}),
    "adamw-32-complex": ("AdamW", torch.complex64, SMALL, False, {}),
    "adamw-16": ("AdamW", BF16, SMALL, False, {}),
    "adamw-16-compensated": ("AdamW", BF16, SMALL, True, COMPENSATED),
    "adamw-8-amsgrad": ("AdamW", BF16, CODED, True, {"state_bits": 8, "amsgrad": True}),
    "adamw-4": ("AdamW", FP32, CODED, False, {"state_bits": 4}),
    "adamw-4-amsgrad-compensated": (
        *("AdamW", FP16, CODED, True),
        {"state_bits": 4, "amsgrad": True, **COMPENSATED},
    ),
    "lion-32": ("Lion", FP32, SMALL, False, {}),
    # With the default betas, coarse values can cancel exactly, and leave a sign to the last bit.
    "lion-8": ("Lion", BF16, CODED, True, {"state_bits": 8, "betas": (0.731, 0.9)}),
    "sgd": ("SGD", BF16, SMALL, False, {}),
    "sgd-16-compensated": ("SGD", BF16, SMALL, False, {"momentum": 0.5, **COMPENSATED}),
    "sgd-4": ("SGD", FP32, CODED, False, {"momentum": 0.5, "dampening": 0.5, "state_bits": 4}),
    "muon-32": ("Muon", FP32, SMALL, False, {}),
    "muon-8-compensated": ("Muon", BF16, CODED, True, {"state_bits": 8, **COMPENSATED}),
    "micro": ("MicroAdam", FP32, SPARSE, False, {}),
    "micro-transposed": ("MicroAdam", FP32, SPARSE, True, {"m": 3, "alpha": 0.25}),
    "micro-compensated": ("MicroAdam", BF16, SPARSE, False, {"m": 3, **COMPENSATED}),
    "compact-8-rows": ("AdamW", BF16, ROWS, False, {"state_bits": 8, **COMPACT, **COMPENSATED}),
    "compact-4-rows": ("AdamW", FP32, ROWS, False, {"state_bits": 4, "amsgrad": True, **COMPACT}),
    "compact-8-flat": ("Adam", FP32, CODED, False, {"state_bits": 8, **COMPACT}),
    "compact-4-flat": ("AdamW", FP16, CODED, True, {"state_bits": 4, **COMPACT, **COMPENSATED}),
    "compact-micro": ("MicroAdam", BF16, SPARSE, True, {"m": 3, **COMPACT, **COMPENSATED}),
    "compact-sgd-8": ("SGD", BF16, CODED, True, {"momentum": 0.5, "state_bits": 8, **COMPACT}),
    "compact-muon-8": ("Muon", BF16, ROWS, False, {"state_bits": 8, **COMPACT}),
    "muon-normuon": ("Muon", FP32, SMALL, False, {"normuon_beta": 0.5, "cautious_decay": True}),
    "prodigy-32": ("Prodigy", FP32, SMALL, True, {"d0": 0.01}),
    "prodigy-8-sliced": (
        "Prodigy",
        BF16,
        CODED,
        False,
        {"d0": 0.01, "state_bits": 8, "slice_p": 11},
    ),
    "adafactor": ("Adafactor", FP32, SPARSE, True, MANUAL),
    "adafactor-4-compact": (
        "Adafactor",
        BF16,
        ROWS,
        False,
        {"beta1": 0.5, "state_bits": 4, **MANUAL, **COMPACT},
    ),
    "schedule-free-32": ("AdamWScheduleFree", FP32, SMALL, False, {}),
    "schedule-free-8": ("AdamWScheduleFree", BF16, CODED, True, {"state_bits": 8}),
}


def build(name, **more):
    """Return an optimizer of a weight and a bias, and a source of random values of their dtype."""
    kind, dtype, shape, is_reversed, options = FORMATS[name]
    generator = torch.Generator().manual_seed(0)

    def random(size):
        values = torch.randn(size, generator=generator, dtype=dtype if dtype.is_complex else FP32)
        return values.to(dtype)

    weight = random(shape[::-1]).permute(*range(len(shape))[::-1]) if is_reversed else random(shape)
    bias = random((7, 3) if kind == "Muon" else 7)
    # Away from zero, where a difference of one rounding would be many places of the result.
    params = [Parameter(value / 8 + 2 * value.sgn()) for value in (weight, bias)]
    hyper = {"lr": 0.125, "betas": (0.75, 0.875), "eps": 1e-3, "weight_decay": 0.125}
    # Lion, SGD and Muon take longer steps, which must not bring a weight near zero.
    hyper = (
        {"lr": 0.03125, "weight_decay": 0.125}
        if kind in ("Lion", "SGD", "Muon", "Adafactor")
        else hyper
    )
    optimizer = getattr(surestep, kind)(params, backend="portable", **(hyper | options | more))
    getattr(optimizer, "train", bool)()
    return optimizer, random


def take_steps(optimizer, random, steps=_STEPS):
    """Step on random gradients, and return the parameters."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for _ in range(steps):
        for param in params:
            param.grad = random(param.shape)
        optimizer.step()
    return params


def record(name):
    """Train a weight and a bias. Return the checkpoint, and the step that follows it."""
    (kind, *_, options), (optimizer, random) = FORMATS[name], build(name)
    weights = [param.detach().clone() for param in take_steps(optimizer, random)]
    state_dict = copy.deepcopy(optimizer.state_dict())
    params = take_steps(optimizer, random, 1)
    return {
        "optimizer": kind,
        "options": options,
        "torch": str(torch.__version__),
        "weights": weights,
        "state_dict": state_dict,
        "next_gradients": [param.grad for param in params],
        "next_weights": [param.detach() for param in params],
    }


def write_missing(folder):
    """Write each format's file unless it exists, and return the paths of the new ones."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}.pt" for name in FORMATS]
    missing = [path for path in paths if not path.exists()]
    for path in missing:
        contents = record(path.stem)
        with path.open("xb") as file:
            torch.save(contents, file)
    return missing


if __name__ == "__main__":
    folder = FOLDER / surestep.__version__
    count = len(write_missing(folder))
    print(f"Wrote {count} checkpoints in {folder}, and kept {len(FORMATS) - count}.")
