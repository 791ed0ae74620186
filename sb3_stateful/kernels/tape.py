"""Calls on arrays, noted as they are made so that a plan can make them again."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np


class Call(NamedTuple):
    """It works in place. An array that it only reads is marked read-only, and it may write to any other."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def arrays(self) -> Iterator[np.ndarray]:
        for argument in self.args:
            parts = argument if isinstance(argument, tuple) else (argument,)
            yield from (part for part in parts if isinstance(part, np.ndarray))


tape: ContextVar[list[Call] | None] = ContextVar("tape", default=None)
"""The calls so far, while a plan is being recorded."""


def run(function: Callable[..., Any], *args: Any) -> None:
    """Call ``function``, which must not call torch, now and whenever a plan that is being recorded is replayed."""
    function(*args)
    if (calls := tape.get()) is not None:
        calls.append(Call(function, args))


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view
