"""The rollout, with state stored only where a chunk starts."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_stateful import kernels
from sb3_stateful._memory import require_memory
from sb3_stateful.cores.states import PolicyState
from sb3_stateful.data.chunks import Chunks, Minibatch
from sb3_stateful.envs.actions import action_map
from sb3_stateful.envs.spaces import able_to_hold, n_bytes, storage


class ChunkBuffer(RolloutBuffer):
    """SB3's rollout buffer, with its ``[n_steps, n_envs]`` arrays, plus masks and the state at chunk starts.

    After a rollout in an env that gives tensors, it holds tensors, but for ``episode_starts`` and ``played``.
    """

    _kept: ClassVar[tuple[str, ...]] = (
        *("observations", "actions", "rewards", "values", "log_probs", "episode_starts", "action_masks", "played"),
        *("returns", "advantages", "buffer_size", "bptt_steps", "pos", "full"),
    )

    def __init__(
        self, buffer_size: int, observation_space: Any, action_space: Any, *args: Any, bptt_steps: int, **kwargs: Any
    ) -> None:
        self.bptt_steps = bptt_steps
        actions = action_map(action_space)
        self._action_dtype = np.float32 if actions.continuous.any() else np.int64
        # SB3 counts the axes of an action with several dimensions only if it is a Box.
        super().__init__(buffer_size, observation_space, spaces.Box(0, 1, (actions.size,)), *args, **kwargs)
        self.action_space = action_space

    def reset(self) -> None:
        size = (self.buffer_size, self.n_envs)
        self.require_memory(0)
        self.observations: Any = storage(self.observation_space, *size)
        self.actions = np.zeros((*size, self.action_dim), self._action_dtype)
        self.rewards, self.returns, self.advantages = np.zeros((3, *size), np.float32)
        self.values, self.log_probs, self.episode_starts = np.zeros((3, *size), np.float32)
        self.played = np.ones(size, bool)
        """Unset in a row in which the env only reset, which nothing is learned from."""
        self.action_masks: np.ndarray | None = None
        self.states: list[PolicyState] = []
        self.pos = 0
        self.full = False

    def require_memory(self, mask_width: int) -> None:
        row_bytes = n_bytes(self.observation_space) + 4 * (self.action_dim + 6) + mask_width
        sizes = {"n_steps": self.buffer_size, "n_envs": self.n_envs}
        require_memory("a rollout", self.buffer_size * self.n_envs * row_bytes, sizes)

    def _mask_storage(self, width: int) -> np.ndarray:
        """Only the first step shows whether there are masks."""
        if self.action_masks is None:
            self.require_memory(width)
            self.action_masks = np.ones((self.buffer_size, self.n_envs, width), bool)
        return self.action_masks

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
        if t == 0:
            self.observations = able_to_hold(self.observations, obs)
        if isinstance(self.observations, dict):
            for key, stored in self.observations.items():
                stored[t] = obs[key].reshape(stored.shape[1:])
        else:
            self.observations[t] = obs.reshape(self.observations.shape[1:])
        if masks is not None:
            self._mask_storage(masks.shape[1])[t] = masks
        self.actions[t] = action.reshape(self.n_envs, -1)
        self.rewards[t] = reward
        self.episode_starts[t] = episode_start
        self.values[t] = value
        self.log_probs[t] = log_prob
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: Tensor, dones: np.ndarray) -> None:
        """SB3's generalised advantage estimate, computed where the rollout is."""
        values = torch.as_tensor(self.values)
        rewards = torch.as_tensor(self.rewards)
        goes_on = 1 - np.concatenate([self.episode_starts[1:], np.array([dones], np.float32)])
        discounts = self.gamma * torch.from_numpy(goes_on).to(values.device, non_blocking=True)
        errors = rewards + discounts * torch.cat([values[1:], last_values.reshape(1, -1).to(values)]) - values
        never = torch.zeros(len(values), 1, dtype=torch.bool)
        decays = self.gae_lambda * discounts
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

    def observations_at(self) -> Callable[[Tensor], Any]:
        """A function from the numbers of some rows, counted time first, to their observations on the device."""
        rows = tree_map(lambda part: torch.as_tensor(part).flatten(0, 1).to(self.device), self.observations)
        if isinstance(rows, dict):
            return lambda index: {key: part.index_select(0, index) for key, part in rows.items()}
        return lambda index: rows.index_select(0, index)

    def played_observations(self) -> Iterator[Any]:
        """Those that are learned from, in batches that are each no larger than this buffer."""
        yield self.observations_at()(torch.from_numpy(np.flatnonzero(self.played)).to(self.device))

    def as_data(self) -> dict[str, Any]:
        """Enough to learn from it."""
        return {name: getattr(self, name) for name in self._kept} | {"states": [tuple(each) for each in self.states]}

    def restore(self, data: dict[str, Any]) -> None:
        vars(self).update({name: data[name] for name in self._kept})
        self.states = list(map(PolicyState._make, data["states"]))

    def get(self, batch_size: int | None = None) -> Iterator[Minibatch]:  # type: ignore[override]
        return Chunks(self, batch_size).epoch()

    @property
    def hidden_states_pi(self) -> np.ndarray:
        raise AttributeError(
            "This buffer keeps state only where a chunk starts, in `states`. For the state at every step, set "
            "model.rollout_buffer to one of sb3-contrib's recurrent buffers."
        )

    hidden_states_vf = cell_states_pi = cell_states_vf = hidden_states_pi
