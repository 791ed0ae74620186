"""The smallest envs that take the routes which Gymnasium's own do not. Their episodes last five steps."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

_LENGTH = 5
_FEATURES = spaces.Box(-1, 1, (3,))


class Worlds(gym.Env[Any, Any]):
    """A batched simulator, whose data stays on ``device``."""

    num_envs = 4
    observation_space = single_observation_space = _FEATURES

    def __init__(self, actions: gym.Space[Any], device: torch.device) -> None:
        self.action_space = self.single_action_space = actions
        self.is_vector_env = True
        self._ages = torch.zeros(self.num_envs, device=device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._ages.zero_()
        return self._observe(), {}

    def step(self, action: torch.Tensor) -> Any:
        self._ages = (self._ages + 1) % _LENGTH
        ended = self._ages == 0
        return self._observe(), action.flatten().float(), torch.zeros_like(ended), ended, {}

    def _observe(self) -> torch.Tensor:
        return torch.rand(self.num_envs, 3, device=self._ages.device)


class _AtRandom(gym.Env[Any, Any]):
    reward: Any = 1.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.observation_space.seed(seed)
        self._age = 0
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        self._age += 1
        return self.observation_space.sample(), self.reward, self._age == _LENGTH, False, {}


class Jobs(_AtRandom):
    """An action with parts, a table of masks and a set."""

    options: Any = {"entities": {"jobs": None}, "points_at": {"job": "jobs"}, "depends_on": {"machine": "job"}}  # noqa: RUF012
    observation_space = spaces.Dict(jobs=spaces.Box(-1, 1, (4, 3)))
    action_space = spaces.Dict(job=spaces.Discrete(4), machine=spaces.Discrete(3), speed=spaces.Box(0, 1))

    def action_masks(self) -> dict[str, np.ndarray]:
        return {"machine": np.tri(4, 3, dtype=bool)}


class Pair(_AtRandom):
    """A game of two agents."""

    n_agents = 2
    reward = 1.0, -1.0
    observation_space = spaces.Tuple([_FEATURES] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1)])
