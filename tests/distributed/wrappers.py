"""A model with uneven and empty shards, under each of torch's wrappers."""

from functools import cache

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

from surestep.sharding import shards
from surestep.state.coded import stored_tensors
from tests.support import assert_identical

RANKS = {
    "ddp": 2,
    "zero": 3,
    "fsdp1": 3,
    "fsdp1-orig": 3,
    "fsdp2": 3,
    "hsdp": 4,
    "tp": 2,
    "fsdp2-tp": 4,
}


class Model(nn.Module):
    """The first layer's shards start on block boundaries, and the last has one row."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 196), nn.Linear(196, 67)
        self.five, self.one = nn.Linear(67, 5), nn.Linear(5, 1)

    def forward(self, x):
        return self.one(self.five(self.down(self.up(x).tanh()).tanh())).float().square().mean()


def new_model(dtype=torch.float32, device="cpu"):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Model().to(device, dtype)


@cache
def grid(device_type):
    """Each new mesh of two dimensions makes process groups, whose threads last and take time."""
    shape = 2, distributed.get_world_size() // 2
    return init_device_mesh(device_type, shape, mesh_dim_names=("outer", "inner"))


def wrap(model, wrapper, **options):
    from torch.distributed import fsdp
    from torch.distributed.tensor import parallel

    size, device = distributed.get_world_size(), model.up.weight.device
    if wrapper in ("ddp", "zero"):
        return nn.parallel.DistributedDataParallel(model)
    if wrapper.startswith("fsdp1"):
        options.setdefault("device_mesh", init_device_mesh(device.type, (size,)))
        options["auto_wrap_policy"] = lambda module, recurse, **_: recurse or module is model.down
        orig = wrapper == "fsdp1-orig"
        return fsdp.FullyShardedDataParallel(
            model, device_id=device, use_orig_params=orig, **options
        )
    if wrapper in ("hsdp", "fsdp2-tp"):
        mesh = grid(device.type)
    else:
        mesh = init_device_mesh(device.type, (size,))
    if "tp" in wrapper:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh if wrapper == "tp" else mesh["inner"], plan)
    if wrapper != "tp":
        mesh = mesh["outer"] if wrapper == "fsdp2-tp" else mesh
        for module in (model.up, model.down, model):
            fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def build(setup, wrapper, device="cpu", **options):
    """Return a wrapped model and its optimizer."""
    model = wrap(new_model(setup.dtype, device), wrapper)
    options = {"lr": 0.01, "eps": 1e-4, "backend": "auto", **options}
    if wrapper != "zero":
        return model, setup.build(model.parameters(), **options)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    options = setup.accepted({"weight_decay": 0.1, **setup.options, **options})
    return model, ZeroRedundancyOptimizer(model.parameters(), setup.optimizer, **options)


def data_ranks(wrapper):
    """Return this rank's index among those with different data, and how many there are."""
    together = 2 if "tp" in wrapper else 1
    return distributed.get_rank() // together, distributed.get_world_size() // together


def batch(step, index):
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(100 * step + index))


def backward(model, wrapper, step):
    model.zero_grad()
    model(batch(step, data_ranks(wrapper)[0]).to(shards.local(next(model.parameters())))).backward()


def fit(model, optimizer, wrapper, steps=3, start=0):
    for step in range(start, start + steps):
        backward(model, wrapper, step)
        optimizer.step()


def whole(tensor):
    return (tensor.full_tensor() if shards.is_dtensor(tensor) else tensor).detach().clone()


def whole_weights(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    with FullyShardedDataParallel.summon_full_params(model):
        return [whole(param) for param in model.parameters()]


def local_state(optimizer):
    """Return this rank's weights and live state, for the shards that are not empty."""
    inner = getattr(optimizer, "optim", optimizer)
    return [
        {"weight": shards.local(p).detach().clone()}
        | {key: value.clone() for key, value in stored_tensors(inner.state[p]).items()}
        for group in inner.param_groups
        for p in group["params"]
        if shards.local(p).numel()
    ]


def assert_same_on_every_rank(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    assert_identical(values, [value] * len(values))
