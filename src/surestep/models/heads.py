"""Find a model's output heads: ask it, read its names, and follow its widths."""

from contextlib import suppress
from itertools import pairwise

from torch import nn

from surestep.models.structure import Part

_HEAD_NOUNS = {"head", "heads", "classifier", "logits", "unembed"}
_HEAD_WORDS = _HEAD_NOUNS | {"class", "cls", "score", "box", "bbox", "predictor", "vocab"}


def declared_heads(model: nn.Module) -> list[nn.Module]:
    """Return what `get_output_embeddings` gives, for each Hugging Face model within `model`."""
    heads = []
    for module in model.modules():
        # On the class, since wrappers pass unknown attributes on to what they wrap.
        if method := getattr(type(module), "get_output_embeddings", None):
            with suppress(NotImplementedError, AttributeError):  # So some say that they have none.
                heads.append(method(module))
    return [head for head in heads if isinstance(head, nn.Module)]


def _is_named_head(part: Part) -> bool:
    """In a block, `cls_proj` or `head_mix` is hidden, so only a name's last word counts there."""
    if part.parent and part.parent.block:
        return not part.parent.block.is_attention and not _HEAD_NOUNS.isdisjoint(part.words[-1:])
    return not _HEAD_WORDS.isdisjoint(part.words)


def is_in_head(part: Part) -> bool:
    return any(map(_is_named_head, part.path))


def _is_exit(layer: Part, block: Part) -> bool:
    """Say whether a layer ends a block that may be a repeated head, or a model in an ensemble.

    Such a block ends in another width than it takes, and has no norm after that.
    """
    if block.parent and block.parent.block:
        return False
    *_, last = (part for part in block.walk() if part.is_layer or part.is_norm)
    if last is not layer or block.is_attention or layer.outputs == block.layers[0].inputs:
        return False
    if _is_convolution(layer) and "bias" not in layer.own:
        return False  # A norm follows it elsewhere, as in DenseNet.
    is_chain = all(a.outputs == b.inputs or _feeds(a, b) for a, b in pairwise(block.layers))
    holds_blocks = any(part.is_block for part in block.walk() if part is not block)
    return is_chain or (holds_blocks and layer.parent is block)


def _is_convolution(layer: Part) -> bool:
    return hasattr(layer.module, "kernel_size")


def _normalized(head: Part) -> set[Part]:
    """Return the layers that a norm of their width follows, which shows that they are no output."""
    steps = (part for part in head.walk() if part.is_layer or part.is_norm)
    return {
        layer
        for layer, norm in pairwise(steps)
        if norm.is_norm and any(param.numel() == layer.outputs for param in norm.own.values())
    }


def _named(root: Part) -> set[Part]:
    """Return the layers under a head's name. Blocks there are hidden, but for their exits."""
    found = set()
    for head in filter(_is_named_head, root.walk()):
        for layer in set(head.layers) - _normalized(head):
            block = layer.block
            if block is None or head not in block.path or _is_exit(layer, block):
                found.add(layer)
    return found


def _feeds(layer: Part, following: Part) -> bool:
    """Say whether the next layer takes this one's output flattened, joined or split."""
    shared = [mine for mine, theirs in zip(layer.path, following.path) if mine is theirs]
    if isinstance(shared[-1].module, nn.Sequential):
        return True
    if following.inputs == layer.inputs:
        # They are side by side, as two heads are, unless they are like attention's qkv and proj.
        is_fused = layer.outputs in (2 * layer.inputs, 3 * layer.inputs)
        return is_fused and following.outputs == layer.inputs
    if _is_convolution(layer) and not _is_convolution(following):
        return following.inputs % layer.outputs == 0
    is_gated = layer.outputs == 2 * following.inputs and following.outputs == layer.inputs
    return is_gated or following.inputs == 2 * layer.outputs


def _dead_ends(root: Part) -> set[Part]:
    """Return the layers whose output width nothing takes in."""
    taken = {layer.inputs for layer in root.layers if layer.block}
    for part in root.walk():
        if part.is_norm:
            taken.update(param.numel() for param in part.own.values())
        elif isinstance(part.module, nn.RNNBase | nn.RNNCellBase):
            taken.add(part.module.input_size)
    found, following = set(), None
    # Backwards, since the first layers take the model's input, which may be as wide as its output.
    for layer in reversed(root.layers):
        is_taken = layer.outputs in taken or (following and _feeds(layer, following))
        if not is_taken and (layer.block is None or _is_exit(layer, layer.block)):
            found.add(layer)
        taken.add(layer.inputs)
        following = layer
    return found


def output_layers(root: Part) -> set[Part]:
    """Return the parts that are, or may well be, in an output head."""
    declared = {module for head in declared_heads(root.module) for module in head.modules()}
    found = _named(root) | {part for part in root.walk() if part.module in declared}
    free = [layer for layer in root.layers if layer.block is None]
    if not found and root.layers[-1:] == free[-1:]:
        found.update(free[-1:])
    tables = {
        (part.module.embedding_dim, part.module.num_embeddings)
        for part in root.walk()
        if isinstance(part.module, nn.Embedding | nn.EmbeddingBag)
    }
    found.update(layer for layer in free if (layer.inputs, layer.outputs) in tables)
    return found | _dead_ends(root)
