"""Train a diffusion-style UNet under FSDP, compiled block by block.

torchrun --standalone --nproc-per-node 2 examples/unet.py
torchrun --standalone --nproc-per-node 2 examples/unet.py --plain   # see the recompiles
"""

import argparse
import os

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

import surestep

CONDITION = 16


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(4, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return self.skip(x) + self.conv(functional.silu(self.norm(x)))


class Attention(nn.Module):
    """Attends to the image itself, or with `cross` to the condition where the mask allows."""

    def __init__(self, width: int, cross: bool) -> None:
        super().__init__()
        self.cross, self.norm = cross, nn.GroupNorm(4, width)
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(CONDITION if cross else width, 2 * width)

    def forward(self, x: Tensor, condition: Tensor, mask: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        key, value = self.key_value(condition if self.cross else tokens).chunk(2, dim=-1)
        allowed = mask.unsqueeze(1) if self.cross else None
        mixed = functional.scaled_dot_product_attention(self.query(tokens), key, value, allowed)
        return x + self.out(mixed).transpose(1, 2).reshape(x.shape)


class Stage(nn.Sequential):
    """Every stage shares this `forward`, and has children of its own."""

    def forward(self, x: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, *args, **kwargs)
        return x


def stage(inputs: int, outputs: int, attends: bool = False) -> Stage:
    attention = [Attention(outputs, cross) for cross in (False, True)] if attends else []
    return Stage(Residual(inputs, outputs), *attention)


class UNet(nn.Module):
    """Eleven stages, of which ten are distinct: the second and the third are identical."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        w1, w2, w3 = width, 2 * width, 3 * width
        self.first, self.last = nn.Conv2d(3, w1 // 2, 1), nn.Conv2d(w1, 3, 1)
        down = [(w1 // 2, w1), (w1, w1), (w1, w1), (w1, w2), (w2, w3, True)]
        up = [(2 * w3, w2, True), (2 * w2, w2), (w2 + w1, w2), (w2 + w1, w1), (2 * w1, w1)]
        self.down = nn.ModuleList(stage(*sizes) for sizes in down)
        self.middle = stage(w3, w3, attends=True)
        self.up = nn.ModuleList(stage(*sizes) for sizes in up)

    def forward(self, image: Tensor, condition: Tensor, mask: Tensor) -> Tensor:
        x, skips = self.first(image), []
        for level, block in enumerate(self.down):
            x = block(functional.avg_pool2d(x, 2) if level >= 3 else x, condition, mask=mask)
            skips.append(x)
        x = self.middle(x, condition, mask=mask)
        for block, skip in zip(self.up, reversed(skips)):
            x = torch.cat([functional.interpolate(x, skip.shape[2:]), skip], dim=1)
            x = block(x, condition, mask=mask)
        return self.last(x)


def denoising_loss(model: nn.Module, rows: int = 2, size: int = 8, device: str = "cpu") -> Tensor:
    """Return the error in finding the noise that was added to flat images."""
    noise = torch.randn(rows, 3, size, size, device=device)
    image, condition = (
        noise + noise.new_empty(rows, 3, 1, 1).normal_(),
        noise.new_empty(rows, 5, CONDITION),
    )
    mask = torch.arange(5, device=device) < torch.randint(1, 6, (rows, 1), device=device)
    return functional.mse_loss(model(image, condition.normal_(), mask).float(), noise)


def shard(model: UNet, device: str = "cpu") -> UNet:
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh(device, (distributed.get_world_size(),))
    for module in (*(each for each in model.modules() if isinstance(each, Stage)), model):
        fully_shard(module, mesh=mesh)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plain", action="store_true", help="use model.compile() instead")
    parser.add_argument("--backend", default="inductor", help="aot_eager compiles much sooner")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    rank = distributed.get_rank()

    torch.manual_seed(0)
    model = UNet().to(device)
    if options.plain:
        model.compile(backend=options.backend, dynamic=False)
    else:
        surestep.compile_blocks(model, backend=options.backend, dynamic=False)
    optimizer = surestep.Adam(shard(model, device).parameters(), lr=3e-3)

    torch.manual_seed(1 + rank)
    with surestep.watch_compiles(quiet=rank != 0):
        for step in range(1, options.steps + 1):
            loss = denoising_loss(model, device=device)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0:
                print(f"step {step}: loss {loss.item():.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
