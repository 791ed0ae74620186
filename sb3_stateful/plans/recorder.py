"""Running a function of tensors in such a way that the run can be repeated, as a list of calls on fixed memory."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from sb3_stateful.kernels.cpu.programs import program
from sb3_stateful.kernels.tape import Call, read_only, tape
from sb3_stateful.plans.capturing import READS_VALUES
from sb3_stateful.plans.checks import agrees
from sb3_stateful.plans.detours import Detour, Detours
from sb3_stateful.plans.islands import Islands
from sb3_stateful.plans.memory import Memory, UnrecordableError, array_of
from sb3_stateful.plans.scans import scan
from sb3_stateful.plans.stages import calls_for
from sb3_stateful.plans.torch_calls import changed_by, draws, torch_call
from sb3_stateful.plans.trees import map_tensors, tensors_in

_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


class _NeedsIslandError(UnrecordableError):
    """Code that is being attempted has called a part that must run in torch. It holds that part's name, and why."""


class Recorder(TorchDispatchMode):
    """Sees each of torch's operations, those of the backward pass too. Kernels note their own calls.

    Each operation is computed by its stage, and checked against torch. So the recorded run gives exactly what a replay
    would, and serves as the first call: nothing of a user's has to run twice.
    """

    scan = scan

    def __init__(self, memory: Memory, islands: Islands, detours: Detours) -> None:
        super().__init__()
        self.memory = memory
        self.calls: list[Call] = []
        self.stand_ins: dict[int, list[Call]] = {}
        """By the id of each call that must not be made again in a rehearsal: the calls that restore its results."""
        self.recorded: set[Detour] = set()
        """The code of a user's that the calls stand for."""
        self._islands = islands
        self._detours = detours
        self._first_turn = memory.n_turns  # The tensors before this one are not the running code's to change.
        self.is_attempt = False
        """Whether what is being recorded may yet be dropped, and run in torch instead."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = tape.set(self)
        try:
            with torch.inference_mode(False), self._detours.taken(self._take), self, _NoReading():
                yield
        finally:
            tape.reset(token)

    # Calls

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        with torch._C._DisableTorchDispatch():
            return self.memory.blank(shape, np.float32).numpy()

    def note(self, call: Call) -> Call:
        """Add a call that has been made."""

        def unleased(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(unleased, value))
            return self.memory.unleased(value) if type(value) is np.ndarray else value

        self.calls.append(call := Call(call.function, unleased(call.args)))
        if not any(array.flags.writeable for array in call.arrays()):  # It is there for its effect.
            self.stand_ins[id(call)] = []
        return call

    def note_once(self, call: Call) -> None:
        """Add a call that has been made, and that would have a further effect or another result if it were again."""
        call = self.note(call)
        written = (array for array in call.arrays() if array.flags.writeable)
        self.stand_ins[id(call)] = [Call(np.copyto, (array, read_only(array.copy()))) for array in written]

    def run(self, calls: list[Call]) -> None:
        program(list(map(self.note, calls)))()

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Call]]:
        """Yield the calls that are noted inside ``with``, which do not join the others."""
        others = self.calls
        self.calls = []
        try:
            yield self.calls
        finally:
            self.calls = others

    # A user's code

    def island(self, name: str, reason: str, function: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
        if self.is_attempt:
            raise _NeedsIslandError(name, reason)
        return self._islands.enter(self, name, reason, function, args, kwargs or {})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside ``with``, code runs as it will in a replay."""
        token = tape.set(None)
        is_refusing = isinstance(_get_current_function_mode(), _NoReading)  # In a backward pass, it is already off.
        reading = _pop_mode_temporarily() if is_refusing else contextlib.nullcontext()
        try:
            with self._detours.lifted(), _disable_current_modes(), reading:
                yield
        finally:
            tape.reset(token)

    def _take(self, detour: Detour, direct: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if tape.get() is not self:  # Another thread has called the module.
            return direct(*args, **kwargs)
        reason = detour.obstacle
        if reason is None and self.is_attempt:
            self.recorded.add(detour)
            return direct(*args, **kwargs)
        if reason is None:
            try:
                return self._attempt(detour, lambda: direct(*args, **kwargs))
            except _NeedsIslandError as error:
                name, reason = error.args
                reason = reason if name == detour.name else f"of {name}: {reason}"
            except UnrecordableError as error:
                reason = str(error)
            except Exception as error:  # If that is a real error, the island raises it again.
                reason = f"recording it raised a {type(error).__name__}"
        return self.island(detour.name, reason, detour.call, args, kwargs)

    def _attempt(self, detour: Detour, function: Callable[[], Any]) -> Any:
        """Record code that is known to be pure, or else stop it before it has had any effect."""
        before = self._first_turn, self.recorded
        self._first_turn = self.memory.n_turns
        self.recorded = {detour}
        self.is_attempt = True
        try:
            with self.apart() as calls:
                result = function()
            self.calls += calls
            before[1].update(self.recorded)
            return result
        finally:
            self._first_turn, self.recorded = before
            self.is_attempt = False

    # torch's operations

    def __torch_dispatch__(self, operation: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        kwargs = kwargs or {}
        if _only_reshapes(operation, name, args):
            return operation(*args, **kwargs)
        changed = changed_by(operation, args, kwargs)
        self._require_repeatable(operation, name, args, changed)
        with torch._C.DisableTorchFunction():
            return self._in_place(operation, args, kwargs, changed) if changed else self._anew(operation, args, kwargs)

    def _require_repeatable(self, operation: OpOverload, name: str, args: Any, changed: list[Tensor]) -> None:
        has_fixed_shape = name == "index" and all(each.dtype is torch.int64 for each in tensors_in(args[1]))
        if READS_VALUES.intersection(operation.tags) and not has_fixed_shape:
            how = "as an if, item() or a distribution's validate_args does" if "scalar" in name else f"with {name}"
            raise UnrecordableError(f"it reads a tensor's values, {how}")
        if self.is_attempt and draws(operation):
            raise UnrecordableError(f"it draws random numbers, with {name}")
        if self.is_attempt and any(each.is_complex() for each in tensors_in(args)):
            raise UnrecordableError("it has complex numbers, whose gradients NumPy cannot view")
        if "batch_norm" in name:  # Its schema does not say that it changes its statistics.
            raise UnrecordableError(f"it keeps statistics, with {name}")
        for tensor in changed:
            block = self.memory.block_at(tensor.data_ptr())
            is_own = block is not None and block.turn >= self._first_turn
            if not is_own and (tensor.numel() or "out" in operation._overloadname):  # An empty out would be resized.
                raise UnrecordableError(f"it changes a tensor that it did not compute, with {name}")

    def _anew(self, operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        expected = operation(*args, **kwargs)
        if isinstance(expected, Tensor) and not expected.numel():  # It may be about to be resized, as an out.
            return expected
        result = map_tensors(self.memory.like, expected)
        if not (isinstance(result, Tensor) and self._stage(operation, result, args, kwargs, lambda: expected)):
            for target, value in zip(tensors_in(result), tensors_in(expected), strict=True):
                target.copy_(value)
            self._leave_to_torch(operation, result, args, kwargs)
        return result

    def _in_place(self, operation: OpOverload, args: Any, kwargs: dict[str, Any], changed: list[Tensor]) -> Any:
        target = args[0]

        def on_a_copy() -> Tensor:
            return operation(target.clone(), *args[1:], **kwargs)

        if len(changed) == 1 and changed[0] is target and self._stage(operation, target, args, kwargs, on_a_copy):
            return target
        result = operation(*args, **kwargs)
        self._leave_to_torch(operation, result, args, kwargs)
        return result

    def _stage(
        self, operation: OpOverload, out: Tensor, args: Any, kwargs: Any, reference: Callable[[], Tensor]
    ) -> bool:
        """Compute ``out`` by the operation's stage, and return whether there is one that gives what torch does."""
        name = operation.overloadpacket.__name__
        arrays = map_tensors(lambda each: read_only(array_of(each)), list(args))
        target = array_of(out)
        if not (calls := calls_for(name, target, arrays, kwargs)):
            return calls is not None
        expected = array_of(reference())
        before = target.copy() if operation._schema.is_mutable else target
        with self.apart() as noted:
            self.run(calls)
        if agrees(target, expected, [before if each is out else array_of(each) for each in tensors_in(args)]):
            self.calls += noted
            return True
        warnings.warn(
            f"The compiled {name} differs from torch's, so torch's is used. Please report this.", stacklevel=2
        )
        target[...] = before
        return False

    def _leave_to_torch(self, operation: OpOverload, *result_and_arguments: Any) -> None:
        call = torch_call(operation, *map_tensors(self.memory.alias, result_and_arguments))
        (self.note_once if draws(operation) else self.note)(call)


def _only_reshapes(operation: OpOverload, name: str, args: Any) -> bool:
    if name == "lift_fresh":  # torch.tensor and from_numpy both give this, but only the first has memory of its own.
        return not args[0].untyped_storage().resizable()
    return operation.is_view or name in _UNMARKED_VIEWS or torch.Tag.inplace_view in operation.tags


class _NoReading(TorchFunctionMode):
    """Refuses the ways of reading a tensor that are no operation. Our kernels may take arrays, as they use the tape."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_foreign = name == "numpy" and not sys._getframe(1).f_globals.get("__name__", "").startswith("sb3_stateful.")
        packs_tensors = name.endswith("tensor") and tensors_in([each for each in args if type(each) in (list, tuple)])
        if is_foreign or packs_tensors or name in ("tolist", "__array__", "__dlpack__", "__repr__", "__format__"):
            raise UnrecordableError(f"it reads a tensor's values, with {name}")
        return function(*args, **kwargs or {})
