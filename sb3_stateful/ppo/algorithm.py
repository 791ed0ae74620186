"""PPO for policies with state."""

import math
import warnings
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_stateful._finite import running_statistics
from sb3_stateful._options import option_names, positive_int, reject_unknown
from sb3_stateful.policies.actor_critic import PolicyState
from sb3_stateful.policies.distributions import check_action_space
from sb3_stateful.policies.features import check_observation_space
from sb3_stateful.policies.firing import spikes_in
from sb3_stateful.policies.recurrent import MASKING_OFF, MASKING_ON, MASKING_UNSET, RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.ppo.buffer import ChunkBuffer
from sb3_stateful.ppo.chunks import Chunks, Minibatch
from sb3_stateful.ppo.collector import Collector
from sb3_stateful.ppo.loss import TERMS, LossSettings, mean_firing_rate, ppo_loss
from sb3_stateful.ppo.ranks import Ranks
from sb3_stateful.ppo.record import UpdateRecord
from sb3_stateful.ppo.saving import Saving
from sb3_stateful.ppo.sb3_contrib_policies import translate
from sb3_stateful.ppo.step import GuardedSteps

_KL = TERMS.index("approx_kl")


class StatefulPPO(Saving, Collector):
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
    bptt_steps: int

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
        self.bptt_steps = bptt_steps  # type: ignore[assignment]
        self.refresh_states = bptt_steps is not None if refresh_states is None else refresh_states
        self.firing_rate_coef = firing_rate_coef
        self._warned_layers: set[str] = set()
        super().__init__(**inherited)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        check_observation_space(env.observation_space)  # before SB3's own checks, which give no remedy
        check_action_space(env.action_space)
        return RecurrentPPO._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        self._ranks = Ranks(self.device)
        self.device = self._ranks.device
        if self._ranks.rank:
            self.verbose = 0
        self._setup_buffer()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.clip_range = FloatSchedule(self.clip_range)
        if self.clip_range_vf is not None:
            if not callable(self.clip_range_vf) and self.clip_range_vf <= 0:
                raise ValueError(
                    f"clip_range_vf must be above 0, or None for no clipping, but got {self.clip_range_vf}."
                )
            self.clip_range_vf = FloatSchedule(self.clip_range_vf)

        is_image = len(self.observation_space.shape or ()) == 3
        self.policy_class, self.policy_kwargs = translate(self.policy_class, self.policy_kwargs, is_image)
        spaces = (self.observation_space, self.action_space)
        self.policy = self.policy_class(*spaces, self.lr_schedule, use_sde=self.use_sde, **self.policy_kwargs).to(
            self.device
        )
        self._last_state = self.policy.initial_state(self.n_envs)
        if self._last_episode_starts is not None and len(self._last_episode_starts) != self.n_envs:
            self._last_obs = None  # loaded with another number of envs, so no episode can go on
        elif self._saved_state is not None:
            self._last_state = PolicyState(*self._saved_state).map(lambda part: torch.tensor(part, device=self.device))  # type: ignore[arg-type]

    def _setup_buffer(self) -> None:
        self.n_steps, self.n_epochs = (positive_int("n_steps", self.n_steps), positive_int("n_epochs", self.n_epochs))
        if self.batch_size is not None:
            self.batch_size = positive_int("batch_size", self.batch_size)
        if self.bptt_steps is None:
            self.bptt_steps = min(self.n_steps, self.batch_size or self.n_steps)
        if positive_int("bptt_steps", self.bptt_steps) > self.n_steps:
            warnings.warn(
                f"bptt_steps={self.bptt_steps} is cut to n_steps={self.n_steps}, since no gradient can leave its "
                "rollout. Raise n_steps to let it travel further.",
                stacklevel=2,
            )
        self.bptt_steps = min(int(self.bptt_steps), self.n_steps)
        if self.verbose and (not hasattr(self, "rollout_buffer") or self.rollout_buffer.bptt_steps != self.bptt_steps):
            print(f"Gradients travel back at most bptt_steps={self.bptt_steps} steps")
        self.rollout_buffer = ChunkBuffer(
            self.n_steps,
            self.observation_space,
            self.action_space,
            self.device,
            gae_lambda=self.gae_lambda,
            gamma=self.gamma,
            n_envs=self.n_envs,
            bptt_steps=self.bptt_steps,
        )

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed Python, NumPy, torch and the envs. Each rank of a distributed run gets seeds of its own."""
        if seed is None and self._ranks.size > 1:  # the script may have seeded every rank alike
            seed = int(np.random.randint(2**30))
        super().set_random_seed(None if seed is None else seed + self._ranks.rank * self.n_envs)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "StatefulPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> Self:
        """Train, with SB3's arguments.

        :param use_masking: Whether to find and apply the env's action masks.
        """
        self._use_masking = use_masking
        self._setup_buffer()  # its settings are attributes, which may have been changed
        self._ranks.join(self.policy, running_statistics(self._vec_normalize_env))
        shared = ("n_envs", "n_steps", "batch_size", "bptt_steps", "n_epochs", "target_kl", "num_timesteps")
        self._ranks.require_same({name: getattr(self, name) for name in shared} | {"total_timesteps": total_timesteps})
        if self._ranks.rank:
            self.set_logger(Logger(None, []))
        show_progress = progress_bar and self._ranks.rank == 0
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, show_progress)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback)
        return super()._init_callback([callback, _ProgressBar()]) if progress_bar else callback

    def train(self) -> None:
        """Update the policy on the rollout in the buffer."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        settings, record = self._loss_settings(), UpdateRecord(self._ranks)
        steps = GuardedSteps(self.policy.optimizer, self.max_grad_norm, self._ranks)
        self._run_epochs(settings, steps, record)
        steps.raise_if_any_was_skipped()
        record.log(self.logger, self._warned_layers)
        self._log_model(settings)
        has_masks = self.rollout_buffer.action_masks is not None
        self.policy.masking.fill_(MASKING_ON if has_masks else MASKING_UNSET if self._use_masking else MASKING_OFF)

    def _run_epochs(self, settings: LossSettings, steps: GuardedSteps, record: UpdateRecord) -> None:
        """Nothing in here waits for the device, unless ``target_kl`` is set."""
        chunks = Chunks(self.rollout_buffer, self.batch_size, self.normalize_advantage, self._ranks.total)
        for epoch in range(self.n_epochs):
            if epoch and self.refresh_states:
                chunks.refresh_states(self.policy)
            self._n_updates += 1
            record.start_epoch()
            for batch in chunks.epoch():
                loss, terms = self._replay(batch, settings, record)
                if self.target_kl is not None and self._ranks.total(terms[_KL]) > 1.5 * self.target_kl:
                    if self.verbose:
                        print(f"Stopping this update in epoch {epoch}: the KL divergence has passed its limit")
                    return
                steps.take(loss)

    def _replay(self, batch: Minibatch, settings: LossSettings, record: UpdateRecord) -> tuple[Tensor, Tensor]:
        distribution, values, _, stats = self.policy.unroll(batch.observations, batch.state, batch.starts, batch.masks)
        log_prob = distribution.log_prob(batch.actions)
        with torch.set_grad_enabled(settings.ent_coef != 0):
            entropy = distribution.entropy()
        loss, terms = ppo_loss(log_prob, entropy, values, batch, settings)
        spikes = spikes_in(stats)
        if self.firing_rate_coef:
            if not spikes:
                raise ValueError("firing_rate_coef needs a spiking actor. Use SpikingPolicy, or leave it at 0.")
            loss = loss + self.firing_rate_coef * mean_firing_rate(list(spikes.values()), batch.weights)
            terms = torch.cat([loss.detach().view(1), terms[1:]])
        record.add(terms, spikes, batch.weights)
        return loss, terms

    def _loss_settings(self) -> LossSettings:
        clip_range, clip_range_vf = (
            math.inf if schedule is None else FloatSchedule(schedule)(self._current_progress_remaining)
            for schedule in (self.clip_range, self.clip_range_vf)
        )
        return LossSettings(clip_range, clip_range_vf, self.ent_coef, self.vf_coef)

    def _log_model(self, settings: LossSettings) -> None:
        values, returns = self.rollout_buffer.values.ravel(), self.rollout_buffer.returns.ravel()
        self.logger.record("train/explained_variance", explained_variance(values, returns))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/clip_range", settings.clip_range)
        if self.clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", settings.clip_range_vf)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return the action and the state to pass next time. See :meth:`RecurrentPolicy.predict`."""
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)


class _ProgressBar(ProgressBarCallback):
    """SB3's bar counts this process's envs. This one counts those of every rank."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._first_step = self.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self._first_step - self.pbar.n)
        return True
