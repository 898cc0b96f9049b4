"""Process groups that the user names, and the grid that one makes with a mesh."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Ranks:
    """A process group. A copy shares it, and a pickle holds only the list of its ranks."""

    def __init__(self, group: Any, keyword: str = "group") -> None:
        distributed = torch.distributed
        is_flat_mesh = getattr(group, "ndim", None) == 1 and hasattr(group, "get_group")
        self.group = group.get_group() if is_flat_mesh else group
        if not (distributed.is_available() and isinstance(self.group, distributed.ProcessGroup)):
            raise ValueError(
                f"Invalid {keyword}: {group!r}. Use a process group that this rank is in, a mesh "
                "of one dimension, or None."
            )
        self.ranks = distributed.get_process_group_ranks(self.group)
        self._shared: dict[Any, list[int]] = {}

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self

    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        return list, (self.ranks,)

    def shared_with(self, mesh: Any) -> list[int]:
        if mesh not in self._shared:
            self._shared[mesh] = sorted({*mesh.mesh.flatten().tolist()} & {*self.ranks})
        return self._shared[mesh]

    def device_type(self, device: torch.device) -> str:
        """Return where tensors from this device must be, to be sent."""
        needs_gpu = device.type == "cpu" and torch.distributed.get_backend(self.group) == "nccl"
        return "cuda" if needs_gpu else device.type

    def total(self, own: Tensor) -> Tensor:
        """Return the sum over all the ranks."""
        kind = self.device_type(own.device)
        total = own.to(own.device if kind == own.device.type else kind, copy=True)
        torch.distributed.all_reduce(total, group=self.group)
        return total.to(own.device)


def restored(ranks: Ranks | list[int] | None, keyword: str) -> Ranks | None:
    """Raise for what a pickle has left of a group."""
    if isinstance(ranks, list):
        raise RuntimeError(
            f"This optimizer was pickled with a {keyword} of the ranks {ranks}, and a pickle "
            f"cannot hold a process group. Set optimizer.{keyword} again."
        )
    return ranks


class Grid(NamedTuple):
    """The ranks that hold a parameter: any replicas, and then the dimensions of any mesh."""

    groups: tuple[Any, ...]
    sizes: tuple[int, ...]
    here: tuple[int, ...]
    device_type: str

    @staticmethod
    def of(mesh: Any, replicas: Ranks | None, device: torch.device) -> "Grid":
        grid = Grid((), (), (), replicas.device_type(device) if replicas else device.type)
        if mesh is not None:
            groups = tuple(map(mesh.get_group, range(mesh.ndim)))
            grid = Grid(groups, tuple(mesh.shape), tuple(mesh.get_coordinate()), mesh.device_type)
        # A mesh that has these ranks tells of their copies itself.
        if replicas is None or (mesh is not None and len(replicas.shared_with(mesh)) > 1):
            return grid
        group, (groups, sizes, here, kind) = replicas.group, grid
        return Grid((group, *groups), (group.size(), *sizes), (group.rank(), *here), kind)
