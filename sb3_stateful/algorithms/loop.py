"""The loop of rollouts and updates, and the one that steps the envs: for every algorithm and every kind of env."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from sb3_stateful.algorithms.shown import Getters, Locals
from sb3_stateful.envs.batched import innermost
from sb3_stateful.envs.local import quickened
from sb3_stateful.training.acting import Turn
from sb3_stateful.training.collector import Step
from sb3_stateful.training.on_device import Shown


@dataclass(slots=True)
class Moment:
    """The step that a callback is told of."""

    n_steps: int
    turn: Turn
    env_actions: Any
    step: Step


class Experience(Protocol):
    """What differs between algorithms: when to stop, how to explore, and where a step is stored."""

    def begin_step(self, n_steps: int) -> bool:
        """Whether to take another step after ``n_steps``. If so, get ready for it."""

    def explore(self, turn: Turn) -> Turn: ...

    def shown(self) -> Getters:
        """The local variables of SB3's loop for this algorithm, beyond those that all have, from a :class:`Moment`."""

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
    callback.on_training_start(Locals(locals()), globals())
    n_steps = _steps_to_catch_up(self) if resume else None
    with self._generators.in_use(), quickened(innermost(self.env)):
        while self._has_rollout or self.num_timesteps < total_timesteps:
            if not self._has_rollout:
                self._rollout_start = self.num_timesteps
                self._lateness = 0 if n_steps is None else -n_steps % self._rollout_steps()
                if not self._collect(callback, log_interval, n_steps):
                    break
            n_steps = None
            iteration += 1
            self._has_rollout = False
            self._learn_from_rollout(iteration, log_interval)
            self._rollout_start = self.num_timesteps
            self._lateness = 0
        self._catch_up()
    callback.on_training_end()


def _steps_to_catch_up(model: Any) -> int | None:
    """If a stop cut a rollout short, the length of one that ends where one would have, so the run ends there too."""
    stride = model.n_envs * model.ranks.size
    n_steps = model._rollout_steps()
    n_taken = (model.num_timesteps - model._rollout_start) // stride + model._lateness
    if not n_steps or not (missing := -n_taken % n_steps):
        return None
    is_last = model.num_timesteps + missing * stride >= model._total_timesteps
    return missing if is_last else missing + n_steps  # A few steps are too little to learn from.


def _is_watched(callback: BaseCallback) -> bool:
    return type(callback) is not ConvertCallback or callback.callback is not None


def begin_rollout(model: Any, callback: BaseCallback) -> None:
    model._has_rollout = False
    _tell(model, callback, callback.on_rollout_start)


def end_rollout(model: Any, callback: BaseCallback) -> None:
    """A model that is saved from here on still has this rollout to learn from."""
    model._has_rollout = True
    _tell(model, callback, callback.on_rollout_end)


def _tell(model: Any, callback: BaseCallback, event: Callable[[], None]) -> None:
    model._generators.aside(event) if _is_watched(callback) else model._generators.as_if_switched()


def play(model: Any, envs: Any, experience: Experience, callback: BaseCallback) -> bool:
    """Return ``False`` if the callback asked to stop. That step is stored all the same.

    :param envs: The model's :class:`Collector`, or the :class:`OnDevice` that stands in for it.
    """
    acting = model.acting
    generators = model._generators
    timing = model.collector.timing
    is_on_host = envs is model.collector
    if is_watched := _is_watched(callback):
        shown = callback.locals if type(callback.locals) is Locals else Locals()
        getters = {**_SHOWN, **experience.shown()}
    stride = model.n_envs * model.ranks.size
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
            shown.show(getters, Moment(n_steps, turn, env_actions, step))
            callback.update_locals(shown)
            go_on = bool(generators.aside(callback.on_step))
            model._shown = None
            timing.callbacks += perf_counter() - began
        else:
            generators.as_if_switched()
        if is_on_host:
            for env in () if step.played is envs.all_played else np.flatnonzero(~step.played):
                step.infos[env].pop("episode", None)  # A VecMonitor takes a step that only resets for an episode.
            model._update_info_buffer(step.infos, step.dones)
        experience.store(turn, step)
        n_steps += 1
    return go_on


def _dones(step: Step) -> Any:
    """A step that only resets ends no episode."""
    dones: Any = step.dones & step.played
    return dones if isinstance(dones, np.ndarray) else dones.as_subclass(Shown)


_SHOWN: Getters = {
    "n_steps": attrgetter("n_steps"),
    "action_masks": attrgetter("turn.masks"),
    "new_obs": attrgetter("step.after.observations"),
    "rewards": attrgetter("step.rewards"),
    "dones": lambda moment: _dones(moment.step),
    "infos": attrgetter("step.infos"),
}
