"""The half of MADDPG that plays the env and fills the replay buffer."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_stateful._finite import statistics_kept_finite
from sb3_stateful.cores import State
from sb3_stateful.maddpg.actions import BoxActions
from sb3_stateful.maddpg.env import MultiAgentEnv, is_game
from sb3_stateful.maddpg.games import Game, SoloGame, game_of
from sb3_stateful.maddpg.policy import TeamPolicy
from sb3_stateful.maddpg.replay import TeamReplayBuffer
from sb3_stateful.maddpg.team import Agent, Seen
from sb3_stateful.masking.reader import MaskReader
from sb3_stateful.policies.features import check_observation_space

_LONGEST_KEY_IN_TABLE = 33


class TeamCollector(OffPolicyAlgorithm):
    """SB3's collection loop, with state, masks, and rewards and endings for each agent."""

    policy: TeamPolicy
    replay_buffer: TeamReplayBuffer  # type: ignore[assignment]
    _last_state: State
    _last_masks: np.ndarray | None = None
    """Those of a plain Gymnasium env. A joint observation holds its own."""
    _out_of_step = False
    """Whether the env has moved on from the last stored transition, as when a callback stops training."""

    @property
    def _game(self) -> Game:
        return self.policy.game

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Unlike SB3's, this does not transpose images."""
        env = MultiAgentEnv(env) if is_game(env) else env
        if not isinstance(env, gym.Env | VecEnv):
            raise TypeError(f"env must be a PettingZoo ParallelEnv, a Gymnasium env or a VecEnv, but got {env!r}.")
        check_observation_space(env.observation_space)
        if isinstance(env, VecEnv):
            return env
        monitored = Monitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env
        return DummyVecEnv([lambda: monitored])

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. The env must have the agents that the model has."""
        env = self._wrap_env(env)
        self._check_same_game(env)
        super().set_env(env, force_reset)

    def _check_same_game(self, env: VecEnv) -> None:
        if (team := game_of(env).team) != self._game.team:
            raise ValueError(f"The model plays {self._game.team}, but the env is another game: {team}.")

    def _setup_collection(self) -> None:
        team = self._game.team
        self._continuous = np.concatenate([[isinstance(m.actions, BoxActions)] * m.actions.width for m in team.members])
        self.action_noise = _noise_for(self.action_noise, int(self._continuous.sum()))
        if "_return_moments" not in vars(self):  # a loaded model has them already
            self._return_moments = RunningMeanStd(shape=(team.n_agents,))
            self._recent_returns: deque[np.ndarray] = deque(maxlen=self._stats_window_size)
        if self._last_episode_starts is None or len(self._last_episode_starts) != self.n_envs:
            self._last_obs = None
            self._forget_episodes()

    def _forget_episodes(self) -> None:
        self._last_state, self._out_of_step = self.policy.initial_state(self.n_envs), False
        self._episode_returns, self._discounted_returns = np.zeros((2, self.n_envs, self._game.team.n_agents))
        self.replay_buffer.end_episodes()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass env=... to load(), or call set_env().")
        if resets := reset_num_timesteps or self._out_of_step or self._last_obs is None:
            self._last_obs = None
            self._forget_episodes()
        if not isinstance(self.action_noise, ActionNoise):  # it may have been set since
            self.action_noise = _noise_for(self.action_noise, int(self._continuous.sum()))
        if reset_num_timesteps:
            self._recent_returns.clear()
        with statistics_kept_finite(self._vec_normalize_env):
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
            self._mask_reader = MaskReader(self.env) if isinstance(self._game, SoloGame) else None
            if resets:
                self._last_masks = None if self._mask_reader is None else self._mask_reader.read(self._last_obs)
            self._last_seen = self._see_raw(self._last_obs, self._last_original_obs)
        return result

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """As in SB3."""
        with statistics_kept_finite(self._vec_normalize_env):
            return super().collect_rollouts(*args, **kwargs)

    def _see_raw(self, observations: Any, originals: Any) -> Seen:
        return self._game.see(observations if self._vec_normalize_env is None else originals, self._last_masks)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the env's actions and the encoded ones."""
        seen = self._last_seen if self._vec_normalize_env is None else self._game.see(self._last_obs, self._last_masks)
        starts, warming_up = torch.tensor(self._last_episode_starts)[None], self.num_timesteps < learning_starts
        self._out_of_step = True
        self.policy.note_masks(seen.masks)
        encoded, self._last_state = self.policy.act(seen, self._last_state, starts, False, at_random=warming_up)
        if action_noise is not None and not warming_up:
            encoded[:, self._continuous] = np.clip(encoded[:, self._continuous] + action_noise(), -1, 1)
        return self._game.env_actions(self._game.team.commands(encoded)), encoded

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store what the env gave before any normalisation, since the statistics will move."""
        normalize, original_obs = self._vec_normalize_env, None
        if normalize is not None:
            original_obs, reward = normalize.get_original_obs(), normalize.get_original_reward()
        rewards, truncated = self._game.outcome(reward, infos)
        if self._mask_reader is not None:
            self._last_masks = self._mask_reader.read(new_obs, dones, infos)
        seen = after = self._see_raw(new_obs, original_obs)
        if dones.any():
            after = Seen(*(part.copy() for part in seen))
            for env in np.flatnonzero(dones):
                final = self._game.see_final(infos[env], normalize)
                after.features[env], after.masks[env] = final.features, final.masks
                # Agents that would act on are cut short by a time limit outside the game.
                after.acting[env] = final.acting & infos[env].get("TimeLimit.truncated", False)
        replay_buffer.add(self._last_seen, buffer_action, rewards, after, after.acting | truncated, dones)
        self._track_returns(rewards, dones)
        self._last_obs, self._last_original_obs, self._last_seen = new_obs, original_obs, seen
        self._last_episode_starts, self._out_of_step = dones, False

    def _track_returns(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        self._episode_returns += rewards
        self._recent_returns.extend(self._episode_returns[dones])
        self._episode_returns[dones] = 0
        normalize = self._vec_normalize_env
        if normalize is not None and normalize.norm_reward and normalize.training:
            self._discounted_returns = self._discounted_returns * normalize.gamma + rewards
            self._return_moments.update(self._discounted_returns)
            self._discounted_returns[dones] = 0

    def _reward_scale(self) -> tuple[np.ndarray, float] | None:
        """``VecNormalize``'s rule, agent by agent. It sees only the mean reward, which is 0 in a zero-sum game."""
        normalize = self._vec_normalize_env
        if normalize is None or not normalize.norm_reward:
            return None
        return np.sqrt(self._return_moments.var + normalize.epsilon), normalize.clip_reward

    def dump_logs(self) -> None:
        """Write SB3's log, with each agent's mean return."""
        if self._recent_returns:
            self._record_by_agent("rollout/return", np.mean(self._recent_returns, 0).tolist())
        super().dump_logs()

    def _record_by_agent(self, key: str, values: list[float]) -> None:
        for agent, value in zip(self._game.team.agents, values, strict=True):
            self._record(key, agent, value)

    def _record(self, key: str, agent: Agent, value: float) -> None:
        """SB3's table cuts long keys short, and raises if two are then alike. There such an agent goes by number."""
        name = f"{key}/{agent}"
        if len(name.partition("/")[2]) <= _LONGEST_KEY_IN_TABLE:
            self.logger.record(name, value)
        else:
            self.logger.record(name, value, exclude=("stdout", "log"))
            self.logger.record(f"{key}/#{self._game.team.index(agent)}", value, exclude=("csv", "json", "tensorboard"))


def _noise_for(noise: Any, size: int) -> ActionNoise | None:
    """Noise for one env's ``size`` continuous actions, from a standard deviation or from SB3's noise."""
    if noise is None or (not size and not isinstance(noise, ActionNoise)):
        return None
    if not isinstance(noise, ActionNoise):
        std = np.asarray(noise)
        if std.dtype.kind not in "fiu" or std.shape not in ((), (size,)) or not np.all((std >= 0) & (std < np.inf)):
            raise ValueError(
                f"action_noise must be an ActionNoise or a standard deviation, or one for each of the team's {size} "
                f"continuous actions, but got {noise!r}."
            )
        return NormalActionNoise(np.zeros(size), np.full(size, std))
    noise = noise.base_noise if isinstance(noise, VectorizedActionNoise) else noise
    if (shape := np.shape(noise())) != (size,):
        raise ValueError(
            f"action_noise must give one number for each of the team's {size} continuous actions, but gives shape "
            f"{shape}. Resize it, or give just a standard deviation."
        )
    return noise
