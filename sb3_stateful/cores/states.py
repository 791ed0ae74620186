"""The forms that state takes outside a core: by network, as ``predict``'s arrays, and as one flat row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_stateful._finite import is_finite
from sb3_stateful.cores.base import State


class PolicyState(NamedTuple):
    actor: State
    critic: State
    """Empty unless the critic has a core of its own."""

    @property
    def parts(self) -> State:
        return self.actor + self.critic

    def holding(self, parts: Sequence[Tensor]) -> "PolicyState":
        """A state like this one, with other :attr:`parts`."""
        if not parts:
            return self
        return PolicyState(tuple(parts[: len(self.actor)]), tuple(parts[len(self.actor) :]))

    def map(self, function: Callable[[Any], Any]) -> "PolicyState":
        return PolicyState(tuple(map(function, self.actor)), tuple(map(function, self.critic)))

    @staticmethod
    def joined(states: Sequence["PolicyState"]) -> "PolicyState":
        """One batch of all the rows of ``states``."""
        actors, critics = zip(*states, strict=True)
        return PolicyState(*(tuple(map(torch.cat, zip(*network, strict=True))) for network in (actors, critics)))


class TeamState(NamedTuple):
    groups: tuple[PolicyState, ...]
    """Each has a row for each env and, within that, for each of the group's agents."""
    has_moved: Tensor
    """``[n_envs, N]``: 1 for each agent that has moved in its episode."""


def where(rows: np.ndarray, chosen: State, other: State) -> State:
    """The state that has ``chosen``'s rows where ``rows`` is set."""
    if not chosen or rows.all():
        return chosen
    flags = torch.from_numpy(rows).to(chosen[0].device, non_blocking=True)
    return tuple(torch.where(flags.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(chosen, other, strict=True))


def env_on_axis_1(state: State) -> State:
    """The layout of ``predict``, in which ``[B, L, H]`` is ``[L, B, H]`` and ``[B, H]`` is ``[1, B, H]``."""
    return tuple(part.transpose(0, 1) if part.ndim > 2 else part[None] for part in state)


def env_on_axis_0(parts: Sequence[Tensor] | None, initial: State) -> State:
    """Undo :func:`env_on_axis_1`. ``initial`` is the initial state for as many envs, and stands for ``None``."""
    if parts is None:
        return initial
    expected, received = ([tuple(part.shape) for part in each] for each in (env_on_axis_1(initial), parts))
    if received != expected:
        raise ValueError(
            f"For this batch of observations the state must have shapes {expected}, with the env on axis 1, "
            f"but got {received}. Pass the state that predict returned for the same envs, or None to start afresh."
        )
    pairs = zip(parts, initial, strict=True)
    return tuple((part.transpose(0, 1) if like.ndim > 2 else part[0]).to(like) for part, like in pairs)


def checked_arrays(state: Any) -> list[np.ndarray] | None:
    """The parts of a state that a user gave to ``predict``."""
    if state is None:
        return None
    arrays = [np.array(part, np.float32) for part in state]
    if not all(map(is_finite, arrays)):
        raise ValueError("The state holds NaN or infinity. Pass the state that predict returned, or None.")
    return arrays


def state_to_arrays(state: State) -> tuple[np.ndarray, ...]:
    return tuple(part.numpy(force=True).copy() for part in env_on_axis_1(state))


def state_from_arrays(state: Any, initial: State) -> State:
    arrays = checked_arrays(state)
    return env_on_axis_0(None if arrays is None else list(map(torch.from_numpy, arrays)), initial)


def state_to_rows(state: State, like: Tensor) -> Tensor:
    """``[B, S]``: each env's parts side by side. ``like`` has the batch size and device, for a state that is empty."""
    batch_size = like.shape[0]
    return torch.cat([part.reshape(batch_size, -1) for part in state], 1) if state else like.new_zeros(batch_size, 0)


def state_from_rows(rows: Tensor, shapes: Sequence[torch.Size]) -> State:
    """Undo :func:`state_to_rows`. ``shapes`` have no batch axis. Any further columns are ignored."""
    sizes = [shape.numel() for shape in shapes]
    parts = rows[:, : sum(sizes)].split(sizes, 1) if sizes else ()
    return tuple(part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True))
