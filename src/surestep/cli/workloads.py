"""The parameter shapes that the benchmark steps over."""

import atexit
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
_MOVED = 2**20


def _gpt2(layers: int, width: int) -> list[Shape]:
    norm: list[Shape] = [(width,), (width,)]
    attention: list[Shape] = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp: list[Shape] = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + mlp) * layers, *norm]


def hidden_matrices(shapes: list[Shape]) -> list[Shape]:
    """Return a GPT's matrices, less the two embeddings."""
    matrices: list[Shape] = [shape for shape in shapes if len(shape) == 2]
    return matrices[2:] or matrices


def _resnet50() -> list[Shape]:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            channels = 4 * width
    with_norms = [shape for conv in convolutions for shape in (conv, conv[:1], conv[:1])]
    return [*with_norms, (1000, 2048), (1000,)]


def _fully_shard(params: list[Tensor]) -> list[Tensor]:
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    if not distributed.is_initialized():
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        atexit.register(distributed.destroy_process_group)
    model = torch.nn.Module()
    model.weights = torch.nn.ParameterList(params)
    fully_shard(model, mesh=distributed.device_mesh.init_device_mesh(params[0].device.type, (1,)))
    sharded: list[Any] = list(model.parameters())
    for param, plain in zip(sharded, params):
        param.grad = torch.empty_like(param)
        param.grad.to_local().copy_(plain.grad)
    return sharded


@dataclass(frozen=True)
class Workload:
    title: str
    shapes: list[Shape]
    group_size: int | None = None
    """If set, the tensors are in groups of this size, each with a tensor lr of its own."""
    all_formats: bool = False
    by_default: bool = True
    sharded: bool = False
    """Whether the parameters are FSDP2's DTensors. A step makes no collective, so one rank does."""
    max_grad_norm: float | None = None
    for_muon: bool = False
    replaces: str | None = None
    """The name of one optimizer, which is timed beside the package that it replaces."""
    idle: int = 0
    """How many tensors have no gradient. They are drawn anew at each step."""

    def parameters(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        params: list[Tensor] = []
        for shape in self.shapes:
            layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
            weight = torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
            params.append(torch.nn.Parameter(weight.normal_(0, 0.02, generator=generator)))
            params[-1].grad = torch.empty_like(weight).normal_(0, 1e-3, generator=generator)
        return _fully_shard(params) if self.sharded else params

    def backward_passes(self, params: list[Tensor]) -> Callable[[int], None]:
        """Return a function that sets the gradients of a round, at other addresses than the last.

        That is what `zero_grad()` and a backward pass do. Large tensors keep theirs.
        """
        grads: list[Any] = [param.grad for param in params]
        others = [grad.clone() if grad.numel() <= _MOVED else grad for grad in grads]

        def set_gradients(number: int) -> None:
            nonlocal grads, others
            grads, others = others, grads
            idle = set(random.Random(number).sample(range(len(params)), self.idle))
            for index, (param, grad) in enumerate(zip(params, grads)):
                param.grad = None if index in idle else grad

        return set_gradients

    def groups(self, params: list[Tensor]) -> list[dict[str, Any]]:
        size = self.group_size
        if size is None:
            return [{"params": params, "lr": 1e-5}]
        return [
            {"params": params[i : i + size], "lr": torch.tensor(1e-5, device=params[0].device)}
            for i in range(0, len(params), size)
        ]


_LORA: list[Shape] = [(8, 1024), (1024, 8)] * 224
_EXPERTS: list[Shape] = [(64, 128), (128, 64)] * 1000

WORKLOADS = {
    "distilgpt2": Workload("distilgpt2's shapes", _gpt2(6, 768), all_formats=True),
    "lora": Workload("small tensors, as in LoRA", _LORA, all_formats=True),
    "lora-groups": Workload("the same in 224 groups with tensor lrs", _LORA, group_size=2),
    "resnet50": Workload("ResNet-50's shapes, channels_last", _resnet50()),
    "clip": Workload("distilgpt2's shapes, clipped", _gpt2(6, 768), max_grad_norm=1.0),
    # Without bf16 instructions, a CPU takes minutes for one step of torch's Muon at width 768.
    "muon": Workload(
        "a small GPT's hidden matrices",
        hidden_matrices(_gpt2(4, 256)),
        all_formats=True,
        for_muon=True,
    ),
    "experts": Workload("experts, half of them idle", _EXPERTS, idle=1000),
    "one-idle": Workload("experts, one of them idle", _EXPERTS, idle=1, by_default=False),
    "fsdp2": Workload("distilgpt2 under FSDP2", _gpt2(6, 768), by_default=False, sharded=True),
    "fsdp2-lora": Workload("small tensors under FSDP2", _LORA, by_default=False, sharded=True),
    "muon-large": Workload(
        "distilgpt2's hidden matrices",
        hidden_matrices(_gpt2(6, 768)),
        all_formats=True,
        by_default=False,
        for_muon=True,
    ),
    **{
        key: Workload("distilgpt2's shapes", _gpt2(6, 768), by_default=False, replaces=name)
        for key, name in [
            ("prodigy", "Prodigy"),
            ("adafactor", "Adafactor"),
            ("schedule-free", "AdamWScheduleFree"),
        ]
    },
    "1b": Workload("a GPT of 1B parameters", _gpt2(18, 2048), all_formats=True, by_default=False),
}
