"""Each agent's returns, for the log and for scaling its rewards."""

from collections import deque
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize


class AgentReturns:
    """What ``Monitor`` and ``VecNormalize`` keep, agent by agent. They see only the mean, which may always be 0."""

    def __init__(self, n_envs: int, n_agents: int, window: int | None) -> None:
        self.episode, self.discounted = np.zeros((2, n_envs, n_agents))
        self.recent: deque[np.ndarray] = deque(maxlen=window)
        self.moments = RunningMeanStd(shape=(n_agents,))

    def add(self, starts: np.ndarray, rewards: np.ndarray, dones: np.ndarray, normalize: VecNormalize | None) -> None:
        """Count one step's ``rewards``, ``[n_envs, N]``."""
        self.episode[starts] = self.discounted[starts] = 0
        self.episode += rewards
        self.recent.extend(self.episode[dones])
        if normalize is not None and normalize.norm_reward and normalize.training:
            self.discounted = self.discounted * normalize.gamma + rewards
            self.moments.update(self.discounted)

    def reward_scale(self, normalize: VecNormalize | None) -> tuple[np.ndarray, float] | None:
        """What to divide each agent's rewards by, and where to clip them."""
        if normalize is None or not normalize.norm_reward:
            return None
        return np.sqrt(self.moments.var + normalize.epsilon), normalize.clip_reward

    def restore(self, saved: dict[str, Any]) -> None:
        """Take ``vars`` of another, but for its episodes in progress if it had another number of envs."""
        self.recent.extend(saved.get("recent", ()))
        self.moments = saved.get("moments", self.moments)
        if np.shape(saved.get("episode", ())) == self.episode.shape:
            self.episode, self.discounted = saved["episode"], saved["discounted"]
