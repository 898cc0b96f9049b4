"""The backend of plain torch ops: the readable definition, and the fallback on any device."""

from collections.abc import Callable

from torch import Tensor

from surestep.backends.contract import Span, Variant
from surestep.backends.portable import adam, micro_adam
from surestep.backends.portable.driver import Work
from surestep.state.formats import AdamFormat, Format, MicroFormat

_RULES: dict[type[Format], Callable[[Work], None]] = {
    AdamFormat: adam.update,
    MicroFormat: micro_adam.update,
}


def update(
    variant: Variant, spans: list[Span], arrays: dict[str, Tensor], steps: Tensor, hyper: Tensor
) -> None:
    """Take a step on spans that lie one after another, each padded with zeros to whole blocks.

    `arrays` has a matrix with one block a row for "weight", "grad" and each of the format's
    buffers. The step overwrites or replaces them. `steps` has each span's count of steps so far.
    """
    _RULES[type(variant.format)](Work(variant, spans, arrays, steps, hyper))
