"""Playing the envs to fill a rollout, and carrying state and masks from one rollout to the next."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_stateful._finite import check_finite, running_statistics, statistics_kept_finite
from sb3_stateful.masking.reader import MaskReader
from sb3_stateful.policies.actor_critic import PolicyState
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.ppo.buffer import ChunkBuffer
from sb3_stateful.ppo.ranks import Ranks


class Collector(RecurrentPPO):
    """The half of :class:`StatefulPPO` that acts."""

    policy: RecurrentPolicy
    rollout_buffer: ChunkBuffer
    _ranks: Ranks
    _last_state: PolicyState
    _last_masks: np.ndarray | None = None
    _mask_reader: MaskReader | None = None
    _use_masking = True
    _out_of_step = False
    """Whether the envs have moved on from ``_last_obs``, as when they have been used to evaluate."""

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn from. Call set_env(env), or pass env= to load.")
        if self._out_of_step:
            self._last_obs, self._out_of_step = None, False
        resumes = not reset_num_timesteps and self._last_obs is not None
        with self._nothing_kept_on_error():
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
            self._check_env_output(self._last_obs)
            self._mask_reader = reader = MaskReader(self.env) if self._use_masking else None
            if reader is None:
                self._last_masks = None
            elif not (resumes and reader.source == "info"):
                self._last_masks = reader.read(self._last_obs)
            elif self._last_masks is None:
                raise ValueError(
                    "The masks of the episodes in progress were not kept, because masking was off. "
                    "The next call of learn will reset the envs."
                )
        return result

    @contextlib.contextmanager
    def _nothing_kept_on_error(self) -> Iterator[None]:
        """After bad input the envs are a step ahead of us, so the next ``learn`` must reset them."""
        try:
            with statistics_kept_finite(self._vec_normalize_env):
                yield
        except ValueError:
            self._last_obs = None
            raise

    def _check_env_output(self, obs: Any, rewards: np.ndarray | None = None) -> None:
        # VecNormalize spreads one env's NaN to all of them, so it is the raw values that name the env.
        raw = vars(self._vec_normalize_env) if self._vec_normalize_env else {}
        check_finite("observation", raw.get("old_obs", obs))
        if rewards is not None:
            check_finite("reward", raw.get("old_reward", rewards))

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: ChunkBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. Return ``False`` if a callback, on any rank, asked to stop."""
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        with self._nothing_kept_on_error():
            go_on = all(self._collect_step(env, callback, rollout_buffer, step) for step in range(n_rollout_steps))
        self._ranks.merge_statistics(running_statistics(self._vec_normalize_env))
        go_on, self.num_timesteps = self._ranks.agree(go_on, self.num_timesteps)
        if go_on:
            dones: Any = self._last_episode_starts
            values = self._values(self._last_obs, self._last_state, dones)
            rollout_buffer.compute_returns_and_advantage(values, dones)
            callback.on_rollout_end()
        return go_on

    def _collect_step(self, env: VecEnv, callback: BaseCallback, rollout_buffer: ChunkBuffer, n_steps: int) -> bool:
        """Callbacks read this method's local variables, so those that SB3 has keep SB3's names."""
        if self.use_sde and (n_steps == 0 or (self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0)):
            self.policy.reset_noise(env.num_envs)
        obs, starts, action_masks, state = (
            self._last_obs,
            self._last_episode_starts,
            self._last_masks,
            self._last_state,
        )
        assert obs is not None and starts is not None
        with torch.no_grad():
            obs_tensor, episode_starts = obs_as_tensor(obs, self.device), torch.from_numpy(starts)
            masks = None if action_masks is None else torch.as_tensor(action_masks, device=self.device)
            output = self.policy.unroll(obs_tensor, state, episode_starts.unsqueeze(0), masks)
            sampled = output.distribution.sample()
            values, log_probs = output.values.unsqueeze(1), output.distribution.log_prob(sampled)
        actions = sampled.numpy(force=True)
        clipped_actions = self.policy.env_actions(actions)

        new_obs, rewards, dones, infos = env.step(clipped_actions)
        self._check_env_output(new_obs, rewards)
        self.num_timesteps += env.num_envs * self._ranks.size
        # Before the callback, so that a model that it saves or stops is in step with the envs.
        self._last_obs = new_obs  # type: ignore[assignment]
        self._last_episode_starts, self._last_state = np.array(dones, bool), output.state
        if self._mask_reader is not None:
            self._last_masks = self._mask_reader.read(new_obs, dones, infos)
        callback.update_locals(locals())
        if not callback.on_step():
            return False

        self._update_info_buffer(infos, dones)
        if dones.any():
            rewards = self._bootstrapped(rewards, dones, infos)
        rollout_buffer.add(obs, actions, rewards, starts, values, log_probs, action_masks, state)
        return True

    def _bootstrapped(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        """Where a time limit cut an episode short, add the value of what would have followed."""
        cut = [
            env
            for env in np.flatnonzero(dones).tolist()
            if infos[env].get("TimeLimit.truncated") and infos[env].get("terminal_observation") is not None
        ]
        if not cut:
            return rewards
        finals = [infos[env]["terminal_observation"] for env in cut]
        final = (
            {key: np.stack([obs[key] for obs in finals]) for key in finals[0]}
            if isinstance(finals[0], dict)
            else np.stack(finals)
        )
        check_finite("final observation", final, cut)
        values = self._values(final, self._last_state.map(lambda part: part[cut]), np.zeros(len(cut), bool))
        rewards = rewards.astype(np.float32)
        rewards[cut] += self.gamma * values.numpy(force=True)
        return rewards

    @torch.no_grad()
    def _values(self, obs: Any, state: PolicyState, starts: np.ndarray) -> Tensor:
        return self.policy.unroll(obs_as_tensor(obs, self.device), state, torch.from_numpy(starts[None]), None).values
