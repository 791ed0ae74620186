"""PPO for policies with state."""

import math
from typing import Any, ClassVar

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_stateful._options import option_names, reject_unknown
from sb3_stateful.algorithms.on_policy import OnPolicy
from sb3_stateful.algorithms.ppo_log import UpdateLog
from sb3_stateful.algorithms.ppo_loss import TERMS, LossSettings, mean_firing_rate, ppo_loss
from sb3_stateful.compat.sb3_contrib_policies import translate
from sb3_stateful.data.chunks import Minibatch
from sb3_stateful.envs.batched import for_one_agent
from sb3_stateful.networks.spiking import spikes_in
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.training.steps import GuardedSteps

_KL = TERMS.index("approx_kl")


class StatefulPPO(OnPolicy, RecurrentPPO):  # type: ignore[misc]
    """``sb3_contrib.RecurrentPPO`` for any core, with action masks and an explicit gradient length.

    It takes all of RecurrentPPO's arguments, policy names and ``policy_kwargs``. Under ``torchrun`` it
    trains data-parallel.

    :param policy: :class:`RecurrentPolicy` or :class:`SpikingPolicy`, as a class or a name, or one of
        sb3-contrib's three LSTM policies.
    :param env: The env to learn from. Its action masks are found and used.
    :param bptt_steps: How many steps a gradient can travel back. Memory itself lasts the whole episode.
        It defaults to ``min(n_steps, batch_size)``, and ``model.bptt_steps`` is the value in use.
        ``batch_size`` is rounded to whole chunks of this length.
    :param refresh_states: Whether to recompute the states at chunk starts before each epoch but the first,
        since they go stale as the weights move. It costs one more forward pass per epoch. By default it is
        on if ``bptt_steps`` is given, and off if not, as in sb3-contrib.
    :param firing_rate_coef: The weight in the loss of a spiking actor's mean firing rate. Raising it trades
        return for fewer spikes.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        **RecurrentPPO.policy_aliases,
        "RecurrentPolicy": RecurrentPolicy,
        "SpikingPolicy": SpikingPolicy,
    }
    algorithm_name = "StatefulPPO"

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int | None = 128,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        bptt_steps: int | None = None,
        refresh_states: bool | None = None,
        firing_rate_coef: float = 0.0,
        **unknown: Any,
    ) -> None:
        inherited = {name: value for name, value in locals().items() if name in option_names(RecurrentPPO)}
        reject_unknown("StatefulPPO", unknown, option_names(StatefulPPO))
        if isinstance(policy, str) and policy not in self.policy_aliases:
            raise ValueError(f"The policy name must be one of {list(self.policy_aliases)}, but got {policy!r}.")
        self.bptt_steps, self.refresh_states, self.firing_rate_coef = bptt_steps, refresh_states, firing_rate_coef
        super().__init__(**inherited)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return for_one_agent(env, verbose, monitor_wrapper)

    def _make_policy(self) -> RecurrentPolicy:
        if (options := translate(self.policy_class, self.policy_kwargs, self.observation_space)) is not None:
            self.policy_class, self.policy_kwargs = RecurrentPolicy, options
        spaces = (self.observation_space, self.action_space)
        return self.policy_class(*spaces, self.lr_schedule, use_sde=self.use_sde, **self.policy_kwargs)  # type: ignore[return-value]

    def train(self) -> None:
        """Update the policy on the rollout in the buffer. Only ``target_kl`` makes a minibatch wait for the device."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        has_masks = self.rollout_buffer.action_masks is not None
        self.policy.masking.fill_(1 if has_masks else 0 if self.use_masking else -1)
        settings, log = self._loss_settings(), UpdateLog(self._ranks)
        steps = GuardedSteps(self.policy.optimizer, self.max_grad_norm, self._ranks)
        for epoch, batch in self._minibatches():
            loss, terms, spikes = self._loss(batch, settings)
            log.add(epoch, terms, spikes, batch.weights)
            if self.target_kl is not None and self._ranks.total(terms[_KL]) > 1.5 * self.target_kl:
                if self.verbose:
                    print(f"Stopping this update in epoch {epoch}: the KL divergence has passed its limit")
                break
            steps.take(loss)
        steps.raise_if_any_was_skipped()
        log.log(self.logger, self._firing_rates)
        self._log_model(settings)

    def _loss(self, batch: Minibatch, settings: LossSettings) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The loss, its :data:`TERMS`, and the actor's spikes by layer."""
        distribution, values, _, actor = self.policy.unroll(batch.observations, batch.state, batch.starts, batch.masks)
        log_prob = distribution.log_prob(batch.actions)
        with torch.set_grad_enabled(settings.ent_coef != 0):
            entropy = distribution.entropy()
        loss, terms = ppo_loss(log_prob, entropy, values, batch, settings)
        spikes = spikes_in(actor.stats)
        if self.firing_rate_coef:
            if not spikes:
                raise ValueError("firing_rate_coef needs a spiking actor. Use SpikingPolicy, or leave it at 0.")
            loss = loss + self.firing_rate_coef * mean_firing_rate(list(spikes.values()), batch.weights)
            terms = torch.cat([loss.detach().view(1), terms[1:]])
        return loss, terms, spikes

    def _loss_settings(self) -> LossSettings:
        schedules: tuple[Any, ...] = (self.clip_range, self.clip_range_vf)
        ranges = (math.inf if each is None else each(self._current_progress_remaining) for each in schedules)
        return LossSettings(*ranges, ent_coef=self.ent_coef, vf_coef=self.vf_coef)  # type: ignore[misc]

    def _log_model(self, settings: LossSettings) -> None:
        values, returns = self.rollout_buffer.values.ravel(), self.rollout_buffer.returns.ravel()
        self.logger.record("train/explained_variance", explained_variance(values, returns))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/clip_range", settings.clip_range)
        if self.clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", settings.clip_range_vf)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())
