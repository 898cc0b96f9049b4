"""What a step needs in order to be captured in a CUDA graph."""

import torch

from surestep.rules.declarations import FIRST_DECLARED
from surestep.state.coded import CodedTensor
from surestep.step.inputs import Step
from surestep.step.plan import Plan
from surestep.step.routes import Route


def admit(plan: Plan | None, step: Step) -> None:
    """Raise unless a replay would do what a step does."""
    if plan is None:
        raise RuntimeError(
            "Take one ordinary step before capturing a CUDA graph, with gradients for the same "
            "parameters and after any load_state_dict. A capture cannot create or convert state."
        )
    active = [member for batch in plan.batches for member in batch.active(step)]
    for route, group in {(route, m.span.group) for m in active for route in m.routes}:
        _check(route, group, step)
    # A replay runs no Python, so from now on an edit cannot wait for a step to encode it.
    for member in active:
        for value in step.state[step.params[member.position]].values():
            if isinstance(value, CodedTensor):
                value.store.is_captured = True


def _check(route: Route, group: int, step: Step) -> None:
    device, choice = route.device, route.choice
    if choice.name != "triton":
        raise RuntimeError(
            f"Only the triton backend can be captured in a CUDA graph, and some parameters on "
            f"{device} use {choice.name}. surestep.describe(optimizer) says which and why."
        )
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        raise RuntimeError(
            f"A CUDA graph holds one device's work, so its replays would skip the parameters "
            f"on {device}. Use one optimizer and one graph for each device."
        )
    lr = step.hyper.remote.get((group, column := route.variant.rule.columns()["lr"]))
    is_none = (
        route.variant.rule.hyperparameters[column - FIRST_DECLARED].is_optional
        and lr is None
        and not step.hyper.values[group, column]
    )
    if not is_none and (lr is None or lr.device != device):
        raise RuntimeError(
            f"A CUDA graph would freeze the lr of group {group}, and ignore any schedule. "
            f"Pass lr=torch.tensor(value, device='{device}')."
        )
