"""PPO for policies with state."""

import copy
import warnings
from functools import partial
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from sb3_stateful._options import option_defaults, option_names, reject_unknown
from sb3_stateful.algorithms.base import is_watching, timed_update
from sb3_stateful.algorithms.on_policy import OnPolicy, is_feed_forward
from sb3_stateful.algorithms.ppo_update import PPOUpdate
from sb3_stateful.algorithms.recommended import N_ENVS, recommended_settings
from sb3_stateful.compat.buffers import MirroredBuffer
from sb3_stateful.compat.recurrent_ppo import warn_of_overrides
from sb3_stateful.compat.sb3_contrib_policies import MASKABLE, translate
from sb3_stateful.cores import Core
from sb3_stateful.cores.states import PolicyState
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.envs.batched import copies_of, for_one_agent
from sb3_stateful.networks.inference import Decision, decider, look_ahead
from sb3_stateful.networks.sequences import SequenceBatch, SequenceOutput
from sb3_stateful.plans.transfer import to_device
from sb3_stateful.policies.adding_memory import carry_over, options_with_memory
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.training.collector import Record, Step
from sb3_stateful.training.device_rollout import DeviceRollout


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
    policy: RecurrentPolicy
    rollout_buffer: RolloutBuffer
    """Ours is a :class:`ChunkBuffer`, but a user may put one of SB3's or sb3-contrib's in its place."""
    _mirror: MirroredBuffer | None = None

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
        self.bptt_steps, self.refresh_states, self.cuda_graphs = bptt_steps, refresh_states, cuda_graphs
        self.firing_rate_coef, self.target_firing_rate = firing_rate_coef, target_firing_rate
        if is_feed_forward(self._class_of(policy)):
            stock = option_defaults(PPO)
            inherited |= {name: stock[name] for name, value in inherited.items() if isinstance(value, _Default)}
        super().__init__(**inherited | {"_init_setup_model": False})
        self.rollout_buffer_class, self.rollout_buffer_kwargs = rollout_buffer_class, rollout_buffer_kwargs or {}
        if _init_setup_model:
            self._setup_model()

    @classmethod
    def recommended(cls, policy: str | type[BasePolicy], env: Any, **overrides: Any) -> Self:
        """A model with settings that learn most small tasks. With ``verbose=1``, it prints them.

        They follow from the policy, its core, the spaces and the number of envs. The learning rate falls to 0 over
        each call of ``learn``.

        :param policy: As in the constructor.
        :param env: An env's id or a function that makes one, of which ``n_envs=16`` are made, or a vector env.
        :param overrides: ``n_envs``, or the constructor's arguments. Each replaces only what it names, and so does
            each entry of ``policy_kwargs``, at any depth.
        """
        reject_unknown(
            "StatefulPPO.recommended", overrides, ["n_envs", *option_defaults(cls), *option_defaults(StatefulPPO)]
        )
        env = copies_of(env, overrides.pop("n_envs", None), N_ENVS)
        settings = recommended_settings(cls._class_of(policy), env.action_space, env.num_envs, overrides)
        model = cls(policy, env, **settings)
        if model.verbose:
            arguments = "".join(f"    {name}={value!r},\n" for name, value in settings.items())
            name = repr(policy) if isinstance(policy, str) else policy.__name__
            print(f"{cls.__name__}(\n    {name},\n    env,  # n_envs={env.num_envs}\n{arguments})")
        return model

    @classmethod
    def _class_of(cls, policy: str | type[BasePolicy]) -> type[BasePolicy]:
        if isinstance(policy, str) and policy not in cls.policy_aliases:
            raise ValueError(f"The policy name must be one of {list(cls.policy_aliases)}, but got {policy!r}.")
        return cls.policy_aliases[policy] if isinstance(policy, str) else policy

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return for_one_agent(env, verbose, monitor_wrapper)

    def _build(self) -> None:
        super()._build()
        spaces = (self.observation_space, self.action_space)
        settings: dict[str, Any] = {"gae_lambda": self.gae_lambda, "gamma": self.gamma, "n_envs": self.n_envs}
        settings |= self.rollout_buffer_kwargs if self.rollout_buffer_class else {"bptt_steps": self.bptt_steps}
        self.rollout_buffer = (self.rollout_buffer_class or ChunkBuffer)(self.n_steps, *spaces, self.device, **settings)
        self.policy = self._make_policy().to(self.device)
        warn_of_overrides(self.policy)

    def _make_policy(self) -> RecurrentPolicy:
        if (options := translate(self.policy_class, self.policy_kwargs, self.observation_space)) is not None:
            self.policy_class = FeedForwardPolicy if is_feed_forward(self.policy_class) else RecurrentPolicy
            self.policy_kwargs = options
        spaces = (self.observation_space, self.action_space)
        return self.policy_class(*spaces, self.lr_schedule, use_sde=self.use_sde, **self.policy_kwargs)  # type: ignore[return-value]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_mirror"]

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

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        self._warn_of_layers_outside_the_policy()
        return super()._setup_learn(*args, **kwargs)

    def _warn_of_layers_outside_the_policy(self) -> None:
        optimizers = (each for each in (self.policy.optimizer, *vars(self).values()) if isinstance(each, Optimizer))
        trained = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
        for name, layer in vars(self).items():
            weights = layer.parameters() if isinstance(layer, nn.Module) and name != "policy" else ()
            if any(each.requires_grad and each not in trained for each in weights):
                warnings.warn(
                    f"No optimiser trains model.{name}. To have it trained and saved, make it model.policy.{name}. If "
                    "it is meant to stay as it is, call its requires_grad_(False).",
                    stacklevel=6,
                )

    # Collecting

    def _begin_rollout(self, rollout_buffer: RolloutBuffer, n_steps: int) -> ChunkBuffer:
        buffer = self._chunk_buffer(rollout_buffer)
        buffer.buffer_size, buffer.bptt_steps = n_steps, min(self.bptt_steps, n_steps)
        buffer.reset()
        return buffer

    def _play_rollout(self, buffer: ChunkBuffer, callback: BaseCallback) -> bool:
        return (self._fill_on_device if self._stays_on_device(buffer) else self._fill)(buffer, callback)

    def _finish_rollout(self, buffer: ChunkBuffer, callback: BaseCallback) -> None:
        last = self.collector.current()
        values = self._values(last.observations, last.state).unsqueeze(1)
        buffer.compute_returns_and_advantage(values, last.starts)
        if is_feed_forward(self.policy_class):  # Stock PPO shows these, and RecurrentPPO does not.
            callback.update_locals({"values": values, "n_steps": buffer.buffer_size})

    def _chunk_buffer(self, buffer: RolloutBuffer) -> ChunkBuffer:
        if isinstance(buffer, ChunkBuffer):
            return buffer
        if self._mirror is None or self._mirror.theirs is not buffer:
            self._mirror = MirroredBuffer(buffer, self.policy.packed, self.bptt_steps)
        return self._mirror

    def _fill(self, buffer: ChunkBuffer, callback: BaseCallback) -> bool:
        collector, policy, decide, is_watched = self.collector, self.policy, None, is_watching(callback)
        record = collector.current()
        for n_steps in range(buffer.buffer_size):
            masks, began = collector.masks(record), perf_counter()
            if self._needs_new_noise(n_steps):
                self.policy.reset_noise(self.n_envs)
            if decide is None or is_watched:
                decide = decider(policy, record.observations, record.state, record.starts, masks)
            actions, values, log_probs, state = decision = decide(
                record.observations, record.state, record.starts, masks
            )
            env_actions = policy.env_actions(actions)
            collector.timing.acting += perf_counter() - began

            step = collector.step(env_actions, state)
            self.num_timesteps += buffer.n_envs * self.ranks.size
            if not self._report(step, callback, partial(self._locals, step, decision, env_actions, masks, n_steps)):
                return False
            rewards, following = step.rewards, collector.current() if is_watched else step.after
            if True in following.starts.tolist():
                rewards, buffer.played[n_steps] = self._bootstrapped(step, following), step.played
            buffer.add(record.observations, actions, rewards, record.starts, values, log_probs, masks, record.state)
            record = following
        return True

    def _stays_on_device(self, buffer: ChunkBuffer) -> bool:
        self.collector.current()  # Only a reset shows whether the env gives tensors.
        return DeviceRollout.serves(self.collector.env, self.device) and not isinstance(buffer, MirroredBuffer)

    def _fill_on_device(self, buffer: ChunkBuffer, callback: BaseCallback) -> bool:
        """:meth:`_fill` for an env that gives tensors. Callbacks find tensors among the locals."""
        rollout, go_on = DeviceRollout(self.collector, self.policy, self.gamma, buffer.bptt_steps), True
        for n_steps in range(buffer.buffer_size):
            if self._needs_new_noise(n_steps):
                self.policy.reset_noise(self.n_envs)
            shown = rollout.step()
            self.num_timesteps += buffer.n_envs * self.ranks.size
            if is_watching(callback):
                callback.update_locals(shown | {"n_steps": n_steps})
                if not (go_on := callback.on_step()):
                    break
        self._update_info_buffer(rollout.finish(buffer))
        return go_on

    def _locals(self, step: Step, decision: Decision, env_actions: Any, masks: Any, n_steps: int) -> dict[str, Any]:
        """What callbacks find among the local variables of sb3-contrib's loop."""
        arrays = step.before.observations, step.before.starts, decision.values[:, None], decision.log_probs
        obs, starts, values, log_probs = to_device(arrays, self.device)
        return {
            "n_steps": n_steps,
            "obs_tensor": obs,
            "episode_starts": starts.float(),
            "action_masks": masks,
            "actions": decision.actions,
            "clipped_actions": env_actions,
            "values": values,
            "log_probs": log_probs,
            "new_obs": step.after.observations,
            "rewards": step.rewards,
            "dones": step.dones,
            "infos": step.infos,
        } | ({} if is_feed_forward(self.policy_class) else {"lstm_states": self.policy.packed(decision.state, values)})

    @property
    def _last_lstm_states(self) -> Any:
        """The state, as ``RecurrentPPO`` holds it."""
        record = self._shown or self.collector.record
        state = self.policy.initial_state(self.n_envs) if record is None else record.state
        return self.policy.packed(state, torch.empty(self.n_envs, device=self.device))

    @_last_lstm_states.setter
    def _last_lstm_states(self, lstm_states: Any) -> None:
        if lstm_states is not None and (record := self.collector.record) is not None:
            self.collector.record = record._replace(state=self.policy.unpacked(*lstm_states))

    def _bootstrapped(self, step: Step, following: Record) -> np.ndarray:
        """The rewards. Where an episode stops without terminating, the value of what would have followed is added."""
        envs, final_observations = step.truncated(following)
        if not envs:
            return step.rewards
        values = self._values(final_observations, step.after.state.map(lambda part: part[envs]))
        rewards = step.rewards.astype(np.float32)
        rewards[envs] += self.gamma * values.numpy(force=True)
        return rewards

    def _values(self, observations: Any, state: PolicyState) -> Tensor:
        """The values of observations that go on from ``state``."""
        n_envs = len(tree_leaves(observations)[0])
        return look_ahead(self.policy, "bootstrap", observations, state, np.zeros((1, n_envs), bool))[0]

    def last_rollout(self) -> ChunkBuffer:
        """The last rollout, with any changes that callbacks have made to it."""
        buffer = self._chunk_buffer(self.rollout_buffer)
        return buffer.updated() if isinstance(buffer, MirroredBuffer) else buffer

    @timed_update
    def train(self) -> None:
        """Update the policy on the rollout in the buffer."""
        policy, rollout = self.policy, self.last_rollout()
        self._update_learning_rate(policy.optimizer)
        policy.masking.fill_(1 if rollout.action_masks is not None else 0 if self.use_masking else -1)
        has_extra_loss = getattr(self.extra_loss, "__func__", None) is not StatefulPPO.extra_loss
        update = PPOUpdate(self, policy, rollout, self._firing_weights(1), self.extra_loss if has_extra_loss else None)
        self._log_update(update.run(), update.n_epochs)
        self._firing_rates.log(self.logger, update.log.layer_rates())
        self._steer_firing(lambda: [update.log.mean_firing_rate()], len(update.log))
