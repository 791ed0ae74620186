"""What off-policy algorithms share: replay in windows, and the loop of updates."""

import functools
import io
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._files import PathOrFile
from sb3_stateful._memory import require_memory
from sb3_stateful._values import flag
from sb3_stateful.algorithms.base import StatefulAlgorithm, timed_update
from sb3_stateful.algorithms.config import Option
from sb3_stateful.algorithms.device_exploration import DeviceExploration
from sb3_stateful.algorithms.exploration import Exploration
from sb3_stateful.algorithms.loop import begin_rollout, end_rollout, play
from sb3_stateful.algorithms.policy_classes import small_core_for
from sb3_stateful.compat.format2 import upgrade_replay
from sb3_stateful.cores import AttentionCore
from sb3_stateful.cores.chain import NoCore
from sb3_stateful.cores.spikes import firing_rate, spikes_in
from sb3_stateful.data.batches import BatchReader
from sb3_stateful.data.device_replay import DeviceReplay
from sb3_stateful.data.replay import ReplayBuffer
from sb3_stateful.data.windows import Batch, Sampling, Window
from sb3_stateful.envs.batched import not_for_games
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.normalization import Statistics
from sb3_stateful.masking.parts import sizes_of
from sb3_stateful.networks.features import channels_first, default_extractor
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.spiking import SpikingPolicy
from sb3_stateful.training.descent import Descent
from sb3_stateful.training.noise import has_state, noise_for
from sb3_stateful.training.outcomes import Outcomes
from sb3_stateful.training.replayed import Learner, Learners

_WORKING_PARTS = "_last_batch", "_learners", "_descent", "_reader", "_outcomes_by_env", "_n_unlogged", "_too_large"
_STEPS_BETWEEN_READS = 32  # In an env that gives tensors


@functools.lru_cache
def _train_freq(given: Any) -> TrainFreq:
    count, unit = (given, "step") if isinstance(given, int) else given
    return TrainFreq(count, TrainFrequencyUnit(unit))


def _network(name: str) -> property:
    def read(model: "OffPolicy") -> Any:
        if not model.game.is_solo:
            raise AttributeError(f"In a game, each group has its own {name}: model.policy.of(agent).{name}.")
        return getattr(model.policy, name)

    return property(read, doc=f"SB3's ``{name}``, as a view of the policy's modules.")


class OffPolicy(StatefulAlgorithm, OffPolicyAlgorithm):  # type: ignore[misc]
    """A subclass writes ``_role`` and ``_update``."""

    replay_buffer: Any
    """A :class:`ReplayBuffer`, or after steps in an env that gives tensors a :class:`DeviceReplay`."""
    train_freq: Any = Option(lambda _, given: _train_freq(given))
    action_noise: Any = Option(lambda model, _: model._noise)
    actor: Any = _network("actor")
    actor_target = _network("actor_target")
    critic = _network("critic")
    critic_target = _network("critic_target")
    q_net = _network("q_net")
    q_net_target = _network("q_net_target")
    _solo_actions: ClassVar[Any] = None
    """For a counterpart of one of SB3's algorithms, its kind of action space."""
    _sb3_layers: ClassVar[tuple[list[int], list[int]]]
    """That algorithm's ``net_arch``: for vectors, and after a CNN."""
    _recommended_envs = 1
    _noise: ActionNoise | None = None
    _reader: BatchReader | None = None
    _last_batch: Batch | None = None
    _n_unlogged = 0
    """The number of updates whose losses are still on the device."""
    _too_large: ReplayBuffer | None = None
    """One for which the device had no room."""
    _refilled_at: float = 0
    """The ``num_timesteps`` up to which a model that has lost its replay only plays."""

    def _check_game(self, game: Game, env: VecEnv) -> None:
        if not game.is_solo:
            raise not_for_games("This env")
        space = env.action_space
        kind = type(space) if sizes_of(space) else spaces.Box  # Boxes in a Dict or a Tuple are one Box side by side.
        if not issubclass(kind, self._solo_actions):
            other = {spaces.Box: "StatefulSAC", spaces.Discrete: "StatefulDQN"}.get(kind, "StatefulPPO")
            raise ValueError(
                f"{self.algorithm_name} needs {self._solo_actions.__name__} actions, but the env has {space}. "
                f"Use {other}."
            )

    def _default_networks(self, policy_class: Any) -> dict[str, Any]:
        defaults: dict[str, Any] = {"ortho_init": False, "share_features_extractor": False, "activation_fn": "relu"}
        if self._solo_actions is None:
            return defaults
        if issubclass(policy_class, FeedForwardPolicy):
            is_image = default_extractor(channels_first(self.observation_space)) is NatureCNN
            return defaults | {"net_arch": self._sb3_layers[is_image]}
        defaults["normalize_observations"] = True
        if issubclass(policy_class, SpikingPolicy):
            return defaults | {"net_arch": {"qf": [64, 64]}}
        return defaults | small_core_for(policy_class, [64, 64], window=max(self._window_size, 2))

    @property
    def _window_size(self) -> int:
        return self.config.burn_in + self.config.bptt_steps

    def _unused_options(self) -> dict[str, str]:
        unused = {} if self.policy.has_memory else dict.fromkeys(("bptt_steps", "burn_in"), "the actors have no memory")
        is_given = self.config.action_noise is not None and not self.game.team.continuous.any()
        return super()._unused_options() | unused | ({"action_noise": "no agent has Box actions"} if is_given else {})

    def _option_changed(self, name: str) -> None:
        super()._option_changed(name)
        if name == "action_noise":
            self._make_noise()

    def _make_noise(self) -> None:
        self._noise = noise_for(self.config.action_noise, int(self.game.team.continuous.sum()), self.n_envs)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._make_noise()
        self.replay_buffer = ReplayBuffer(self.buffer_size, self.game, self.n_envs)
        self._require_memory(self.batch_size, self._sampling())
        longest = max((each.window for each in self.policy.modules() if isinstance(each, AttentionCore)), default=0)
        if longest > self._window_size:
            warnings.warn(
                f"Attention's window is {longest}, but burn_in + bptt_steps is {self._window_size}, so "
                "acting reads lags that are never trained. Raise burn_in, or lower the window.",
                stacklevel=4,
            )

    def _seat(self, fixed: Any) -> None:
        super()._seat(fixed)
        self._learners = Learners(self.policy, self.game)
        self._descent = Descent(self._learners)

    @functools.wraps(StatefulAlgorithm.learn, assigned=("__doc__",))
    def learn(
        self, total_timesteps: int, callback: MaybeCallback = None, log_interval: int = 4, *args: Any, **kwargs: Any
    ) -> Self:  # type: ignore[override]
        return super().learn(total_timesteps, callback, log_interval, *args, **kwargs)

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        noise = self._noise
        if not reset_num_timesteps and self.collector.record is not None:
            self._noise = None  # SB3 resets it, although its episodes go on.
        try:
            total_and_callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        finally:
            self._noise = noise
        if reset_num_timesteps:
            self._refilled_at = 0
        elif self.num_timesteps and not self.replay_buffer.size():
            n_steps = max(self.learning_starts, self.batch_size)
            self._refilled_at = self.num_timesteps + n_steps
            warnings.warn(
                f"The replay buffer is empty, so the model plays {n_steps} steps to refill it before it updates. To go "
                "on from the old one, save it with save_replay_buffer, and call load_replay_buffer.",
                stacklevel=5,
            )
        return total_and_callback

    def _rollout_steps(self) -> int | None:
        count, unit = self.train_freq
        return count if unit is TrainFrequencyUnit.STEP else None

    def _collect(self, callback: BaseCallback, log_interval: int | None, n_steps: int | None) -> bool:
        assert self.env is not None
        return self.collect_rollouts(
            self.env,
            callback=callback,
            train_freq=self.train_freq if n_steps is None else _train_freq(n_steps),
            replay_buffer=self.replay_buffer,
            action_noise=self.action_noise,
            learning_starts=self.learning_starts,
            log_interval=log_interval,
        ).continue_training

    def _learn_from_rollout(self, iteration: int, log_interval: int | None) -> None:
        gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else self.num_timesteps - self._rollout_start
        if gradient_steps and self.num_timesteps > max(self.learning_starts, self._refilled_at):
            self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)

    @property
    def _outcomes(self) -> Outcomes:
        env = self.collector.env
        if (known := vars(self).get("_outcomes_by_env")) is None or known[0] is not env:
            known = self._outcomes_by_env = env, Outcomes(self.game, env, self._returns, keeps_raw=True)
        return known[1]

    def collect_rollouts(  # type: ignore[override]
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Play until the next update."""
        if train_freq.unit is TrainFrequencyUnit.EPISODE and env.num_envs > 1:
            raise ValueError(f"A train_freq in episodes needs one env, but there are {env.num_envs}. Give it in steps.")
        self._learn_from(env)
        begin_rollout(self, callback)
        settings = action_noise, learning_starts, log_interval
        # The host must see each ending at once if it counts episodes, or if the noise has a state to reset.
        may_stay = train_freq.unit is TrainFrequencyUnit.STEP and not has_state(action_noise)
        may_stay &= self.device.type != "cpu" and replay_buffer is self.replay_buffer is not self._too_large
        envs = self._device_envs(may_stay, log_interval)
        if envs is not None and self._move_replay_to_device():
            exploration: Exploration = DeviceExploration(self, train_freq, self.replay_buffer, *settings)
            go_on = play(self, envs, exploration, callback)
            if envs.n_unread >= _STEPS_BETWEEN_READS:
                self._catch_up()
        else:
            if isinstance(replay_buffer, DeviceReplay):
                replay_buffer = self.replay_buffer = replay_buffer.on_host()
            exploration = Exploration(self, train_freq, replay_buffer, *settings)
            with self.collector.keeping_final_masks():
                go_on = play(self, self.collector, exploration, callback)
        if go_on:
            end_rollout(self, callback)
        return RolloutReturn(exploration.n_steps * env.num_envs, exploration.n_episodes, go_on)

    def _move_replay_to_device(self) -> bool:
        if isinstance(self.replay_buffer, ReplayBuffer):
            try:
                self.replay_buffer = DeviceReplay(self.replay_buffer, self.device)
                self._reader = None
            except torch.OutOfMemoryError:
                self._too_large = self.replay_buffer
                warnings.warn(
                    f"{self.device} has no room for the replay buffer, so each step goes through the host, which is "
                    f"slower. To keep it there, lower buffer_size={self.buffer_size}.",
                    stacklevel=2,
                )
        return isinstance(self.replay_buffer, DeviceReplay)

    def _take_episodes(self, log_interval: int | None, infos: list[dict[str, Any]]) -> None:
        super()._take_episodes(log_interval, infos)
        self._count_episodes(len(infos), log_interval)

    def _count_episodes(self, count: int, log_interval: int | None) -> None:
        self._episode_num += count
        if log_interval is not None and self._episode_num % log_interval < count:
            self.dump_logs()

    def _catch_up(self) -> None:
        super()._catch_up()
        if self._n_unlogged:
            self._log_updates()

    def _sampling(self) -> Sampling:
        config = self.config
        window = Window(config.burn_in, config.bptt_steps) if self.policy.has_memory else None
        outcomes = self._outcomes
        statistics = self._statistics or Statistics.of(outcomes.undone)
        return Sampling(config.n_steps, config.gamma, config.device, window, statistics, outcomes.reward_scale())

    def _require_memory(self, batch_size: int, plan: Sampling) -> None:
        sizes = {"batch_size": batch_size, "n_steps": plan.n_steps}
        sizes |= {"bptt_steps": plan.window.length, "burn_in": plan.window.burn_in} if plan.window else {}
        require_memory("a batch", plan.n_rows(batch_size) * self.replay_buffer.row_bytes, sizes)

    def _sample(self, batch_size: int) -> Batch:
        """It overwrites the last."""
        plan = self._sampling()
        if isinstance(self.replay_buffer, DeviceReplay) and (plan.statistics or plan.reward_scale):
            self.replay_buffer = self.replay_buffer.on_host()  # VecNormalize's statistics are applied there.
        arguments = self.replay_buffer, plan.n_windows(batch_size), plan
        if isinstance(self.replay_buffer, DeviceReplay):
            batch = self.replay_buffer.sample(batch_size, plan)
        else:
            if self._reader is None or not self._reader.fits(*arguments):
                self._require_memory(batch_size, plan)
                self._reader = BatchReader(*arguments)
            batch = self._reader.sample(plan)
        self._last_batch = self._learners.normalized(batch)
        return self._last_batch

    @timed_update
    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Update ``gradient_steps`` times. The device is waited for after the last, unless the env gives tensors."""
        self.policy.set_training_mode(True)
        self._update_learning_rate(list(self._optimizers().values()))
        descent = self._descent.begin(self.config.max_grad_norm)
        pruning = self._pruning()
        for _ in range(gradient_steps):
            self._n_updates += 1
            self._update(self._sample(batch_size or self.batch_size), descent)
            pruning.hold()
        pruning.prune(self._run_remaining)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._n_unlogged += gradient_steps
        if self._on_device is None or not self._on_device.n_unread:
            self._log_updates()

    def _log_updates(self) -> None:
        n_updates = self._n_unlogged
        self._n_unlogged = 0
        for name, values in self._descent.finish().items():
            pairs = zip(self._learners.groups, values, strict=True)
            self._log.record(self.logger, f"train/{name}", {agent: x for group, x in pairs for agent in group.names})
        self._steer_firing(self._mean_firing_rates, n_updates)

    def _update(self, batch: Batch, descent: Descent) -> None:
        """Take the steps of one update."""
        raise NotImplementedError

    def _move_targets(self) -> None:
        for group in self._learners.groups:
            group.policy.target.move(self.config.tau)

    @torch.no_grad()
    def _spikes(self, group: Learner, batch: Batch) -> dict[str, torch.Tensor]:
        return spikes_in(group.replay(group.policy, batch.now).actor.stats) if group.weights(batch).any() else {}

    def _mean_firing_rates(self) -> list[float]:
        batch = self._last_batch or self._sample(self.batch_size)
        rates = [0.0] * len(self.policy.groups)
        for group in self._learners.groups:
            if spikes := self._spikes(group, batch):
                rates[group.index] = float(firing_rate(spikes.values(), group.weights(batch)))
        return rates

    def dump_logs(self) -> None:  # type: ignore[override]
        """Write SB3's log, with the firing rates of actors that spike."""
        batch: Any = self._last_batch
        for group in self._learners.groups if batch is not None else ():
            if not isinstance(group.policy.actor_core, NoCore):
                layers = self._spikes(group, batch).items()
                rates = {name: float(firing_rate([layer], group.weights(batch))) for name, layer in layers}
                for agent in group.names:
                    self._log.record_firing(self.logger, agent, rates)
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_noise", *_WORKING_PARTS]

    def _saved_parts(self, include: set[str]) -> dict[str, Any]:
        replay = io.BytesIO()
        if "replay_buffer" in include:
            self.replay_buffer.save(replay)
        return {"replay": replay.getvalue() or None}

    def _restore_parts(self, data: Mapping[str, Any]) -> None:
        if data["replay"] is not None:
            self.load_replay_buffer(io.BytesIO(data["replay"]), truncate_last_traj=False)

    def _saved_run(self) -> Any:
        return {"has_rollout": self._has_rollout, "noise": [vars(each) for each in self._noises()]}

    def _restore_run(self, data: Any) -> None:
        self._has_rollout = data["has_rollout"]
        if "action_noise" not in self._changed_by_load:
            for noise, saved in zip(self._noises(), data["noise"], strict=False):
                vars(noise).update(saved)

    def _noises(self) -> list[ActionNoise]:
        """Each env's, if it is an object of the user's, which may have state."""
        if not isinstance(self.config.action_noise, ActionNoise):
            return []
        return getattr(self._noise, "noises", [self._noise])

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer as a NumPy archive. A failed save leaves the old file whole."""
        self.replay_buffer.save(path)

    def load_replay_buffer(
        self, path: PathOrFile, truncate_last_traj: bool | None = None, *, trusted: bool = False
    ) -> None:
        """Replace the replay buffer with a saved one, of the same game and number of envs.

        It has the file's size, unless ``load`` was given a ``buffer_size``. A smaller one keeps the newest rows.

        :param truncate_last_traj: Whether the episodes that were in progress end there. If not, they go on where the
            envs still show their last observations. By default they do only after ``load(force_reset=False)``.
        :param trusted: Whether any code in the file may run.
        """
        if truncate_last_traj is None:
            truncate_last_traj = not self._was_loaded or self.collector.record is None
        truncate = flag("truncate_last_traj", truncate_last_traj)
        size = self.buffer_size if "buffer_size" in self._changed_by_load else None
        arguments = self.game, self.n_envs, upgrade_replay, size, flag("trusted", trusted)
        self.replay_buffer = ReplayBuffer.load(path, *arguments)
        if truncate:
            self.replay_buffer.end_episodes()
