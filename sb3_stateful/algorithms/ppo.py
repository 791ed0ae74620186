"""PPO for policies with state."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._options import Kwargs
from sb3_stateful._values import Maybe, Scheduled, Weight, rule
from sb3_stateful.algorithms import files
from sb3_stateful.algorithms.hosting import take_env
from sb3_stateful.algorithms.on_policy import OnPolicy, OnPolicyConfig
from sb3_stateful.algorithms.recommended.building import recommended
from sb3_stateful.algorithms.recommended.ppo import ppo_settings
from sb3_stateful.cores import Core
from sb3_stateful.envs.batched import as_vec_env, not_for_games, with_channels_first
from sb3_stateful.envs.games import Game
from sb3_stateful.networks.spiking import is_events
from sb3_stateful.policies.adding_memory import carry_over, options_with_memory
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.training.collector import Step
from sb3_stateful.training.novelty import Novelty
from sb3_stateful.training.schedules import progress_after

_weight = rule(Weight)


class PPOConfig(OnPolicyConfig):
    positional = (
        *OnPolicyConfig.positional,
        *("target_kl", "stats_window_size", "tensorboard_log", "policy_kwargs", "verbose", "seed", "device"),
        "_init_setup_model",
    )
    without_memory: ClassVar = {"n_steps": 2048, "batch_size": 64}
    novelty_coef: Scheduled[Weight] = 0.0
    rollout_buffer_class: Maybe[Any] = None
    rollout_buffer_kwargs: Kwargs = {}


class StatefulPPO(OnPolicy, RecurrentPPO):  # type: ignore[misc]
    """``sb3_contrib.RecurrentPPO`` for any core, with action masks and an explicit gradient length.

    It takes the arguments, policy names and ``policy_kwargs`` of RecurrentPPO, PPO and MaskablePPO. Under ``torchrun``
    it trains data-parallel.

    :param policy: :class:`RecurrentPolicy` or :class:`SpikingPolicy`, as a class or a name, or one of
        sb3-contrib's three LSTM policies. ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"`` have no memory,
        and take stock PPO's defaults of ``n_steps=2048`` and ``batch_size=64``.
    :param env: The env to learn from. Its action masks are found and used.
    :param normalize_advantage: With ``"running"``, advantages are divided by their spread over the last 32 rollouts or
        so, and not over the minibatch. A rollout that met no reward then teaches little, where it would teach noise.
    :param ent_coef: It may be a schedule, as ``learning_rate`` may.
    :param bptt_steps: How many steps a gradient can travel back. Memory itself lasts the whole episode.
        It defaults to ``min(n_steps, batch_size)``, and ``model.bptt_steps`` is the value in use.
        ``batch_size`` is rounded to whole chunks of this length.
    :param refresh_states: Whether to recompute the states at chunk starts before each epoch but the first,
        since they go stale as the weights move. It costs one more forward pass per epoch. By default it is
        on if ``bptt_steps`` is given, and off if not, as in sb3-contrib.
    :param novelty_coef: A reward for each observation that is new in its episode, as a share of the largest reward so
        far, or of 1 until there is one. It helps where rewards are rare and observations repeat exactly, as in a grid
        world. Give a schedule that falls to 0. Only the update sees it, so logged returns stay the env's.
    :param firing_rate_coef: The weight in the loss of a spiking actor's mean firing rate. Raising it trades
        return for fewer spikes.
    :param target_firing_rate: Spikes per neuron and tick to bring the actor down to. A further weight is then adjusted
        as it trains. A number is approached between 20% and 70% of the run, and a schedule is followed as it is.
    :param target_fan_in: How many inputs a neuron of the actor keeps, on average. The weakest weights are removed
        between 10% and 50% of the run. A list has a number or ``None`` for each of the actor's first Linear layers.
    :param cuda_graphs: Whether, on a GPU, to capture acting and the update as CUDA graphs.
    """

    algorithm_name = "StatefulPPO"
    Config = PPOConfig
    _flattens_images = True
    recommended = classmethod(recommended)
    _recommended_settings = staticmethod(ppo_settings)
    _recommended_envs = 16

    def _wrap_env(self, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:  # type: ignore[override]
        """Bins of events may look like an image with its channels last, but their first axis is time."""
        env = as_vec_env(env, monitor_wrapper)
        return env if is_events(self.policy_kwargs.get("encoder")) else with_channels_first(env)

    def _check_game(self, game: Game, env: VecEnv) -> None:
        if not game.is_solo:
            raise not_for_games("This env")

    def _setup_model(self) -> None:
        super()._setup_model()
        self._novelty = Novelty(self.n_envs)

    def _bonus(self, n_steps: int) -> Callable[[Step], np.ndarray] | None:
        """Its schedule is asked for the progress of the update that will learn from it."""
        end = self.num_timesteps + n_steps * self.n_envs * self.ranks.size
        progress = progress_after(self.num_timesteps, end, self._total_timesteps)
        coef = _weight("novelty_coef", FloatSchedule(self.config.novelty_coef)(progress))
        return functools.partial(self._novelty.bonus, coef=coef) if coef else None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_novelty"]

    def _saved_parts(self, include: set[str]) -> dict[str, Any]:
        return super()._saved_parts(include) | {"novelty": vars(self._novelty)}

    def _restore_parts(self, data: Mapping[str, Any]) -> None:
        super()._restore_parts(data)
        if (saved := data.get("novelty")) is not None:
            self._novelty.largest_reward = saved["largest_reward"]
            if len(saved["seen"]) == self.n_envs:
                self._novelty.seen = saved["seen"]

    def with_memory(self, core: str | type[Core] = "gru", core_kwargs: dict[str, Any] | None = None) -> Self:
        """A new model that has memory, and at first acts exactly as this one does, which must have none.

        It has this model's env, settings and count of steps, and a new optimiser. Its actor and its critic each get a
        core, whose output their first layer reads beside its old input, with weights that start at 0.

        :param core: As in :class:`RecurrentPolicy`, and so is ``core_kwargs``.
        """
        model = files.unbuilt_twin(self)
        model.config.policy_kwargs = options_with_memory(self.policy, core, core_kwargs)
        model.policy_class = RecurrentPolicy
        if self.env is not None:
            take_env(model, self.env)
        model._setup_model()
        carry_over(self.policy, model.policy)
        if self._custom_logger:
            model.set_logger(self.logger)
        return model

    @property
    def _last_lstm_states(self) -> Any:
        """The state, as ``RecurrentPPO`` holds it."""
        record = self._shown or self.collector.record
        state = self.policy.initial_state(self.n_envs) if record is None else record.state
        return self.policy.lstm_actor.packed(state, torch.empty(self.n_envs, device=self.device))

    @_last_lstm_states.setter
    def _last_lstm_states(self, lstm_states: Any) -> None:
        if lstm_states is not None and (record := self.collector.record) is not None:
            self.collector.record = record._replace(state=self.policy.lstm_actor.unpacked(*lstm_states))
