"""Every algorithm's ``recommended``."""

import re
from functools import partial
from typing import Any

from sb3_stateful._options import Kwargs, KwargsByAgent, option_names, reject_unknown
from sb3_stateful._values import is_none, rule
from sb3_stateful.algorithms.recommended.task import Task
from sb3_stateful.envs.copies import copies_of
from sb3_stateful.envs.multi_agent import as_game
from sb3_stateful.networks.options import PolicyOptions


def recommended(
    cls: Any,
    policy: Any,
    env: Any,
    n_envs: int | None = None,
    n_workers: int = 0,
    *,
    env_kwargs: dict[str, Any] | None = None,
    wrapper_class: Any = None,
    vec_env_cls: Any = None,
    **overrides: Any,
) -> Any:
    """A model with settings that learn most tasks. With ``verbose=1``, it prints them.

    They follow from the policy, its core, the spaces, the env's time limit and the number of envs. The learning rate
    falls over each call of ``learn``. A number that you give for it stays constant.

    :param policy: As in the constructor.
    :param env: An env's id or a function that makes one, or a vector env. For MAPPO, MADDPG and MATD3 it may be a game.
    :param n_envs: How many are made. By default that is 16 for PPO, 32 for MAPPO, 8 for MADDPG and MATD3, and else one,
        or one for each worker.
    :param n_workers: The number of processes that step them, several each. With 0, this process does.
    :param env_kwargs: For ``gym.make``, or for the function.
    :param wrapper_class: A class or a function that wraps each env. As in ``make_vec_env``, it goes outside the
        ``Monitor``, so the log shows the env's own rewards and episodes. In a game it wraps the game itself.
    :param vec_env_cls: A class such as ``SubprocVecEnv``, in place of ``n_workers``.
    :param overrides: The constructor's arguments. Each replaces only what it names, and so does each entry of
        ``policy_kwargs``, at any depth. Unless they are given, ``batch_size`` and ``bptt_steps`` follow PPO's
        ``n_steps``, and ``gradient_steps`` follows ``train_freq``.
    """
    known = {*option_names(cls.recommended), *option_names(cls), *cls.Config.model_fields}
    if misplaced := sorted(overrides.keys() & PolicyOptions.model_fields.keys() - known):
        raise ValueError(
            f"{misplaced[0]} is an option of the policy. Give it as policy_kwargs={{{misplaced[0]!r}: ...}}."
        )
    reject_unknown("recommended", overrides, known)
    named = cls._named(policy)
    overrides["policy_kwargs"] = options = rule(KwargsByAgent)("policy_kwargs", overrides.get("policy_kwargs"))
    joined = partial(as_game, depends_on=options.get("depends_on")) if cls._plays_games() else None
    altered_id = env if isinstance(env, str) and _alters(env_kwargs, wrapper_class) else None
    env = copies_of(env, n_envs, cls._recommended_envs, n_workers, env_kwargs, wrapper_class, vec_env_cls, joined)
    settings = cls._recommended_settings(Task.of(named, env, overrides))
    model = cls(policy, env, **settings)
    model._altered_id = altered_id
    if model.verbose:
        arguments = "".join(f"    {name}={_as_code(value)},\n" for name, value in settings.items())
        name = getattr(policy, "__name__", repr(policy))
        print(f"{cls.__name__}(\n    {name},\n    env,  # n_envs={env.num_envs}\n{arguments})")
    return model


def _alters(env_kwargs: Any, wrapper_class: Any) -> bool:
    return bool(rule(Kwargs)("env_kwargs", env_kwargs).keys() - {"render_mode"}) or not is_none(wrapper_class)


def _as_code(value: Any) -> str:
    """Its ``repr``, with each class by its name."""
    return re.sub(r"<class '(?:[\w.]+\.)?(\w+)'>", r"\1", repr(value))
