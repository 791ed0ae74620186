"""Making several copies of an env from its id, or from a function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_stateful._options import Kwargs
from sb3_stateful._values import Natural, is_none, positive_int, rule
from sb3_stateful.envs.batched import as_vec_env, not_for_games
from sb3_stateful.envs.multi_agent import is_game
from sb3_stateful.envs.nested import unnested_env
from sb3_stateful.envs.simulators import is_simulator
from sb3_stateful.envs.spaces import check_observation_space, unnested
from sb3_stateful.envs.vmas import is_vmas
from sb3_stateful.envs.workers import WorkerVecEnv


def is_recipe(env: Any) -> bool:
    """Whether it is an id or a function, and not an env that is already made."""
    return isinstance(env, str) or callable(env)


def copies_of(
    env: Any,
    n_envs: Any,
    by_default: int,
    n_workers: Any = 0,
    env_kwargs: Any = None,
    wrapper_class: Any = None,
    vec_env_cls: Any = None,
    as_game: Callable[[Any], gym.Env] | None = None,
) -> VecEnv:
    """An env that is already made stays as many. Three of the arguments are those of SB3's ``make_vec_env``.

    :param as_game: If each env may be a game, what makes it a :class:`MultiAgentEnv`. Any wrapper goes inside that.
    """
    n_envs = None if is_none(n_envs) else positive_int("n_envs", n_envs)
    n_workers = rule(Natural, optional=True)("n_workers", n_workers)
    env_kwargs = rule(Kwargs)("env_kwargs", env_kwargs)
    wrapper_class = _callable_or_none("wrapper_class", wrapper_class)
    vec_env_cls = _callable_or_none("vec_env_cls", vec_env_cls)
    if not is_recipe(env):
        options = {"n_workers": n_workers, "env_kwargs": env_kwargs, "wrapper_class": wrapper_class}
        return _as_it_is(env if as_game is None else as_game(env), n_envs, options | {"vec_env_cls": vec_env_cls})
    n_envs = n_envs or max(by_default, n_workers or 0)
    if as_game is not None:
        env = partial(_game_made_by, partial(gym.make, env) if isinstance(env, str) else env, wrapper_class, as_game)
        wrapper_class = None
    return make_vec_env(
        env if isinstance(env, str) else partial(_made_by, env),
        n_envs,
        wrapper_class=partial(_wrapped, wrapper_class),
        env_kwargs=env_kwargs,
        vec_env_cls=_vec_env_class(vec_env_cls, n_workers, n_envs),
    )


def _callable_or_none(name: str, value: Any) -> Any:
    if is_none(value):
        return None
    if not callable(value):
        raise TypeError(f"{name} must be a class or a function, but got {value!r}.")
    return value


def _as_it_is(env: Any, n_envs: int | None, for_making: dict[str, Any]) -> VecEnv:
    if given := [name for name, value in for_making.items() if value]:
        raise ValueError(f"{given[0]} is for making envs, but env is already made. Give its id or a function.")
    if (env := as_vec_env(env, monitor=True)).num_envs != (n_envs or env.num_envs):
        raise ValueError(
            f"n_envs is {n_envs}, but env is {env.num_envs} already made. Leave out n_envs, and make the env with as "
            "many as you want. Of a single env, give the id or a function."
        )
    return env


def _vec_env_class(given: Any, n_workers: int | None, n_envs: int) -> Any:
    if not n_workers:
        return given or DummyVecEnv
    if given:
        raise ValueError("n_workers and vec_env_cls each say where the envs run. Give only one of them.")
    if n_workers > n_envs:
        raise ValueError(f"n_workers is {n_workers}, but there are only {n_envs} envs. Lower it, or raise n_envs.")
    return partial(WorkerVecEnv, n_workers=n_workers)


def _made_by(make: Callable[..., Any], /, **env_kwargs: Any) -> gym.Env:
    if is_game(env := make(**env_kwargs)):
        raise not_for_games(type(env).__name__)
    return _one_env("env", env)


def _game_made_by(make: Any, wrapper_class: Any, as_game: Any, /, **env_kwargs: Any) -> gym.Env:
    game = make(**env_kwargs)
    return as_game(game if wrapper_class is None else wrapper_class(game))


def _wrapped(wrapper_class: Callable[[gym.Env], Any] | None, env: gym.Env) -> gym.Env:
    env = _one_env("env", env)
    if wrapper_class is not None:
        env = _one_env("wrapper_class", wrapper_class(env))
    check_observation_space(unnested(env.observation_space))
    return unnested_env(env)


def _one_env(maker: str, env: Any) -> gym.Env:
    if is_vmas(env) or is_simulator(env):
        raise TypeError(f"{maker} makes a whole batch of worlds. Give that batch itself as the env.")
    if not isinstance(env, gym.Env):
        raise TypeError(f"{maker} must make one Gymnasium env, but it gave {env!r}.")
    return env
