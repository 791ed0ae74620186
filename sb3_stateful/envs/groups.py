"""Agents that share a policy, and their rows in its batch."""

import numpy as np

from sb3_stateful.envs.team import Team

ID_WIDTH = 8


class Group:
    """Its policy's batch has a *column* for each env and, within that, for each of its agents."""

    def __init__(self, team: Team, agents: list[int], has_ids: bool) -> None:
        self.agents = agents
        self.members = [team.members[agent] for agent in agents]
        digits = np.arange(ID_WIDTH if has_ids and len(agents) > 1 else 0)
        self.ids = (np.arange(len(agents))[:, None] >> digits & 1).astype(np.float32)
        """Each agent's place in the group, in binary. Unlike a one-hot, that fits a team of another size."""
        self._features = np.array([np.r_[member.features] for member in self.members], int)
        self._masks = np.array([np.r_[member.masks] for member in self.members], int)
        self._axes = np.array([np.r_[member.axes] for member in self.members], int)
        self._index = np.array(agents)

    def columns(self, by_agent: np.ndarray) -> np.ndarray:
        """From ``[n_envs, n_agents]`` to ``[n_columns]``."""
        return by_agent.take(self._index, 1).ravel()

    def observations(self, features: np.ndarray) -> np.ndarray:
        """Each agent's own, and then its id."""
        own = features.take(self._features, 1)
        if self.ids.size:
            own = np.concatenate([own, self.ids[None].repeat(len(own), 0)], 2)
        return own.reshape(-1, own.shape[2])

    def masks(self, masks: np.ndarray | None) -> np.ndarray | None:
        if masks is None or not self._masks.size:
            return None
        return masks.take(self._masks, 1).reshape(-1, self._masks.shape[1])

    def write(self, joint_actions: np.ndarray, actions: np.ndarray) -> None:
        joint_actions[:, self._axes] = actions.reshape(len(joint_actions), *self._axes.shape)
