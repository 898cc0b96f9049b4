"""`rules.check`: what surestep asks of its own rules, asked of anyone's."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from surestep.core.formula import FormulaOptimizer
from surestep.tools.plain_rule import PlainRun

_SHAPES = [(65, 67), (3, 5, 7), (33,)]
_FORMATS = [(torch.float32, 32), (torch.bfloat16, 16), (torch.float32, 8), (torch.bfloat16, 4)]
_CLOSE = 1e-3
"""The share of the distance moved by which fp32 weights may be off."""
_LEAST_PROGRESS, _LONGEST_STEP = 0.8, 10
"""With narrow state, relative to fp32 state. Adam at 4 bits has 0.97 and 3."""


class _Run:
    def __init__(
        self,
        make: Callable[..., Optimizer],
        device: Any,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        values = [torch.randn(shape, generator=generator, device="cpu") / 64 for shape in _SHAPES]
        self.params = [Parameter(value.to(device, dtype)) for value in values]
        self.start, self.optimizer = self.weights(), make(self.params, **options)
        getattr(self.optimizer, "train", bool)()

    def weights(self) -> Tensor:
        return torch.cat([param.detach().cpu().double().flatten() for param in self.params])

    def step(self, number: int, outlier: float = 1, scale: float = 1) -> list[Tensor]:
        generator = torch.Generator().manual_seed(1 + number)
        grads = [torch.randn(shape, generator=generator, device="cpu") + 0.25 for shape in _SHAPES]
        grads[0].view(-1)[::64] *= outlier
        for param, grad in zip(self.params, grads):
            param.grad = (grad * scale).to(param)
        self.optimizer.step()
        return grads

    def moves(self, steps: int, outlier: float) -> Tensor:
        """Return each step's change of the large weight, apart from the outliers."""
        path = [self.weights()]
        for number in range(steps):
            self.step(number, outlier)
            path.append(self.weights())
        return torch.stack(path).diff(dim=0)[:, :4096].view(steps, -1, 64)[..., 1:]


def _distance(run: _Run, others: Tensor, what: str) -> Iterator[str]:
    error = (run.weights() - others).norm() / (others - run.start).norm()
    if not error < _CLOSE:
        yield f"It differs from {what} by {error:.2g} of the distance moved."


def _maths(make: Any, device: Any, reference: Any) -> Iterator[str]:
    ours = _Run(make, device)
    plain, theirs = PlainRun(ours.optimizer), reference and _Run(reference, device)  # type: ignore[arg-type]
    for number in range(10):
        plain.step(ours.step(number))
        if theirs:
            theirs.step(number)
    if not (ours.weights().isfinite().all() and (ours.weights() != ours.start).any()):
        yield "On ordinary gradients its weights do not move, or do not stay finite."
        return
    yield from _distance(
        ours, torch.cat([w.flatten() for w in plain.weights]), "the same formula in fp64"
    )
    yield from _distance(ours, theirs.weights(), "the reference") if theirs else ()


def _format(make: Any, device: Any, dtype: torch.dtype, bits: int) -> Iterator[str]:
    """A named backend raises if a kernel fails its own check against the portable backend."""
    backend = {"cpu": "llvm", "cuda": "triton"}.get(torch.device(device).type, "portable")
    options = {"state_bits": bits, "backend": backend, "max_grad_norm": 1e30}
    unbroken, resumed = (_Run(make, device, dtype, **options) for _ in range(2))
    unbroken.step(0, scale=0)
    if not unbroken.weights().isfinite().all():
        yield f"At {bits} bits, a gradient of zero gives weights that are not finite. Add an eps."
        return
    unbroken.step(1)
    resumed.optimizer.load_state_dict(copy.deepcopy(unbroken.optimizer.state_dict()))
    for target, source in zip(resumed.params, unbroken.params):
        target.data.copy_(source)
    unbroken.step(2, scale=torch.nan)
    for run in (unbroken, resumed):
        run.step(3)
    if not torch.equal(unbroken.weights(), resumed.weights()):
        yield f"At {bits} bits, a resumed run differs from one that skipped a NaN gradient."


def _narrow_steps(make: Any, device: Any) -> Iterator[str]:
    for outlier in (1, 100):
        exact = _Run(make, device).moves(200, outlier)
        for bits in (8, 4):
            found = _Run(make, device, state_bits=bits).moves(200, outlier)
            if not (ratio := found.abs().max() / exact.abs().max()) < _LONGEST_STEP:
                yield f"At {bits} bits a step is {ratio:.0f} times too long. Use repair()."
            moved, wanted = found.sum(0), exact.sum(0)
            progress = torch.cosine_similarity(moved.flatten(), wanted.flatten(), 0)
            if outlier == 1 and not progress > _LEAST_PROGRESS:
                yield f"At {bits} bits the weights go another way. Give slow slots least_bits=16."


def check(
    cls: type[FormulaOptimizer],
    reference: Callable[..., Optimizer] | None = None,
    device: torch.device | str = "cpu",
    **arguments: Any,
) -> None:
    """Run the conformance checks on a class from `rules.optimizer`, and raise if any fails.

    They compare its kernels with its formula in fp64, resume it in each format, give it zero and
    NaN gradients, and compare its steps at 8 and 4 bits with those at 32.

    Args:
        cls: The class.
        reference: Makes another implementation from parameters, which `cls` must then follow.
        device: Where to run.
        arguments: For the class, in place of its defaults.

    Raises:
        AssertionError: It lists what failed.

    Example:
        >>> import functools, torch
        >>> from surestep import rules
        >>> @rules.optimizer()
        ... def Descent(w, g, s, t, lr=0.1):
        ...     return w - lr * g
        >>> rules.check(Descent, functools.partial(torch.optim.SGD, lr=0.1))
    """
    if not (isinstance(cls, type) and issubclass(cls, FormulaOptimizer)):
        raise TypeError(f"check() takes a class that rules.optimizer has made, not {cls!r}.")

    def make(params: list[Tensor], **options: Any) -> Optimizer:
        return cls(params, **arguments | options)

    failures = list(_maths(make, device, reference))
    for dtype, bits in _FORMATS:
        failures += _format(make, device, dtype, bits)
    failures += _narrow_steps(make, device)
    if failures:
        raise AssertionError("\n".join([f"{cls.__name__} fails:", *dict.fromkeys(failures)]))
