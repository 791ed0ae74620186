"""Making a list of calls with no Python between them.

The calls are laid out in one array of words: for each, its function's address, its length and its arguments.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numba import typeof
from numba.core.dispatcher import Dispatcher

from sb3_stateful.kernels.cpu.codegen import WORD, Value, compiled, repeat, words_at
from sb3_stateful.kernels.tape import Call

Step = Callable[[], Any]


class Routine:
    """A function from :func:`compiled`. Its arguments are integers, and arrays of which it gets the addresses."""

    def __init__(self, write: Callable[[Value], Value | None]) -> None:
        self.address = compiled(write)

    def words(self, args: Iterable[Any]) -> list[int]:
        return [each.ctypes.data if type(each) is np.ndarray else each for each in args]

    def __call__(self, *args: Any) -> None:
        program([Call(self, args)])()


class Build:
    """A numba kernel for one signature, which it need not look up at each call."""

    def __init__(self, kernel: Any, signature: tuple[Any, ...]) -> None:
        self._entry = kernel.compile(signature)
        self._result = kernel.overloads[signature]

    @functools.cached_property
    def address(self) -> int:
        result = self._result
        return _caller(result.target_context.call_conv.get_function_type(result.fndesc.restype, result.fndesc.argtypes))

    @functools.cached_property
    def _kernel_address(self) -> int:
        return self._result.library.get_pointer_to_function(self._result.fndesc.llvm_func_name)

    def words(self, args: Iterable[Any]) -> list[int]:
        return [self._kernel_address, *_as_numba_passes(tuple(args))]

    def __call__(self, *args: Any) -> None:
        self._entry(*args)


def _as_numba_passes(value: Any) -> list[int]:
    if type(value) is np.ndarray:  # It has neither a count of references nor a parent.
        return [0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides]
    if isinstance(value, tuple):
        return [word for part in value for word in _as_numba_passes(part)]
    if isinstance(value, float | np.float32):
        return [*struct.unpack("q", struct.pack("d" if isinstance(value, float) else "f4x", value))]
    return [int(value)]


@functools.cache
def _caller(kind: Any) -> int:
    """A routine that takes the address of a numba function of this type, and then its arguments."""

    def write(address: Value) -> Value:
        builder = address.builder
        results = [builder.alloca(each.pointee) for each in kind.args[:2]]  # For the value, and for an exception
        slots = (address + 8 * index for index in itertools.count(1))
        pointers = (builder.inttoptr(next(slots).code, each.as_pointer()) for each in kind.args[2:])
        function = builder.inttoptr(address.load().code, kind.as_pointer())
        status = Value(builder, builder.call(function, [*results, *map(builder.load, pointers)]), np.dtype(np.int32))
        return (status > 0).to(WORD)

    return compiled(write)


_builds: dict[Any, Build] = {}


def _built(call: Call) -> Call:
    kernel, args = call
    if not isinstance(kernel, Dispatcher):  # Under NUMBA_DISABLE_JIT, a kernel is a plain function.
        return call
    if (key := (kernel, _kind(args))) not in _builds:
        _builds[key] = Build(kernel, tuple(map(typeof, args)))
    return Call(_builds[key], args)


def _kind(value: Any) -> Any:
    """What decides a value's numba type, which takes far longer to find."""
    if type(value) is np.ndarray:
        return value.dtype, value.ndim, value.flags.c_contiguous, value.flags.f_contiguous, value.flags.writeable
    return tuple(map(_kind, value)) if isinstance(value, tuple) else type(value)


@functools.cache
def _interpreter() -> Any:
    """It takes the words, after their number and how often to go through them. It returns 0, or a failed call's end."""

    def write(address: Value) -> Value:
        n_words, n_rounds = itertools.islice(words_at(address), 2)
        first = address + 16
        end = first + 8 * n_words

        def make_call(place: Value, rounds: Value, _: Value) -> tuple[Value, ...]:
            function, length = itertools.islice(words_at(place), 2)
            status = function.call(place + 16)
            place = place + 8 * length
            is_last = place == end
            return is_last.where(first, place), rounds - is_last.to(WORD), status.where((place - first) >> 3, 0)

        return repeat(lambda _, rounds, failed: (rounds > 0) & (failed == 0), make_call, first, n_rounds, end.like(0))[
            2
        ]

    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(compiled(write))  # It lets go of the interpreter's lock.


def _native_step(calls: Sequence[Any], n_rounds: int) -> Step:
    words = []
    by_end = {}
    for call in calls:
        arguments = call.function.words(call.args)
        words += [call.function.address, 2 + len(arguments), *arguments]
        by_end[len(words)] = call
    code = np.array([len(words), n_rounds, *words], WORD)
    interpret = functools.partial(_interpreter(), ctypes.c_int64(code.ctypes.data))

    def step(_alive: Any = code) -> None:
        if failed := interpret():
            function, args = by_end[failed]
            function(*args)  # From Python, the kernel raises its exception.

    return step


def program(calls: Iterable[Call], n_rounds: int = 1) -> Step:
    """A function that makes ``calls``, ``n_rounds`` times over. Only those that are Python's cost a call in Python."""
    grouped = itertools.groupby(map(_built, calls), lambda call: isinstance(call.function, Routine | Build))
    runs = [(is_native, list(run)) for is_native, run in grouped]
    if len(runs) == 1 and runs[0][0]:
        return _native_step(runs[0][1], n_rounds)
    steps: list[Step] = []
    for is_native, run in runs:
        steps += [_native_step(run, 1)] if is_native else [_python_step(*call) for call in run]
    steps *= n_rounds

    def run_all() -> None:
        for step in steps:
            step()

    return run_all


class Bound:
    """A step that already holds its memory. Its call lists that memory only to say what it reads and writes."""

    def __init__(self, name: str, step: Step) -> None:
        self.name = name
        self.step = step

    def __call__(self, *_: np.ndarray) -> None:
        self.step()


def _python_step(function: Callable[..., Any], args: tuple[Any, ...]) -> Step:
    return function.step if isinstance(function, Bound) else functools.partial(function, *args)
