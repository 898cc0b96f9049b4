"""Sort a model's parameters into the usual groups."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase

from torch import Tensor, nn

from surestep._torch_private import fsdp1_hides_parameters, fsdp1_shapes, is_fsdp1_shard
from surestep.groups import config, guests, hyperparameters
from surestep.groups.names import unwrapped
from surestep.groups.options import Group, ParamList, checked_bits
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
    model: nn.Module,
    weight_decay: float | Tensor | None = None,
    embedding_bits: int | None = None,
    *,
    frozen: bool = True,
) -> list[Group]:
    """Return the model's parameters in groups, with no decay on biases and norms.

    The groups are, in order: the weights that decay; biases, norms, all else with under two
    dimensions, and what the model itself exempts; and, with `embedding_bits`, the embeddings. Each
    has its parameters' names under "param_names". A tied weight is listed once.

    Frozen parameters are listed too, so they train once they are unfrozen. A group with no
    trainable parameter is left out, and its frozen ones are listed in the first.

    Args:
        model: Any module, also one that is wrapped, sharded or compiled.
        weight_decay: The decay of all that decays. With None it is the optimizer's.
        embedding_bits: The `state_bits` of embedding tables, and so of a head that is tied to
            one: 32, 16, 8 or 4. With None they are like any other weight, and the groups suit
            any optimizer.
        frozen: With False, frozen parameters are left out, for a callback that adds them later.

    Example:
        >>> import torch, surestep
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 64))
        >>> groups = surestep.param_groups(model, embedding_bits=32)
        >>> optimizer = surestep.AdamW(groups, weight_decay=0.1, state_bits=8)
        >>> [(group["param_names"], group["weight_decay"]) for group in groups]
        [(['1.weight'], 0.1), (['1.bias'], 0.0), (['0.weight'], 0.1)]
        >>> [row.format for row in surestep.describe(optimizer).parameters]
        ['8-bit', 'fp32', 'fp32']
    """
    check_model(model)
    weight_decay, bits = config.clean("weight_decay", weight_decay), checked_bits(embedding_bits)
    decay = {} if weight_decay is None else {"weight_decay": weight_decay}
    hyperparameters.check([WEIGHT_DECAY], [*decay.values()])
    exempt, tables = exempt_from_decay(model), embedding_weights(model) if bits else set()

    found: dict[tuple[bool, bool], Group] = {}
    for name, param in model.named_parameters():
        if can_train(param) if frozen else param.requires_grad:
            is_table, is_exempt = kind = param in tables, param in exempt
            settings = {"weight_decay": 0.0} if is_exempt else decay
            group = found.setdefault(kind, settings | ({"state_bits": bits} if is_table else {}))
            # torch 2.6 turns (name, parameter) pairs into these two lists. Older ones refuse pairs.
            group.setdefault("params", []).append(param)
            group.setdefault("param_names", []).append(name)
    groups = guests.lodged([found[kind] for kind in sorted(found)])
    groups[0]["params"] = ParamList.of(groups[0]["params"], {})
    groups[0]["params"].recipe = guests.summary(groups), weight_decay, bits
    return groups


def can_train(param: Tensor) -> bool:
    """Say whether a parameter could ever get a gradient. A quantised one cannot."""
    return param.requires_grad or param.is_floating_point() or param.is_complex()


def check_model(model: object) -> None:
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
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError(
            f"This {type(model).__name__} has no trainable parameters. Call requires_grad_(True) "
            "on those to train, or load a PEFT adapter with is_trainable=True."
        )


def _uses(model: nn.Module) -> dict[Tensor, _Uses]:
    uses: dict[Tensor, _Uses] = defaultdict(list)
    for module in model.modules():
        for attribute, param in module.named_parameters(recurse=False):
            uses[param].append((module, attribute))
    return uses


def embedding_weights(model: nn.Module) -> set[Tensor]:
    return {param for param, uses in _uses(model).items() if _is_weight_of(_EMBEDDINGS, uses)}


def exempt_from_decay(model: nn.Module) -> set[Tensor]:
    uses, shapes, exempt = _uses(model), fsdp1_shapes(model), _marked(model)
    others = ((name, p) for name, p in model.named_parameters() if can_train(p))
    return exempt | {p for name, p in others if not _decays(name, p, uses[p], shapes)}


def _marked(model: nn.Module) -> set[Tensor]:
    """Return what the model exempts: by a mark, as Mamba does, or by names, as timm does."""
    found: set[Tensor] = {p for p in model.parameters() if getattr(p, "_no_weight_decay", False)}
    for module in model.modules():
        # On the class, since wrappers pass unknown attributes on to what they wrap.
        patterns = [
            form.format(text)
            for name, form in (("no_weight_decay", "{}"), ("no_weight_decay_keywords", "*{}*"))
            if callable(method := getattr(type(module), name, None))
            for text in method(module) or ()
        ]
        for name, param in module.named_parameters(remove_duplicate=False) if patterns else ():
            if any(fnmatchcase(unwrapped(name), pattern) for pattern in patterns):
                found.add(param)
    return found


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
