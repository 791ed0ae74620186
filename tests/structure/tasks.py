"""Small envs with structured actions and sets, each of which raises at an illegal action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from tests.envs import Noise

STRUCTURE = {"depends_on": {"machine": "job"}, "entities": {"jobs": "present"}, "points_at": {"job": "jobs"}}


class Shop(gym.Env):
    """Pick a job that exists, one of the machines that it allows, and a speed. Padding is huge, and always differs."""

    def __init__(self, n_jobs=4, masks="method"):
        self.n_jobs = n_jobs
        self.masks = masks
        extras = spaces.Tuple([spaces.Box(-1, 2, (2,)), spaces.MultiBinary(2)])
        self.action_space = spaces.Dict(job=spaces.Discrete(n_jobs), machine=spaces.Discrete(3, start=1), more=extras)
        parts = {"jobs": spaces.Box(-1e6, 1e6, (n_jobs, 3)), "present": spaces.MultiBinary(n_jobs)}
        parts["time"] = spaces.Box(0, 9, (1,))
        if masks == "observation":
            parts["action_mask"] = spaces.Dict(machine=spaces.MultiBinary((n_jobs, 3)))
        if masks == "method":
            self.action_masks = lambda: {"machine": self.table.copy()}
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe()

    def step(self, action):
        assert action in self.action_space, action
        assert self.present[action["job"]]
        assert self.masks is None or self.table[action["job"], action["machine"] - 1]
        reward = float(self.jobs[action["job"], action["machine"] - 1])
        self.t += 1
        obs, info = self._observe()
        return obs, reward, False, self.t == 5, info

    def _observe(self):
        rng = self.np_random
        self.present = rng.random(self.n_jobs) < 0.6
        self.table = rng.random((self.n_jobs, 3)) < 0.4
        self.present[sure := rng.integers(self.n_jobs)] = True
        self.table[sure, rng.integers(3)] = True
        self.jobs = (rng.normal(3, 2, (self.n_jobs, 3)) * np.where(self.present, 1, 1e4)[:, None]).astype(np.float32)
        obs = {"jobs": self.jobs, "present": self.present.astype(np.int8), "time": np.float32([self.t])}
        mask = {"action_mask": {"machine": self.table.astype(np.int8)}}
        return obs | (mask if self.masks == "observation" else {}), mask if self.masks == "info" else {}


class TwoShops(ParallelEnv):
    def __init__(self, masks="info"):
        self.metadata = {}
        self.possible_agents = ["shop_0", "shop_1"]
        self.shops = {agent: Shop(masks=masks) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.shops[agent].observation_space

    def action_space(self, agent):
        return self.shops[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [seed, seed + 1000]
        return self._by_agent([shop.reset(seed=own) for shop, own in zip(self.shops.values(), seeds, strict=True)])

    def step(self, actions):
        results = self._by_agent([shop.step(actions[agent]) for agent, shop in self.shops.items()])
        self.agents = [agent for agent in self.agents if not results[3][agent]]
        return results

    def _by_agent(self, results):
        return tuple(dict(zip(self.shops, column, strict=True)) for column in zip(*results, strict=True))


class Table(Noise):
    """A MultiDiscrete whose mask is a new table of legal combinations at each step."""

    def __init__(self, sizes=(3, 4), masks="method"):
        super().__init__(action_space=spaces.MultiDiscrete(sizes))
        self.masks = masks
        if masks == "method":
            self.action_masks = lambda: self.table
        else:
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(sizes))

    def step(self, action):
        assert self.table[tuple(action)]
        return super().step(action)

    def _observe(self):
        self.table = self.np_random.random(self.action_space.nvec) < 0.2
        self.table[tuple(self.np_random.integers(self.action_space.nvec))] = True
        return super()._observe() if self.masks == "method" else {"action_mask": self.table.astype(np.int8)}


class AnyActions(Noise):
    def step(self, action):
        assert action in self.action_space, action
        return self._observe(), self.np_random.normal(), bool(self.np_random.random() < 0.2), False, {}


class Archery(gym.Env):
    """Shows one of three targets and how far it is, then nothing. Two steps later, pick it and set the range.

    That pays 1, less the range's error, and a wrong target pays 0. Without memory, the best return is 1/6.
    """

    observation_space = spaces.Box(-1, 1, (5,))
    action_space = spaces.Dict(target=spaces.Discrete(3), range=spaces.Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.target = self.np_random.integers(3)
        self.distance = self.np_random.uniform(-1, 1)
        return np.float32([*np.eye(3)[self.target], self.distance, 0]), {}

    def step(self, action):
        self.t += 1
        score = (action["target"] == self.target) * (1 - abs(action["range"][0] - self.distance))
        return np.float32([0, 0, 0, 0, self.t == 2]), float(score * (self.t == 3)), self.t == 3, False, {}
