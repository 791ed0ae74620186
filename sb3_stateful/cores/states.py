"""The forms that state takes outside a core: by network, as ``predict``'s arrays, and as one flat row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_stateful.cores.base import State


class PolicyState(NamedTuple):
    actor: State
    critic: State
    """Empty unless the critic has a core of its own."""

    def map(self, function: Callable[[Any], Any]) -> "PolicyState":
        return PolicyState(tuple(map(function, self.actor)), tuple(map(function, self.critic)))

    @staticmethod
    def joined(states: Sequence["PolicyState"]) -> "PolicyState":
        """One batch of all the rows of ``states``."""
        actors, critics = zip(*states, strict=True)
        return PolicyState(*(tuple(map(torch.cat, zip(*network, strict=True))) for network in (actors, critics)))


def state_to_arrays(state: State) -> tuple[np.ndarray, ...]:
    """Put the env on axis 1, as ``predict`` does: ``[B, L, H]`` is ``[L, B, H]`` and ``[B, H]`` is ``[1, B, H]``."""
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


def state_to_rows(state: State, like: Tensor) -> Tensor:
    """``[B, S]``: each env's parts side by side. ``like`` has the batch size and device, for a state that is empty."""
    batch_size = like.shape[0]
    return torch.cat([part.reshape(batch_size, -1) for part in state], 1) if state else like.new_zeros(batch_size, 0)


def state_from_rows(rows: Tensor, shapes: Sequence[torch.Size]) -> State:
    """Undo :func:`state_to_rows`. ``shapes`` have no batch axis. Any further columns are ignored."""
    sizes = [shape.numel() for shape in shapes]
    parts = rows[:, : sum(sizes)].split(sizes, 1) if sizes else ()
    return tuple(part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True))
