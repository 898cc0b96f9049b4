"""The step counter, in torch ops. It is an fp32 number, as in torch. Kernels must match these.

Adding 1 to it does nothing from 2^24 on, which would stop the rounding noise and MicroAdam's ring.
So from there a step moves it to the next fp32 number, and the count is read from its bits.
"""

from typing import Any

import torch
from torch import Tensor

from surestep._torch_private import DispatchOnly
from surestep.state.halves import bits, floats

EXACT = 2**24
EXACT_BITS = (127 + 24) << 23
LARGEST = 2**62
"""From here, after some 300 million more steps, the counter goes back to EXACT."""


class OnDevice(DispatchOnly):
    """A counter on a GPU. In a file or a deep copy it is a plain tensor on the CPU, as torch's is.

    torch's optimizers load a counter where it is, and on a GPU wait for it twice at every step.
    """

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.cpu()

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())


def new(count: float, device: torch.device) -> Tensor:
    made = torch.full((), count, dtype=torch.float32, device=device)
    return made if made.is_cpu else made.as_subclass(OnDevice)


def next_step(counter: Tensor) -> Tensor:
    """Return the number of the coming step, from 1, as int32."""
    beyond = bits(counter) + (EXACT - EXACT_BITS)
    return torch.where(counter < EXACT, counter.to(torch.int32), beyond) + 1


def advanced(counter: Tensor) -> Tensor:
    beyond = floats(bits(counter) + 1).masked_fill(counter >= LARGEST, EXACT)
    return torch.where(counter < EXACT, counter + 1, beyond)
