"""Envs whose Tuple or nested observations are shown as flat Dicts."""

from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_stateful.envs.spaces import by_path, is_nested, unnested


def unnested_env(env: gym.Env) -> gym.Env:
    if not is_nested(env.observation_space):
        return env
    space = unnested(env.observation_space)
    return gym.wrappers.TransformObservation(env, partial(by_path, space=space), space)


class VecUnnested(VecEnvWrapper):
    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, unnested(venv.observation_space))

    def reset(self) -> Any:
        return by_path(self.venv.reset(), self.observation_space)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = by_path(info["terminal_observation"], self.observation_space)
        return by_path(observations, self.observation_space), rewards, dones, infos
