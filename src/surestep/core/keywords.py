"""The keywords that the optimizers share. Editors read them here, and signatures show them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypedDict, TypeVar, cast, get_args

from torch import Tensor

from surestep.groups.options import Backend, Options, WeightRounding

NormGroup = Any
"""A process group, a device mesh of one dimension, or None. Some builds of torch have neither."""

_Init = TypeVar("_Init", bound=Callable[..., None])


class CommonKeywords(TypedDict, total=False):
    weight_rounding: WeightRounding
    """How bf16 and fp16 weights take updates that are too small for them."""
    seed: int
    """Seeds the rounding noise."""
    backend: Backend
    """With "auto", each tensor gets the fastest. A named backend raises if it cannot run."""
    max_grad_norm: float | Tensor | None
    """Clip to this global norm inside the step, and skip a step whose norm is not finite."""
    grad_norm_group: NormGroup
    """The process group over which that norm is summed, as across pipeline stages."""
    compact_checkpoints: bool
    """Save state at its live width. torch cannot load that."""
    offload_state: bool
    """Keep the state of CUDA parameters in pinned host memory, where the kernels reach it."""


class Keywords(CommonKeywords, total=False):
    state_bits: int | None
    """The width of each moment: 32, 16, 8, 4, or None for the weight's own."""
    grad_bits: int | None
    """With 8, gradients are kept and accumulated in 8 bits."""


def parameters_of(keywords: type) -> list[inspect.Parameter]:
    kind, defaults = inspect.Parameter.KEYWORD_ONLY, vars(Options())
    return [
        inspect.Parameter(name, kind, default=defaults.get(name), annotation=annotation)
        for name, annotation in keywords.__annotations__.items()
    ]


def spelled_out(init: _Init) -> _Init:
    """Give a constructor that ends in `**keywords: Unpack[...]` each of them in its signature."""
    *own, rest = inspect.signature(init).parameters.values()
    shared = parameters_of(get_args(rest.annotation)[0])
    types = {each.name: each.annotation for each in shared}
    names = {each.name for each in own + shared}

    @wraps(init)
    def checked(self: object, *arguments: Any, **keywords: Any) -> None:
        if unknown := [name for name in keywords if name not in names]:
            raise TypeError(
                f"{init.__qualname__}() got an unexpected keyword argument '{unknown[0]}'"
            )
        init(self, *arguments, **keywords)

    checked.__signature__ = inspect.Signature(own + shared, return_annotation=None)  # type: ignore[attr-defined]
    checked.__annotations__ = {
        k: v for k, v in init.__annotations__.items() if k != rest.name
    } | types
    return cast(_Init, checked)
