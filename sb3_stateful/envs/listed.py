"""A Gymnasium env with a Tuple of spaces and a list of rewards, with the methods of a PettingZoo game."""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_stateful.envs.team import SHARED_KEY, Agent
from sb3_stateful.envs.turns import ByAgent
from sb3_stateful.masking.layout import MASK_KEY


def has_spaces_by_agent(env: Any) -> bool:
    pair = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    are_tuples = isinstance(env, gym.Env) and all(isinstance(space, spaces.Tuple) for space in pair)
    return are_tuples and len(env.observation_space) == len(env.action_space)


def counts_its_agents(env: Any) -> bool:
    """Whether ``n_agents`` says that the Tuples have an entry for each, as in Level-Based Foraging and RWARE."""
    return has_spaces_by_agent(env) and getattr(env.unwrapped, "n_agents", None) == len(env.action_space)


def pays_each_agent(env: Any) -> bool:
    """One agent's observation and action may be Tuples too, so only a step tells."""
    if has_spaces_by_agent(env):
        env.reset()
        with contextlib.suppress(Exception):  # A random action may be illegal. Any other fault will come again.
            return np.shape(env.step(env.action_space.sample())[1]) == (len(env.action_space),)
    return False


class Listed:
    """The agents are named ``agent_0``, ``agent_1`` and so on. An ending is one flag for all, or one for each."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]
        self.agents: list[Agent] = []
        self._actions = list(env.action_space.sample())

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)

    def observation_space(self, agent: Agent) -> spaces.Space:
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: Agent) -> spaces.Space:
        return self.env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        observations, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._by_agent("observations", observations), self._infos(info)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """The env needs an action for an agent that has ended too, and gets its last."""
        self._actions = [actions.get(*pair) for pair in zip(self.possible_agents, self._actions, strict=True)]
        observations, rewards, *endings, info = self.env.step(tuple(self._actions))
        n_agents = len(self.possible_agents)
        terminations, truncations = (
            self._by_agent("endings", flags if np.ndim(flags) else [flags] * n_agents) for flags in endings
        )
        results = self._by_agent("observations", observations), self._by_agent("rewards", rewards)
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        return *results, terminations, truncations, self._infos(info)

    def _by_agent(self, name: str, values: Any) -> ByAgent:
        try:
            pairs = list(zip(self.possible_agents, values, strict=True))
        except (TypeError, ValueError):
            raise ValueError(
                f"The env must give {name} for each of its {len(self.possible_agents)} agents, but gave {values!r}."
            ) from None
        return {agent: value for agent, value in pairs if agent in self.agents}

    def _infos(self, info: dict[str, Any]) -> ByAgent:
        masks = self._by_agent("masks", info[MASK_KEY]) if MASK_KEY in info else {}
        return {agent: {MASK_KEY: mask} for agent, mask in masks.items()} | {SHARED_KEY: info}
