"""`step_in_backward` and its handle. The hooks themselves are in `backward/`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from surestep.backward.hooks import Hooks
from surestep.core.optimizer import require_ours


class BackwardHandle:
    """What `step_in_backward` returns. The mode lasts until `remove()`, or the optimizer's end."""

    def __init__(self, hooks: Hooks | None = None) -> None:
        self._hooks = hooks or Hooks()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy, as of a model that holds the handle, is a removed one. Hooks are not copied."""
        return BackwardHandle, ()

    def remove(self) -> None:
        """Go back to ordinary steps. Gradients that have not been applied return to `.grad`."""
        self._hooks.remove()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Let gradients accumulate. The next unpaused backward pass, or `step()`, applies them."""
        self._hooks.pauses += 1
        try:
            yield
        finally:
            self._hooks.pauses -= 1


def step_in_backward(optimizer: Optimizer) -> BackwardHandle:
    """Update parameters during the backward pass, a bucket at a time, and free their gradients.

    The training loop stays as it is, with `step()` and `zero_grad()`, and gives the same weights.
    After `backward()`, only a gradient's norm can be read: clipping, unscaling or reducing it
    raises. The first step is a trial, which updates in `step()`, so that such a mistake is refused
    before any weight changes.

    Returns:
        A handle with `remove()`, and `pause()`, a context manager for gradient accumulation.

    Example:
        >>> import torch, surestep
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = surestep.Adam([weight], lr=0.25)
        >>> handle = surestep.step_in_backward(optimizer)
        >>> for _ in range(2):
        ...     weight.sum().backward()
        ...     print(weight.detach())
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        tensor([1., 1.])
        tensor([0.5000, 0.5000])
        >>> handle.remove()
    """
    hooks = Hooks()
    hooks.attach(require_ours(optimizer, "step_in_backward"))
    return BackwardHandle(hooks)
