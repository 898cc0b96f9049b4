"""Which modules `compile_blocks` has compiled, and what share of the model that is."""

import math
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor, nn

from surestep._torch_private import fsdp1_shapes
from surestep.compile.runs import Outcome
from surestep.models.heads import declared_heads


@dataclass(frozen=True, repr=False)
class BlockReport:
    """What `describe_blocks` returns. Counts leave out embeddings and the output head."""

    blocks: dict[str, str]
    """The class of each compiled module, by its name in the model."""
    numel: int
    """The model's parameter elements."""
    outside: dict[str, int]
    """The elements of each parameter that is in no compiled module, largest first."""
    not_called: list[str]
    """The compiled modules that have not run yet. Calling only their children bypasses them."""
    eager: list[str] = field(default_factory=list)
    """The blocks whose last call ran mostly eagerly. They do not count as compiled modules."""
    split: list[str] = field(default_factory=list)
    """The compiled modules whose last call had graph breaks, so that some of it ran eagerly."""

    @property
    def share(self) -> float:
        """The share of the parameter elements that lie in compiled modules, from 0 to 1."""
        return 1 - sum(self.outside.values()) / self.numel if self.numel else 1.0

    def __repr__(self) -> str:
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(self.blocks.values()).items())
        lines = [
            f"Compiled: {kinds or 'nothing'}.",
            f"That is {self.share:.0%} of the parameters outside embeddings and the output head.",
        ]
        if self.not_called:
            lines.append(f"{len(self.not_called)} of those modules have not been called yet.")
        if self.split:
            lines.append(f"Split by graph breaks: {_some(self.split)}.")
        if self.eager:
            lines.append(f"Ran mostly eagerly, and so not counted: {_some(self.eager)}.")
        if self.split or self.eager:
            lines.append("To see what breaks a graph, pass fullgraph=True to compile_blocks.")
        if self.outside:
            lines.append(f"The largest that are not compiled: {', '.join([*self.outside][:3])}.")
        return "\n".join(lines)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _lookups_and_head(model: nn.Module) -> set[Tensor]:
    modules = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    return {p for module in [*modules, *declared_heads(model)] for p in module.parameters()}


def measure(model: nn.Module, outcomes: dict[nn.Module, Outcome]) -> BlockReport:
    """`outcomes` says for each block how its last call ran."""
    compiled = {block for block, outcome in outcomes.items() if outcome is not Outcome.EAGER}
    shapes, ignored = fsdp1_shapes(model), _lookups_and_head(model)
    inside = {param for block in compiled for param in block.parameters()}
    sizes = {
        (name, param): math.prod(shapes.get(param, param.shape))
        for name, param in model.named_parameters()
        if param not in ignored and not nn.parameter.is_lazy(param)
    }
    outside = Counter({name: size for (name, param), size in sizes.items() if param not in inside})
    blocks = {name: type(m).__name__ for name, m in model.named_modules() if m in compiled}
    not_called, eager, split = (
        [name for name, module in model.named_modules() if outcomes.get(module) is outcome]
        for outcome in (Outcome.NOT_CALLED, Outcome.EAGER, Outcome.SPLIT)
    )
    numel = sum(sizes.values())
    return BlockReport(blocks, numel, dict(outside.most_common()), not_called, eager, split)
