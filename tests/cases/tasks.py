"""Small envs and games for the cases."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from stable_baselines3.common.env_util import make_vec_env

from sb3_stateful import MADDPG, MAPPO, MATD3, MultiAgentEnv, StatefulDQN, StatefulPPO
from tests.algorithms import ALGORITHMS

TEAMS = [MAPPO, MADDPG, MATD3]
WITH_MASKS = [StatefulPPO, MAPPO, StatefulDQN, MADDPG]


def small(algorithm, env, policy="MlpPolicy", policy_kwargs=None, **settings):
    """`env` is a function that makes one of two envs, or else is passed on as it is."""
    env = make_vec_env(env, 2) if callable(env) else env
    settings = ALGORITHMS[algorithm] | {"seed": 0, "device": "cpu"} | settings
    return algorithm(policy, env, policy_kwargs={"net_arch": [8]} | (policy_kwargs or {}), **settings)


class LastStepPays(gym.Env):
    """A time limit ends the third step, which alone pays. At step `t`, only action `t` is legal."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.arange(4) == self.t

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), float(self.t == 3), False, self.t == 3, {}


class Bit(gym.Env):
    """Shows `offset + unit * bit`, and pays 1 for naming the bit."""

    def __init__(self, offset, unit, action_space=None):
        self.offset, self.unit = offset, unit
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = self.np_random.integers(2)
        return np.array([self.offset + self.unit * self.bit], np.float64), {}

    def step(self, action):
        reward = float((np.ravel(action)[0] > 0) == self.bit)
        return np.array([self.offset], np.float64), reward, True, False, {}


class Crowd(ParallelEnv):
    """Agent `i` earns `rewards[i]` at each of four steps."""

    def __init__(self, rewards=(1.0, 1.0), observations=None, actions=None):
        self.metadata = {}
        self.possible_agents = [f"agent_{index}" for index in range(len(rewards))]
        self._rewards = dict(zip(self.possible_agents, rewards, strict=True))
        self._observations = observations or spaces.Box(-1, 1, (3,))
        self._actions = actions or spaces.Discrete(3)

    def observation_space(self, agent):
        return self._observations

    def action_space(self, agent):
        return self._actions

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._observations.seed(seed)
        self.agents, self.t = list(self.possible_agents), 0
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        agents, observations = self.agents, self._observe()
        self.agents = [] if self.t == 4 else agents
        ended = dict.fromkeys(agents, self.t == 4)
        return observations, self._rewards, ended, dict.fromkeys(agents, False), {agent: {} for agent in agents}

    def _observe(self):
        return {agent: self._observations.sample() for agent in self.agents}


def crowd(*args, **kwargs):
    return lambda: MultiAgentEnv(Crowd(*args, **kwargs))


class Elimination(AECEnv):
    """`a` moves and so puts `b` out, `c` moves, and the game ends. Only the mover has a legal action, or sees a 1."""

    def __init__(self):
        self.metadata = {}
        self.possible_agents = ["a", "b", "c"]
        self._space = spaces.Dict(observation=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary(2))

    def observation_space(self, agent):
        return self._space

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        moves = agent == self.agent_selection
        return {"observation": np.full(1, moves, np.float32), "action_mask": np.array([0, moves], np.int8)}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        assert action == 1
        self.terminations |= {"b": True} if self.agent_selection == "a" else dict.fromkeys(self.agents, True)
        self.agent_selection = "c"
        self._deads_step_first()
