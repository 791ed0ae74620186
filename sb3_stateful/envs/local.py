"""Passing changes to how the envs of this process are stepped."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_stateful.masking.layout import MASK_KEY

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


@contextlib.contextmanager
def asking_for_final_masks(envs: Iterable[Any]) -> Iterator[None]:
    """Inside ``with``, the info of a step that a time limit ends holds the env's ``action_masks()``."""
    with contextlib.ExitStack() as undo:
        for env in envs:
            undo.enter_context(patched(env, "step", functools.partial(_step_and_ask, env, env.step)))
        yield


def _step_and_ask(env: Any, step: Callable[..., Any], action: Any) -> Any:
    *results, terminated, truncated, info = step(action)
    if truncated and not terminated:
        info = info | {MASK_KEY: copy.deepcopy(env.get_wrapper_attr("action_masks")())}
    return *results, terminated, truncated, info


def quickened(env: VecEnv) -> contextlib.AbstractContextManager[None]:
    """Inside ``with``, ``env`` gives the same results in less time, if it is a ``DummyVecEnv`` as SB3 wrote it.

    That spends a third of a small env's time in ``deepcopy``.
    """
    is_plain = type(env) is DummyVecEnv and getattr(env.step_wait, "__module__", None) == DummyVecEnv.__module__
    return patched(env, "step_wait", functools.partial(_step, env)) if is_plain else contextlib.nullcontext()


def _step(vec_env: Any) -> Any:
    infos = []
    for index, (env, action) in enumerate(zip(vec_env.envs, vec_env.actions, strict=True)):
        observation, vec_env.buf_rews[index], terminated, truncated, info = env.step(action)
        vec_env.buf_dones[index] = has_ended = terminated or truncated
        vec_env.buf_infos[index] = info
        info["TimeLimit.truncated"] = truncated and not terminated
        if has_ended:
            info["terminal_observation"] = observation
            observation, vec_env.reset_infos[index] = env.reset()
        for key, stored in vec_env.buf_obs.items():
            stored[index] = observation if key is None else observation[key]
        infos.append(_copied(info))
    observations = vec_env.buf_obs[None].copy() if None in vec_env.buf_obs else vec_env._obs_from_buf()
    return observations, vec_env.buf_rews.copy(), vec_env.buf_dones.copy(), infos


def _copied(value: Any) -> Any:
    """``deepcopy``, with short cuts for what infos mostly hold."""
    if type(value) is dict:
        return {key: part if type(part) in _IMMUTABLE else _copied(part) for key, part in value.items()}
    return value.copy("K") if type(value) is np.ndarray and not value.dtype.hasobject else copy.deepcopy(value)
