"""The rollout, and its minibatches: dense blocks of chunks, with state stored only where a chunk starts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sb3_stateful.policies.actor_critic import PolicyState, StatefulActorCritic
from sb3_stateful.policies.features import Observation


class Rows(NamedTuple):
    """One entry per transition: ``[T, n_chunks, ...]`` in :class:`Chunks`, ``[T * B, ...]`` in a minibatch."""

    observations: Observation
    actions: Tensor
    masks: Tensor | None
    scalars: Tensor
    """The last axis holds the old value, old log-probability, advantage, return and weight."""


class Minibatch(NamedTuple):
    """Rows are ``[T, B]`` flattened, time first."""

    observations: Observation
    actions: Tensor
    masks: Tensor | None
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor
    counted: Tensor
    """1 for a real transition, and 0 for a row that only fills the block."""
    starts: Tensor
    """bool ``[T, B]``, on the CPU."""
    state: PolicyState


class ChunkBuffer(RolloutBuffer):
    """SB3's rollout buffer, with its ``[n_steps, n_envs]`` arrays, plus masks and the state at chunk starts."""

    def __init__(self, *args: Any, bptt_steps: int, **kwargs: Any) -> None:
        self.bptt_steps = bptt_steps
        super().__init__(*args, **kwargs)

    def reset(self) -> None:
        size = (self.buffer_size, self.n_envs)
        self.observations = _storage(self.observation_space, size)
        is_box = isinstance(self.action_space, spaces.Box)
        self.actions = np.zeros((*size, self.action_dim), np.float32 if is_box else np.int64)
        self.rewards, self.returns, self.advantages = np.zeros((3, *size), np.float32)
        self.values, self.log_probs, self.episode_starts = np.zeros((3, *size), np.float32)
        self.action_masks: np.ndarray | None = None
        self.states: list[PolicyState] = []
        self.pos, self.full = 0, False

    def add(  # type: ignore[override]
        self,
        obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: Tensor,
        log_prob: Tensor,
        masks: np.ndarray | None,
        state: PolicyState,
    ) -> None:
        """Store one step of every env. ``state`` is the one before that step, and before its reset."""
        t = self.pos
        if t % self.bptt_steps == 0:
            self.states.append(state)
        if isinstance(self.observations, dict):
            for key, storage in self.observations.items():
                storage[t] = obs[key].reshape(storage.shape[1:])
        else:
            self.observations[t] = obs.reshape(self.observations.shape[1:])
        if masks is not None:
            if self.action_masks is None:
                self.action_masks = np.ones((self.buffer_size, *masks.shape), bool)
            self.action_masks[t] = masks
        self.actions[t] = action.reshape(self.n_envs, -1)
        self.rewards[t], self.episode_starts[t] = reward, episode_start
        self.values[t], self.log_probs[t] = value.numpy(force=True).ravel(), log_prob.numpy(force=True)
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def get(self, batch_size: int | None = None) -> Iterator[Minibatch]:  # type: ignore[override]
        return Chunks(self).minibatches(batch_size)


def _storage(space: spaces.Space, size: tuple[int, int]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _storage(part, size) for key, part in space.spaces.items()}
    is_float = np.issubdtype(space.dtype, np.floating)  # type: ignore[arg-type]
    shape = () if isinstance(space, spaces.Discrete) else get_obs_shape(space)
    return np.zeros((*size, *shape), np.float32 if is_float else space.dtype)


class Chunks:
    """A full rollout on the device, cut into chunks. Chunk ``k`` of env ``e`` is column ``k * n_envs + e``."""

    def __init__(self, buffer: ChunkBuffer) -> None:
        self.length, self.n_envs, self.device = buffer.bptt_steps, buffer.n_envs, buffer.device
        self.n_chunks = len(buffer.states) * self.n_envs
        steps = np.arange(len(buffer.states) * self.length).reshape(-1, self.length).T
        # A short last chunk repeats its last step, so its filler is valid input. It has weight zero.
        stored_steps = np.minimum(steps, buffer.buffer_size - 1)

        def cut(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array[stored_steps])).flatten(1, 2)

        scalars = (
            buffer.values,
            buffer.log_probs,
            buffer.advantages,
            buffer.returns,
            np.ones_like(buffer.values),
        )
        rows = Rows(buffer.observations, buffer.actions, buffer.action_masks, np.stack(scalars, -1))  # type: ignore[arg-type]
        rows = tree_map_only(np.ndarray, cut, rows)
        rows.scalars[..., -1] = torch.from_numpy(steps == stored_steps).repeat_interleave(self.n_envs, 1)
        self._rows: Rows = tree_map_only(Tensor, lambda part: part.to(self.device), rows)
        self._starts = cut(buffer.episode_starts).bool()
        self._state = _joined(buffer.states)

    def minibatches(self, batch_size: int | None) -> Iterator[Minibatch]:
        """One epoch in random order, in blocks of one shape: ``batch_size`` rounded to whole chunks."""
        width = self.n_chunks if batch_size is None else max(1, round(batch_size / self.length))
        if width >= self.n_chunks:
            yield self._block(lambda part, axis: part)
            return
        order = torch.from_numpy(np.resize(np.random.permutation(self.n_chunks), -(-self.n_chunks // width) * width))
        device_order = order.to(self.device, non_blocking=True)
        for first in range(0, self.n_chunks, width):
            columns = {
                "cpu": order[first : first + width],
                self.device.type: device_order[first : first + width],
            }
            batch = self._block(lambda part, axis, columns=columns: part.index_select(axis, columns[part.device.type]))
            if first + width > self.n_chunks:  # the last block is filled up with chunks already seen
                batch.counted.view(self.length, width)[:, self.n_chunks - first :] = 0
            yield batch

    def in_time_order(self) -> Iterator[Minibatch]:
        """Every env's first chunk, then every env's second, and so on."""
        for first in range(0, self.n_chunks, self.n_envs):
            yield self._block(lambda part, axis, first=first: part.narrow(axis, first, self.n_envs))

    @torch.no_grad()
    def refresh_states(self, policy: StatefulActorCritic) -> None:
        """Recompute the state at each chunk start with the current weights, from the rollout's first state."""
        *blocks, last = self.in_time_order()
        states = [(blocks or [last])[0].state]
        for block in blocks:
            states.append(policy.unroll(block.observations, states[-1], block.starts, block.masks).state)
        self._state = _joined(states)

    def _block(self, select: Any) -> Minibatch:
        """:param select: ``select(tensor, axis)`` picks chunks along that axis."""

        def rows(part: Tensor) -> Tensor:
            return select(part, 1).flatten(0, 1)

        obs, actions, masks, scalars = self._rows
        return Minibatch(  # type: ignore[misc]
            {key: rows(part) for key, part in obs.items()} if isinstance(obs, dict) else rows(obs),
            rows(actions),
            None if masks is None else rows(masks),
            *rows(scalars).T.contiguous(),
            starts=select(self._starts, 1),
            state=self._state.map(lambda part: select(part, 0)),
        )


def _joined(states: list[PolicyState]) -> PolicyState:
    actors, critics = zip(*states, strict=True)
    return PolicyState(*(tuple(map(torch.cat, zip(*network, strict=True))) for network in (actors, critics)))
