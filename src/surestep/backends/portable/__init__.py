"""The backend of plain torch ops: the fallback on any device, and the check on the kernels."""

from torch import Tensor

from surestep.backends.contract import Span, Variant
from surestep.backends.portable import elementwise, micro_adam
from surestep.backends.portable.driver import Work


def update(
    variant: Variant, spans: list[Span], arrays: dict[str, Tensor], steps: Tensor, hyper: Tensor
) -> None:
    """Take a step on spans that lie one after another, each padded with zeros to whole blocks.

    `arrays` has a matrix with one block a row for "weight", "grad" and each of the format's
    buffers. The step overwrites or replaces them. `steps` has each span's count of steps so far.
    """
    module = elementwise if variant.is_elementwise else micro_adam
    module.update(Work(variant, spans, arrays, steps, hyper))
