"""PPO for policies with state."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sb3_stateful._options import option_defaults, option_names, reject_unknown
from sb3_stateful.algorithms.base import timed_update
from sb3_stateful.algorithms.on_policy import OnPolicy, is_feed_forward
from sb3_stateful.algorithms.ppo_log import UpdateLog
from sb3_stateful.algorithms.ppo_loss import TERMS, LossSettings, ppo_loss
from sb3_stateful.compat.sb3_contrib_policies import MASKABLE, translate
from sb3_stateful.cores import Core
from sb3_stateful.cores.spikes import firing_rate, spikes_in
from sb3_stateful.data.chunks import Minibatch
from sb3_stateful.envs.batched import for_one_agent
from sb3_stateful.networks.heads import PolicyOutput
from sb3_stateful.networks.sequences import SequenceBatch, SequenceOutput
from sb3_stateful.policies.adding_memory import carry_over, options_with_memory
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.training.firing_penalty import NOT_SPIKING
from sb3_stateful.training.steps import GuardedSteps

_KL = TERMS.index("approx_kl")


class _Default(int):
    """A default of RecurrentPPO's, which gives way to stock PPO's for a policy without memory."""


_RECURRENT_DEFAULT = _Default(128)


class StatefulPPO(OnPolicy, RecurrentPPO):  # type: ignore[misc]
    """``sb3_contrib.RecurrentPPO`` for any core, with action masks and an explicit gradient length.

    It takes the arguments, policy names and ``policy_kwargs`` of RecurrentPPO, PPO and MaskablePPO. Under ``torchrun``
    it trains data-parallel.

    :param policy: :class:`RecurrentPolicy` or :class:`SpikingPolicy`, as a class or a name, or one of
        sb3-contrib's three LSTM policies. ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"`` have no memory,
        and take stock PPO's defaults of ``n_steps=2048`` and ``batch_size=64``.
    :param env: The env to learn from. Its action masks are found and used.
    :param bptt_steps: How many steps a gradient can travel back. Memory itself lasts the whole episode.
        It defaults to ``min(n_steps, batch_size)``, and ``model.bptt_steps`` is the value in use.
        ``batch_size`` is rounded to whole chunks of this length.
    :param refresh_states: Whether to recompute the states at chunk starts before each epoch but the first,
        since they go stale as the weights move. It costs one more forward pass per epoch. By default it is
        on if ``bptt_steps`` is given, and off if not, as in sb3-contrib.
    :param firing_rate_coef: The weight in the loss of a spiking actor's mean firing rate. Raising it trades
        return for fewer spikes.
    :param target_firing_rate: Spikes per neuron and tick to bring the actor down to. A further weight is then adjusted
        as it trains. A number is approached between 20% and 70% of the run, and a schedule is followed as it is.
    :param cuda_graphs: Whether, on a GPU, to capture acting and the update as CUDA graphs.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        **PPO.policy_aliases,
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
        n_steps: int = _RECURRENT_DEFAULT,
        batch_size: int | None = _RECURRENT_DEFAULT,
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
        target_firing_rate: float | Schedule | None = None,
        cuda_graphs: bool = False,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        inherited = {name: value for name, value in locals().items() if name in option_names(RecurrentPPO)}
        reject_unknown("StatefulPPO", unknown, option_names(StatefulPPO))
        if isinstance(policy, str) and policy not in self.policy_aliases:
            raise ValueError(f"The policy name must be one of {list(self.policy_aliases)}, but got {policy!r}.")
        self.bptt_steps, self.refresh_states, self.cuda_graphs = bptt_steps, refresh_states, cuda_graphs
        self.firing_rate_coef, self.target_firing_rate = firing_rate_coef, target_firing_rate
        if is_feed_forward(self.policy_aliases[policy] if isinstance(policy, str) else policy):
            stock = option_defaults(PPO)
            inherited |= {name: stock[name] for name, value in inherited.items() if isinstance(value, _Default)}
        super().__init__(**inherited | {"_init_setup_model": False})
        self.rollout_buffer_class, self.rollout_buffer_kwargs = rollout_buffer_class, rollout_buffer_kwargs or {}
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return for_one_agent(env, verbose, monitor_wrapper)

    def _make_policy(self) -> RecurrentPolicy:
        if (options := translate(self.policy_class, self.policy_kwargs, self.observation_space)) is not None:
            self.policy_class = FeedForwardPolicy if is_feed_forward(self.policy_class) else RecurrentPolicy
            self.policy_kwargs = options
        spaces = (self.observation_space, self.action_space)
        return self.policy_class(*spaces, self.lr_schedule, use_sde=self.use_sde, **self.policy_kwargs)  # type: ignore[return-value]

    def _restore(self, data: dict[str, Any]) -> None:
        super()._restore(data)
        if data["policy_class"] in MASKABLE:
            self.policy.masking.fill_(1)

    def with_memory(self, core: str | type[Core] = "gru", core_kwargs: dict[str, Any] | None = None) -> Self:
        """A new model that has memory, and at first acts exactly as this one does, which must have none.

        It has this model's env, settings and count of steps, and a new optimiser. Its actor and its critic each get a
        core, whose output their first layer reads beside its old input, with weights that start at 0.

        :param core: As in :class:`RecurrentPolicy`, and so is ``core_kwargs``.
        """
        left_out = {*self._excluded_save_params(), "_custom_logger"}
        data = copy.deepcopy({name: value for name, value in vars(self).items() if name not in left_out})
        data |= {"policy_class": RecurrentPolicy, "policy_kwargs": options_with_memory(self.policy, core, core_kwargs)}
        model = self._from_data(data, self.env, self.device, {}, {})
        carry_over(self.policy, model.policy)
        if self._custom_logger:
            model.set_logger(self.logger)
        return model

    def extra_loss(self, batch: SequenceBatch, output: SequenceOutput) -> Tensor | None:
        """Override this to add a scalar to each minibatch's loss. It is logged as ``train/extra_loss``.

        A layer that it needs is trained and saved if it is an attribute of the policy.

        :param batch: Its ``observations``, ``actions``, ``episode_starts``, ``action_masks``, ``returns``,
            ``advantages`` and ``weights``, each ``[T, B, ...]``. A mean over the batch is ``(x * weights).sum()``,
            which leaves out the rows that only fill it.
        :param output: What :meth:`RecurrentPolicy.evaluate_sequence` gives for that batch.
        """
        return None

    @timed_update
    def train(self) -> None:
        """Update the policy on the rollout in the buffer. Only ``target_kl`` makes a minibatch wait for the device."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        has_masks = self.last_rollout().action_masks is not None
        self.policy.masking.fill_(1 if has_masks else 0 if self.use_masking else -1)
        settings, log = self._loss_settings(), UpdateLog(self._ranks)
        steps = GuardedSteps(self.policy.optimizer, self.max_grad_norm, self._ranks, policy=self.policy)
        loss_of = None
        for epoch, batch in self._minibatches():
            loss_of = loss_of or self._loss_function(batch, settings, steps)
            (loss, terms, spikes), gradients = loss_of(batch)
            log.add(epoch, terms, spikes, batch.weights)
            if self.target_kl is not None and self._ranks.total(terms[_KL]) > 1.5 * self.target_kl:
                if self.verbose:
                    print(f"Stopping this update in epoch {epoch}: the KL divergence has passed its limit")
                break
            steps.take(loss, gradients)
        steps.raise_if_any_was_skipped()
        log.log(self.logger, self._firing_rates)
        self._log_model(settings)
        self._steer_firing(log.mean_firing_rate, len(log))
        self._update_normalizer()

    def _loss_function(self, example: Minibatch, settings: LossSettings, steps: GuardedSteps) -> Callable[..., Any]:
        """From a minibatch to what :meth:`_loss` gives, and the gradients too if a plan can compute them."""
        obstacle = "extra_loss runs in torch" if self._has_extra_loss else steps.obstacle
        scheduled = torch.tensor(settings, dtype=torch.float64), self._firing_weights(1)  # These are a plan's inputs.
        key = self.ent_coef == 0, self._penalizes_firing, torch.get_num_threads()
        job = self.policy.planner.differentiation(
            self.policy, self._loss, steps.trained, (example, *scheduled), key, obstacle
        )
        return lambda batch: job(batch, *scheduled)

    def _loss(
        self, batch: Minibatch, settings: Tensor, firing_weight: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The loss, its :data:`TERMS` followed by any extra loss, and the actor's spikes by layer."""
        output = self.policy.unroll(batch.observations, batch.state, batch.starts, batch.masks)
        distribution, values, _, actor = output
        log_prob = distribution.log_prob(batch.actions)
        with torch.set_grad_enabled(self.ent_coef != 0):
            entropy = distribution.entropy()
        loss, terms = ppo_loss(log_prob, entropy, values, batch, settings)
        spikes = spikes_in(actor.stats)
        if self._penalizes_firing:
            if not spikes:
                raise ValueError(NOT_SPIKING)
            loss = loss + firing_weight.to(loss, non_blocking=True)[0] * firing_rate(spikes.values(), batch.weights)
            terms = torch.cat([loss.detach().view(1), terms[1:]])
        if self._has_extra_loss:
            loss = loss + (extra := self._checked_extra_loss(batch, output, log_prob))
            terms = torch.cat([loss.detach().view(1), terms[1:], extra.detach().view(1)])
        return loss, terms, spikes

    @property
    def _has_extra_loss(self) -> bool:
        return getattr(self.extra_loss, "__func__", None) is not StatefulPPO.extra_loss

    def _checked_extra_loss(self, batch: Minibatch, output: PolicyOutput, log_prob: Tensor) -> Tensor:
        shape = batch.starts.shape
        columns = (batch.observations, self.policy.to_env(batch.actions), batch.starts.flatten().to(self.device))
        columns += (batch.weights, batch.masks, batch.returns, batch.advantages)  # type: ignore[assignment]
        sequences = SequenceBatch(*tree_map_only(Tensor, lambda rows: rows.unflatten(0, shape), columns))
        extra = self.extra_loss(
            sequences, self.policy.as_sequence(output, shape)._replace(log_prob=log_prob.view(shape))
        )
        if extra is None:
            return log_prob.new_zeros(())
        if not isinstance(extra, Tensor) or extra.numel() != 1:
            received = f"shape {list(extra.shape)}" if isinstance(extra, Tensor) else repr(extra)
            raise ValueError(
                f"extra_loss must return a tensor with one element, or None, but gave {received}. For a loss x of "
                "shape [T, B], return (x * batch.weights).sum()."
            )
        return extra.reshape(())

    def _loss_settings(self) -> LossSettings:
        schedules: tuple[Any, ...] = (self.clip_range, self.clip_range_vf)
        ranges = (math.inf if each is None else each(self._current_progress_remaining) for each in schedules)
        return LossSettings(*ranges, ent_coef=self.ent_coef, vf_coef=self.vf_coef)  # type: ignore[misc]

    def _log_model(self, settings: LossSettings) -> None:
        rollout = self.last_rollout()
        values, returns = (
            torch.as_tensor(each).numpy(force=True)[rollout.played] for each in (rollout.values, rollout.returns)
        )
        self.logger.record("train/explained_variance", explained_variance(values, returns))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/clip_range", settings.clip_range)
        if self.clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", settings.clip_range_vf)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())
