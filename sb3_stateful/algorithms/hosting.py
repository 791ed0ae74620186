"""Giving a model an env: the constructor, ``load`` and ``set_env`` all do it this way."""

import functools
from typing import Any

from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_stateful._values import flag
from sb3_stateful.algorithms.resizing import refuse_resized
from sb3_stateful.envs.batched import as_vec_env, as_vec_game
from sb3_stateful.envs.copies import copies_of, is_recipe
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.multi_agent import as_game


def vec_env_for(model: Any, env: Any) -> VecEnv:
    """Of an id or a function, a model that has had envs makes as many again."""
    is_new = "game" not in vars(model)
    depends_on = model.policy_kwargs.get("depends_on") if is_new else model.game.team.depends_on
    refuse_bare_id(model, env)
    if is_recipe(env) and not is_new:
        joined = None if model.game.is_solo else functools.partial(as_game, depends_on=depends_on)
        return copies_of(env, None, model.n_envs, as_game=joined)
    return as_vec_game(env, depends_on) if model._plays_games() else as_vec_env(env, True)


def refuse_bare_id(model: Any, env: Any) -> None:
    if isinstance(env, str) and env == getattr(model, "_altered_id", None):
        raise ValueError(
            f"The model was trained on {env!r} with env_kwargs or a wrapper_class, which the id alone lacks. Give a "
            f"function that makes that env, or for the plain one, lambda: gym.make({env!r})."
        )


def take_env(model: Any, env: Any) -> None:
    """Wrap ``env``, check that it is the model's game, and put it under the model's statistics."""
    env = vec_env_for(model, env)
    statistics = model.statistics
    if statistics is not None and statistics.observations is not None:
        env = statistics.around(env)
    env = model._wrap_env(env)
    model._check_game(game := Game.of(env), env)
    if "game" not in vars(model):
        model.game = game
    elif game.is_solo and model.game.is_solo:
        refuse_resized(model, env)
        check_for_correct_spaces(env, model.observation_space, model.action_space)
    else:
        check_same_game(model, env)
    model._statistics = statistics
    model._vec_normalize_env = unwrap_vec_normalize(env)
    model.env = env
    model.observation_space = env.observation_space
    model.action_space = env.action_space
    model.n_envs = env.num_envs


def check_same_game(model: Any, env: VecEnv) -> None:
    ours = model.game.team
    if (theirs := Game.of(env).team).agents != ours.agents:
        raise ValueError(
            f"The model plays {ours.agents}, but the env is another game, of {theirs.agents}. For another number "
            f"of agents, save the model and open it with {model.algorithm_name}.load(path, env)."
        )
    if theirs != ours:
        raise ValueError(f"The env is another game: {ours.difference_from(theirs)}.")


def set_env(self: Any, env: GymEnv, force_reset: bool = True) -> None:
    """As in SB3. Unless ``env`` has statistics of its own, it gets those that the model was trained under."""
    force_reset = flag("force_reset", force_reset)
    if (env := vec_env_for(self, env)).num_envs != self.n_envs:
        raise ValueError(
            f"The model has {self.n_envs} envs, but got {env.num_envs}. To change their number, save it and use "
            f"{self.algorithm_name}.load(path, env)."
        )
    take_env(self, env)
    self.collector.attach(self.env, self.policy.initial_state)
    if force_reset:
        self.collector.drop()
