"""Recording a function of tensors as a list of calls on fixed memory."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import typeof
from numba.core.dispatcher import Dispatcher
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_stateful.kernels.tape import Call, read_only, tape
from sb3_stateful.plans.lanes import in_lanes
from sb3_stateful.plans.stages import calls_for

MOST_BYTES = 128 * 2**20
"""A plan keeps every intermediate result. Past this much of them, torch's cost per call no longer matters."""
_BLANK = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_CONSTANT = ("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "scalar_tensor", "arange")
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class UnrecordableError(Exception):
    """The function does something that a list of calls cannot repeat. The message says what."""


class Plan:
    """``function(*inputs)``, made repeatable: write into :attr:`inputs`, call :meth:`replay`, and read :attr:`result`.

    It reads the weights in place. Every other value that ``function`` takes from outside is fixed.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[np.ndarray]) -> None:
        self.inputs = [np.array(each, order="C") for each in inputs]
        self.lock, recorder = threading.Lock(), _Recorder()
        # Recording must draw no numbers, so that a seed gives what torch gives. Its tensors outlive any inference mode.
        with torch.random.fork_rng([]), torch.inference_mode(False):
            token = tape.set(recorder.calls)
            try:
                with recorder:
                    self.result = function(*map(torch.from_numpy, self.inputs))
            finally:
                tape.reset(token)
            self.calls = recorder.without_constants()
            self._steps = [_bound(call) for call in self.calls]
            if (n_threads := torch.get_num_threads()) > 1:
                self.replay()
                self._steps = in_lanes(self.calls, self._steps, self.seconds(), n_threads)

    @np.errstate(all="ignore")  # As in torch, NaN and infinity spread without a warning.
    def replay(self) -> None:
        for step in self._steps:
            step()

    @np.errstate(all="ignore")
    def seconds(self) -> list[float]:
        """Replay in one thread, and time each call."""
        times = [time.perf_counter()]
        for step in self._steps:
            step()
            times.append(time.perf_counter())
        return np.diff(times).tolist()


def _bound(call: Call) -> Callable[[], Any]:
    """A kernel's build is looked up here, once, and not by numba at each call."""
    function, args = call
    if isinstance(function, TorchCall):
        return function.function
    if isinstance(function, Dispatcher):
        function = function.compile(tuple(map(typeof, args)))
    return functools.partial(function, *args)


class _Recorder(TorchDispatchMode):
    """Sees each of torch's operations, those of the backward pass too. Kernels add their own calls to the tape."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._n_bytes = 0

    def __torch_dispatch__(self, operation: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if _DEPENDS_ON_VALUES.intersection(operation.tags):
            raise UnrecordableError(f"it reads a tensor's values, with {name}")
        result = operation(*args, **kwargs)
        if operation.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in operation.tags:
            return result
        self._n_bytes += sum(part.nbytes for part in tree_leaves(result) if isinstance(part, Tensor))
        if self._n_bytes > MOST_BYTES:
            raise UnrecordableError(
                f"its intermediate results take over {MOST_BYTES >> 20} MB, so it would gain nothing"
            )
        if name in _CONSTANT:
            self.calls.append(Call(_restore, (result.numpy(), read_only(result.numpy().copy()))))
        elif name not in _BLANK:
            self.calls += calls_for(operation, result, args, kwargs) or [_in_torch(operation, result, args, kwargs)]
        return result

    def without_constants(self) -> list[Call]:
        """The calls, but for those that restore a constant which nothing else writes to."""
        others = (call for call in self.calls if call.function is not _restore)
        written = [array for call in others for array in call.arrays() if array.flags.writeable]
        return [
            call
            for call in self.calls
            if call.function is not _restore or any(np.may_share_memory(call.args[0], array) for array in written)
        ]


def _restore(constant: np.ndarray, value: np.ndarray) -> None:
    constant[...] = value


def _in_torch(operation: OpOverload, result: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    """The call names its memory as arrays, although it goes through tensors."""
    result, args, kwargs = tree_map_only(Tensor, Tensor.detach, (result, args, kwargs))
    outputs = tree_leaves(result)
    if (name := operation.overloadpacket.__name__) in ("uniform_", "normal_"):  # A method is called more quickly.
        function = functools.partial(getattr(Tensor, name), *args, **kwargs)
    elif name == "rand_like":
        function = functools.partial(Tensor.uniform_, result)
    elif operation._schema.is_mutable:
        function = functools.partial(operation, *args, **kwargs)
    elif isinstance(result, Tensor) and (with_out := _with_out(operation)) is not None:
        function = functools.partial(with_out, *args, **kwargs, **{with_out._schema.arguments[-1].name: result})
    else:

        def function() -> None:  # type: ignore[misc]
            for output, value in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
                if output is not None:
                    output.copy_(value)

    arrays = [read_only(each.numpy()) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    arrays += [each.numpy() for each in outputs if each is not None]
    arrays += [_GENERATOR] if torch.Tag.nondeterministic_seeded in operation.tags else []
    return Call(TorchCall(name, function), tuple(arrays))


_GENERATOR = np.empty(1)  # Calls that draw numbers all name this as written, which keeps them in order.


class TorchCall:
    def __init__(self, name: str, function: Callable[[], Any]) -> None:
        self.name, self.function = name, function

    def __call__(self, *_: np.ndarray) -> None:
        self.function()


@functools.cache
def _with_out(operation: OpOverload) -> OpOverload | None:
    """The overload that has the same arguments, and then one to write the result into."""
    wanted = [(each.name, each.type) for each in operation._schema.arguments]
    for name in operation.overloadpacket.overloads():
        *arguments, last = (overload := getattr(operation.overloadpacket, name))._schema.arguments
        if last.is_out and [(each.name, each.type) for each in arguments] == wanted:
            return overload
    return None
