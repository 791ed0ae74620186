"""Whether all that a recording depends on is still as it was. This is asked before every replay."""

import ctypes
import functools
import gc
import itertools
import operator
from typing import Any

import numpy as np
from torch import Tensor

from sb3_stateful.kernels.cpu.codegen import Value, compiled, repeat, words_at
from sb3_stateful.plans.watch import Watch


class Guard:
    """A change of a tensor's values needs no new plan.

    The hundreds of entries of dicts are looked up from machine code, through Python's C API. From Python that would
    take longer than a small network does.
    """

    def __init__(self, watch: Watch) -> None:
        entries = _distinct(watch.entries, lambda entry: (id(entry[0]), entry[1]))
        sized = _distinct(watch.sized)
        self._modules = watch.modules
        self._tensors = _distinct(watch.tensors)
        self._containers = _distinct(watch.containers)
        self._referents = self._current_referents()
        self._layout = self._current_layout()
        # Keep each object and each tensor's memory alive, so that a replacement cannot reuse its address.
        self._alive = entries, sized, [table.get(key) for table, key in entries], list(map(Tensor.detach, self._tensors))
        get_item, size_of = map(_address_of, ("PyDict_GetItem", "PyDict_Size"))
        rows = [(get_item, id(table), id(key), id(table[key]) if key in table else 0) for table, key in entries]
        rows += [(size_of, id(table), 0, len(table)) for table in sized]
        self._rows = np.array([*rows, (0, 0, 0, 0)], np.int64)
        self._has_changed = functools.partial(_checker(), ctypes.c_int64(self._rows.ctypes.data))

    def _current_layout(self) -> list[Any]:
        tensors = self._tensors
        readings = map(Tensor.data_ptr, tensors), map(Tensor.stride, tensors), map(Tensor.numel, tensors)
        return [*map(type, self._modules), *readings[0], *readings[1], *readings[2]]

    def _current_referents(self) -> list[Any]:
        keys = (each for each in self._containers if type(each) is dict)
        return [*gc.get_referents(*self._containers), *itertools.chain(*keys)]

    def holds(self) -> bool:
        if self._has_changed() or self._current_layout() != self._layout:
            return False
        return not self._containers or _are_same(self._current_referents(), self._referents)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _distinct(items: list[Any], key: Any = id) -> list[Any]:
    return list({key(item): item for item in items}.values())


def _address_of(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


@functools.cache
def _checker() -> Any:
    """It takes rows of a C function, two arguments and a result, and returns other than 0 if any gives another."""

    def check(row: Value, _: Value) -> tuple[Value, Value]:
        function, first, second, expected = itertools.islice(words_at(row), 4)
        return row + 32, function.call(first, second) - expected

    def write(rows: Value) -> Value:
        return repeat(lambda row, difference: (row.load() != 0) & (difference == 0), check, rows, rows.like(0))[1]

    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(compiled(write))  # It keeps the interpreter's lock.
