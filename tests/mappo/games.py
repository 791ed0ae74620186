"""Tiny turn-based games."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MAPPO, MultiAgentEnv
from tests.maddpg.games import box


class Script(AECEnv):
    """The players move in `order`. Each sees [step, its number], and step t pays a 2**t and b -(3**t).

    :param leaves: For a player that ends early, the number of moves in the game by then.
    """

    metadata, possible_agents = {}, ["a", "b"]

    def __init__(self, order="abbab", truncates=False, leaves=None):
        self.order, self.truncates, self.leaves, self.moves = order, truncates, leaves or {}, []

    def observation_space(self, agent):
        return box(2, -9, 9)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.t, agent == "b"])

    def pay(self, action):
        return {"a": 2.0**self.t, "b": -(3.0**self.t)}

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.t, self.agents, self.agent_selection, self.cue = 0, ["a", "b"], self.order[0], self.rng.integers(2)
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = dict.fromkeys("ab", False), dict.fromkeys("ab", False)
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.moves.append((agent, action))
        self._cumulative_rewards[agent] = 0
        self.rewards = {each: reward for each, reward in self.pay(action).items() if each in self.agents}
        self._accumulate_rewards()
        self.t += 1
        for each in self.agents:
            (self.truncations if self.truncates else self.terminations)[each] = self.t == self.leaves.get(
                each, len(self.order)
            )
        self.agent_selection = self.order[self.t % len(self.order)]
        self._deads_step_first()


class HiddenCue(Script):
    """Each player sees a cue of its own at its first move, and wins 1 by naming it at its last. Guessing earns 1/2."""

    def __init__(self):
        super().__init__("abbaab")

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.cues = dict(zip("ab", self.rng.integers(2, size=2), strict=True))

    def observe(self, agent):
        return np.float32([(2 * self.cues[agent] - 1) * (self.t == self.order.index(agent)), self.t >= 4])

    def pay(self, action):
        agent = self.agent_selection
        return dict.fromkeys("ab", 0.0) | {agent: float(self.t >= 4 and action == self.cues[agent])}


def team(game, n_envs=1, policy="MlpPolicy", policy_kwargs=None, **settings):
    """`game` is a function that makes one."""
    networks = {"net_arch": [8], "normalize_values": False} | ({} if policy == "MlpPolicy" else {"lstm_hidden_size": 8})
    settings = {"n_steps": 12, "batch_size": 16, "n_epochs": 1, "seed": 0, "device": "cpu"} | settings
    env = make_vec_env(lambda: MultiAgentEnv(game()), n_envs)
    return MAPPO(policy, env, policy_kwargs=networks | (policy_kwargs or {}), **settings)


def play(model, game, seed=0):
    """Each player's return in PettingZoo's own loop."""
    game.reset(seed=seed)
    state, returns = None, dict.fromkeys(game.possible_agents, 0.0)
    for agent in game.agent_iter():
        observation, reward, terminated, truncated, info = game.last()
        returns[agent] += reward
        if terminated or truncated:
            game.step(None)
        else:
            actions, state = model.predict_agents({agent: observation}, {agent: info}, state, deterministic=True)
            game.step(actions[agent])
    return returns
