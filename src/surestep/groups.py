"""Sort a model's parameters into the usual groups."""

import re
from collections import defaultdict

from torch import Tensor, nn

from surestep._torch_private import fsdp1_hides_parameters, fsdp1_shapes, is_fsdp1_shard
from surestep.optimizers import hyperparameters
from surestep.optimizers.options import Group, Options
from surestep.rules.declarations import WEIGHT_DECAY

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
MATRIX_LAYERS = (
    *_EMBEDDINGS,
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
# Norms share no base class: Hugging Face defines one for each model.
_NORM_CLASS = re.compile(r"norm(alization)?(\dd)?$", re.IGNORECASE)

_Uses = list[tuple[nn.Module, str]]
"""Each module that holds a parameter, and the attribute there. A tied weight has several."""


def param_groups(
    model: nn.Module, weight_decay: float | Tensor = 0.01, embedding_bits: int | None = None
) -> list[Group]:
    """Return the model's trainable parameters in groups, with no decay on biases and norms.

    The groups are, in order: the weights that decay; biases, norms and all else with under two
    dimensions; and, with `embedding_bits`, the embeddings. An empty group is left out. Each has
    its parameters' names under "param_names". A tied weight is listed once.

    Frozen parameters are left out. To train one later, call this before freezing it, or give it
    to `add_param_group` then.

    Args:
        model: Any module, also one that is wrapped, sharded or compiled.
        weight_decay: The decay of all that decays. It overrides the optimizer's own.
        embedding_bits: The `state_bits` of embedding tables, and so of a head that is tied to
            one: 32, 16, 8 or 4. With None they are like any other weight, and the groups suit
            any optimizer.

    Example:
        >>> import torch, surestep
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 64))
        >>> groups = surestep.param_groups(model, weight_decay=0.1, embedding_bits=32)
        >>> [(group["param_names"], group["weight_decay"]) for group in groups]
        [(['1.weight'], 0.1), (['1.bias'], 0.0), (['0.weight'], 0.1)]
        >>> optimizer = surestep.AdamW(groups, state_bits=8)
        >>> [row.format for row in surestep.describe(optimizer).parameters]
        ['8-bit', 'fp32', 'fp32']
    """
    _check_arguments(model, weight_decay, embedding_bits)
    uses: dict[Tensor, _Uses] = defaultdict(list)
    for module in model.modules():
        for attribute, param in module.named_parameters(recurse=False):
            uses[param].append((module, attribute))
    shapes = fsdp1_shapes(model)

    decayed: Group = {"weight_decay": weight_decay}
    exempt: Group = {"weight_decay": 0.0}
    embeddings: Group = {"weight_decay": weight_decay, "state_bits": embedding_bits}
    for name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        if embedding_bits is not None and _is_weight_of(_EMBEDDINGS, uses[param]):
            group = embeddings
        else:
            group = decayed if _decays(name, param, uses[param], shapes) else exempt
        # torch 2.6 turns (name, parameter) pairs into these two lists. Older ones refuse pairs.
        group.setdefault("params", []).append(param)
        group.setdefault("param_names", []).append(name)

    groups = [group for group in (decayed, exempt, embeddings) if "params" in group]
    if not groups:
        raise ValueError(
            f"This {type(model).__name__} has no trainable parameters. Call requires_grad_(True) "
            "on those to train, or load a PEFT adapter with is_trainable=True."
        )
    return groups


def _check_arguments(model: object, weight_decay: object, embedding_bits: int | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, but got a {type(model).__name__}. Pass the model "
            "itself, not its parameters."
        )
    if any(map(fsdp1_hides_parameters, model.modules())):
        raise ValueError(
            "FSDP has merged this model's weights, biases and norms into flat parameters, which "
            "cannot be split into groups. Wrap it with use_orig_params=True."
        )
    hyperparameters.check([WEIGHT_DECAY], [weight_decay])
    try:
        Options(state_bits=embedding_bits)
    except ValueError as error:
        raise ValueError(str(error).replace("state_bits", "embedding_bits")) from None


def _is_weight_of(classes: tuple[type[nn.Module], ...], uses: _Uses) -> bool:
    return any(isinstance(module, classes) and attribute == "weight" for module, attribute in uses)


def _is_bias_or_norm(module: nn.Module, attribute: str) -> bool:
    is_norm = any(_NORM_CLASS.search(base.__name__) for base in type(module).__mro__)
    return is_norm or "bias" in attribute.split("_")


def _decays(name: str, param: Tensor, uses: _Uses, shapes: dict[Tensor, tuple[int, ...]]) -> bool:
    # The shape is read last, since lazy modules and FSDP1 hide it.
    if _is_weight_of(MATRIX_LAYERS, uses):
        return True
    if any(_is_bias_or_norm(*use) for use in uses):
        return False
    if nn.parameter.is_lazy(param):
        raise ValueError(f"Parameter '{name}' has no shape yet. Run the model once first.")
    if is_fsdp1_shard(param) and param not in shapes:
        raise ValueError(
            f"FSDP has flattened parameter '{name}', and only the wrapper knows its shape. Pass "
            "the outermost FSDP module, which in Lightning is self.trainer.model."
        )
    return len(shapes.get(param, param.shape)) >= 2
