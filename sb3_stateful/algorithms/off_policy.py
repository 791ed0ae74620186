"""What off-policy algorithms share: exploring as a team, and replay in windows. One agent is a team of one."""

import io
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._files import PathOrFile
from sb3_stateful._memory import require_memory
from sb3_stateful._options import ALGORITHM_OPTIONS, call_options
from sb3_stateful._values import Rule, positive_int
from sb3_stateful.algorithms.base import StatefulAlgorithm
from sb3_stateful.compat.format1 import upgrade_replay
from sb3_stateful.data.replay import TeamReplayBuffer
from sb3_stateful.data.windows import Batch, Sampling, Window
from sb3_stateful.envs.batched import for_team
from sb3_stateful.envs.games import SoloGame, describe, game_of
from sb3_stateful.envs.normalization import Normalizer, flat_normalizer
from sb3_stateful.envs.team import TeamObservation
from sb3_stateful.policies.team import TeamPolicy
from sb3_stateful.training.collector import Record, Step
from sb3_stateful.training.noise import noise_for
from sb3_stateful.training.returns import AgentReturns
from sb3_stateful.training.team_log import record_by_agent, record_for_agent


class OffPolicy(StatefulAlgorithm, OffPolicyAlgorithm):
    """A subclass writes ``_make_policy``, and a ``train`` that takes steps on batches from :meth:`_sample`."""

    policy: TeamPolicy
    replay_buffer: TeamReplayBuffer  # type: ignore[assignment]
    bptt_steps: int
    burn_in: int
    _rules: ClassVar[dict[str, Rule]] = ALGORITHM_OPTIONS | {"batch_size": positive_int, "bptt_steps": positive_int}

    def __init__(self, env: Any, **options: Any) -> None:
        if env is not None:
            env = self._wrap_env(maybe_make_env(env, self._rules["verbose"]("verbose", options["verbose"])))
            self._game_description = describe(game_of(env))  # SB3's own checks come next, and they name no agent.
        super().__init__(env=env, support_multi_env=True, sde_support=False, **options)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return for_team(env, monitor_wrapper)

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
        if self.env is not None:
            self._check_same_game(self.env)
        self.action_noise = vars(self)["action_noise"]
        self.replay_buffer = TeamReplayBuffer(self.buffer_size, self.policy.team, self.n_envs)
        self._returns = AgentReturns(self.n_envs, self.policy.team.n_agents, self._stats_window_size)
        self._last_batch: Batch | None = None
        self._sampling(self.batch_size)

    def _make_policy(self) -> TeamPolicy:
        raise NotImplementedError

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. The env must have the agents that the model has."""
        env = self._wrap_env(maybe_make_env(env, self.verbose))
        self._check_same_game(env)
        super().set_env(env, force_reset)

    def _check_same_game(self, env: VecEnv) -> None:
        if (team := game_of(env).team) != self.policy.team:
            raise ValueError(f"The model plays {self.policy.team}, but the env is another game: {team}.")

    @property
    def normalizer(self) -> Normalizer | None:
        """:attr:`observation_statistics`, over the team's features."""
        return flat_normalizer(self.observation_statistics, self.observation_space, self.policy.team.n_features)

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
        self.use_masking = isinstance(self.policy.game, SoloGame)  # A joint observation holds its own masks.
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
        if self.num_timesteps == 0:
            self._returns.recent.clear()
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            record = self.collector.current()
            action_masks = self.collector.masks(record)
            began = perf_counter()
            buffer_actions, state = self._explore(record, action_masks, action_noise, learning_starts)
            self.collector.timing.acting += perf_counter() - began
            actions = self.policy.game.env_actions(self.policy.team.decode(buffer_actions))
            step = self.collector.step(actions, state)
            new_obs, rewards, dones, infos = step.after.observations, step.rewards, step.dones, step.infos
            next_masks = self.collector.masks(step.after)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            continue_training = self._report(step, callback, locals().copy)
            self._store(replay_buffer, step, action_masks, buffer_actions, next_masks)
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
        self, record: Record, masks: np.ndarray | None, noise: ActionNoise | None, learning_starts: int
    ) -> tuple[np.ndarray, Any]:
        """The encoded actions, and the next state."""
        observed = self.policy.game.observe(record.observations, masks)
        is_warm_up = self.num_timesteps < learning_starts
        self.policy.note_masks(observed.masks)
        starts = record.starts[None]
        actions, state = self.policy.act(observed, record.state, starts, deterministic=False, at_random=is_warm_up)
        if noise is not None and not is_warm_up:
            continuous = self.policy.team.continuous
            actions[:, continuous] = np.clip(actions[:, continuous] + noise(), -1, 1)
        return actions, state

    def _store(self, buffer: TeamReplayBuffer, step: Step, masks: Any, actions: np.ndarray, next_masks: Any) -> None:
        """Store what the env gave before any normalisation, since the statistics will move."""
        game, normalize = self.policy.game, self._vec_normalize_env
        rewards, truncated = game.outcome(step.raw_rewards, step.infos)
        after = game.observe(step.after.unnormalized, next_masks)
        if step.dones.any():
            after = TeamObservation(*(part.copy() for part in after))
            for env in np.flatnonzero(step.dones):
                final = game.observe_final(step.infos[env], normalize)
                after.features[env], after.masks[env] = final.features, final.masks
                # A time limit outside the game truncates the agents that would have acted on.
                after.acting[env] = final.acting & step.infos[env].get("TimeLimit.truncated", False)
        before, played = game.observe(step.before.unnormalized, masks), step.played
        before = before._replace(acting=before.acting & played[:, None])
        buffer.add(before, step.before.starts, actions, rewards, after, after.acting | truncated, step.dones)
        self._returns.add(step.before.starts, rewards, step.dones & played, normalize)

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
        self._last_batch = self.replay_buffer.sample(batch_size, self._sampling(batch_size))
        return self._last_batch

    def dump_logs(self) -> None:
        """Write SB3's log, with each agent's mean return, and its firing rates if it spikes."""
        team = self.policy.team
        if self._last_batch is not None:
            for (agent, layer), rate in self.policy.firing_rates(self._last_batch).items():
                record_for_agent(self.logger, f"firing_rate/{layer}", team, agent, rate)
                self._firing_rates.check(f"{layer}/{agent}", rate)
        if self._returns.recent:
            record_by_agent(self.logger, "rollout/return", team, np.mean(self._returns.recent, 0).tolist())
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_batch"]

    def _saved_data(self, include: set[str]) -> dict[str, Any]:
        replay = io.BytesIO()
        if "replay_buffer" in include:
            self.replay_buffer.save(replay)
        return super()._saved_data(include) | {"_returns": vars(self._returns), "_replay": replay.getvalue() or None}

    def _restore(self, data: dict[str, Any]) -> None:
        super()._restore(data)
        self._returns.restore(data.get("_returns", {}))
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
