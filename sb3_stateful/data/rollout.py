"""The rollout, with state stored only where a chunk starts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from torch import Tensor

from sb3_stateful import kernels
from sb3_stateful._memory import require_memory
from sb3_stateful.cores.states import PolicyState
from sb3_stateful.data.chunks import Chunks, Minibatch
from sb3_stateful.envs.spaces import parts_of


class ChunkBuffer(RolloutBuffer):
    """SB3's rollout buffer, with its ``[n_steps, n_envs]`` arrays, plus masks and the state at chunk starts.

    After a rollout in an env that gives tensors, it holds tensors, but for ``episode_starts`` and ``played``.
    """

    def __init__(self, *args: Any, bptt_steps: int, **kwargs: Any) -> None:
        self.bptt_steps = bptt_steps
        super().__init__(*args, **kwargs)

    def reset(self) -> None:
        size = (self.buffer_size, self.n_envs)
        observed = sum(_storage(part, (1, 1)).nbytes for part in parts_of(self.observation_space).values())
        n_bytes = self.buffer_size * self.n_envs * (observed + 4 * (self.action_dim + 6))
        require_memory("a rollout", n_bytes, {"n_steps": self.buffer_size, "n_envs": self.n_envs})
        self.observations = _storage(self.observation_space, size)
        is_box = isinstance(self.action_space, spaces.Box)
        self.actions = np.zeros((*size, self.action_dim), np.float32 if is_box else np.int64)
        self.rewards, self.returns, self.advantages = np.zeros((3, *size), np.float32)
        self.values, self.log_probs, self.episode_starts = np.zeros((3, *size), np.float32)
        self.played = np.ones(size, bool)
        """Unset in a row in which the env only reset, which nothing is learned from."""
        self.action_masks: np.ndarray | None = None
        self.states: list[PolicyState] = []
        self.pos, self.full = 0, False

    def add(  # type: ignore[override]
        self,
        obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: np.ndarray,
        log_prob: np.ndarray,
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
        self.values[t], self.log_probs[t] = value, log_prob
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: Tensor, dones: np.ndarray) -> None:
        """SB3's generalised advantage estimate, computed where the rollout is."""
        values, rewards = torch.as_tensor(self.values), torch.as_tensor(self.rewards)
        goes_on = 1 - np.concatenate([self.episode_starts[1:], np.array([dones], np.float32)])
        discounts = self.gamma * torch.from_numpy(goes_on).to(values.device, non_blocking=True)
        errors = rewards + discounts * torch.cat([values[1:], last_values.reshape(1, -1).to(values)]) - values
        never, decays = torch.zeros(len(values), 1, dtype=torch.bool), self.gae_lambda * discounts
        # Read backwards in time, the estimate is an affine scan with a unit for each env.
        backwards = kernels.affine(
            errors.flip(0)[:, None], never, torch.zeros_like(values[:1]), decays.flip(0)[:, None], None
        )
        advantages: Any = backwards[:, 0].flip(0)
        self.advantages = advantages if isinstance(self.values, Tensor) else advantages.numpy()
        self.returns = self.advantages + self.values

    def chunks_to_learn_from(self) -> np.ndarray:
        """Their numbers, as :class:`Chunks` counts them."""
        return np.arange(len(self.states) * self.n_envs)

    def get(self, batch_size: int | None = None) -> Iterator[Minibatch]:  # type: ignore[override]
        return Chunks(self, batch_size).epoch()

    @property
    def hidden_states_pi(self) -> np.ndarray:
        raise AttributeError(
            "This buffer keeps state only where a chunk starts, in `states`. For the state at every step, set "
            "model.rollout_buffer to one of sb3-contrib's recurrent buffers."
        )

    hidden_states_vf = cell_states_pi = cell_states_vf = hidden_states_pi


def _storage(space: spaces.Space, size: tuple[int, int]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _storage(part, size) for key, part in space.spaces.items()}
    is_float = np.issubdtype(space.dtype, np.floating)
    shape = () if isinstance(space, spaces.Discrete) else get_obs_shape(space)
    return np.zeros((*size, *shape), np.float32 if is_float else space.dtype)
