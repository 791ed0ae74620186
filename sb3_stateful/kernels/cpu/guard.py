"""Whether the objects that some machine code was bound to are still as they were.

This is asked before every replay, about hundreds of things, which from Python would take longer than a small network
does. So each is one row of a table, which machine code goes through: a C function, two arguments and the result.
"""

import ctypes
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from sb3_stateful.kernels.cpu.codegen import Value, compiled, repeat, words_at

_WORD = 8
_TYPE_OFFSET = object.__basicsize__ - _WORD  # An object's header ends with its type, and a cell's value comes next.


class Guard:
    """
    :param entries: Dicts, each with a key whose value, or absence, matters.
    :param sized: Dicts to which nothing may be added.
    :param containers: Lists, dicts, functions and cells, which must go on referring to the same objects.
    :param typed: Objects that must keep their classes.
    :param tensors: Those that must keep their memory, dtype, shape and strides. Their values may change.
    """

    def __init__(
        self,
        entries: Iterable[tuple[Any, Any]] = (),
        sized: Iterable[Any] = (),
        containers: Iterable[Any] = (),
        typed: Iterable[Any] = (),
        tensors: Iterable[Tensor] = (),
    ) -> None:
        self._rows: dict[Any, tuple[int, int, int, int]] = {}
        self._alive: list[Any] = []  # Keep each object alive, so that a replacement cannot reuse its address.
        self._description = np.zeros(6, np.int64)
        for table, key in entries:
            self._watch_entry(table, key)
        for table in sized:
            self._ask("PyDict_Size", table, 0, len(table))
        for container in containers:
            self._watch_container(container)
        for each in typed:
            self._watch_word(id(each) + _TYPE_OFFSET, each, type(each))
        for tensor in tensors:
            self._watch_tensor(tensor)
        self._table = np.array([*self._rows.values(), (0, 0, 0, 0)], np.int64)
        self.has_changed = functools.partial(_checker(), ctypes.c_int64(self._table.ctypes.data))

    def _ask(self, function: str, owner: Any, argument: int, expected: int) -> None:
        self._alive.append(owner)
        self._rows[function, id(owner), argument] = _c_api(function), id(owner), argument, expected

    def _identity(self, value: Any) -> int:
        self._alive.append(value)
        return id(value)

    def _watch_entry(self, table: Any, key: Any) -> None:
        expected = self._identity(table[key]) if key in table else 0
        self._ask("PyDict_GetItemWithError", table, self._identity(key), expected)

    def _watch_container(self, container: Any) -> None:
        if isinstance(container, types.CellType):
            self._watch_word(id(container) + _TYPE_OFFSET + _WORD, container, container.cell_contents)
        elif isinstance(container, types.FunctionType):
            parts = {"Code": container.__code__, "Defaults": container.__defaults__}
            for name, part in (parts | {"KwDefaults": container.__kwdefaults__}).items():
                self._ask(f"PyFunction_Get{name}", container, 0, 0 if part is None else self._identity(part))
        elif isinstance(container, list):
            self._ask("PyList_Size", container, 0, len(container))
            for index, item in enumerate(container):
                self._ask("PyList_GetItem", container, index, self._identity(item))
        else:
            self._ask("PyDict_Size", container, 0, len(container))
            for key in container:
                self._watch_entry(container, key)

    def _watch_word(self, address: int, *owners: Any, key: Any = None) -> None:
        self._alive += owners
        self._rows[key, address] = _loader(), address, 0, ctypes.c_int64.from_address(address).value

    def _watch_tensor(self, tensor: Tensor) -> None:
        """DLPack describes it in six words: data, device, rank and dtype, shape, strides and offset.

        The shape and the strides are addresses, which are followed only once they have been checked.
        """
        description = self._description.ctypes.data
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_int64)(_describer())(tensor, description)
        self._alive += tensor, tensor.untyped_storage()
        self._rows[id(tensor)] = _describer(), id(tensor), description, 0
        arrays = [first + _WORD * axis for first in self._description[3:5].tolist() for axis in range(tensor.ndim)]
        for address in [*range(description, description + 6 * _WORD, _WORD), *arrays]:
            self._watch_word(address, key=id(tensor))


@functools.cache
def _c_api(name: str) -> Any:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


@functools.cache
def _describer() -> int:
    """DLPack's ``dltensor_from_py_object_no_sync``, which is the sixth word of its table."""
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)(_c_api("PyCapsule_GetPointer"))
    table = open_capsule(Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    return ctypes.c_int64.from_address(table + 5 * _WORD).value


@functools.cache
def _loader() -> int:
    return compiled(Value.load)


@functools.cache
def _checker() -> Any:
    """It returns other than 0 at the first row that gives another result."""

    def check(row: Value, _: Value) -> tuple[Value, Value]:
        function, first, second, expected = itertools.islice(words_at(row), 4)
        result = function.call(first, second)
        result = (function == _describer()).where(result & 0xFFFFFFFF, result)  # That one returns a C int.
        return row + 4 * _WORD, result - expected

    def write(rows: Value) -> Value:
        return repeat(lambda row, difference: (row.load() != 0) & (difference == 0), check, rows, rows.like(0))[1]

    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(compiled(write))  # It keeps the interpreter's lock.
