"""Vector code as Python expressions.

Running a kernel's Python function emits its LLVM IR. The vectors are explicit, so no kernel depends
on the auto-vectoriser, and compiling is quick enough to need no cache on disk.

A `Value` is a number or a vector. Python numbers and scalars are widened to match the other
operand. Integers wrap around and compare as signed, and `>>` shifts in zeros.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Union

from llvmlite import ir

LANES = 16
"""One AVX-512 register of fp32. LLVM splits it for narrower CPUs, with the same results."""

Type = Any
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_WIDTHS = {F16: 16, F32: 32, F64: 64}
VOID = ir.VoidType()
I1, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))

Operand = Union["Value", int, float]
Combine = Callable[["Value", "Value"], "Value"]


def _binary(on_floats: str, on_ints: str, swap: bool = False) -> Callable[..., "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = self.match(other)[:: -1 if swap else 1]
        return a.new(getattr(a.builder, on_floats if a.is_float else on_ints)(a.ref, b.ref))

    return operator


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def operator(self: "Value", other: Operand) -> "Value":
        a, b = self.match(other)
        compare = a.builder.fcmp_ordered if a.is_float else a.builder.icmp_signed
        return a.new(compare(symbol, a.ref, b.ref))

    return operator


class _Freeze(ir.Instruction):  # type: ignore[misc]
    """LLVM's `freeze`, which llvmlite lacks."""

    @staticmethod
    def of(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        instruction = _Freeze(builder.block, value.type, "freeze", [value])
        builder._insert(instruction)
        return instruction

    def descr(self, text: list[str]) -> None:
        text.append(f"freeze {self.type} {self.operands[0].get_reference()}\n")


class Value:
    def __init__(self, builder: ir.IRBuilder, ref: ir.Value) -> None:
        self.builder, self.ref = builder, ref
        is_vector = isinstance(ref.type, ir.VectorType)
        self.lanes: int = ref.type.count if is_vector else 0
        self.element: Type = ref.type.element if is_vector else ref.type
        self.is_float = not isinstance(self.element, ir.IntType)
        self._root: Value | None = None

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", swap=True)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swap=True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swap=True)
    __floordiv__, __mod__ = _binary("", "udiv"), _binary("", "urem")
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals = _comparison("==")
    shift_signed = _binary("", "ashr")

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs; use select() or when()")

    def __neg__(self) -> "Value":
        return self.new(self.builder.fneg(self.ref)) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def new(self, ref: ir.Value) -> "Value":
        return Value(self.builder, ref)

    @property
    def nbytes(self) -> int:
        bits = _WIDTHS[self.element] if self.is_float else self.element.width
        return max(self.lanes, 1) * int(bits) // 8

    def _like(self, element: Type) -> Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def constant(self, number: float) -> "Value":
        scalar = ir.Constant(self.element, float(number) if self.is_float else number)
        return self.new(ir.Constant(self.ref.type, [scalar] * self.lanes) if self.lanes else scalar)

    def vector(self, numbers: Sequence[int]) -> "Value":
        """Return a constant vector of this value's element type."""
        return self.new(ir.Constant(ir.VectorType(self.element, len(numbers)), list(numbers)))

    def splat(self, lanes: int = LANES) -> "Value":
        if self.lanes or not lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.element, 1), ir.Undefined)
        return self.new(self.builder.insert_element(empty, self.ref, I32(0))).shuffle([0] * lanes)

    def match(self, other: Operand) -> tuple["Value", "Value"]:
        other = other if isinstance(other, Value) else self.constant(other)
        return self.splat(other.lanes), other.splat(self.lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Pick lanes from this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        second = self if other is None else other
        return self.new(self.builder.shuffle_vector(self.ref, second.ref, mask))

    def lane(self, index: int) -> "Value":
        return self.new(self.builder.extract_element(self.ref, I32(index)))

    def view(self, element: Type) -> "Value":
        """Reinterpret each lane's bits."""
        return self.new(self.builder.bitcast(self.ref, self._like(element)))

    def recut(self, element: Type) -> "Value":
        """Reinterpret a vector of integers as lanes of another width, lowest bits first."""
        lanes = self.lanes * self.element.width // element.width
        return self.new(self.builder.bitcast(self.ref, ir.VectorType(element, lanes)))

    def to(self, element: Type, signed: bool = False) -> "Value":
        """Convert each lane. Integers widen with zeros unless `signed`."""
        if element == self.element:
            return self
        if not isinstance(element, ir.IntType):
            is_wider = self.is_float and _WIDTHS[element] > _WIDTHS[self.element]
            name = "sitofp" if not self.is_float else "fpext" if is_wider else "fptrunc"
        elif self.is_float:
            # Out of range the result is arbitrary, and freezing keeps it from being undefined.
            return self.new(self.builder.fptosi(self.ref, self._like(element))).frozen()
        elif element.width < self.element.width:
            name = "trunc"
        else:
            name = "sext" if signed else "zext"
        return self.new(getattr(self.builder, name)(self.ref, self._like(element)))

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        element = self.element.intrinsic_name
        return self.call(
            f"{name}.v{self.lanes}{element}" if self.lanes else f"{name}.{element}", *others
        )

    def call(self, name: str, *others: Operand, like: "Value | None" = None) -> "Value":
        """Apply an intrinsic, given its whole name. The result has the type of `like`, or this."""
        name = f"llvm.{name}"
        arguments = [self.ref, *(self.match(other)[1].ref for other in others)]
        module = self.builder.module
        result = (self if like is None else like).ref.type
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.new(self.builder.call(function, arguments))

    def sqrt(self) -> "Value":
        """Return the root. Asking again gives the same value, and costs nothing more."""
        if self._root is None:
            self._root = self.intrinsic("sqrt")
        return self._root

    def frozen(self) -> "Value":
        """Return the value, with any lane that was never written as some ordinary number."""
        return self.new(_Freeze.of(self.builder, self.ref))

    def as_bits(self) -> "Value":
        """Return a vector of conditions as one integer, with the first in the lowest bit."""
        return self.new(self.builder.bitcast(self.ref, ir.IntType(self.lanes)))

    def lowest_set_bit(self) -> "Value":
        return self.new(self.builder.cttz(self.ref, I1(0)))

    def is_nan(self) -> "Value":
        return self.new(self.builder.fcmp_unordered("uno", self.ref, self.ref))

    def halves(self) -> tuple["Value", "Value"]:
        half = self.lanes // 2
        return self.shuffle(range(half)), self.shuffle(range(half, self.lanes))

    def reduce(self, combine: Combine, to: int = 0) -> "Value":
        """Combine the lanes into a number, or into a vector of `to` lanes."""
        value = self
        while value.lanes > max(to, 1):
            value = combine(*value.halves())
        return value if to else value.lane(0)


def select(condition: Value, if_true: Operand, if_false: Value) -> Value:
    no, yes = if_false.splat(condition.lanes).match(if_true)
    return no.new(no.builder.select(condition.ref, yes.ref, no.ref))


def maximum(a: Value, b: Operand) -> Value:
    """Return the larger operand, or `a` if either is NaN."""
    return select(a < b, b, a)


def minimum(a: Value, b: Operand) -> Value:
    """Return the smaller operand, or `a` if either is NaN."""
    return select(a > b, b, a)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """Return a * b + c, in one rounding where the CPU can."""
    a, c = a.match(b)[0].match(c)
    return a.intrinsic("fmuladd", b, c)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join a power of two of vectors."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def reduce_each(vectors: Sequence[Value], combine: Combine) -> Value:
    """Combine the lanes of each of eight or more vectors into one lane of the result.

    It interleaves within runs of 128 bits, since a shuffle across them is slow.
    """
    lanes = vectors[0].lanes
    run = 16 * lanes // vectors[0].nbytes
    low = [i // run * run + i % run // 2 + i % 2 * lanes for i in range(lanes)]
    high, parts = [i + run // 2 for i in low], []
    for start in range(0, len(vectors), run):
        left = vectors[start : start + run]
        while half := len(left) // 2:
            pairs = zip(left[:half], left[half:])
            left = [combine(a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
        parts.append(left[0].reduce(combine, to=run))
    return concatenate(parts)


class Array:
    """Memory of one element type, at any alignment."""

    def __init__(self, builder: ir.IRBuilder, pointer: ir.Value, element: Type) -> None:
        self.builder, self.pointer, self.element = builder, pointer, element

    @staticmethod
    def at(address: Value, element: Type) -> "Array":
        pointer = address.builder.inttoptr(address.ref, element.as_pointer())
        return Array(address.builder, pointer, element)

    @property
    def address(self) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.pointer, I64))

    def view(self, element: Type) -> "Array":
        pointer = self.builder.bitcast(self.pointer, element.as_pointer())
        return Array(self.builder, pointer, element)

    def __add__(self, index: Value | int) -> "Array":
        offset = index.to(I64).ref if isinstance(index, Value) else I64(index)
        return Array(self.builder, self.builder.gep(self.pointer, [offset]), self.element)

    def load(self, index: Value | int, lanes: int = LANES) -> Value:
        loaded = ir.VectorType(self.element, lanes) if lanes else self.element
        pointer = self.builder.bitcast((self + index).pointer, loaded.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1))

    def __getitem__(self, index: Value | int) -> Value:
        return self.load(index, lanes=0)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        """Store a number, or a vector from `index` on."""
        assert value.element == self.element
        pointer = self.builder.bitcast((self + index).pointer, value.ref.type.as_pointer())
        self.builder.store(value.ref, pointer, align=1)

    def prefetch(self, index: Value | int) -> None:
        """Ask for a cache line. Any address will do, even one that is not mapped."""
        pointer = (self + index).view(I8).pointer
        signature = ir.FunctionType(VOID, [pointer.type, I32, I32, I32])
        function = self.builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
        self.builder.call(function, [pointer, I32(0), I32(3), I32(1)])

    def fetch_and_increment(self) -> Value:
        one = ir.Constant(self.element, 1)
        return Value(self.builder, self.builder.atomic_rmw("add", self.pointer, one, "acq_rel"))


class Variable:
    """A value that changes in a loop or a branch."""

    def __init__(self, function: "Function", initial: Value) -> None:
        self._builder = function.builder
        with self._builder.goto_entry_block():
            self._home = self._builder.alloca(initial.ref.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._home))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.ref, self._home)


class Function:
    """A native function of one address, being emitted. Use it as a context manager."""

    def __init__(self, module: ir.Module, name: str) -> None:
        self._function = ir.Function(module, ir.FunctionType(VOID, [I64]), name)
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        body = self._function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)
        self.argument = Value(self.builder, self._function.args[0])

    def __enter__(self) -> "Function":
        return self

    def __exit__(self, *exception: object) -> None:
        self.builder.ret_void()

    def constant(self, element: Type, number: float) -> Value:
        return Value(self.builder, ir.Constant(element, number))

    def scratch(self, element: Type, count: int) -> Array:
        """Reserve uninitialised stack memory."""
        with self.builder.goto_entry_block():
            pointer = self.builder.alloca(element, count)
            pointer.align = 64
        return Array(self.builder, pointer, element)

    def call(self, address: int, result: Type, *arguments: Value) -> Value:
        """Call a C function of this process."""
        signature = ir.FunctionType(result, [each.ref.type for each in arguments])
        callee = self.builder.inttoptr(I64(address), signature.as_pointer())
        return Value(self.builder, self.builder.call(callee, [each.ref for each in arguments]))

    def copy_bytes(self, target: Value, source: Value, count: Value) -> None:
        pointers = [Array.at(address, I8).pointer for address in (target, source)]
        self._call_on_bytes("llvm.memcpy", [*pointers, count.ref], overloads=(0, 1, 2))

    def zero_bytes(self, target: Value, count: int) -> None:
        arguments = [Array.at(target, I8).pointer, I8(0), I64(count)]
        self._call_on_bytes("llvm.memset", arguments, overloads=(0, 2))

    def _call_on_bytes(self, name: str, arguments: list[Any], overloads: Sequence[int]) -> None:
        types = [arguments[index].type for index in overloads]
        self.builder.call(self.builder.module.declare_intrinsic(name, types), [*arguments, I1(0)])

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.ref, likely):
            yield

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self._function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ref, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Like `range`, but at run time: the Python body runs once, to emit the loop's body."""
        index = Variable(self, self.constant(I64, 0) + start)
        with self.repeat_while(lambda: index.value < stop):
            yield index.value
            index.value += step
