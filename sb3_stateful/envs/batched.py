"""Turning what a user hands in as an env into a VecEnv, or saying why that cannot be done."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_stateful._values import is_none, positive_int
from sb3_stateful.envs.gymnasium_vector import GymnasiumVecEnv
from sb3_stateful.envs.multi_agent import MultiAgentEnv, is_game
from sb3_stateful.envs.spaces import check_action_space, check_observation_space
from sb3_stateful.envs.supersuit import complete_supersuit
from sb3_stateful.envs.turns import Turns


def as_vec_env(env: Any, monitor: bool = False) -> VecEnv:
    """A VecEnv of a Gymnasium env or vector env, or of a PettingZoo game. Images are not transposed.

    :param monitor: Whether a Gymnasium env gets a ``Monitor``. A game always does.
    """
    if isinstance(env, VectorEnv):
        return GymnasiumVecEnv.of(env)
    if isinstance(env, VecEnv):
        complete_supersuit(innermost(env))
        return env
    if is_game(env):
        env, monitor = MultiAgentEnv(env), True
    _check_is_env(env)
    single = Monitor(env) if monitor and isinstance(env, gym.Env) and not is_wrapped(env, Monitor) else env
    return DummyVecEnv([lambda: single])


def for_team(env: Any, monitor: bool = True) -> VecEnv:
    """The env of an algorithm that gives each agent its own actor."""
    env = as_vec_env(env) if isinstance(env, VectorEnv) else env
    if not is_game(env):
        _check_is_env(env)
        check_observation_space(env.observation_space)
    return as_vec_env(env, monitor)


def for_one_agent(env: Any, verbose: int = 0, monitor: bool = True) -> VecEnv:
    """The env of an algorithm with one actor, wrapped as SB3 wraps it."""
    if is_game(env):
        raise not_for_games(type(env).__name__)
    _check_is_env(env)
    env = as_vec_env(env) if isinstance(env, VectorEnv | VecEnv) else env
    if isinstance(env.observation_space, spaces.Space):  # SB3's own checks come next, and they give no remedy.
        check_observation_space(env.observation_space)
        check_action_space(env.action_space)
    vec_env = BaseAlgorithm._wrap_env(env, verbose, monitor)
    if envs_have(vec_env, "team_layout") and (n_agents := vec_env.get_attr("team_layout", 0)[0].n_agents) > 1:
        warnings.warn(
            f"This MultiAgentEnv has {n_agents} agents, but this algorithm trains one actor, which sees everything "
            "and gives all their actions as one Gaussian, without masks. Use MAPPO, MADDPG or MATD3.",
            stacklevel=2,
        )
    return vec_env


def copies_of(env: Any, n_envs: Any, by_default: int) -> VecEnv:
    """Several copies of an env that is given as an id or as a function. One that is already made stays as many."""
    n_envs = None if is_none(n_envs) else positive_int("n_envs", n_envs)
    if isinstance(env, str):
        return for_one_agent(make_vec_env(env, n_envs or by_default))
    if callable(env):
        return for_one_agent(make_vec_env(lambda: _made_by(env), n_envs or by_default))
    if (env := for_one_agent(env)).num_envs != (n_envs or env.num_envs):
        raise ValueError(f"n_envs is {n_envs}, but env is {env.num_envs} already made. Give its id or a function.")
    return env


def _made_by(make: Callable[[], Any]) -> gym.Env:
    if is_game(env := make()):
        raise not_for_games(type(env).__name__)
    if not isinstance(env, gym.Env):
        raise TypeError(f"env must make one Gymnasium env, but it gave {env!r}.")
    return env


def not_for_games(name: str) -> ValueError:
    return ValueError(f"{name} is a PettingZoo game, but this algorithm trains one agent. Use MAPPO, MADDPG or MATD3.")


def _check_is_env(env: Any) -> None:
    if isinstance(env, type) or not hasattr(env, "observation_space"):
        raise TypeError(f"env must be a Gymnasium env or VectorEnv, a VecEnv or a PettingZoo game, but got {env!r}.")


def layers(env: VecEnv) -> Iterator[VecEnv]:
    """``env``, then each VecEnv that it wraps."""
    yield env
    if isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
        yield from layers(env.venv)


def innermost(env: VecEnv) -> VecEnv:
    return list(layers(env))[-1]


def envs_have(env: VecEnv, name: str) -> bool:
    """SB3's ``has_attr``, which only our own and SB3's VecEnvs can be trusted to answer."""
    if isinstance(innermost(env), DummyVecEnv | SubprocVecEnv | GymnasiumVecEnv):
        return env.has_attr(name)
    try:
        return env.get_attr(name)[0] is not None
    except (AttributeError, NotImplementedError, IndexError, TypeError):  # These are what stubs of get_attr do.
        return False


def inner_envs(env: VecEnv) -> list[Any]:
    """The Gymnasium envs inside ``env``, if they are in this process."""
    return list(bare.envs) if isinstance(bare := innermost(env), DummyVecEnv) else []


def overlap(first: VecEnv, second: VecEnv) -> bool:
    """Whether playing one of them would move an env of the other."""

    def identities(env: VecEnv) -> set[int]:
        bare = [part.unwrapped for part in inner_envs(env)]
        bare += [last.vector_env.unwrapped] if isinstance(last := innermost(env), GymnasiumVecEnv) else []
        games = (getattr(part, "parallel_env", part) for part in bare)
        return {id(game.aec_env if isinstance(game, Turns) else game) for game in games} | set(map(id, layers(env)))

    return not identities(first).isdisjoint(identities(second))
