"""Look through the wrappers that trainers put around an optimizer, without importing them."""

import gc
import sys
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

_LAYERS = 8
"""More than any real stack of wrappers. It ends the search in one that wraps itself."""


def layers(optimizer: object) -> Iterator[object]:
    """Yield a wrapper, the one inside it, and so on.

    Accelerate, Lightning and DeepSpeed all call that attribute `optimizer`.
    """
    for _ in range(_LAYERS):
        yield optimizer
        if (optimizer := getattr(optimizer, "optimizer", None)) is None:
            return


def zero3_partitions(optimizer: Optimizer) -> list[list[Tensor]] | None:
    """Return each group's flat partitions, if DeepSpeed's ZeRO 3 wraps this optimizer.

    It lists them in the groups only while it steps, saves or loads, and leaves no other mark on
    the optimizer. So the garbage collector is asked for its instances.
    """
    groups = optimizer.param_groups
    module = sys.modules.get("deepspeed.runtime.zero.stage3")
    if module is None or all(group["params"] for group in groups):
        return None
    kind = module.DeepSpeedZeroOptimizer_Stage3
    for zero in gc.get_referrers(kind, *kind.__subclasses__()):
        if issubclass(type(zero), kind) and getattr(zero, "optimizer", None) is optimizer:
            partitions: list[list[Tensor]] = [[] for _ in groups]
            for index, flat in enumerate(zero.fp32_partitioned_groups_flat):
                partitions[zero.sub_group_to_group_id[index]].append(flat)
            return partitions
    return None
