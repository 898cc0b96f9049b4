"""Tell in one native loop that many tensors, on any device, are as they were.

Python needs two calls a tensor for that. DLPack's C exchange API, a public standard that torch has
from 2.10, describes a tensor in a fraction of the time. It leaves out the size of the storage, and
the lazy conjugate and negative bits.
"""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from surestep.backends.contract import Addresses
from surestep.backends.llvm.compiler import Compiled
from surestep.backends.llvm.simd import (
    I8,
    I32,
    I64,
    VOID,
    Array,
    Function,
    Value,
    Variable,
    minimum,
)

# The fields of a job, all int64. `_SAME` is the answer: how many tensors matched.
_TENSORS, _COUNT, _MEMBERS, _PLACES, _TABLE, _DIMS, _TAKES, _SAME = range(8)
# The words of a row in the table. A size and a stride for each dimension follow.
_ADDRESS, _HOME, _TYPE, _DEVICE, _KIND, _SHAPE = range(6)
# The words of a DLTensor.
_DATA, _DL_DEVICE, _NDIM_AND_DTYPE, _SIZES, _STRIDES, _BYTE_OFFSET = range(6)

_DESCRIBE = 5
"""The word of a DLPackExchangeAPI that holds `dltensor_from_py_object_no_sync`."""
_TYPE_WORD = object.__basicsize__ // 8 - 1
"""In every build of CPython, an object's header ends with its type."""
_AHEAD = 8
"""A step finds torch's objects out of the cache. Asking ahead saves a tenth of its host time."""


class Snapshot:
    """A batch's tensors as they were when taken: its weights, each key of state, its gradients.

    A gradient may move. State must keep its `_HOME`, where torch has the tensor's sizes. Its lazy
    bits are not looked at, since only torch's private functions set them on dense real memory.
    """

    def __init__(self, scan: Callable[[int], None], members: int, roles: int) -> None:
        self._scan, self._table = scan, np.zeros((roles, members, _SHAPE), np.int64)
        self._places = np.arange(roles * members, dtype=np.int64).reshape(roles, members)

    def take(self, tensors: list[Tensor], mask: Sequence[bool] | None) -> bool:
        """Note the tensors of the members in `mask`, or of all. Say whether that was possible."""
        operands = self._operands(tensors)
        if any(map(Tensor.is_complex, operands)) or any(map(Tensor.is_neg, operands)):
            return False
        width = _SHAPE + 2 * max(map(Tensor.dim, tensors))
        if width > self._table.shape[-1]:
            self._table = np.zeros((*self._places.shape, width), np.int64)
        return self._run(tensors, mask, takes=True) is not None

    def gradients(self, tensors: list[Tensor], mask: Sequence[bool] | None) -> Addresses | None:
        """Return the gradients' addresses, or None if anything else has changed."""
        found = self._run(tensors, mask, takes=False)
        return None if found is None or any(map(Tensor.is_neg, self._operands(tensors))) else found

    def _operands(self, tensors: list[Tensor]) -> list[Tensor]:
        count = len(tensors) // len(self._places)
        return tensors[-count:] + tensors[:count]

    def _run(
        self, tensors: list[Tensor], mask: Sequence[bool] | None, takes: bool
    ) -> Addresses | None:
        chosen = slice(None) if mask is None else np.frombuffer(bytes(mask), np.bool_)
        places, table = np.ascontiguousarray(self._places[:, chosen]), self._table
        assert places.size == len(tensors)
        dims = (table.shape[-1] - _SHAPE) // 2
        fields = id(tensors), places.size, places.shape[1], places.ctypes.data, table.ctypes.data
        job = (ctypes.c_int64 * (_SAME + 1))(*fields, dims, takes)
        self._scan(ctypes.addressof(job))
        return table[-1, chosen, _ADDRESS] if job[_SAME] == len(tensors) else None


def _python_function(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def _emit(function: Function, describe: int) -> None:
    job = Array.at(function.argument, I64)
    tensors, count, members, dims = job[_TENSORS], job[_COUNT], job[_MEMBERS], job[_DIMS]
    takes, places = job[_TAKES] > 0, Array.at(job[_PLACES], I64)
    get_item, clear_error = map(_python_function, ("PyList_GetItem", "PyErr_Clear"))
    found, index = function.scratch(I64, _BYTE_OFFSET + 1), Variable(function, count * 0)
    is_same = Variable(function, count >= 0)

    def row_of(index: Value) -> Array:
        return Array.at(job[_TABLE], I64) + places[index] * (_SHAPE + 2 * dims)

    def expect(home: Array, word: Value, may_differ: Value = takes) -> None:
        with function.when(may_differ):
            home[0] = word
        is_same.value &= home[0].equals(word)

    with function.repeat_while(lambda: is_same.value & (index.value < count)):
        later = minimum(index.value + _AHEAD, count - 1)
        Array.at(function.call(get_item, I64, tensors, later), I8).prefetch(0)
        for offset in (-64, 0, 64, 128):
            Array.at(row_of(later)[_HOME], I8).prefetch(offset)

        tensor, row = function.call(get_item, I64, tensors, index.value), row_of(index.value)
        is_weight, is_gradient = index.value < members, index.value >= count - members
        expect(row + _TYPE, Array.at(tensor, I64)[_TYPE_WORD])
        with function.when(is_same.value):
            is_same.value = function.call(describe, I32, tensor, found.address).equals(0)
            with function.when(is_same.value ^ 1):  # As for a sparse gradient.
                function.call(clear_error, VOID)
        with function.when(is_same.value):
            address = found[_DATA] + found[_BYTE_OFFSET]
            is_same.value = takes | address.equals(0).equals(row[_ADDRESS].equals(0))
            with function.when(is_same.value):
                expect(row + _ADDRESS, address, takes | is_gradient)
            expect(row + _HOME, found[_SIZES], takes | is_gradient | is_weight)
            expect(row + _DEVICE, found[_DL_DEVICE])
            expect(row + _KIND, found[_NDIM_AND_DTYPE])
            ndim = (found + _NDIM_AND_DTYPE).view(I32)[0].to(I64)
            for dim in function.loop(0, minimum(ndim, dims)):
                expect(row + _SHAPE + 2 * dim, Array.at(found[_SIZES], I64)[dim])
                expect(row + _SHAPE + 2 * dim + 1, Array.at(found[_STRIDES], I64)[dim])
        index.value += is_same.value.to(I64)
    job[_SAME] = index.value


def scanner() -> Callable[[int], None] | None:
    """Return the compiled loop, or None if this torch lacks version 1 of the API."""
    if (capsule := getattr(Tensor, "__dlpack_c_exchange_api__", None)) is None:
        return None
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    api = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(api).value != 1:
        return None
    if not (describe := ctypes.c_uint64.from_address(api + 8 * _DESCRIBE).value):
        return None
    compiled = Compiled(lambda function: _emit(function, describe))
    # Called like this it keeps the GIL.
    return ctypes.cast(compiled.function, ctypes.PYFUNCTYPE(None, ctypes.c_void_p))
