"""Agents that share a policy, and their rows in its batch."""

import numpy as np

from sb3_stateful.envs.team import Team


class Group:
    """Its policy's batch has a *column* for each env and, within that, for each of its agents."""

    def __init__(self, team: Team, agents: list[int]) -> None:
        self.agents = agents
        self.members = [team.members[agent] for agent in agents]
        self._features = np.array([np.r_[member.features] for member in self.members], int)
        self._masks = np.array([np.r_[member.masks] for member in self.members], int)
        self._axes = np.array([np.r_[member.axes] for member in self.members], int)
        self._index = np.array(agents)

    def columns(self, by_agent: np.ndarray) -> np.ndarray:
        """From ``[n_envs, n_agents]`` to ``[n_columns]``."""
        return by_agent.take(self._index, 1).ravel()

    def observations(self, features: np.ndarray) -> np.ndarray:
        return features.take(self._features, 1).reshape(-1, self._features.shape[1])

    def masks(self, masks: np.ndarray | None) -> np.ndarray | None:
        if masks is None or not self._masks.size:
            return None
        return masks.take(self._masks, 1).reshape(-1, self._masks.shape[1])

    def write(self, joint_actions: np.ndarray, actions: np.ndarray) -> None:
        joint_actions[:, self._axes] = actions.reshape(len(joint_actions), *self._axes.shape)
