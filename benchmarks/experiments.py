"""Experiments are kept as data in ``settings/*.toml``. This module turns one into a model.

``[all]`` holds what a file's tasks share, ``[task]`` what a task's variants share, and ``[task.variants.NAME]`` what
one changes:

    env          a Gymnasium id, or "module:function" called with env_kwargs
    n_envs       the number of copies; with is_batch, env makes them all when it is given num_envs
    normalize    VecNormalize's arguments; left out, there is none
    algorithm    "module:Class" or "module:function", called with the table `model`
    policy       a name that the algorithm knows, or "module:Class"
    model        the algorithm's arguments; {linear = x} is a schedule from x to 0, {ref = "module:name"} an object
    steps        how long to train
    callback     "module:Class", if training needs one
    evaluation   the arguments of `evaluate` below, or of the "module:function" under its key `function`
    title        the task's name on the results page

The suite's tasks also have ``seeds``, ``is_tuned_on`` and a published ``reference`` score.
"""

import pkgutil
import tomllib
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

from sb3_stateful import evaluate_policy
from sb3_stateful._options import merged

Settings = dict[str, Any]

_EVALUATION_SEED = 1_000_000  # far from every training seed


def tasks_by_file() -> dict[str, dict[str, Settings]]:
    files = sorted(Path(__file__).with_name("settings").glob("*.toml"))
    tables = {file.stem: tomllib.loads(file.read_text()) for file in files}
    return {
        file: {name: merged(tasks.get("all", {}), task) for name, task in tasks.items() if name != "all"}
        for file, tasks in tables.items()
    }


def all_tasks() -> dict[str, Settings]:
    return {name: task for tasks in tasks_by_file().values() for name, task in tasks.items()}


def load_settings(task: str, variant: str) -> Settings:
    shared = dict(all_tasks()[task])
    return merged(shared, shared.pop("variants")[variant])


def same_experiment(first: Settings, second: Settings) -> bool:
    labels = dict.fromkeys(("title", "seeds", "is_tuned_on", "reference"))
    return first | labels == second | labels


def _resolved(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.keys() == {"linear"}:
        return LinearSchedule(value["linear"], 0, 1)
    if value.keys() == {"ref"}:
        return pkgutil.resolve_name(value["ref"])
    return {key: _resolved(item) for key, item in value.items()}


def make_env(settings: Settings, seed: int, n_envs: int | None = None) -> VecEnv:
    name = settings["env"]
    kwargs = settings.get("env_kwargs", {})
    make = (lambda: pkgutil.resolve_name(name)(**kwargs)) if ":" in name else lambda: gym.make(name, **kwargs)
    if settings.get("is_batch"):
        return pkgutil.resolve_name(name)(num_envs=n_envs or settings["n_envs"], seed=seed, **kwargs)
    env = make_vec_env(make, n_envs or settings["n_envs"], seed)
    if "normalize" not in settings:
        return env
    return VecNormalize(env, **{"gamma": settings["model"].get("gamma", 0.99), **settings["normalize"]})


def make_model(settings: Settings, seed: int, device: str = "cpu") -> BaseAlgorithm:
    policy = settings["policy"]
    policy = pkgutil.resolve_name(policy) if ":" in policy else policy
    algorithm = pkgutil.resolve_name(settings["algorithm"])
    return algorithm(policy, make_env(settings, seed), seed=seed, device=device, **_resolved(settings["model"]))


def evaluation_env(model: BaseAlgorithm, settings: Settings, n_envs: int) -> VecEnv:
    """Fresh envs with seeds of their own, and the training statistics frozen."""
    env = make_env(settings, _EVALUATION_SEED, n_envs)
    if isinstance(env, VecNormalize):
        sync_envs_normalization(model.get_env(), env)
        env.training = False
    return env


def evaluate(model: BaseAlgorithm, settings: Settings, episodes: int, **kwargs: Any) -> dict[str, float]:
    """The final model's mean return, as ``score``. Actions are deterministic unless ``kwargs`` say otherwise."""
    env = evaluation_env(model, settings, min(episodes, 20))
    returns, _ = evaluate_policy(model, env, episodes, return_episode_rewards=True, **kwargs)
    return {"score": float(np.mean(returns))}
