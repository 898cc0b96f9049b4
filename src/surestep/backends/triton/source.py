"""Generated Triton functions: two for a rule's program, and an entry for each kernel.

A rule's are plain statements, one for each node of the program. `print(function.src)` shows one.
"""

import hashlib
import inspect
import linecache
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import triton

import surestep
from surestep.backends.contract import FIRST_BUFFER, GRAD, WEIGHT, Variant
from surestep.backends.triton import ops, tables
from surestep.rules.declarations import Code, Slot
from surestep.rules.expressions import ROW, Expr
from surestep.rules.tracing import evaluate
from surestep.state.formats import CODED, SlotFormat
from surestep.state.noise import nearest_hash

_COEFFICIENTS_SIGNATURE = "out, cells, step, row"
_UPDATE_SIGNATURE = (
    "weight, gradient, remaining, coefficients, key, step, blocks, span, row, start, at, count, "
    "COLUMNS: tl.constexpr, CODE: tl.constexpr, ROUNDING: tl.constexpr, RUN: tl.constexpr"
)
_TERM_SIGNATURE = "span, row, start, at, count, RUN: tl.constexpr"


class _Body:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def assign(self, template: str, *operands: object) -> str:
        """Add a statement, and return the name of its result."""
        name = f"x{len(self.lines)}"
        self.lines.append(f"{name} = {template.format(*operands)}")
        return name

    def table(self, templates: Mapping[str, str]) -> dict[str, Callable[..., str]]:
        return {op: partial(self.assign, template) for op, template in templates.items()}


@cache
def fingerprint() -> str:
    """Return a digest of surestep's source, which goes into the name of every kernel.

    Triton's disk cache misses some of what a kernel depends on, such as a constant that is read as
    `module.NAME`. With that name, it cannot serve a kernel that other source has made.
    """
    files = sorted(Path(surestep.__file__).parent.rglob("*.py"))
    return _digest(b"".join(map(Path.read_bytes, files)))


def _digest(data: bytes) -> str:
    return hashlib.blake2s(data, digest_size=8).hexdigest()


@cache
def _function(stem: str, signature: str, *lines: str, **others: Any) -> Any:
    """Return a Triton function, which sees the names of `ops` and `others`."""
    body = "".join(f"    {line}\n" for line in lines)
    # Older versions of Triton tell functions apart by their names alone.
    name = f"{stem}_{_digest(body.encode())}"
    text, file, names = f"def {name}({signature}):\n{body}", f"<{name}>", vars(ops) | others
    # Triton reads a function's source, which it finds here as it would a notebook cell's.
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)
    return triton.jit(names[name])


def entry(kernel: Any, **constants: Any) -> Any:
    """Return `kernel` with its constants bound, so that it takes only its tables.

    Triton would otherwise hash them at every launch, and before 3.3 refuses a function among them.
    """
    given: list[Any] = [kernel, *filter(callable, constants.values())]
    functions = {each.fn.__name__: each for each in given}
    tables = ", ".join(n for n in inspect.signature(kernel.fn).parameters if n not in constants)
    bound = (f"{n}={x.fn.__name__ if callable(x) else repr(x)}" for n, x in constants.items())
    call = f"{kernel.fn.__name__}({tables}, {', '.join(bound)})"
    return _function(
        f"surestep_{kernel.fn.__name__}", tables, f"# {fingerprint()}", call, **functions
    )


def _scalar(variant: Variant, body: _Body, leaf: Expr) -> str:
    return body.assign("side.load_scalar(tl.load(row + {}), {})", variant.width, leaf.detail)


def _real(variant: Variant) -> str:
    return f"tl.float{8 * variant.compute_dtype.itemsize}"


def _slot(variant: Variant, index: int) -> tuple[Slot, int, int]:
    """Return a slot, its column in the address table, and its width."""
    form = variant.format
    assert isinstance(form, SlotFormat)
    slot, keys = form.slots[index], [buffer.key for buffer in form.buffers]
    return slot, FIRST_BUFFER + keys.index(slot.key), form.widths[slot.key]


def _samples(variant: Variant, column: int) -> tuple[str, str]:
    """Return the source of a sampled slot's pointers, and of their mask."""
    every, code = variant.format.every, tables.DTYPE_CODES[variant.compute_dtype]
    pointers = f"side.samples(tl.load(row + {column}), span, start, at, {every}, {code})"
    return pointers, f"side.is_sampled(span, start, at, count, {every})"


def _load(variant: Variant, leaf: Expr, slot_loader: str) -> str:
    """Return the source that loads an input other than the weight and the gradient."""
    if leaf.op == "sampled":
        return f"{_samples(variant, 0)[1]}.to({_real(variant)})"
    if leaf.op == "vector":
        address = f"tl.load(row + {variant.width + 1 + leaf.detail})"
        how = (
            variant.rule.side.vectors[leaf.detail] == ROW,
            tables.DTYPE_CODES[variant.compute_dtype],
        )
        return f"side.load_vector({address}, span, start, at, count, {how[0]}, {how[1]})"
    slot, column, width = _slot(variant, leaf.detail)
    if slot.is_sampled:
        return "tl.load({}, {}, other=0)".format(*_samples(variant, column))
    return f"{slot_loader}, {column}, {width}, {int(slot.code(width))}, RUN)"


def _ops(variant: Variant) -> Mapping[str, str]:
    assert isinstance(variant.format, SlotFormat)
    if variant.compute_dtype == torch.float64:
        return ops.OPS
    return ops.QUICK_OPS if variant.format.bits <= 16 else ops.EXACT_OPS


def term(variant: Variant, index: int) -> Any:
    """Return the function that gives the terms of one of a kernel's sums."""
    body, known, real = _Body(), {}, _real(variant)
    for node in variant.program.coefficients:
        wide = evaluate(node, {}, body.table(ops.OPS), partial(_scalar, variant, body))
        known[node] = body.assign("{}.to({})", wide, real)

    def read(leaf: Expr) -> str:
        if leaf.op == "weight":
            addresses = f"tl.load(row + {WEIGHT}), tl.load(row + {variant.width - 1})"
            rounding = tables.COMPENSATED if variant.format.compensated else tables.NEAREST
            how = f"{tables.DTYPE_CODES[variant.weight_dtype]}, {rounding.value}, RUN"
            return body.assign(f"halves.load_weights({addresses}, start, at, count, {how})")
        if leaf.op == "gradient" and variant.grad_dtype == CODED:
            return body.assign(
                f"load_slot_at(row, start, at, count, {GRAD}, 8, {Code.ROOT:d}, RUN)"
            )
        if leaf.op == "gradient":
            how = f"start, at, count, {tables.DTYPE_CODES[variant.grad_dtype]}, RUN"
            return body.assign(f"halves.load_floats(tl.load(row + {GRAD}), {how}).to({real})")
        if leaf.op == "remaining":
            return body.assign(f"(count - at).to({real})")
        return body.assign(_load(variant, leaf, "load_slot_at(row, start, at, count"))

    value = evaluate(variant.program.terms[index], known, body.table(_ops(variant)), read)
    wide = body.assign("{}.to(tl.float64)", value)
    body.lines.append(
        f"return {wide} * {wide}" if variant.rule.side.sums[index].is_squared else f"return {wide}"
    )
    return _function("term", _TERM_SIGNATURE, *body.lines)


def coefficients(variant: Variant) -> Any:
    """Return the function that works out a span's coefficients, in fp64, and stores them."""
    body, form = _Body(), variant.format
    assert isinstance(form, SlotFormat)

    def read(leaf: Expr) -> str:
        if leaf.op == "scalar":
            return _scalar(variant, body, leaf)
        return (
            "step" if leaf.op == "step" else body.assign("hyperparameter(cells, {})", leaf.detail)
        )

    known: dict[Expr, str] = {}
    for place, node in enumerate(variant.program.coefficients, tables.FIRST_COEFFICIENT.value):
        value = evaluate(node, known, body.table(ops.OPS), read)
        if form.bits <= 16:
            value = body.assign("never_subnormal({})", value)
        body.lines.append(f"tl.store(out + {place}, {value})")
    return _function("coefficients", _COEFFICIENTS_SIGNATURE, *body.lines or ["pass"])


def update(variant: Variant) -> Any:
    """Return the function that loads a tile's slots, and stores its new weights and slots."""
    program, form, body = variant.program, variant.format, _Body()
    assert isinstance(form, SlotFormat)

    known = {}
    for place, node in enumerate(program.coefficients, tables.FIRST_COEFFICIENT.value):
        is_literal = node.op == "constant"
        wide = ops.OPS["constant"].format(node.detail) if is_literal else None
        known[node] = body.assign("{}.to(weight.dtype)", wide or f"tl.load(coefficients + {place})")

    def read(leaf: Expr) -> str:
        if leaf.op in ("weight", "gradient", "remaining"):
            return leaf.op
        return body.assign(_load(variant, leaf, "load_slot(row, start, count, weight.shape[0]"))

    inputs = " + ".join(f"bits({x.op})" for x in variant.noise_inputs)
    sums = f"tl.sum({inputs}, axis=1).to(tl.int32)" if inputs else "blocks * 0"
    body.lines.append(f"hashes = block_hashes(key, step, blocks, {sums})")
    table = body.table(_ops(variant))
    *slots, weight = (evaluate(x, known, table, read) for x in (*program.slots, program.weight))
    if form.is_quantised or form.every > 1:
        # Several threads read each scale or sample, and all must have it before one overwrites it.
        body.lines.append("tl.debug_barrier()")
    # The weights go first, which frees their registers.
    how = "COLUMNS, CODE, ROUNDING, RUN"
    if not program.keeps_weight:
        body.lines.append(f"store_weights(row, start, count, {weight}, hashes, {how})")
    hashes, stride = "hashes", variant.lane_stride
    for index, value in enumerate(slots):
        slot, column, width = _slot(variant, index)
        if variant.only_copies:
            hashes = body.assign("hashes * 0 + {}", nearest_hash(width, slot.code(width)))
        elif not slot.shares_noise:
            hashes = body.assign("next_hashes({})", hashes)
        if index in program.written and slot.is_sampled:
            body.lines.append("tl.store({1}, {0}, {2})".format(value, *_samples(variant, column)))
        elif index in program.written:
            how = f"{column}, {width}, {int(slot.code(width))}, RUN, {stride}"
            body.lines.append(f"store_slot(row, start, count, {value}, {hashes}, {how})")
    return _function("rule", _UPDATE_SIGNATURE, *body.lines)
