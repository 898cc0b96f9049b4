"""Ask a model for its output heads."""

from contextlib import suppress

from torch import nn


def declared_heads(model: nn.Module) -> list[nn.Module]:
    """Return what `get_output_embeddings` gives, for each Hugging Face model within `model`."""
    heads = []
    for module in model.modules():
        # On the class, since wrappers pass unknown attributes on to what they wrap.
        if method := getattr(type(module), "get_output_embeddings", None):
            with suppress(NotImplementedError, AttributeError):  # So some say that they have none.
                heads.append(method(module))
    return [head for head in heads if isinstance(head, nn.Module)]
