"""A loop over time in a plan. One step is recorded, forward and backward, and its calls are made again for each.

The step works on fixed memory. What its backward pass reads is copied out after each step, and back before it.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_stateful.kernels.cpu.indexing import load_step, store_step
from sb3_stateful.kernels.cpu.loops import copied, mapped
from sb3_stateful.kernels.cpu.programs import Bound, program
from sb3_stateful.kernels.tape import Advance, Call, Tensors, read_only
from sb3_stateful.plans.gradients import gradients_of
from sb3_stateful.plans.memory import Block, UnrecordableError, array_of

if TYPE_CHECKING:
    from sb3_stateful.plans.recorder import Recorder


def scan(
    recorder: "Recorder", advance: Advance, inputs: Tensors, state: Tensors, constants: Tensors, owner: nn.Module
) -> tuple[Tensors, Tensors]:
    """See :func:`sb3_stateful.kernels.tape.scan`."""
    weights = [weight for weight in owner.parameters() if weight.requires_grad]
    tensors = (*(each.contiguous() for each in inputs), *state, *constants, *weights)
    sizes = len(inputs), len(state), len(constants)
    results = _Scan.apply(recorder, advance, sizes, torch.is_grad_enabled(), *tensors)
    n_outputs = len(results) - len(state)
    return results[:n_outputs], results[n_outputs:]


def _split(values: Any, sizes: Iterable[int]) -> list[list[Any]]:
    """Parts of these sizes, and then the rest."""
    remaining = iter(values)
    return [*([next(remaining) for _ in range(size)] for size in sizes), list(remaining)]


def _bytes(array: np.ndarray, *shape: int) -> np.ndarray:
    return array.reshape(-1).view(np.uint8).reshape(*shape, -1)


def _plus(time: Any, change: Any) -> Any:
    return time + change


class _Loop:
    """One pass over the steps, forwards or backwards. Until :meth:`finish`, it stands at its first."""

    def __init__(self, recorder: "Recorder", n_steps: int, direction: int) -> None:
        self._recorder = recorder
        self._memory = recorder.memory
        self._n_steps = n_steps
        self._direction = direction
        self._time = self._memory.blank([1], np.int64).numpy()
        self._carried: list[tuple[Tensor, Tensor | None]] = []
        self._start()

    def carried(self, like: Tensor, first: Tensor | None) -> Tensor:
        """Memory that passes from each step to the next. ``None`` starts it at zero."""
        tensor = self._memory.blank(like.shape, array_of(like).dtype)
        self._carried.append((tensor, first))
        self._start()
        return tensor

    def _start(self) -> list[Call]:
        calls = [copied(self._time, 0 if self._direction > 0 else self._n_steps - 1)]
        calls += [copied(array_of(each), 0 if first is None else array_of(first)) for each, first in self._carried]
        program(calls)()
        return calls

    def load(self, out: np.ndarray, steps: np.ndarray) -> None:
        if out.size:
            args = _bytes(out), read_only(_bytes(steps, self._n_steps)), read_only(self._time)
            self._recorder.run([Call(load_step, args)])

    def current(self, steps: Tensor) -> Tensor:
        out = self._memory.blank(steps.shape[1:], array_of(steps).dtype)
        self.load(array_of(out), array_of(steps))
        return out

    def stacked(self, values: np.ndarray) -> Tensor:
        """``values`` at every step."""
        steps = self._memory.blank([self._n_steps, *values.shape], values.dtype)
        if values.size:
            args = _bytes(array_of(steps), self._n_steps), read_only(_bytes(values)), read_only(self._time)
            self._recorder.note(Call(store_step, args))
        return steps

    def varying(self, calls: list[Call]) -> dict[Block, None]:
        """The blocks whose contents depend on the step. The time itself is left out."""
        found = dict.fromkeys(self._blocks([self._time, *(array_of(each) for each, _ in self._carried)]))
        touched = [(set(self._blocks(call.arrays())), list(self._blocks(_written(call)))) for call in calls]
        n_found = 0
        while n_found < (n_found := len(found)):
            for blocks, written in touched:
                found |= dict.fromkeys(written if found.keys() & blocks else ())
        return dict.fromkeys(list(found)[1:])

    def _blocks(self, arrays: Iterable[np.ndarray]) -> Iterable[Block]:
        return filter(None, (self._memory.block_at(array.ctypes.data) for array in arrays if array.size))

    def finish(self, calls: list[Call]) -> None:
        """Make ``calls`` for every step. Those that always give the same, as packing a weight does, go first."""
        varying = self.varying(calls).keys()
        each_step = [call for call in calls if not varying.isdisjoint(self._blocks(call.arrays()))]
        once = [call for call in calls if varying.isdisjoint(self._blocks(call.arrays()))]
        with self._recorder.apart() as tick:
            self._recorder.note(mapped(_plus, self._time, self._time, self._direction, dtype=self._time.dtype))
        each_step += tick
        arrays = tuple(array for call in each_step for array in call.arrays())
        self._recorder.run([*self._start(), *once, Call(Bound("loop", program(each_step, self._n_steps)), arrays)])


def _written(call: Call) -> list[np.ndarray]:
    return [array for array in call.arrays() if array.flags.writeable]


def _pass_on(carried: Tensors, values: Iterable[Tensor | None]) -> None:
    """One value may be another's old one. Through ``data``, autograd does not see that a saved tensor changes."""
    copies = [None if value is None else value.clone() for value in values]
    for target, copy in zip(carried, copies, strict=True):
        target.data.zero_() if copy is None else target.data.copy_(copy)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: "Recorder", advance: Advance, sizes: Any, has_graph: bool, *tensors: Tensor) -> Any:
        inputs, first_state, constants, weights = _split(tensors, sizes)
        loop = _Loop(recorder, len(inputs[0]), 1)
        state = [loop.carried(part, part).requires_grad_(has_graph) for part in first_state]
        with recorder.memory.without_reuse(), recorder.apart() as calls:
            now = [loop.current(each).requires_grad_(has_graph and each.requires_grad) for each in inputs]
            fixed = [each.detach().requires_grad_(has_graph and each.requires_grad) for each in constants]
            with torch.set_grad_enabled(has_graph):
                outputs, new_state = advance(now, state, fixed)
            if [(part.shape, part.dtype) for part in new_state] != [(part.shape, part.dtype) for part in state]:
                raise UnrecordableError("its state changes its shape or its dtype")
            saved = [block for block in loop.varying(calls) if has_graph and block.lease is not None]
            ctx.history = [(block.lease(), block.bytes, loop.stacked(block.bytes)) for block in saved]
            stacks = [loop.stacked(array_of(each.contiguous())) for each in outputs]
            _pass_on(state, new_state)
        loop.finish(calls)
        ctx.recorder = recorder
        ctx.n_steps = len(inputs[0])
        ctx.step = now, state, [*fixed, *weights], outputs, new_state
        ctx.set_materialize_grads(False)
        results = *stacks, *(part.detach().clone() for part in state)
        pairs = zip(results, (*outputs, *new_state), strict=True)
        ctx.mark_non_differentiable(*(result for result, own in pairs if not own.requires_grad))
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Any:
        now, state, shared, outputs, new_state = ctx.step
        d_outputs = [None if each is None else each.contiguous() for each in d_results[: len(outputs)]]
        recorder = ctx.recorder
        loop = _Loop(recorder, ctx.n_steps, -1)
        d_state = list(map(loop.carried, state, d_results[len(outputs) :]))
        totals = [loop.carried(each, None) for each in shared]
        with recorder.memory.without_reuse(), recorder.apart() as calls:
            for _, block, steps in ctx.history:
                loop.load(block, array_of(steps))
            d_step = [*(None if each is None else loop.current(each) for each in d_outputs), *d_state]
            gradients = gradients_of([*outputs, *new_state], [*now, *state, *shared], d_step)
            d_now, d_before, d_shared = _split(gradients, (len(now), len(state)))
            d_inputs = [None if each is None else loop.stacked(array_of(each.contiguous())) for each in d_now]
            sums = [None if each is None else total.add_(each) for total, each in zip(totals, d_shared, strict=True)]
            _pass_on(d_state, d_before)
        loop.finish(calls)
        return None, None, None, None, *d_inputs, *d_state, *sums
