"""The tasks that the benchmarks train on. Settings name these functions."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, ReshapeObservation, TransformObservation
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_stateful import PreviousActionReward
from sb3_stateful.envs.nested import unnested_env


def _with_zeros_at(env: gym.Env, hidden: list[int]) -> gym.Env:
    keep = np.ones(env.observation_space.shape, np.float32)
    keep[hidden] = 0
    return TransformObservation(env, lambda obs: obs * keep, env.observation_space)


def cartpole_no_vel() -> gym.Env:
    return _with_zeros_at(gym.make("CartPole-v1"), [1, 3])


def pendulum_no_vel() -> gym.Env:
    return _with_zeros_at(gym.make("Pendulum-v1"), [2])


def pendulum_no_vel_with_actions() -> gym.Env:
    return PreviousActionReward(pendulum_no_vel())


def mujoco_no_vel(name: str) -> gym.Env:
    env = gym.make(name)
    return _with_zeros_at(env, list(range(env.unwrapped.observation_structure["qpos"], env.observation_space.shape[0])))


def masked_taxi() -> gym.Env:
    """MaskablePPO reads masks only from ``action_masks()``."""
    return ActionMasker(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))


class StrictTaxi(gym.Wrapper):
    """Taxi with the masks that it gives in its info. An illegal action raises."""

    def __init__(self) -> None:
        super().__init__(gym.make("Taxi-v4"))

    def step(self, action: int) -> tuple:
        if not self.unwrapped.action_mask(self.unwrapped.s)[action]:
            raise ValueError(f"Action {action} is illegal.")
        return self.env.step(action)


def popgym(name: str) -> gym.Env:
    from popgym import envs

    env = getattr(envs, name)()
    return FlattenObservation(env) if isinstance(env.observation_space, gym.spaces.Tuple) else env


def popgym_with_actions(name: str) -> gym.Env:
    return PreviousActionReward(popgym(name))


def minigrid(name: str) -> gym.Env:
    """Without its fixed mission, as ``recommended`` makes it from its id. SB3's VecEnvs take no text."""
    return unnested_env(gym.make(f"minigrid:{name}"))


class Catch(gym.Env):
    """A ball falls from a random place, and a paddle must be under it. The observation is a 12 x 12 image.

    :param blind: Whether to show a black image instead.
    """

    _SIDE = 12
    observation_space = gym.spaces.Box(0, 255, (1, _SIDE, _SIDE), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, blind: bool = False) -> None:
        self.brightness = 0 if blind else 255

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.height = 0
        self.ball, self.paddle = self.np_random.integers(self._SIDE, size=2)
        return self._observe(), {}

    def step(self, action: int) -> tuple:
        self.height = self.height + 1
        self.paddle = min(max(self.paddle + action - 1, 0), self._SIDE - 1)
        has_landed = self.height == self._SIDE - 1
        return self._observe(), float(has_landed and self.ball == self.paddle), has_landed, False, {}

    def _observe(self) -> np.ndarray:
        image = np.zeros(self.observation_space.shape, np.uint8)
        image[0, self.height, self.ball] = image[0, -1, self.paddle] = self.brightness
        return image


def pong(frames: int) -> gym.Env:
    """With SB3's preprocessing, and the last ``frames`` as channels."""
    import ale_py

    gym.register_envs(ale_py)
    stacked = FrameStackObservation(AtariWrapper(gym.make("PongNoFrameskip-v4")), frames)
    return ReshapeObservation(stacked, (frames, 84, 84))


class Shelves(gym.Env):
    """Pick one of 10,000 places, of which a random half is free. It is only for timing."""

    observation_space = gym.spaces.Box(0, 1, (16,))
    action_space = gym.spaces.Discrete(10_000)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._is_free = self.np_random.random(self.action_space.n) < 0.5
        self._n_steps = 0
        return self.np_random.random(16, np.float32), {}

    def action_masks(self) -> np.ndarray:
        return self._is_free.copy()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._is_free[action] = False
        self._n_steps += 1
        return self.np_random.random(16, np.float32), action / self.action_space.n, self._n_steps == 100, False, {}


class Busy(gym.Wrapper):
    """CartPole, with a millisecond of the processor's time for each step. A sleep would need no core."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: int) -> Any:
        end = time.thread_time() + 1e-3
        while time.thread_time() < end:
            pass
        return super().step(action)
