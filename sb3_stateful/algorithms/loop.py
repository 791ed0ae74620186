"""The one loop that steps the envs: for arrays and tensors, one agent or many, on policy or off."""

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


def play(model: Any, envs: Any, experience: Experience, callback: BaseCallback) -> bool:
    """Return ``False`` if the callback asked to stop. That step is stored all the same.

    :param envs: The model's :class:`Collector`, or the :class:`OnDevice` that stands in for it.
    """
    acting = model.acting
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
            go_on = bool(callback.on_step())
            model._shown = None
            acting.refresh()
            timing.callbacks += perf_counter() - began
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
