"""SB3's evaluation, with action masks carried as well as state."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_stateful._options import option_names
from sb3_stateful._process import rank_and_size
from sb3_stateful.maddpg.env import MultiAgentEnv, is_game
from sb3_stateful.masking.layout import MaskLayout
from sb3_stateful.masking.reader import MaskReader


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    use_masking: bool = True,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """SB3's ``evaluate_policy``, with its arguments and results, which also passes on the env's action masks.

    :param env: A Gymnasium env, a VecEnv or a PettingZoo game. If it is the model's own, the next ``learn`` resets it.
    :param use_masking: Whether to find and apply masks, as ``learn`` does.
    """
    vec_env = as_vec_env(env)
    if is_training_env(model, vec_env):  # so its next learn() must not act on an old observation, mask and state
        model._out_of_step = True
    player = _Player(model, vec_env, use_masking)

    def after_step(locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        player.observe(locals_)
        if callback is not None:
            callback(locals_ | {"model": model}, globals_)

    options = (n_eval_episodes, deterministic, render, after_step, reward_threshold, return_episode_rewards, warn)
    return evaluation.evaluate_policy(player, vec_env, *options)


class EvalCallback(callbacks.EvalCallback):
    """SB3's ``EvalCallback``, with its arguments, which also passes on the env's action masks.

    In a distributed run, only rank 0 evaluates.

    :param use_masking: Whether to find and apply masks, as ``learn`` does.
    """

    def __init__(self, eval_env: Any, *args: Any, use_masking: bool = True, **kwargs: Any) -> None:
        super().__init__(as_vec_env(eval_env), *args, **kwargs)
        self.use_masking = use_masking

    def _init_callback(self) -> None:
        super()._init_callback()
        if is_training_env(self.model, self.eval_env):
            warnings.warn(
                "EvalCallback got the training env. After each evaluation, training will act on an observation, a "
                "mask and a state that no longer fit it. Give it an env of its own.",
                stacklevel=2,
            )

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq or rank_and_size()[0]:
            return True
        # SB3's method evaluates whatever self.model is.
        model, self._player = self.model, _Player(self.model, self.eval_env, self.use_masking)
        self.model = self._player  # type: ignore[assignment]
        try:
            return super()._on_step()
        finally:
            self.model = model

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        self._player.observe(locals_)
        super()._log_success_callback(locals_, globals_)


def as_vec_env(env: Any) -> VecEnv:
    if isinstance(env, VecEnv):
        return env
    return DummyVecEnv([lambda: Monitor(MultiAgentEnv(env)) if is_game(env) else env])


def is_training_env(model: Any, env: VecEnv) -> bool:
    """Whether playing ``env`` would move any of the envs that ``model`` learns from."""
    own = getattr(model, "env", None)
    return isinstance(own, VecEnv) and not _identities(own).isdisjoint(_identities(env))


def _identities(env: VecEnv) -> set[int]:
    innermost = env.unwrapped
    parts = [part.unwrapped for part in vars(innermost).get("envs", ())]
    return {id(getattr(part, "parallel_env", part)) for part in parts} | {id(innermost)}


class _Player:
    """Stands in for a model during one run of SB3's evaluation loop, and adds masks to its ``predict``."""

    def __init__(self, model: Any, env: VecEnv, use_masking: bool) -> None:
        self._model, self._env, self._use_masking = model, env, use_masking
        # Stock RecurrentPPO takes no masks, but our policies inside it do.
        owners = (model, getattr(model, "policy", model))
        self._takes_masks = next((o for o in owners if "action_masks" in option_names(o.predict)), None)
        self._reader: MaskReader | None = None
        self._last_step: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def observe(self, locals_: dict[str, Any]) -> None:
        self._last_step = locals_["dones"], locals_["infos"]

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        masks = self._masks(observation)
        if masks is None or self._takes_masks is None:
            return self._model.predict(observation, *args, **kwargs)
        return self._takes_masks.predict(observation, *args, **kwargs, action_masks=masks)

    def _masks(self, observation: Any) -> np.ndarray | None:
        if not self._use_masking:  # allow everything, or the policy would use a mask in the observation
            if isinstance(self._env.action_space, spaces.Box) or self._takes_masks is None:
                return None
            return np.ones((self._env.num_envs, MaskLayout(self._env.action_space).width), bool)
        if self._reader is None:  # the env has been reset by now
            self._reader = MaskReader(self._env)
            if self._reader.source is not None and self._takes_masks is None:
                warnings.warn(
                    f"The env has action masks, but {type(self._model).__name__}.predict takes none, so they are "
                    "not applied. Pass use_masking=False to accept that.",
                    stacklevel=2,
                )
        return self._reader.read(observation, *self._last_step)
