"""A batch of VMAS's worlds as a VecEnv of :class:`MultiAgentEnv`, which is stepped all at once."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn
from torch import Tensor
from torch.utils._pytree import tree_map

from sb3_stateful.envs.team import Member, Team


def is_vmas(env: Any) -> bool:
    """Whether ``vmas.make_env`` gave it, with any of its own wrappers."""
    module = sys.modules.get("vmas.simulator.environment")
    if module is None:
        return False
    is_wrapper = type(env).__module__.startswith(module.__name__)
    return isinstance(getattr(env, "unwrapped", env) if is_wrapper else env, module.Environment)


class VmasVecEnv(VecEnv):
    """As in vmas 1.5. A world that ends is reset within that step, which VMAS itself does only when it is asked."""

    def __init__(self, env: Any) -> None:
        self.worlds = worlds = getattr(env, "unwrapped", env)
        self._names = [agent.name for agent in worlds.agents]
        keys = self._names if worlds.dict_spaces else range(len(self._names))
        pairs = [(_converted(worlds.observation_space[key]), _converted(worlds.action_space[key])) for key in keys]
        self.team_layout = team = Team(dict(zip(self._names, pairs, strict=True)))
        self.max_episode_steps = worlds.max_steps
        self.render_mode = "rgb_array"
        self._observations: list[Any] = []
        super().__init__(worlds.num_envs, spaces.Box(-np.inf, np.inf, (team.row_width,)), team.action_space())

    def reset(self) -> np.ndarray:
        rows = self._rows(self.worlds.reset(seed=self._seeds[0]))
        self._reset_seeds()
        self.reset_infos = [{} for _ in range(self.num_envs)]
        return rows

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = [self._action_of(self.team_layout.member(name), actions) for name in self._names]

    def step_wait(self) -> VecEnvStepReturn:
        worlds = self.worlds
        team = self.team_layout
        observations, rewards, *_ = worlds.step(self._actions)
        rows = self._rows(observations)
        by_name = dict(zip(self._names, self._listed(rewards), strict=True))
        rewards = torch.stack([by_name[agent].flatten() for agent in team.agents], 1).float().numpy(force=True)
        means = rewards.mean(1)
        infos = [{"rewards": own, "mean_reward": mean} for own, mean in zip(rewards, means.tolist(), strict=True)]

        terminated = worlds.scenario.done().numpy(force=True)  # By default, step does not tell this from a time limit.
        dones = terminated | (worlds.steps >= (worlds.max_steps or np.inf)).numpy(force=True)
        ended = np.flatnonzero(dones).tolist()
        for index in ended:
            infos[index] |= self._ending(rows[index].copy(), bool(terminated[index]))
        return self._restarted(ended) if ended else rows, means, dones, infos

    def _ending(self, row: np.ndarray, is_terminated: bool) -> dict[str, Any]:
        team = self.team_layout
        row[team.n_features : team.n_features + team.n_agents] = 0  # No one is left to act.
        terminations = np.full(team.n_agents, is_terminated)
        by_agent = {"terminations": terminations, "truncations": ~terminations}
        return by_agent | {"terminal_observation": row, "TimeLimit.truncated": not is_terminated}

    def _restarted(self, ended: list[int]) -> np.ndarray:
        if len(ended) == self.num_envs:
            return self._rows(self.worlds.reset())
        for index in ended[:-1]:
            self.worlds.reset_at(index, return_observations=False)
        return self._rows(self.worlds.reset_at(ended[-1]))

    def _action_of(self, member: Member, joint_actions: np.ndarray) -> Tensor:
        actions = member.actions
        values = joint_actions[:, member.axes].clip(actions.low, actions.high)
        values = values.astype(np.float32) if actions.continuous.all() else np.rint(values).astype(np.int64)
        return torch.from_numpy(values).to(self.worlds.device)

    def _listed(self, by_agent: Any) -> list[Any]:
        return [by_agent[name] for name in self._names] if isinstance(by_agent, Mapping) else by_agent

    def _rows(self, observations: Any) -> np.ndarray:
        """Every agent acts at every step, and none has a mask."""
        team = self.team_layout
        self._observations = tree_map(lambda part: part.numpy(force=True), self._listed(observations))
        rows = np.ones((self.num_envs, team.row_width), np.float32)
        for name, own in zip(self._names, self._observations, strict=True):
            member = team.member(name)
            rows[:, member.features] = _flat(own, member.observation_space)
        return rows

    def _latest(self, index: int) -> tuple[dict[str, Any], dict[str, Any]]:
        own = tree_map(lambda part: part[index], self._observations)
        return dict(zip(self._names, own, strict=True)), {}

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        chosen = self._get_indices(indices)
        return [self._latest(index) if attr_name == "latest" else getattr(self, attr_name) for index in chosen]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError("VMAS's worlds are one object. Set the attribute on the env that make_env gave.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise NotImplementedError("VMAS's worlds are one object. Call the method on the env that make_env gave.")

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def get_images(self) -> list[Any]:
        return [self.worlds.render("rgb_array")]

    def close(self) -> None:
        """VMAS holds nothing that needs closing."""


def _converted(space: Any) -> spaces.Space:
    """VMAS's spaces are those of the older Gym."""
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _converted(part) for key, part in space.spaces.items()})
    if hasattr(space, "low"):
        return spaces.Box(space.low, space.high)
    return spaces.MultiDiscrete(space.nvec) if hasattr(space, "nvec") else spaces.Discrete(space.n)


def _flat(batch: Any, space: spaces.Space) -> np.ndarray:
    if isinstance(space, spaces.Dict):
        return np.concatenate([_flat(batch[key], part) for key, part in space.items()], 1)
    return batch.reshape(len(batch), -1)
