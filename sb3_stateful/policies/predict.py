"""Checks and conversions for what users hand to ``predict``: NumPy on the outside, tensors on the inside."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_stateful.cores import State


def refuse_reset_pair(observation: Any) -> None:
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict got the (obs, info) pair that a Gymnasium reset() returns. Pass obs alone.")


def state_to_arrays(state: State) -> tuple[np.ndarray, ...]:
    """Put the env on axis 1, as sb3-contrib does: ``[B, L, H]`` is ``[L, B, H]`` and ``[B, H]`` is ``[1, B, H]``."""
    return tuple((part.transpose(0, 1) if part.ndim > 2 else part[None]).numpy(force=True).copy() for part in state)


def state_from_arrays(arrays: Any, initial: State) -> State:
    """Undo :func:`state_to_arrays`. ``initial`` is the initial state for as many envs, and stands for ``None``."""
    if arrays is None:
        return initial
    expected = [(p.shape[1], p.shape[0], *p.shape[2:]) if p.ndim > 2 else (1, *p.shape) for p in initial]
    received = [tuple(np.shape(array)) for array in arrays]
    if received != expected:
        raise ValueError(
            f"For this batch of observations the state must have shapes {expected}, with the env on axis 1, "
            f"but got {received}. Pass the state that predict returned for the same envs, or None to start afresh."
        )
    parts = (torch.as_tensor(np.array(array, np.float32)).to(like) for array, like in zip(arrays, initial, strict=True))
    state = tuple(part.transpose(0, 1) if like.ndim > 2 else part[0] for part, like in zip(parts, initial, strict=True))
    if not all(part.isfinite().all() for part in state):
        raise ValueError("The state holds NaN or infinity. Pass the state that predict returned, or None.")
    return state


def start_flags(episode_start: Any, n_envs: int) -> Tensor:
    """One flag per env, given as bools, ints or floats, as bool ``[1, n_envs]``."""
    flags = np.zeros(n_envs) if episode_start is None else np.asarray(episode_start)
    if flags.size != n_envs or (flags != flags.astype(bool)).any():
        raise ValueError(
            f"episode_start must hold one flag, 0 or 1, for each of the {n_envs} envs, but got {episode_start!r}. "
            "Pass the dones of the last step, not the indices of the envs that ended."
        )
    return torch.from_numpy(flags.astype(bool).reshape(1, n_envs))


class DroppedStateWatch:
    """Warns once when a model with memory is asked to act again and again without its state."""

    _PATIENCE = 5

    def __init__(self) -> None:
        self._calls, self._warned = 0, False

    def observe(self, dropped: bool) -> None:
        self._calls = self._calls + 1 if dropped else 0
        if self._calls >= self._PATIENCE and not self._warned:
            self._warned = True
            warnings.warn(
                f"This model has memory, but was asked to act {self._calls} times in a row with state=None, so "
                "it forgets everything at each step. Pass back the state that it returns: "
                "`action, state = model.predict(obs, state, episode_start)`.",
                stacklevel=4,
            )
