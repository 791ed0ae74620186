"""What SuperSuit's VecEnv leaves out: seeding, time limits, statistics, and the infos of automatic resets."""

from typing import Any

from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful.envs.episodes import EpisodeInfos


def is_supersuit(env: VecEnv) -> bool:
    return type(env).__module__.startswith("supersuit.")


def complete_supersuit(env: VecEnv) -> None:
    """If ``env`` is SuperSuit's, put what it lacks beneath it, where the wrappers around it gain from that too."""
    if is_supersuit(env) and not isinstance(inner := vars(env)["venv"], _Completed):
        vars(env)["venv"] = _Completed(inner, env)


class _Completed:
    def __init__(self, inner: Any, outer: VecEnv) -> None:
        self._inner = inner
        self._outer = outer
        self._episodes = EpisodeInfos(outer.num_envs)
        self._seed: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def has_attr(self, name: str) -> bool:
        return False

    def env_is_wrapped(self, wrapper_class: type) -> list[bool]:
        return [True] * self.num_envs if wrapper_class is Monitor else self._inner.env_is_wrapped(wrapper_class)

    def seed(self, seed: int | None = None) -> list[int | None]:
        self._seed = seed
        return [seed] * self.num_envs

    def reset(self) -> Any:
        seed = self._seed
        self._seed = None
        self._episodes.restart()
        return self._inner.reset(seed=seed)

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, infos = self._inner.step_wait()
        for env, done in enumerate(self._episodes.add(rewards, terminated, truncated, infos)):
            if done:  # SuperSuit writes the reset's info over the step's.
                self._outer.reset_infos[env] = infos[env]
        return observations, rewards, terminated, truncated, infos
