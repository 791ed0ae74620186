"""Small environments whose right answers are known."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

MASK_SOURCES = ["method", "info", "observation"]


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


class Counters(VectorEnv):
    """A vector env in torch. Env `i` lasts `2 + i % 3` steps, which pay 1 if legal. Odd envs end by a time limit.

    `kind` is where the masks are ("method", "info" or "observation"), or "box", or "no final" for no final observation.
    It writes each observation over the last.
    """

    fault = None

    def __init__(self, num_envs, mode, kind, device="cpu"):
        self.num_envs, self.metadata, self.kind = num_envs, {"autoreset_mode": mode}, kind
        self.index, self.obs = torch.arange(num_envs, device=device), torch.zeros(num_envs, 2, device=device)
        self.single_action_space = spaces.Box(0, 1, (2,)) if kind == "box" else spaces.Discrete(3, start=1)
        self.single_observation_space = spaces.Box(0, 9, (2,))
        if kind == "observation":
            self.single_observation_space = spaces.Dict(x=spaces.Box(0, 9, (2,)), action_mask=spaces.MultiBinary(3))
        if kind == "method":
            self.action_masks = self._mask
        self.observation_space, self.action_space = self.single_observation_space, self.single_action_space

    def reset(self, *, seed=None, options=None):
        self.age = self.age * ~options["reset_mask"] if options else torch.zeros_like(self.index)
        return self._observe(), self._info()

    def step(self, actions):
        is_idle, rewards = self._has_ended(), torch.ones_like(self.obs[:, 0])
        if self.kind in ("method", "info", "observation"):
            rewards = self._mask().gather(1, actions[:, None] - 1)[:, 0].float()
        self.age = torch.where(is_idle, 0, self.age + 1)
        ended, info = self._has_ended(), {}
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            info = (
                {}
                if self.kind == "no final"
                else {"final_obs": torch.utils._pytree.tree_map(torch.clone, self._observe())}
            )
            self.age = self.age * ~ended
        rewards = torch.where(self.index == 1, torch.nan, rewards) if self.fault == "nan" else rewards * ~is_idle
        return (
            self._observe(),
            rewards,
            ended & (self.index % 2 == 0),
            ended & (self.index % 2 == 1),
            info | self._info(),
        )

    def _has_ended(self):
        return self.age >= 2 + self.index % 3

    def _mask(self):
        is_empty = self._has_ended() | (self.index == 1) * (self.fault == "empty")
        return (torch.arange(3, device=self.obs.device) != (self.age % 3)[:, None]) & ~is_empty[:, None]

    def _observe(self):
        self.obs.copy_(torch.stack([self.age, self.index % 3], 1))
        return {"x": self.obs, "action_mask": self._mask()} if self.kind == "observation" else self.obs

    def _info(self):
        return {"action_mask": self._mask()} if self.kind == "info" else {}
