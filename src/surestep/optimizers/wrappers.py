"""Find the trainers and engines that use an optimizer. None of their packages is imported.

They leave no mark on a parameter or on an optimizer, so the garbage collector is asked for their
instances. That takes a moment, and is never done at each step.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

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


def instances(module: str, name: str) -> list[Any]:
    """Return the instances of a class and of its subclasses, if its module has been imported."""
    if (kind := getattr(sys.modules.get(module), name, None)) is None:
        return []
    kinds = [kind]
    for each in kinds:
        kinds.extend(each.__subclasses__())
    return [thing for thing in gc.get_referrers(*kinds) if type(thing) in kinds]


def persists(finding: Callable[[], object]) -> bool:
    """Say whether something is found, and was not only waiting to be collected."""
    if not finding():
        return False
    gc.collect()
    return bool(finding())


def zero3_partitions(optimizer: Optimizer) -> list[list[Tensor]] | None:
    """Return each group's flat partitions, if DeepSpeed's ZeRO 3 wraps this optimizer.

    It lists them in the groups only while it steps, saves or loads.
    """
    groups = optimizer.param_groups
    if all(group["params"] for group in groups):
        return None
    for zero in instances("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3"):
        if getattr(zero, "optimizer", None) is optimizer:
            partitions: list[list[Tensor]] = [[] for _ in groups]
            for index, flat in enumerate(zero.fp32_partitioned_groups_flat):
                partitions[zero.sub_group_to_group_id[index]].append(flat)
            return partitions
    return None
