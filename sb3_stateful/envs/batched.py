"""Turning what a user hands in as an env into a VecEnv, or saying why that cannot be done."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecMonitor
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_stateful.envs.gymnasium_vector import GymnasiumVecEnv
from sb3_stateful.envs.listed import Listed
from sb3_stateful.envs.multi_agent import MultiAgentEnv, as_game, is_game
from sb3_stateful.envs.nested import VecUnnested, unnested_env
from sb3_stateful.envs.simulators import Simulator, is_simulator
from sb3_stateful.envs.spaces import check_observation_space, is_nested, unnested
from sb3_stateful.envs.supersuit import complete_supersuit
from sb3_stateful.envs.turns import Turns
from sb3_stateful.envs.vmas import VmasVecEnv, is_vmas
from sb3_stateful.envs.workers import WorkerVecEnv


def as_vec_env(env: Any, monitor: bool = False) -> VecEnv:
    """A VecEnv of a Gymnasium env, its id, a vector env or a game. Nested observations become flat Dicts.

    :param monitor: Whether a Gymnasium env gets a ``Monitor``. A game always does, and so does an env made from its id.
    """
    monitor = monitor or isinstance(env, str)
    env = maybe_make_env(env, 0)
    if is_vmas(env):
        env = VecMonitor(VmasVecEnv(env))
    elif isinstance(env, VectorEnv) or is_simulator(env):
        env = GymnasiumVecEnv.of(env)
    elif is_game(env):
        env = Monitor(MultiAgentEnv(env))
    _check_is_env(env)
    if isinstance(env.observation_space, spaces.Space):
        check_observation_space(unnested(env.observation_space))
    if isinstance(env, VecEnv):
        complete_supersuit(innermost(env))
        return VecUnnested(env) if is_nested(env.observation_space) else env
    env = unnested_env(_patch_env(env))
    single = Monitor(env) if monitor and not is_wrapped(env, Monitor) else env
    return DummyVecEnv([lambda: single])


def as_vec_game(env: Any, depends_on: Any = None, monitor: bool = True) -> VecEnv:
    """:func:`as_vec_env`, for where a game is expected."""
    made = maybe_make_env(env, 0)
    game = as_game(made, depends_on)
    return as_vec_env(game, monitor or game is not env)


def with_channels_first(env: VecEnv) -> VecEnv:
    """As SB3 wraps an env whose images have their channels last."""
    return BaseAlgorithm._wrap_env(env)


def not_for_games(name: str) -> ValueError:
    return ValueError(
        f"{name} is a game of several agents, but this algorithm trains one agent. Use MAPPO, MADDPG or MATD3."
    )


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
    if isinstance(innermost(env), DummyVecEnv | SubprocVecEnv | GymnasiumVecEnv | WorkerVecEnv):
        return env.has_attr(name)
    try:
        return env.get_attr(name)[0] is not None
    except (AttributeError, NotImplementedError, IndexError, TypeError):  # These are what stubs of get_attr do.
        return False


def time_limit(env: VecEnv) -> int | None:
    """That of Gymnasium's ``TimeLimit``, or of a batch of envs. A spec would not always survive a pickle."""
    known = ["_max_episode_steps", "max_episode_steps"]
    known += ["max_episode_length"] if isinstance(innermost(env), GymnasiumVecEnv) else []  # Isaac Lab's
    names = [name for name in known if envs_have(env, name)]
    limit = env.get_attr(names[0], [0])[0] if names else None
    return int(limit) if isinstance(limit, Integral) and int(limit) > 0 else None


def critic_only_keys(env: VecEnv) -> list[str]:
    """The parts of a simulator's observations that it does not mean an actor to see."""
    simulator = getattr(innermost(env), "vector_env", None)
    return simulator.critic_only_keys if isinstance(simulator, Simulator) else []


def inner_envs(env: VecEnv) -> list[Any]:
    """The Gymnasium envs inside ``env``, if they are in this process."""
    return list(bare.envs) if isinstance(bare := innermost(env), DummyVecEnv) else []


def overlap(first: VecEnv, second: VecEnv) -> bool:
    """Whether playing one of them would move an env of the other."""

    def identities(env: VecEnv) -> set[int]:
        bare = [part.unwrapped for part in inner_envs(env)]
        bare += [last.vector_env.unwrapped] if isinstance(last := innermost(env), GymnasiumVecEnv) else []
        bare += [last.worlds] if isinstance(last, VmasVecEnv) else []
        return {id(_game_in(part)) for part in bare} | set(map(id, layers(env)))

    return not identities(first).isdisjoint(identities(second))


def _game_in(env: Any) -> Any:
    game = getattr(env, "parallel_env", env)
    return game.aec_env if isinstance(game, Turns) else game.unwrapped if isinstance(game, Listed) else game
