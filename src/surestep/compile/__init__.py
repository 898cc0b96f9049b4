"""Tools for torch.compile. They know nothing of the optimizers."""

import torch


def require_recent_torch(feature: str) -> None:
    if torch.__version__ < "2.6":
        raise RuntimeError(f"{feature} needs torch 2.6 or newer, and this is {torch.__version__}.")
