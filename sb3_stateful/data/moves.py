"""The rollout of agents that may come, go and wait for their turn."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_stateful.cores.states import PolicyState, where
from sb3_stateful.data.rollout import ChunkBuffer


class Moves(NamedTuple):
    """One for each column. The fields but the last are named for the buffer's arrays."""

    observations: np.ndarray
    """The agents' own."""
    view_index: np.ndarray
    """Which row of :attr:`Views.rows` a centralised critic read."""
    actions: np.ndarray
    episode_starts: np.ndarray
    """Set at an agent's first move of an episode."""
    values: np.ndarray
    log_probs: np.ndarray
    action_masks: np.ndarray | None
    state: PolicyState
    """The state before the move."""


class Views:
    """What centralised critics read of the game. It is kept once for each step, however many agents move in it."""

    def __init__(self, width: int, dtype: Any) -> None:
        self.rows = np.zeros((0, width), dtype)
        self._n_rows = 0

    def begin(self, n_rows: int, kept: np.ndarray) -> None:
        """Make room for ``n_rows`` more, after the rows with the numbers in ``kept``."""
        self.rows = np.concatenate([self.rows[kept], np.zeros((n_rows, self.rows.shape[1]), self.rows.dtype)])
        self._n_rows = len(kept)

    def add(self, rows: np.ndarray) -> np.ndarray:
        """Return their numbers."""
        numbers = self._n_rows + np.arange(len(rows))
        self.rows[numbers] = rows
        self._n_rows += len(rows)
        return numbers


def policy_rows(*parts: Any) -> Any:
    """What a policy with a V critic reads in a game: the own observations, the views and the identities."""
    return torch.cat(parts, 1) if isinstance(parts[0], Tensor) else np.concatenate(parts, 1)


class MoveBuffer(ChunkBuffer):
    """Each column holds one agent's own moves in one env, back to back, so columns differ in length.

    A move is *open*, and gathers its agent's rewards, until that agent moves again or ends. Only then does it count as
    ``played``. A move that is still open when a rollout ends is the first of its column in the next.

    :param state: The initial state, with a row for each column.
    :param identities: ``[n_columns, n]``: what tells a shared critic whose each column is.
    """

    _kept = (*ChunkBuffer._kept, "view_index", "_lengths", "_is_open", "_open_rewards")

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        state: PolicyState,
        views: Views,
        identities: Tensor,
        **options: Any,
    ) -> None:
        self._initial_state = self._last_state = state
        self._views = views
        self.identities = identities
        super().__init__(1, observation_space, action_space, bptt_steps=1, n_envs=len(identities), **options)

    def reset(self) -> None:
        super().reset()
        self.played[:] = False
        self.episode_starts[:] = 1
        self.view_index = np.zeros(self.played.shape, int)
        self._lengths = np.zeros(self.n_envs, int)
        self._is_open = np.zeros(self.n_envs, bool)
        self._open_rewards = np.zeros(self.n_envs, np.float32)
        n_chunks = -(-self.buffer_size // self.bptt_steps)
        self._states = self._initial_state.map(lambda part: part.expand(n_chunks, *part.shape).clone())
        self.states = [self._states.map(itemgetter(k)) for k in range(n_chunks)]

    def as_data(self) -> dict[str, Any]:
        return super().as_data() | {"last_state": tuple(self._last_state)}

    def restore(self, data: dict[str, Any]) -> None:
        super().restore(data)
        self._last_state = PolicyState._make(data["last_state"])

    def open_views(self) -> np.ndarray:
        """The numbers of the views of the open moves."""
        return self.view_index[self._lengths - 1, np.arange(self.n_envs)][self._is_open]

    def begin(self, n_steps: int, bptt_steps: int, kept_views: np.ndarray) -> None:
        """:param kept_views: The sorted old numbers of the views that now come first."""
        last = itemgetter((self._lengths - 1, np.arange(self.n_envs)))
        arrays = (getattr(self, field) for field in Moves._fields[:-1])
        carried = Moves._make([*(None if each is None else last(each) for each in arrays), self._last_state])
        columns = self._is_open
        rewards = self._open_rewards
        # The two further rows are for a move that is carried over, and for the value that the last one leads to.
        self.buffer_size = n_steps + 2
        self.bptt_steps = bptt_steps
        self.reset()
        renumbered = np.searchsorted(kept_views, carried.view_index)
        self.add_moves(columns, carried._replace(view_index=renumbered, episode_starts=carried.episode_starts > 0))
        self.pay(rewards)

    def add_moves(self, columns: np.ndarray, moves: Moves) -> None:
        """Store the moves of ``columns``, which is bool."""
        rows, index = self._follow_on(columns, moves.episode_starts)
        for field in ("observations", "view_index", "values", "log_probs"):
            getattr(self, field)[rows, index] = getattr(moves, field)[index]
        if moves.action_masks is not None:
            self._mask_storage(moves.action_masks.shape[1])[rows, index] = moves.action_masks[index]
        self.actions[rows, index] = moves.actions.reshape(self.n_envs, -1)[index]
        if moves.state.parts:
            self._keep_states(rows, index, columns, moves.state)
        self._lengths += columns
        self._is_open |= columns
        self._open_rewards[index] = 0

    def _keep_states(self, rows: np.ndarray, index: np.ndarray, columns: np.ndarray, state: PolicyState) -> None:
        chunks, offsets = np.divmod(rows, self.bptt_steps)
        if (begins := offsets == 0).any():
            for stored, part in zip(self._states.parts, state.parts, strict=True):
                stored[chunks[begins], index[begins]] = part[index[begins]]
        self._last_state = state.holding(where(columns, state.parts, self._last_state.parts))

    def _follow_on(self, columns: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next row of each of ``columns``. An open move before a new episode was cut off, and never counts."""
        self.end(columns & ~starts)
        self._is_open &= ~columns
        index = columns.nonzero()[0]
        rows = self._lengths[index]
        self.episode_starts[rows, index] = starts[index]
        return rows, index

    def pay(self, rewards: np.ndarray) -> None:
        """Add to the reward of each open move."""
        self._open_rewards += rewards

    def end(self, columns: np.ndarray) -> None:
        """Close the open moves of ``columns``."""
        index = (columns & self._is_open).nonzero()[0]
        last = self._lengths[index] - 1, index
        self.rewards[last] = self._open_rewards[index]
        self.played[last] = True
        self._is_open[index] = False

    def finish(self, columns: np.ndarray, starts: np.ndarray, values: np.ndarray) -> None:
        """Compute the advantages. ``columns`` are about to move, and ``values`` is what their positions are worth."""
        rows, index = self._follow_on(columns, starts)
        self.values[rows, index] = values[index]
        # The row after one that does not count is a start, so this gives it no error, and it only lends its value.
        self.rewards = np.where(self.played, self.rewards, self.values)
        self.compute_returns_and_advantage(torch.zeros(self.n_envs), np.ones(self.n_envs, bool))

    def observations_at(self) -> Callable[[Tensor], Tensor]:
        own_at = super().observations_at()
        arrays = self._views.rows, self.view_index.ravel(), self.identities
        views, view_index, identities = (torch.as_tensor(each, device=self.device) for each in arrays)
        return lambda rows: policy_rows(own_at(rows), views[view_index[rows]], identities[rows % self.n_envs])

    def played_observations(self) -> Iterator[Tensor]:
        rows = torch.from_numpy(np.flatnonzero(self.played)).to(self.device)
        return map(self.observations_at(), rows.tensor_split(max(self.identities.shape[1], 1)))

    def chunks_to_learn_from(self) -> np.ndarray:
        firsts = np.arange(0, self.buffer_size, self.bptt_steps)
        return np.flatnonzero(np.logical_or.reduceat(self.played, firsts))
