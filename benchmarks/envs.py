"""The tasks that the benchmarks train on. Settings name these functions."""

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformObservation


def _with_zeros_at(env: gym.Env, hidden: list[int]) -> gym.Env:
    keep = np.ones(env.observation_space.shape, np.float32)
    keep[hidden] = 0
    return TransformObservation(env, lambda obs: obs * keep, env.observation_space)


def cartpole_no_vel() -> gym.Env:
    return _with_zeros_at(gym.make("CartPole-v1"), [1, 3])


def pendulum_no_vel() -> gym.Env:
    return _with_zeros_at(gym.make("Pendulum-v1"), [2])


def popgym(name: str) -> gym.Env:
    from popgym import envs

    return getattr(envs, name)()
