"""The least time that a step could take: that of only moving its bytes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from surestep.backends.contract import Hyper, Span, Variant
from surestep.rules.adam import Adam
from surestep.state.formats import slot_format

_TENSORS_READ_AND_WRITTEN = 7
"""The streaming loop reads four tensors and writes three of them, as Adam does."""


def step_bytes(params: list[Tensor], state_bytes: int, clips: bool) -> int:
    """Return a step's traffic: weights and state are read and written, and gradients read.

    Clipping reads the gradients once more.
    """
    return (3 + clips) * sum(param.nbytes for param in params) + 2 * state_bytes


def streaming_loop(params: list[Tensor]) -> tuple[Callable[[], object], int]:
    """Return a function that moves memory as fast as it can, and the bytes that it moves.

    On the CPU it walks fp32 tensors of the parameters' sizes with the kernels' own threads.
    Elsewhere it is one large copy.
    """
    device, sizes = params[0].device, [param.numel() for param in params]
    if device.type != "cpu":
        source = torch.zeros(sum(sizes), device=device)
        target = torch.empty_like(source)
        return lambda: target.copy_(source), 2 * source.nbytes

    from surestep.backends.llvm import kernel, stream

    rule = Adam(amsgrad=False, decoupled_weight_decay=True)
    form = slot_format(rule.slots, torch.float32, 0, 32, "nearest")
    variant = Variant(rule, form, torch.float32, torch.float32, stochastic=False)
    launch = kernel.Kernel(variant, stream.update).bind([Span(n, 0, 0, 0, True) for n in sizes])
    columns = range(variant.width)
    tensors = [[torch.zeros(n if c in variant.streams else 1) for c in columns] for n in sizes]
    addresses = np.array([[tensor.data_ptr() for tensor in row] for row in tensors], np.int64)
    hyper = Hyper(np.zeros((1, rule.width())), {})

    def run(keep_alive: object = tensors) -> None:
        launch(addresses, hyper)

    return run, _TENSORS_READ_AND_WRITTEN * 4 * sum(sizes)
