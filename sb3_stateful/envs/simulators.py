"""Batched simulators, such as Isaac Lab's and ManiSkill's, known by what they have, as Gymnasium vector envs."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import VecEnv
from torch.utils._pytree import tree_map

from sb3_stateful.envs.spaces import parts_of, unnested

_OF_A_BATCH = "num_envs", "single_observation_space", "single_action_space"


class Simulator(VectorEnv):
    """Unless its ``metadata`` says otherwise, it resets a world within the step that ends the episode.

    ManiSkill's envs do that only inside their vector wrapper, so without it they are told to.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs, self.single_observation_space, self.single_action_space = (_get(env, x) for x in _OF_A_BATCH)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.render_mode = _get(env, "render_mode")
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} | (_get(env, "metadata") or {})
        counts_steps = _get(env, "elapsed_steps") is not None
        self._is_told_to_reset = not _get(env, "auto_reset", not counts_steps)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property
    def critic_only_keys(self) -> list[str]:
        """In Isaac Lab, the groups beside ``policy`` hold what a real robot could not sense."""
        groups = {key: str(key).partition("/")[0] for key in parts_of(unnested(self.single_observation_space))}
        return [key for key, group in groups.items() if group != "policy" and "policy" in groups.values()]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observations, info = self.env.reset(seed=seed, options=options)
        return self._declared(observations), dict(info)

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        observations = self._declared(observations)
        if self._is_told_to_reset and len(ended := (terminated | truncated).nonzero()[:, 0]):
            finals = {"final_obs": tree_map(torch.clone, observations), "final_info": info}
            observations, info = self.reset(options={"env_idx": ended})
            info |= finals
        if isinstance(info.get("log"), Mapping):  # Isaac Lab's means over the episodes that have just ended
            info = {**info, "episode": {**info["log"], **info.get("episode", {})}}
        return observations, rewards, terminated, truncated, info

    def _declared(self, observations: Any) -> Any:
        """Isaac Lab's envs may give groups that their space lacks."""
        space = self.single_observation_space
        return {key: observations[key] for key in space} if isinstance(space, spaces.Dict) else observations

    def render(self) -> Any:
        """Isaac Lab has one picture of all its worlds, and ManiSkill one of each."""
        frames = torch.as_tensor(self.env.render()).numpy(force=True)
        return tuple(frames.reshape(-1, *frames.shape[-3:]))

    def close_extras(self, **_: Any) -> None:
        self.env.close()


def is_simulator(env: Any) -> bool:
    """Whether it is a batch of worlds that does not keep to Gymnasium's ``VectorEnv``, even if it inherits from it."""
    if isinstance(env, VectorEnv | VecEnv):
        return isinstance(env, VectorEnv) and _get(env, "auto_reset") is not None
    n_envs, observation_space, action_space = (_get(env, name) for name in _OF_A_BATCH)
    if n_envs is None or observation_space is None or action_space is None:
        return False
    # A wrapper may show a batch of one as an ordinary env, as ManiSkill's CPUGymWrapper does.
    return n_envs > 1 or all(getattr(each, "observation_space", None) != observation_space for each in wrappers_of(env))


def wrappers_of(env: Any) -> Iterator[Any]:
    """``env``, then each env that it wraps."""
    yield env
    if isinstance(env, VectorWrapper | gym.Wrapper | Simulator):
        yield from wrappers_of(env.env)
    elif hasattr(env, "auto_reset") and hasattr(env, "_env"):  # ManiSkill's vector wrapper
        yield from wrappers_of(env._env)


def _get(env: Any, name: str, default: Any = None) -> Any:
    return next((getattr(each, name) for each in wrappers_of(env) if hasattr(each, name)), default)
