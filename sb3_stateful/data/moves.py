"""The rollout of agents that may come, go and wait for their turn."""

from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map

from sb3_stateful.cores.states import PolicyState, where
from sb3_stateful.data.rollout import ChunkBuffer


class Moves(NamedTuple):
    """One for each column. The fields but the last are named for the buffer's arrays."""

    observations: dict[str, np.ndarray]
    actions: np.ndarray
    episode_starts: np.ndarray
    """Set at an agent's first move of an episode."""
    values: np.ndarray
    log_probs: np.ndarray
    action_masks: np.ndarray | None
    state: PolicyState
    """The state before the move."""


class MoveBuffer(ChunkBuffer):
    """Each column holds one agent's own moves in one env, back to back, so columns differ in length.

    A move is *open*, and gathers its agent's rewards, until that agent moves again or ends. Only then does it count as
    ``played``. A move that is still open when a rollout ends is the first of its column in the next.

    :param state: The initial state, with a row for each column.
    """

    observations: Any

    def __init__(
        self, observation_space: spaces.Dict, action_space: spaces.Space, state: PolicyState, **options: Any
    ) -> None:
        self._initial_state = self._last_state = state
        self._carried: tuple[np.ndarray, Moves, np.ndarray] | None = None
        super().__init__(1, observation_space, action_space, bptt_steps=1, **options)

    def begin(self, n_steps: int, bptt_steps: int) -> None:
        # The two further rows are for a move that is carried over, and for the value that the last one leads to.
        self.buffer_size, self.bptt_steps = n_steps + 2, bptt_steps
        self.reset()
        self.played[:], self.episode_starts[:] = False, 1
        self._lengths, self._is_open = np.zeros(self.n_envs, int), np.zeros(self.n_envs, bool)
        n_chunks = -(-self.buffer_size // bptt_steps)
        self._states = self._initial_state.map(lambda part: part.expand(n_chunks, *part.shape).clone())
        self.states = [self._states.map(itemgetter(k)) for k in range(n_chunks)]
        carried, self._carried = self._carried, None
        if carried is not None:
            columns, moves, rewards = carried
            self.add_moves(columns, moves)
            self.pay(rewards)

    def add_moves(self, columns: np.ndarray, moves: Moves) -> None:
        """Store the moves of ``columns``, which is bool."""
        rows, index = self._follow_on(columns, moves.episode_starts)
        for key, storage in self.observations.items():
            storage[rows, index] = moves.observations[key][index]
        if moves.action_masks is not None:
            if self.action_masks is None:
                self.action_masks = np.ones((self.buffer_size, *moves.action_masks.shape), bool)
            self.action_masks[rows, index] = moves.action_masks[index]
        self.actions[rows, index] = moves.actions.reshape(self.n_envs, -1)[index]
        self.values[rows, index], self.log_probs[rows, index] = moves.values[index], moves.log_probs[index]
        chunks, offsets = np.divmod(rows, self.bptt_steps)
        if (begins := offsets == 0).any():
            for stored, part in zip(self._states.parts, moves.state.parts, strict=True):
                stored[chunks[begins], index[begins]] = part[index[begins]]
        self._last_state = moves.state.holding(where(columns, moves.state.parts, self._last_state.parts))
        self._lengths += columns
        self._is_open |= columns

    def _follow_on(self, columns: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next row of each of ``columns``. An open move before a new episode was cut off, and never counts."""
        self.end(columns & ~starts)
        self._is_open &= ~columns
        index = np.flatnonzero(columns)
        self.episode_starts[self._lengths[index], index] = starts[index]
        return self._lengths[index], index

    def pay(self, rewards: np.ndarray) -> None:
        """Add to the reward of each open move."""
        index = np.flatnonzero(self._is_open)
        self.rewards[self._lengths[index] - 1, index] += rewards[index]

    def end(self, columns: np.ndarray) -> None:
        """Close the open moves of ``columns``."""
        index = np.flatnonzero(columns & self._is_open)
        self.played[self._lengths[index] - 1, index], self._is_open[index] = True, False

    def finish(self, columns: np.ndarray, starts: np.ndarray, values: np.ndarray) -> None:
        """Compute the advantages. ``columns`` are about to move, and ``values`` is what their positions are worth."""
        rows, index = self._follow_on(columns, starts)
        self.values[rows, index] = values[index]
        last = itemgetter((self._lengths - 1, np.arange(self.n_envs)))
        arrays = (getattr(self, field) for field in Moves._fields[:-1])
        moves: Any = (None if each is None else tree_map(last, each) for each in arrays)
        carried = Moves(*moves, state=self._last_state)  # type: ignore[misc]
        self._carried = self._is_open, carried._replace(episode_starts=carried.episode_starts > 0), last(self.rewards)
        # The row after one that does not count is a start, so this gives it no error, and it only lends its value.
        self.rewards = np.where(self.played, self.rewards, self.values)
        self.compute_returns_and_advantage(torch.zeros(self.n_envs), np.ones(self.n_envs, bool))

    def chunks_to_learn_from(self) -> np.ndarray:
        firsts = np.arange(0, self.buffer_size, self.bptt_steps)
        return np.flatnonzero(np.logical_or.reduceat(self.played, firsts))
