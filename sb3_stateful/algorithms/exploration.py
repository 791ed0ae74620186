"""The steps between two off-policy updates: how they explore, and how they reach replay."""

from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps

from sb3_stateful.algorithms.shown import Getters
from sb3_stateful.data.replay import ReplayBuffer
from sb3_stateful.training.acting import Turn
from sb3_stateful.training.collector import Step


class Exploration:
    """The :class:`Experience` of one call of ``collect_rollouts``, whose arguments it takes."""

    def __init__(
        self,
        model: Any,
        train_freq: TrainFreq,
        replay: ReplayBuffer,
        noise: ActionNoise | None,
        learning_starts: float,
        log_interval: int | None,
    ) -> None:
        self._model = model
        self._train_freq = train_freq
        self._replay: Any = replay
        self._noise: Any = noise
        self._learning_starts = learning_starts
        self._log_interval = log_interval
        self._bootstraps_at_time_limits = model.config.replay_buffer_kwargs.get("handle_timeout_termination", True)
        self.n_steps = 0
        self.n_episodes = 0

    def begin_step(self, n_steps: int) -> bool:
        return should_collect_more_steps(self._train_freq, n_steps, self.n_episodes)

    def explore(self, turn: Turn) -> Turn:
        """The warm-up chooses uniformly among legal actions. The state still moves on."""
        self._n_episodes_before = self.n_episodes
        if self._model.num_timesteps < self._learning_starts:
            return turn._replace(actions=self._random_actions(turn))
        return turn if self._noise is None else turn._replace(actions=self._with_noise(turn.actions))

    def _random_actions(self, turn: Turn) -> Any:
        team = self._model.game.team
        n_envs = len(turn.actions)
        masks = np.ones((n_envs, team.mask_width), bool) if turn.masks is None else turn.masks
        parts = [member.actions.random(n_envs, masks[:, member.masks]) for member in team.members]
        return np.concatenate(parts, 1, dtype=np.float32).astype(turn.actions.dtype)

    def _with_noise(self, actions: Any) -> Any:
        continuous = self._model.game.team.continuous
        actions = actions.copy()
        actions[:, continuous] = np.clip(actions[:, continuous] + self._noise(), -1, 1)
        return actions

    def shown(self) -> Getters:
        return {
            "env": lambda _: self._model.env,
            "replay_buffer": lambda _: self._replay,
            "train_freq": lambda _: self._train_freq,
            "action_noise": lambda _: self._noise,
            "learning_starts": lambda _: self._learning_starts,
            "actions": lambda moment: moment.env_actions,
            "buffer_actions": lambda moment: moment.turn.actions,
            "num_collected_steps": lambda moment: moment.n_steps + 1,
            "num_collected_episodes": lambda _: self._n_episodes_before,
        }

    def store(self, turn: Turn, step: Step) -> None:
        model = self._model
        self._add(turn, step)
        self.n_steps += 1
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()
        self._end_episodes(step)

    def _add(self, turn: Turn, step: Step) -> None:
        model = self._model
        outcomes = model._outcomes
        collector = model.collector
        before = outcomes.observed(step.before, turn.masks)
        after = outcomes.after(step, before, collector.masks(step.after), collector.mask_reader())
        goes_on = after.acting
        if not model.game.is_solo:
            goes_on = goes_on | model.game.by_agent(step.infos, "truncations")
        if not self._bootstraps_at_time_limits:
            goes_on = after.acting & ~step.dones[:, None]
        if step.played is not collector.all_played:
            before = before._replace(acting=before.acting & step.played[:, None])
        actions = turn.actions.reshape(len(goes_on), -1)
        self._replay.add(before, step.before.starts, actions, outcomes.rewards(step), after, goes_on, step.dones)

    def _end_episodes(self, step: Step) -> None:
        if True not in step.dones.tolist():
            return
        for env in np.flatnonzero(step.dones & step.played).tolist():
            self.n_episodes += 1
            if self._noise is not None:
                self._noise.reset(**{"indices": [env]} if self._model.n_envs > 1 else {})
            self._model._count_episodes(1, self._log_interval)
