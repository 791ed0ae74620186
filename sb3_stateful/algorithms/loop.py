"""The loop of rollouts and updates, and the one that steps the envs: for every algorithm and every kind of env."""

from time import perf_counter
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from sb3_stateful.training.acting import Turn
from sb3_stateful.training.collector import Step
from sb3_stateful.training.on_device import Shown


class Experience(Protocol):
    """What differs between algorithms: when to stop, how to explore, and where a step is stored."""

    def begin_step(self, n_steps: int) -> bool:
        """Whether to take another step after ``n_steps``. If so, get ready for it."""

    def explore(self, turn: Turn) -> Turn: ...

    def shown(self, turn: Turn, env_actions: Any) -> dict[str, Any]:
        """The local variables of SB3's loop for this algorithm, beyond those that all have."""

    def store(self, turn: Turn, step: Step) -> None: ...


def learn(
    self: Any,
    total_timesteps: Any,
    callback: Any,
    log_interval: int | None,
    tb_log_name: str,
    reset_num_timesteps: bool,
    progress_bar: bool,
    resume: bool,
) -> None:
    """Callbacks read the local variables by SB3's names."""
    iteration = 0
    total_timesteps -= self.num_timesteps if resume else 0  # SB3 adds them again.
    arguments = callback, reset_num_timesteps, tb_log_name, progress_bar
    total_timesteps, callback = self._setup_learn(total_timesteps, *arguments)
    callback.on_training_start(locals(), globals())
    n_steps = _steps_to_catch_up(self) if resume else None
    with self._generators.in_use():
        while self._has_rollout or self.num_timesteps < total_timesteps:
            if not self._has_rollout:
                self._rollout_start = self.num_timesteps
                if not self._collect(callback, log_interval, n_steps):
                    break
            n_steps = None
            iteration += 1
            self._has_rollout = False
            self._learn_from_rollout(iteration, log_interval)
            self._rollout_start = self.num_timesteps
    callback.on_training_end()


def _steps_to_catch_up(model: Any) -> int | None:
    """If a stop cut a rollout short, the length of one that ends where one would have, so the run ends there too."""
    stride = model.n_envs * model.ranks.size
    n_steps = model._rollout_steps()
    if not n_steps or not (missing := (model._rollout_start - model.num_timesteps) // stride % n_steps):
        return None
    is_last = model.num_timesteps + missing * stride >= model._total_timesteps
    return missing if is_last else missing + n_steps  # A few steps are too little to learn from.


def begin_rollout(model: Any, callback: BaseCallback) -> None:
    model._has_rollout = False
    with model._generators.in_use(False):
        callback.on_rollout_start()


def end_rollout(model: Any, callback: BaseCallback) -> None:
    """A model that is saved from here on still has this rollout to learn from."""
    model._has_rollout = True
    with model._generators.in_use(False):
        callback.on_rollout_end()


def play(model: Any, envs: Any, experience: Experience, callback: BaseCallback) -> bool:
    """Return ``False`` if the callback asked to stop. That step is stored all the same.

    :param envs: The model's :class:`Collector`, or the :class:`OnDevice` that stands in for it.
    """
    acting = model.acting
    generators = model._generators
    timing = model.collector.timing
    is_on_host = envs is model.collector
    is_watched = type(callback) is not ConvertCallback or callback.callback is not None
    stride = model.n_envs * model.ranks.size
    acting.refresh()
    n_steps = 0
    go_on = True
    while go_on and experience.begin_step(n_steps):
        record = envs.current()
        masks = envs.masks(record)
        began = perf_counter()
        turn = experience.explore(acting.choose(record, masks))
        env_actions = acting.env_actions(turn, model.collector.env)
        timing.acting += perf_counter() - began

        step = envs.step(env_actions, turn.state)
        model.num_timesteps += stride
        if is_watched:
            began = perf_counter()
            model._shown = step.before if is_on_host else None
            callback.update_locals(_shown(turn, step, n_steps) | experience.shown(turn, env_actions))
            with generators.in_use(False):
                go_on = bool(callback.on_step())
            model._shown = None
            acting.refresh()
            timing.callbacks += perf_counter() - began
        else:
            generators.as_if_switched()
        if is_on_host:
            for env in np.flatnonzero(~step.played) if False in step.played.tolist() else ():
                step.infos[env].pop("episode", None)  # A VecMonitor takes a step that only resets for an episode.
            model._update_info_buffer(step.infos, step.dones)
        experience.store(turn, step)
        n_steps += 1
    return go_on


def _shown(turn: Turn, step: Step, n_steps: int) -> dict[str, Any]:
    """A step that only resets ends no episode."""
    dones: Any = step.dones & step.played
    return {
        "n_steps": n_steps,
        "action_masks": turn.masks,
        "new_obs": step.after.observations,
        "rewards": step.rewards,
        "dones": dones if isinstance(dones, np.ndarray) else dones.as_subclass(Shown),
        "infos": step.infos,
    }
