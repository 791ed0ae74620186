"""Calls on arrays, noted as they are made so that a plan can make them again."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Tensors = Sequence[Tensor]
Advance = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
"""From one step's inputs, the state and some constants to that step's outputs and the next state."""


class Call(NamedTuple):
    """It works in place. An array that it only reads is marked read-only, and it may write to any other."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def arrays(self) -> Iterator[np.ndarray]:
        for argument in self.args:
            parts = argument if isinstance(argument, tuple) else (argument,)
            yield from (part for part in parts if isinstance(part, np.ndarray))


tape: ContextVar[Any] = ContextVar("tape", default=None)
"""The ``Recorder``, while a plan is being recorded."""


def run(function: Callable[..., Any], *args: Any) -> None:
    """Call ``function``, which must not call torch, now and whenever a plan that is being recorded is replayed."""
    function(*args)
    if (recorder := tape.get()) is not None:
        recorder.note(Call(function, args))


def scan(
    advance: Advance, inputs: Tensors, state: Tensors, constants: Tensors, owner: nn.Module
) -> tuple[Tensors, Tensors]:
    """Call ``advance`` on each step of ``inputs``, ``[T, ...]``. Return its stacked outputs and the last state.

    :param owner: It holds any weights that ``advance`` reads. A plan records one step, and repeats that.
    """
    if (recorder := tape.get()) is not None and len(inputs[0]) > 2:
        return recorder.scan(advance, inputs, state, constants, owner)
    steps = []
    for now in zip(*inputs, strict=True):
        outputs, state = advance(now, state, constants)
        steps.append(outputs)
    return list(map(torch.stack, zip(*steps, strict=True))), state


def in_torch(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)``, whose Python a plan runs again at every replay. ``name`` is for the speed report."""
    recorder = tape.get()
    return function(*args) if recorder is None else recorder.island(name, "it is never recorded", function, args)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view
