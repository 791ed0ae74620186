"""What off-policy algorithms share: exploring, replay in windows, and the loop of updates."""

import io
import warnings
from collections.abc import Iterable
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._files import PathOrFile
from sb3_stateful._memory import require_memory
from sb3_stateful._options import (
    ALGORITHM_OPTIONS,
    ByPolicy,
    call_options,
    option_defaults,
    option_names,
    reject_unknown,
)
from sb3_stateful._values import Rule, positive_int
from sb3_stateful.algorithms.base import timed_update
from sb3_stateful.algorithms.q_losses import firing_rates
from sb3_stateful.algorithms.team import TeamAlgorithm
from sb3_stateful.compat.format1 import upgrade_replay
from sb3_stateful.cores import AttentionCore
from sb3_stateful.data.replay import TeamReplayBuffer
from sb3_stateful.data.windows import Batch, Sampling, Window
from sb3_stateful.envs.team import Agent, TeamObservation
from sb3_stateful.masking.layout import MASK_KEY
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.collector import Record, Step
from sb3_stateful.training.descent import Descent
from sb3_stateful.training.noise import noise_for

_SB3_OPTIONS = option_names(OffPolicyAlgorithm)


class OffPolicy(TeamAlgorithm, OffPolicyAlgorithm):
    """A subclass writes ``_make_policy`` and ``_update``.

    :param arguments: The ``locals()`` of its constructor. Each that SB3's base does not take becomes an attribute.
    """

    policy: TeamPolicy
    replay_buffer: TeamReplayBuffer  # type: ignore[assignment]
    bptt_steps: int
    burn_in: int
    max_grad_norm: float
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        **dict.fromkeys(("MlpPolicy", "CnnPolicy", "MultiInputPolicy"), TeamPolicy),
        "RecurrentPolicy": RecurrentPolicy,
        "SpikingPolicy": SpikingPolicy,
    }
    _rules: ClassVar[dict[str, Rule]] = ALGORITHM_OPTIONS | {"batch_size": positive_int, "bptt_steps": positive_int}

    def __init__(self, arguments: dict[str, Any]) -> None:
        known = ["policy", "env", *option_defaults(type(self))]
        reject_unknown(self.algorithm_name, arguments["unknown"], known)
        name = self._name_of(arguments["policy"])
        given = {key: arguments[key] for key in known if key in arguments and key != "_init_setup_model"}
        for key, value in given.items():
            if isinstance(value, ByPolicy):
                given[key] = value.without_memory if name == "MlpPolicy" else value.with_memory
        inherited = {key: value for key, value in given.items() if key in _SB3_OPTIONS}
        super().__init__(**inherited | {"policy": TeamPolicy}, support_multi_env=True, sde_support=False)
        # The name is kept, since whichever class was given, it only describes the networks of a TeamPolicy.
        self.policy_class = name  # type: ignore[assignment]
        for key in given.keys() - inherited.keys():
            setattr(self, key, given[key])
        self._check_gets_a_cnn(arguments["policy"])
        if arguments["_init_setup_model"]:
            self._setup_model()

    def _name_of(self, policy: Any) -> str:
        policy_class = self.policy_aliases.get(policy) if isinstance(policy, str) else policy
        if policy_class not in self.policy_aliases.values():
            raise ValueError(
                f"{type(self).__name__}'s policy must be one of {list(self.policy_aliases)}, but got {policy!r}. "
                "For a network of your own, give policy_kwargs a core or a features_extractor_class."
            )
        return next(name for name, each in self.policy_aliases.items() if each is policy_class)

    @property
    def action_noise(self) -> Any:
        return vars(self)["action_noise"]

    @action_noise.setter
    def action_noise(self, noise: Any) -> None:
        """It is kept as given until the model is built, since only the team shows how wide it must be."""
        vars(self)["action_noise"] = noise
        if "policy" in vars(self):
            self._warn_of_unused(["action_noise"])
            vars(self)["action_noise"] = noise_for(noise, int(self.policy.team.continuous.sum()), self.n_envs)

    def _unused_options(self) -> dict[str, str]:
        unused = {} if self.policy.has_memory else dict.fromkeys(("bptt_steps", "burn_in"), "the actors have no memory")
        is_given = self.action_noise is not None and not self.policy.team.continuous.any()
        return super()._unused_options() | unused | ({"action_noise": "no agent has Box actions"} if is_given else {})

    def _build(self) -> None:
        self.set_random_seed(self.seed)
        self.policy = self._make_policy().to(self.device)
        self._meet_the_team()
        self.action_noise = vars(self)["action_noise"]
        self.replay_buffer = TeamReplayBuffer(self.buffer_size, self.policy.team, self.n_envs)
        self._last_batch: Batch | None = None
        self._sampling(self.batch_size)
        longest = max((each.window for each in self.policy.modules() if isinstance(each, AttentionCore)), default=0)
        if longest > self.burn_in + self.bptt_steps:
            warnings.warn(
                f"Attention's window is {longest}, but burn_in + bptt_steps is {self.burn_in + self.bptt_steps}, so "
                "acting reads lags that are never trained. Raise burn_in, or lower the window.",
                stacklevel=5,
            )

    def _make_policy(self) -> TeamPolicy:
        raise NotImplementedError

    def _seat(self, fixed: Iterable[Agent]) -> None:
        super()._seat(fixed)
        self.policy.set_learners(self._learns)

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, with SB3's arguments."""
        self.use_masking = self.policy.is_solo  # A joint observation holds its own masks.
        name = tb_log_name or type(self).__name__
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def collect_rollouts(  # type: ignore[override]
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: TeamReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Play until the next update. Callbacks read the local variables, so those that SB3 has keep SB3's names."""
        if train_freq.unit is TrainFrequencyUnit.EPISODE and env.num_envs > 1:
            raise ValueError(f"A train_freq in episodes needs one env, but there are {env.num_envs}. Give it in steps.")
        self._learn_from(env)
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            record = self.collector.current()
            action_masks = self.collector.masks(record)
            began = perf_counter()
            observed = self.policy.game.observe(record.observations, action_masks)
            actions, buffer_actions, state = self._explore(record, observed, action_noise, learning_starts)
            self.collector.timing.acting += perf_counter() - began
            step = self.collector.step(actions, state)
            new_obs, rewards, dones, infos = step.after.observations, step.rewards, step.dones, step.infos
            next_masks = self.collector.masks(step.after)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            continue_training = self._report(step, callback, locals().copy)
            self._store(replay_buffer, step, observed, buffer_actions, next_masks)
            if not continue_training:
                return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for ended in np.flatnonzero(dones & step.played).tolist():
                num_collected_episodes += 1
                self._end_episode(ended, action_noise, log_interval)
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, True)

    def _explore(
        self, record: Record, observed: TeamObservation, noise: ActionNoise | None, learning_starts: int
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """The actions for the env, the same encoded, and the next state."""
        is_warm_up = self.num_timesteps < learning_starts
        self.policy.note_masks(observed.masks)
        starts = record.starts[None]
        actions, state = self.policy.act(observed, record.state, starts, deterministic=False, at_random=is_warm_up)
        if noise is not None and not is_warm_up:
            continuous = self.policy.team.continuous
            actions[:, continuous] = np.clip(actions[:, continuous] + noise(), -1, 1)
        joint_actions = self.policy.team.decode(actions)
        self._opponents.play(self.collector.env, observed.acting, record.starts, joint_actions, False)
        for member in map(self.policy.team.member, self._fixed):
            actions[:, member.encoded] = list(map(member.actions.encoded, joint_actions[:, member.decoded]))
        return self.policy.game.env_actions(joint_actions), actions, state

    def _store(
        self, buffer: TeamReplayBuffer, step: Step, before: TeamObservation, actions: np.ndarray, next_masks: Any
    ) -> None:
        """Store what the env gave before any normalisation, since the statistics will move."""
        game, played = self.policy.game, step.played
        rewards, truncated, _ = game.outcome(step.raw_rewards, step.infos)
        after = self._after(step, next_masks)
        if self._vec_normalize_env is not None:
            before = game.observe(step.before.unnormalized, before.masks)
        before = before._replace(acting=before.acting & (played & ~self._lacks_final_mask(step))[:, None])
        buffer.add(before, step.before.starts, actions, rewards, after, after.acting | truncated, step.dones)
        self._returns.add(step.before.starts, rewards, step.dones & played, self._vec_normalize_env)

    def _lacks_final_mask(self, step: Step) -> np.ndarray:
        """Where a time limit struck and the env was reset before ``action_masks()`` could be asked.

        The target of that transition could take an illegal action's value, so its episode is cut one step earlier.
        """
        if not step.dones.any() or self.collector.mask_source() != "method":
            return np.zeros_like(step.dones)
        is_unknown = [info.get("TimeLimit.truncated", False) and MASK_KEY not in info for info in step.infos]
        return step.dones & is_unknown & ~step.before.starts

    def _end_episode(self, env: int, noise: Any, log_interval: int | None) -> None:
        self._episode_num += 1
        if noise is not None:
            noise.reset(**{"indices": [env]} if self.n_envs > 1 else {})
        if log_interval is not None and self._episode_num % log_interval == 0:
            self.dump_logs()

    def _sampling(self, batch_size: int) -> Sampling:
        window = Window(self.burn_in, self.bptt_steps) if self.policy.has_memory else None
        reward_scale = self._returns.reward_scale(self._vec_normalize_env)
        plan = Sampling(self.n_steps, self.gamma, self.device, window, self.normalizer, reward_scale)
        sizes = {"batch_size": batch_size, "n_steps": self.n_steps}
        sizes |= {"bptt_steps": self.bptt_steps, "burn_in": self.burn_in} if window else {}
        require_memory("a batch", plan.n_rows(batch_size) * self.replay_buffer.row_bytes, sizes)
        return plan

    def _sample(self, batch_size: int) -> Batch:
        self._last_batch = self.policy.normalized(self.replay_buffer.sample(batch_size, self._sampling(batch_size)))
        return self._last_batch

    @timed_update
    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Update ``gradient_steps`` times. Only after the last update is the device waited for."""
        policy = self.policy
        policy.set_training_mode(True)
        self._update_learning_rate([getattr(policy, name) for name in self._optimizer_names()])
        descent = Descent(policy, self.max_grad_norm)
        for _ in range(gradient_steps):
            self._n_updates += 1
            self._update(self._sample(batch_size or self.batch_size), descent)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in descent.finish().items():
            by_agent = zip(self.agents, values, strict=True)
            self._record_by_agent(f"train/{name}", {each: value for each, value in by_agent if each not in self._fixed})
        self._steer_firing(self._mean_firing_rates, gradient_steps)

    def _update(self, batch: Batch, descent: Descent) -> None:
        """Take the steps of one update."""
        raise NotImplementedError

    def _mean_firing_rates(self) -> list[float]:
        batch = self._last_batch or self._sample(self.batch_size)
        return (firing_rates(self.policy.spikes(batch), batch).numpy(force=True) * self._learns).tolist()

    def dump_logs(self) -> None:  # type: ignore[override]
        """Write SB3's log, with the firing rates of actors that spike."""
        if self._last_batch is not None:
            for (agent, layer), rate in self.policy.firing_rates(self._last_batch).items():
                if agent not in self._fixed:
                    self._record_for(f"firing_rate/{layer}", agent, rate)
                    self._firing_rates.check(f"{layer}/{agent}", rate)
        super().dump_logs()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.actor_optimizer", *["policy.critic_optimizer"] * bool(self.policy.critic)], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_batch"]

    def _saved_data(self, include: set[str]) -> dict[str, Any]:
        replay = io.BytesIO()
        if "replay_buffer" in include:
            self.replay_buffer.save(replay)
        return super()._saved_data(include) | {"_replay": replay.getvalue() or None}

    def _restore(self, data: dict[str, Any]) -> None:
        super()._restore(data)
        if (replay := vars(self).pop("_replay", None)) is not None:
            self.load_replay_buffer(io.BytesIO(replay), truncate_last_traj=False)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer as a NumPy archive. A failed save leaves the old file whole."""
        self.replay_buffer.save(path)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Replace the replay buffer with a saved one, of the same game and number of envs.

        :param truncate_last_traj: Whether the episodes that were in progress end there. If not, they go on where the
            envs still show their last observations.
        """
        (truncate,) = call_options(truncate_last_traj=truncate_last_traj)
        self.replay_buffer = TeamReplayBuffer.load(path, self.policy.team, self.n_envs, upgrade_replay)
        if truncate:
            self.replay_buffer.end_episodes()
