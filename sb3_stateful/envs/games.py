"""The two ways in which an env presents a game: as a plain env with one agent, or as a :class:`MultiAgentEnv`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful.envs.batched import envs_have, inner_envs, innermost
from sb3_stateful.envs.listed import counts_its_agents
from sb3_stateful.envs.supersuit import is_supersuit
from sb3_stateful.envs.team import Team

SOLO_AGENT = "agent"
Infos = Sequence[dict[str, Any]]


class Observed(NamedTuple):
    """What the agents of some envs see."""

    observations: Any
    """A plain env's own, or a team's features, ``[B, n_features]``."""
    acting: np.ndarray
    """bool ``[B, n_agents]``"""
    masks: np.ndarray | None
    """bool ``[B, mask_width]``"""


@functools.cache
def _all_acting(n_envs: int) -> np.ndarray:
    return np.broadcast_to(True, (n_envs, 1))


class Game(NamedTuple):
    team: Team
    is_solo: bool
    """Whether the env is a plain one, whose observations, masks and actions are its one agent's as they stand."""

    def observe(self, observations: Any, masks: np.ndarray | None = None) -> Observed:
        """:param masks: A plain env's. A joint observation holds its own."""
        if self.is_solo:
            n_envs = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
            return Observed(observations, _all_acting(n_envs), masks)
        team = self.team
        flags = observations[:, team.n_features :] > 0
        return Observed(observations[:, : team.n_features], flags[:, : team.n_agents], flags[:, team.n_agents :])

    def by_agent(self, infos: Infos, key: str) -> np.ndarray:
        """A joint env's ``"rewards"``, ``"terminations"`` or ``"truncations"``, as ``[B, n_agents]``."""
        nothing = np.zeros(self.team.n_agents, bool)  # A step that only resets has none of these.
        return np.array([nothing if self.is_solo else info.get(key, nothing) for info in infos])

    def as_data(self) -> dict[str, Any]:
        """For a saved file, which must not depend on the names of classes here."""
        team = self.team
        joint = not self.is_solo
        data = {"spaces": team.spaces, "state_space": team.state_space, "joint": joint, "turns": team.takes_turns}
        return data | {"depends_on": team.depends_on}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Game":
        return cls(Team(data["spaces"], data["state_space"], data["turns"], data.get("depends_on")), not data["joint"])

    @classmethod
    def solo(cls, observation_space: spaces.Space, action_space: spaces.Space) -> "Game":
        return cls(Team({SOLO_AGENT: (observation_space, action_space)}), True)

    @classmethod
    def of(cls, env: VecEnv) -> "Game":
        if not envs_have(env, "team_layout"):
            return cls.solo(env.observation_space, env.action_space)
        team, *others = env.get_attr("team_layout")
        if any(other != team for other in others):
            raise ValueError("The VecEnv's envs have different agents or spaces. Make them copies of one game.")
        if env.observation_space.shape != (team.row_width,) or env.action_space != team.action_space():
            raise ValueError(
                f"A wrapper has changed the MultiAgentEnv's spaces to {env.observation_space} and {env.action_space}, "
                "so the agents' parts cannot be told apart. Wrap the PettingZoo env instead, inside the MultiAgentEnv."
            )
        return cls(team, False)


def refuse_hidden_game(env: VecEnv, algorithm: str) -> None:
    """For a VecEnv that does not show its agents as a team."""
    if not envs_have(env, "team_layout") and any(map(counts_its_agents, inner_envs(env))):
        raise ValueError(
            f"{algorithm} cannot tell the agents of this VecEnv apart. Wrap each env in MultiAgentEnv, inside any "
            "Monitor, or give recommended the env's id."
        )
    if is_supersuit(innermost(env)):
        raise ValueError(
            f"SuperSuit's VecEnv shows each agent as an env of its own, so {algorithm}'s critics could see no other "
            "agent. Give it the PettingZoo env, or a VecEnv of MultiAgentEnvs."
        )


def changes_rewards(env: VecEnv) -> bool:
    """Whether an env has one of Gymnasium's reward wrappers. Where rewards cancel, their mean would not show it."""
    kinds = gym.RewardWrapper, gym.wrappers.NormalizeReward
    return any(any(env.env_is_wrapped(kind)) for kind in kinds)
