"""Recording a function of tensors as a list of calls on fixed memory."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numba import typeof
from numba.core.dispatcher import Dispatcher
from numpy.lib.array_utils import byte_bounds
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_stateful.kernels.tape import Call, read_only, tape
from sb3_stateful.plans.graphs import READS_VALUES, tensors_in
from sb3_stateful.plans.lanes import Step, in_lanes
from sb3_stateful.plans.stages import calls_for

MOST_BYTES = 128 * 2**20
"""A plan keeps every intermediate result. Past this much of them, torch's cost per call no longer matters."""
_BLANK = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_CONSTANT = ("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "scalar_tensor", "arange")


class UnrecordableError(Exception):
    """The function does something that a list of calls cannot repeat. The message says what."""


class Plan:
    """``function(*inputs)``, made repeatable: write into :attr:`inputs`, call :meth:`replay`, and read :attr:`result`.

    It reads the weights in place. Every other value that ``function`` takes from outside is fixed.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.inputs = [np.array(_array(torch.as_tensor(each).cpu()), order="C") for each in inputs]
        self.lock = threading.Lock()
        recorder = _Recorder()
        token = tape.set(recorder.calls)
        try:
            with torch.inference_mode(False), recorder, _NoReading():  # A plan outlives any inference mode.
                self.result = function(*map(torch.from_numpy, self.inputs))
        finally:
            tape.reset(token)
        self.calls = recorder.needed_calls()
        self._steps = list(map(_bound, self.calls))
        if (n_threads := torch.get_num_threads()) > 1:
            steps = list(map(recorder.rehearsals.get, self._steps, self._steps))
            _seconds(steps)  # The first run is slower than the rest.
            self._steps = in_lanes(self.calls, self._steps, _seconds(steps), n_threads)

    @np.errstate(all="ignore")  # As in torch, NaN and infinity spread without a warning.
    def replay(self) -> None:
        for step in self._steps:
            step()


@np.errstate(all="ignore")
def _seconds(steps: list[Step]) -> list[float]:
    times = [time.perf_counter()]
    for step in steps:
        step()
        times.append(time.perf_counter())
    return np.diff(times).tolist()


_builds: dict[Any, Callable[..., None]] = {}


def _bound(call: Call) -> Step:
    """A kernel's build is looked up here, once, and not by numba at each call."""
    function, args = call
    if isinstance(function, TorchCall):
        return function.function
    if isinstance(function, Dispatcher):
        # An array's dtype, rank and flags decide its numba type, which takes far longer to find.
        key = function, *((x.dtype, x.ndim, x.flags.num) if type(x) is np.ndarray else typeof(x) for x in args)
        if key not in _builds:
            _builds[key] = function.compile(tuple(map(typeof, args)))
        function = _builds[key]
    return functools.partial(function, *args)


class _NoReading(TorchFunctionMode):
    """Refuses the ways of reading a tensor that are no operation. Our kernels may take arrays, as they use the tape."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("sb3_stateful.")
        packs_tensors = name.endswith("tensor") and tensors_in([each for each in args if type(each) in (list, tuple)])
        if packs_tensors or name in ("tolist", "__array__", "__dlpack__") or (name == "numpy" and not is_ours):
            raise UnrecordableError(f"it reads a tensor's values, with {name}")
        return function(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Sees each of torch's operations, those of the backward pass too. Kernels add their own calls to the tape."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        # Recording and timing must leave the generators alone, so they run copies of the steps that draw numbers.
        self.rehearsals: dict[Step, Step] = {}
        self._generator = torch.Generator()
        self._n_bytes = 0

    def __torch_dispatch__(self, operation: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        kwargs = kwargs or {}
        if READS_VALUES.intersection(operation.tags):
            raise UnrecordableError(f"it reads a tensor's values, with {name}")
        only_reshapes = operation.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in operation.tags
        if not only_reshapes and not all(map(self._has_computed, _changed(operation, args, kwargs))):
            raise UnrecordableError(f"it changes a tensor that it did not compute, with {name}")
        # Attention is tagged for its dropout, which its CPU kernel does not have.
        draws = torch.Tag.nondeterministic_seeded in operation.tags and "attention" not in name
        rehearsed = _overload(operation, "generator") if draws else operation
        if rehearsed is None:
            raise UnrecordableError(f"it draws numbers with {name}, which takes no generator")
        options = kwargs | {"generator": self._generator} if draws else kwargs
        result = rehearsed(*args, **options)
        # torch.tensor and from_numpy both give lift_fresh, but only the first has memory of its own.
        is_constant = name in _CONSTANT or (name == "lift_fresh" and result.untyped_storage().resizable())
        if (only_reshapes and not is_constant) or (name in _BLANK and not result.numel()):
            return result
        for each in tensors_in(result, args, kwargs):
            _array(each)
        self._n_bytes += sum(each.nbytes for each in tensors_in(result))
        if self._n_bytes > MOST_BYTES:
            raise UnrecordableError(
                f"its intermediate results take over {MOST_BYTES >> 20} MB, so it would gain nothing"
            )
        if is_constant:
            self.calls.append(Call(_restore, (result.numpy(), read_only(result.numpy().copy()))))
        elif name in _BLANK:
            self.calls.append(Call(_allocate, (result.numpy(),)))
        else:
            self.calls += calls_for(operation, result, args, kwargs) or [_in_torch(operation, result, args, kwargs)]
        if draws:
            self.rehearsals[_bound(self.calls[-1])] = _bound(_in_torch(rehearsed, result, args, options))
        return result

    def _has_computed(self, tensor: Tensor) -> bool:
        array = _array(tensor)
        return any(np.may_share_memory(array, each) for each in _written(reversed(self.calls)))

    def needed_calls(self) -> list[Call]:
        """The calls, but for allocations and those that restore a constant which nothing else writes to."""
        calls = [call for call in self.calls if call.function is not _allocate]
        written = np.sort([each.ctypes.data for each in _written(c for c in calls if c.function is not _restore)])
        return [
            call
            for call in calls
            if call.function is not _restore or np.ptp(written.searchsorted(byte_bounds(call.args[0])))
        ]


def _written(calls: Iterable[Call]) -> Iterator[np.ndarray]:
    return (array for call in calls for array in call.arrays() if array.flags.writeable)


def _changed(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that ``operation`` writes to."""
    pairs = enumerate(operation._schema.arguments)
    return tensors_in([kwargs.get(each.name, args[i : i + 1]) for i, each in pairs if each.is_write])


def _allocate(_: np.ndarray) -> None:
    """Marks blank memory as the plan's own."""


def _array(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.detach().numpy()
    except (TypeError, RuntimeError) as error:
        raise UnrecordableError(f"it has a tensor that NumPy cannot view: {error}") from None


def _restore(constant: np.ndarray, value: np.ndarray) -> None:
    constant[...] = value


def _in_torch(operation: OpOverload, result: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    """The call names its memory as arrays, although it goes through tensors."""
    result, args, kwargs = tree_map_only(Tensor, Tensor.detach, (result, args, kwargs))
    outputs = tree_leaves(result)
    if (name := operation.overloadpacket.__name__) in ("uniform_", "normal_"):  # A method is called more quickly.
        function = functools.partial(getattr(Tensor, name), *args, **kwargs)
    elif name in ("rand", "rand_like"):
        function = functools.partial(Tensor.uniform_, result, generator=kwargs.get("generator"))
    elif operation._schema.is_mutable:
        function = functools.partial(operation, *args, **kwargs)
    elif isinstance(result, Tensor) and (with_out := _overload(operation, "out")) is not None:
        function = functools.partial(with_out, *args, **kwargs, **{with_out._schema.arguments[-1].name: result})
    else:

        def function() -> None:  # type: ignore[misc]
            for output, value in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
                if output is not None:
                    output.copy_(value)

    arrays = [read_only(each.numpy()) for each in tensors_in(args, kwargs)]
    arrays += [each.numpy() for each in tensors_in(result, _changed(operation, args, kwargs))]
    arrays += [_GENERATOR] if torch.Tag.nondeterministic_seeded in operation.tags else []
    return Call(TorchCall(name, function), tuple(arrays))


_GENERATOR = np.empty(1)  # Every call that draws numbers names this array as written, to keep their order.


class TorchCall:
    def __init__(self, name: str, function: Step) -> None:
        self.name = name
        self.function = function

    def __call__(self, *_: np.ndarray) -> None:
        self.function()


@functools.cache
def _overload(operation: OpOverload, extra: str) -> OpOverload | None:
    """The overload that has the same arguments and the ``extra`` one: ``"generator"``, or ``"out"`` for the result."""

    def split(overload: OpOverload) -> tuple[list[Any], int]:
        arguments = overload._schema.arguments
        rest = [(each.name, each.type) for each in arguments if ("out" if each.is_out else each.name) != extra]
        return rest, len(arguments) - len(rest)

    overloads = (getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads())
    return next((each for each in overloads if split(each) == (split(operation)[0], 1)), None)
