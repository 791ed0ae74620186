"""Where a run stands on its schedules, and schedules in files, which hold no code."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

SCHEDULED = ("learning_rate", "clip_range", "clip_range_vf", "ent_coef", "novelty_coef", "target_firing_rate")
"""The options that may be a function of the share of the run that remains."""
MOST_UPDATES = 2**16
_GRID = np.linspace(0, 1, 1001)


def progress_after(start: int, end: int, total: float) -> float:
    """The share of a run that remains after the rollout between these timesteps.

    It is SB3's, but at least half of what remained before, so that a falling rate does not waste the last rollout.
    """
    return max(1.0 - end / total, (1.0 - start / total) / 2, 0.0) if total else 0.0


class SampledSchedule:
    """A function's values where the rest of its run asks for them, and on a grid. Between those it is linear."""

    def __init__(self, progress: np.ndarray, values: np.ndarray) -> None:
        self.progress = progress
        self.values = values

    @classmethod
    def of(cls, function: Callable[[float], float], asked: Iterable[float]) -> "SampledSchedule":
        values = {}
        for progress in np.union1d(_GRID, list(asked)).tolist():
            with contextlib.suppress(ArithmeticError, LookupError, ValueError):  # It need not be defined at 0.
                values[progress] = float(function(progress))
        return cls(np.array(list(values)), np.array(list(values.values())))

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self.progress, self.values))

    def __repr__(self) -> str:
        return f"SampledSchedule(from {self(1):g} to {self(0):g})"


class UnreadSchedule:
    """Stands in for one that a file could not give, so that the model can act. It refuses to learn.

    :param code: An earlier format's pickle, if there was one.
    """

    def __init__(self, code: bytes = b"") -> None:
        self.code = code

    def __call__(self, _: float) -> float:
        return 0.0  # An optimiser is built with some rate.


class Schedules:
    """Watches a model's schedules, since values can only stand for a function that depends on its argument alone."""

    def __init__(self) -> None:
        self._first_answers: dict[str, tuple[Any, float, float]] = {}

    def check(self, config: Any, progress: float | None = None) -> None:
        """Raise if one is missing. ``progress`` is that of an update that is about to ask them."""
        for name in SCHEDULED:
            option = vars(config).get(name)
            if isinstance(option, UnreadSchedule):
                raise ValueError(
                    f"The file held {name} as code, which was not run, or which this program cannot run. To learn, "
                    f"give it again, as in load(path, {name}=...), or pass trusted=True if you trust the file."
                    if option.code
                    else f"{name} was a function of more than the progress, which a file cannot hold. To learn, give "
                    f"it again, as in load(path, {name}=...)."
                )
            is_new = callable(option) and self._first_answers.get(name, [None])[0] is not option
            if is_new and progress is not None:
                self._first_answers[name] = option, progress, option(progress)

    def as_data(self, name: str, option: Any, asked: Iterable[float]) -> Any:
        """:param asked: The progress at each update that is still to come."""
        function = option.value_schedule if type(option) is FloatSchedule else option
        if not callable(function) or type(function) in (ConstantSchedule, LinearSchedule):
            return option
        if isinstance(function, SampledSchedule | UnreadSchedule):
            return vars(function)
        function = copy.copy(function)  # An object may count its calls.
        watched, progress, answer = self._first_answers.get(name, (None, 1.0, 0.0))
        if watched is not option:
            answer = function(progress)
        return vars(SampledSchedule.of(function, asked) if function(progress) == answer else UnreadSchedule())


def from_data(data: Any, trusted: bool) -> Any:
    if not isinstance(data, dict):
        return data
    return from_code(data["code"], pickle.loads if trusted else None) if "code" in data else SampledSchedule(**data)


def from_code(code: bytes, loads: Callable[[bytes], Any] | None) -> Any:
    with contextlib.suppress(Exception):  # A function that was renamed, or another Python's, fails in many ways.
        if loads is not None:
            return loads(code)
    return UnreadSchedule(code)
