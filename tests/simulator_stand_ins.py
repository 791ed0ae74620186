"""Envs that behave as the batched simulators do, which need a GPU. The task is the same in all.

World `i` ends after `2 + i % 3` steps, in success if `i` is even and else by a time limit. A step pays its action.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch.utils._pytree import tree_map

UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))


class Worlds(gym.Env):
    def __init__(self, num_envs, device):
        self.num_envs = num_envs
        self.index = torch.arange(num_envs, device=device)
        self.age = torch.zeros_like(self.index)
        self.taken = []

    def advance(self, actions):
        """The rewards, and who has succeeded and who is out of time."""
        self.taken.append(actions)
        self.age += 1
        ended = self.age >= 2 + self.index % 3
        return actions.reshape(self.num_envs).float(), ended & (self.index % 2 == 0), ended & (self.index % 2 == 1)

    def state(self):
        return torch.stack([self.age, self.index % 3], 1).float()


class IsaacLab(Worlds):
    """As `DirectRLEnv` and `ManagerBasedRLEnv` of Isaac Lab 2.3.2, with reused tensors and no final observation."""

    is_vector_env = True
    max_episode_length = 200

    def __init__(self, num_envs=3, device="cpu", actions=UNBOUNDED):
        super().__init__(num_envs, device)
        groups = {name: spaces.Box(-np.inf, np.inf, (size,)) for name, size in (("policy", 2), ("critic", 3))}
        self.single_observation_space = spaces.Dict(groups)
        self.single_action_space = actions
        self.observation_space = batch_space(groups["policy"], num_envs)
        self.action_space = batch_space(actions, num_envs)
        self.extras = {}
        self.reset_terminated, self.reset_time_outs = torch.zeros(2, num_envs, dtype=torch.bool, device=device)

    def reset(self, seed=None, options=None):
        self.age.zero_()
        return self._get_observations(), self.extras

    def step(self, action):
        rewards, self.reset_terminated[:], self.reset_time_outs[:] = self.advance(action)
        self.age *= ~(self.reset_terminated | self.reset_time_outs)
        alive = "Episode_Reward/staying_alive_for_a_rather_long_time"
        self.extras["log"] = {f"{alive}_{n}": rewards.new_full((), n) for n in (1, 2)} | {"Episode_Termination/fell": 4}
        return self._get_observations(), rewards, self.reset_terminated, self.reset_time_outs, self.extras

    def _get_observations(self):
        state = self.state()
        return {"policy": state, "critic": torch.cat([state, state[:, :1]], 1), "undeclared": state}


class ManiSkill(Worlds):
    """As ManiSkill 3.0.1's `BaseEnv` under its time limit. It resets only the worlds that it is told to."""

    _max_episode_steps = 50

    def __init__(self, num_envs=3, device="cpu", actions=None, has_camera=False):
        super().__init__(num_envs, device)
        self.has_camera = has_camera
        self.single_observation_space = state = spaces.Box(-np.inf, np.inf, (2,))
        if has_camera:
            camera = spaces.Dict(rgb=spaces.Box(0, 255, (36, 38, 3), np.uint8))
            self.single_observation_space = spaces.Dict(agent=spaces.Dict(qpos=state), sensor_data=camera)
        self.single_action_space = actions or spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    @property
    def elapsed_steps(self):
        return self.age

    def reset(self, seed=None, options=None):
        self.age[(options or {}).get("env_idx", self.index)] = 0
        return self.get_obs(), {"elapsed_steps": self.age.clone(), "reconfigure": False}

    def step(self, action):
        rewards, success, truncated = self.advance(action)
        return self.get_obs(), rewards, success, truncated, {"elapsed_steps": self.age.clone(), "success": success}

    def get_obs(self):
        if not self.has_camera:
            return self.state()
        pattern = torch.arange(36 * 38 * 3, device=self.age.device).view(36, 38, 3) % 200
        rgb = (pattern + self.age.view(-1, 1, 1, 1)).to(torch.uint8)
        return {"agent": {"qpos": self.state()}, "sensor_data": {"rgb": rgb}}


class ManiSkillVectorEnv(VectorEnv):
    """With `record_metrics=True`. It has running statistics in every info, and its mode is always `SAME_STEP`."""

    def __init__(self, env, auto_reset=True):
        self._env = env
        self.auto_reset = auto_reset
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        for name in (
            "num_envs",
            "single_observation_space",
            "single_action_space",
            "observation_space",
            "action_space",
        ):
            setattr(self, name, env.get_wrapper_attr(name))

    @property
    def unwrapped(self):
        return self._env.unwrapped

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        obs, rewards, terminated, truncated, info = self._env.step(actions)
        info["episode"] = {"success_once": info["success"].clone(), "episode_len": self.unwrapped.age.clone()}
        if self.auto_reset and (dones := terminated | truncated).any():
            finals = {"final_observation": tree_map(torch.clone, obs), "final_info": info}
            obs, info = self.reset(options={"env_idx": self.unwrapped.index[dones]})
            info |= finals | dict.fromkeys(("_final_info", "_final_observation", "_elapsed_steps"), dones)
        return obs, rewards, terminated, truncated, info

    def call(self, name, *args):
        return getattr(self._env, name)(*args)


class CPUGymWrapper(gym.Wrapper):
    """ManiSkill's one world as an ordinary env."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)[0][0].numpy(), {}

    def step(self, action):
        *results, info = self.env.step(torch.as_tensor(action))
        return *(each[0].numpy() for each in results), {"episode": {"success_once": info["success"][0].numpy()}}
