"""How a tensor's elements lie in memory, and how to reach a run of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

Dims = tuple[int, ...]
_ADDRESSED = ("cpu", "cuda")


@dataclass(frozen=True)
class Layout:
    """A shape and the order in which its dimensions are walked, outermost first.

    State is dense in this order. Blocks and rounding noise follow it too.
    """

    shape: Dims
    order: Dims

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        """Return the layout that walks `tensor` in memory order."""
        return _memory_layout(tuple(tensor.shape), tensor.stride())

    @staticmethod
    def row_major(shape: Dims) -> "Layout":
        return Layout(shape, tuple(range(len(shape))))

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def strides(self) -> Dims:
        strides, stride = [0] * len(self.shape), 1
        for dim in reversed(self.order):
            strides[dim] = stride
            stride *= max(self.shape[dim], 1)
        return tuple(strides)

    @cached_property
    def is_row_major(self) -> bool:
        return self.order == tuple(range(len(self.shape)))

    def is_dense(self, tensor: Tensor) -> bool:
        """Say whether a kernel may walk `tensor`, of this shape, as one run of memory."""
        if is_lazy(tensor):
            return False
        strides = tensor.stride()
        return (
            strides == self.strides
            or self.numel == 0
            or all(n == 1 or a == b for n, a, b in zip(self.shape, strides, self.strides))
        )

    def empty(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=device)

    def flat(self, dense: Tensor) -> Tensor:
        """View a dense tensor of this layout as one dimension of real numbers."""
        flat = dense.as_strided((self.numel,), (1,))
        return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat

    def boxes(self, tensor: Tensor, start: int, stop: int) -> list[Tensor]:
        """Return views of `tensor`, of any strides, that hold elements `start` to `stop`."""
        walked = tensor if self.is_row_major else tensor.permute(self.order)
        if walked.is_contiguous():
            return [walked.view(-1)[start:stop]]
        return list(boxes_of(walked, start, stop))


@lru_cache(maxsize=4096)
def _memory_layout(shape: Dims, strides: Dims) -> Layout:
    # Strides of size-1 dimensions mean nothing, so those dimensions stay where they are.
    real = [dim for dim, size in enumerate(shape) if size > 1 and 0 not in shape]
    by_stride = dict(zip(real, sorted(real, key=lambda dim: -strides[dim])))
    return Layout(shape, tuple(by_stride.get(dim, dim) for dim in range(len(shape))))


def boxes_of(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    if start == stop:
        return
    row = tensor.numel() // tensor.shape[0]
    first, last = -(-start // row), stop // row
    if first > last:
        yield from boxes_of(tensor[last], start % row, stop % row)
        return
    if start % row:
        yield from boxes_of(tensor[first - 1], start % row, row)
    if first < last:
        yield tensor[first:last]
    if stop % row:
        yield from boxes_of(tensor[last], 0, stop % row)


def read_run(
    value: Tensor,
    layout: Layout,
    start: int,
    stop: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return elements `start` to `stop` in the layout's order, dense. It may be a view."""
    boxes = layout.boxes(value.detach(), start, stop)
    runs = [box.to(device, dtype).resolve_neg().contiguous().view(-1) for box in boxes]
    return runs[0] if len(runs) == 1 else torch.cat(runs)


def extent(tensor: Tensor) -> int:
    """Return the bytes from the first element of `tensor` to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()


def has_address(tensor: Tensor) -> bool:
    """Say whether `data_ptr` leads to the values. A subclass may hold them somewhere else."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def location(tensor: Tensor) -> tuple[int, int]:
    """Return the memory in which `tensor` starts, and the byte there.

    The CPU and CUDA devices have one address space, in which storages may overlap. On others, such
    as Apple's GPUs, a storage's pointer is a small handle, so an offset from it is no address.
    """
    if tensor.device.type in _ADDRESSED:
        return 0, tensor.data_ptr()
    return tensor.untyped_storage().data_ptr(), int(tensor.storage_offset()) * tensor.itemsize


def is_lazy(tensor: Tensor) -> bool:
    """Say whether the values differ from the memory: conjugated, negated, or zeros with none."""
    return tensor.is_conj() or tensor.is_neg() or (tensor.numel() > 0 and tensor.data_ptr() == 0)


def fits_storage(tensor: Tensor) -> bool:
    """Say whether the storage still holds all of `tensor`; it may have been resized under it."""
    if tensor.numel() == 0 or not has_address(tensor):
        return True
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start + extent(tensor) <= tensor.untyped_storage().nbytes()


def overlaps_itself(tensor: Tensor) -> bool:
    """Say whether two elements of `tensor` share one memory location."""
    if tensor.is_contiguous():
        return False
    dims = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1)
    reach = 0
    for stride, size in dims:
        if stride <= reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    if dims[0][0] == 0 or tensor.nbytes > extent(tensor):
        return True
    # Only as_strided interleaves dimensions like this, so counting the offsets is rare.
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for stride, size in dims:
        offsets = offsets.unsqueeze(-1) + stride * torch.arange(size, device="cpu")
    return bool(offsets.unique().numel() < tensor.numel())
