"""Every way to spoil one place in a state dict."""

import math
import threading
from decimal import Decimal
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter


def with_storage(tensor, size):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(size)
    return tensor


def with_first(tensor, value):
    tensor = tensor.contiguous().clone()
    tensor.view(-1)[0] = torch.tensor(value, dtype=torch.float64).to(tensor.dtype)
    return tensor


def zeros_as(dtype):
    return lambda t: torch.zeros((*t.shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]


class Opaque(Tensor):
    """A subclass that holds no memory and supports no operation."""

    @staticmethod
    def __new__(cls, like):
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)

    def __repr__(self):
        return "Opaque"


_DTYPES = (
    "bool uint8 int8 int16 int64 uint16 float16 bfloat16 float32 float64 complex32 complex64 "
    "float8_e4m3fn float8_e8m0fnu float4_e2m1fn_x2 bits8"
)

TENSOR_DAMAGE = {
    **{n: zeros_as(getattr(torch, n)) for n in _DTYPES.split() if hasattr(torch, n)},
    **{
        f"holds {value}": lambda t, value=value: with_first(t, value)
        for value in (math.nan, math.inf, -1, 1023, 1024, 3e38)
    },
    "flat": lambda t: t.reshape(-1),
    "shorter": lambda t: t.reshape(-1)[1:],
    "doubled": lambda t: torch.stack([t, t]),
    "unsqueezed": lambda t: t[None],
    "reversed dimensions": lambda t: t.permute(list(range(t.dim()))[::-1]),
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t.reshape(-1)[0].expand(t.shape),
    "vast": lambda t: t.reshape(-1)[0].expand(2**40),
    "negative view": lambda t: (t.float() * 1j).conj().imag,
    "lazy zeros": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    "meta": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "csr": lambda t: t.float().reshape(1, -1).to_sparse_csr(),
    "nested": lambda t: torch.nested.nested_tensor([t.float().reshape(-1)]),
    "quantized": lambda t: torch.quantize_per_tensor(t.float(), 0.1, 0, torch.quint8),
    "freed": lambda t: with_storage(t, 0),
    "shrunk": lambda t: with_storage(t, t.nbytes - 1),
    "parameter": lambda t: Parameter(t.float()),
    "in a graph": lambda t: Parameter(t.float()) * 1,
    "inference": torch.inference_mode()(torch.clone),
    "opaque": Opaque,
    "array": lambda t: t.float().numpy(),
    "list": lambda t: t.tolist(),
}
"""Each is applied to a tensor, and to any number after making a tensor of it."""

VALUES = [
    *(None, True, False, 0, 1, -1, 2, 2**24, 2**31, 2**63 - 2**20, 2**64, 10**400),
    *(0.5, -0.5, 1 - 1e-12, 1e-320, 1e39, 1e308, math.inf, math.nan, 1j),
    *(Fraction(1, 3), Fraction(10**30 - 1, 10**30), Decimal("0.5")),
    *(np.float32(0.5), np.int64(3), np.True_, np.ones(2)),
    *("", "False", "ab", b"ab", [], [0.5], [0.5, 0.5], [[0], [1]], [None, None], ["a"], (0, 1, 2)),
    *({}, {"step": 1}, {0.25: 1, 0.5: 1}, {0.25, 0.5}, range(2), threading.Lock()),
    *(torch.ones(0), torch.tensor([0.5, 0.5])),
]
KEYS = [
    *("unknown", 0, 2, -1, 1.5, None, (0,), torch.ones(2)),
    *("param_names", "state_bits", "alpha", "k_init", "fsdp1_shard"),
    *("scales", "weight_residual", "memory_order", "shard", "max_exp_avg_sq"),
]
EXTRAS = [
    *(None, 3, "ab", ["a", "b"], {}, {"step": 1}, threading.Lock()),
    *(torch.tensor([1, 0]), torch.tensor([1j, 0]), torch.ones(2, device="meta")),
]

_VALUES, _KEYS, _EXTRAS = ([(f"{v!r:.40}", v) for v in each] for each in (VALUES, KEYS, EXTRAS))


def _items(node):
    return list(node.items() if isinstance(node, dict) else enumerate(node))


def _like(node, items):
    return dict(items) if isinstance(node, dict) else type(node)(value for _, value in items)


def damaged(node, path="saved"):
    """Yield a label, and a function that returns `node` with that damage. `node` stays as it is."""
    for name, value in _VALUES:
        yield f"{path} = {name}", lambda value=value: value
    if isinstance(node, Tensor | int | float):
        for name, damage in TENSOR_DAMAGE.items():
            yield f"{path}: {name}", lambda damage=damage: damage(torch.as_tensor(node))
    if not isinstance(node, dict | list | tuple):
        return

    items = _items(node)

    def spliced(index, *new):
        return _like(node, [*items[:index], *new, *items[index + 1 :]])

    for i, (key, child) in enumerate(items):
        place = f"{path}[{key!r}]"
        yield f"del {place}", lambda i=i: spliced(i)
        if isinstance(node, dict):
            for new in (f"{key} ", None):
                yield f"{place} as {new!r}", lambda i=i, item=(new, child): spliced(i, item)
        else:
            yield f"{place} twice", lambda i=i: spliced(i, items[i], items[i])
        for label, make in damaged(child, place):
            yield label, lambda i=i, key=key, make=make: spliced(i, (key, make()))
    if isinstance(node, dict):
        for place, key in _KEYS:
            for name, value in _EXTRAS:
                yield f"{path}[{place}] = {name}", lambda k=key, v=value: {**node, k: v}
