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

import triton

import surestep
from surestep.backends.contract import FIRST_BUFFER, Variant
from surestep.backends.triton import ops, tables
from surestep.rules.expressions import Expr
from surestep.rules.tracing import evaluate
from surestep.state.formats import SlotFormat
from surestep.state.noise import nearest_hash

_COEFFICIENTS_SIGNATURE = "out, cells, step"
_UPDATE_SIGNATURE = (
    "weight, gradient, remaining, coefficients, key, step, blocks, row, start, count, "
    "COLUMNS: tl.constexpr, CODE: tl.constexpr, ROUNDING: tl.constexpr, RUN: tl.constexpr"
)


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


def coefficients(variant: Variant) -> Any:
    """Return the function that works out a span's coefficients, in fp64, and stores them."""
    body, form = _Body(), variant.format
    assert isinstance(form, SlotFormat)

    def read(leaf: Expr) -> str:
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
    columns = {buffer.key: column for column, buffer in enumerate(form.buffers, FIRST_BUFFER)}
    formats = [f"{columns[slot.key]}, {form.bits}, {slot.signed}, RUN" for slot in form.slots]

    known = {}
    for place, node in enumerate(program.coefficients, tables.FIRST_COEFFICIENT.value):
        is_literal = node.op == "constant"
        wide = ops.OPS["constant"].format(node.detail) if is_literal else None
        known[node] = body.assign("{}.to(weight.dtype)", wide or f"tl.load(coefficients + {place})")

    def read(leaf: Expr) -> str:
        if leaf.op != "stored":
            return leaf.op
        return body.assign(
            "load_slot(row, start, count, weight.shape[0], {})", formats[leaf.detail]
        )

    inputs = " + ".join(f"bits({x.op})" for x in variant.noise_inputs)
    sums = f"tl.sum({inputs}, axis=1).to(tl.int32)" if inputs else "blocks * 0"
    body.lines.append(f"hashes = block_hashes(key, step, blocks, {sums})")
    table = body.table({64: ops.OPS, 32: ops.EXACT_OPS}.get(form.bits, ops.QUICK_OPS))
    *slots, weight = (evaluate(x, known, table, read) for x in (*program.slots, program.weight))
    if form.is_quantised:
        # Several threads read each scale, and all must have it before one overwrites it.
        body.lines.append("tl.debug_barrier()")
    # The weights go first, which frees their registers.
    how = "COLUMNS, CODE, ROUNDING, RUN"
    if not program.keeps_weight:
        body.lines.append(f"store_weights(row, start, count, {weight}, hashes, {how})")
    hashes, stride = "hashes", variant.lane_stride
    for slot, value, how in zip(form.slots, () if program.keeps_slots else slots, formats):
        if variant.only_copies:
            hashes = body.assign("hashes * 0 + {}", nearest_hash(form.bits, slot.signed))
        elif not slot.shares_noise:
            hashes = body.assign("next_hashes({})", hashes)
        body.lines.append(f"store_slot(row, start, count, {value}, {hashes}, {how}, {stride})")
    return _function("rule", _UPDATE_SIGNATURE, *body.lines)
