"""Showing a model an env that is not its own."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_stateful.evaluation import as_vec_env


@contextlib.contextmanager
def normalized(model: Any, env: gym.Env | VecEnv) -> Iterator[VecEnv]:
    """The env as the model expects to see it, with frozen statistics and raw rewards."""
    vec_env = as_vec_env(env)
    normalize = unwrap_vec_normalize(vec_env)
    if normalize is None and (trained_under := getattr(model, "_vec_normalize_env", None)) is not None:
        normalize = copy.deepcopy(trained_under)  # which leaves its env behind
        normalize.set_venv(vec_env)
        vec_env = normalize
    if normalize is None:
        yield vec_env
        return
    settings = normalize.training, normalize.norm_reward
    normalize.training = normalize.norm_reward = False
    try:
        yield vec_env
    finally:
        normalize.training, normalize.norm_reward = settings
