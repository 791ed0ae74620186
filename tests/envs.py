"""Small environments whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Recall(gym.Env):
    """Shows one of four cues, then pays 1 for naming it `delay` steps later. Guessing earns 1/4.

    Until then the mask is random and changes every step. An illegal action raises, if `strict`.
    `masks` says where the mask is given: "method", "info", "observation" or None.
    """

    def __init__(self, masks="method", delay=3, strict=True):
        self.masks, self.delay, self.strict = masks, delay, strict and masks is not None
        self.action_space = spaces.Discrete(6)
        self.observation_space = spaces.Box(0, 1, (5,))
        if masks == "observation":
            self.observation_space = spaces.Dict(cue=self.observation_space, action_mask=spaces.Box(0, 1, (6,)))
        if masks == "method":
            self.action_masks = lambda: self.mask.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(4)
        return self._observe()

    def step(self, action):
        assert not self.strict or self.mask[action], "illegal action"
        done = self.t == self.delay
        self.t += 1
        obs, info = self._observe()
        return obs, float(done and action == self.cue), done, False, info

    def _observe(self):
        obs = np.zeros(5, np.float32)
        obs[self.cue], obs[4] = self.t == 0, self.t == self.delay
        self.mask = self.np_random.random(6) < 0.5
        self.mask[self.np_random.integers(6)] = True
        if self.t == self.delay:
            self.mask[:4] = True
        if self.masks == "observation":
            return {"cue": obs, "action_mask": self.mask.astype(np.float32)}, {}
        return obs, {"action_mask": self.mask.astype(np.int8)} if self.masks == "info" else {}


class Noise(gym.Env):
    """Random observations and rewards in any spaces. It keeps the actions it gets, and rejects invalid ones.

    Episodes last `length` steps, or a random number if that is None, and end by a time limit if `truncates`.
    """

    def __init__(self, observation_space=None, action_space=None, length=None, truncates=False):
        self.observation_space = spaces.Box(-1, 1, (3,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.length, self.truncates, self.actions = length, truncates, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action).astype(self.action_space.dtype)), action
        self.actions.append(np.array(action))
        self.t += 1
        ends = bool(self.np_random.random() < 0.2) if self.length is None else self.t >= self.length
        return (
            self._observe(),
            self.np_random.normal(),
            ends and not self.truncates,
            ends and self.truncates,
            {},
        )

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observation_space.sample()
