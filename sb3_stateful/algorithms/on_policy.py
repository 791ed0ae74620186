"""What on-policy algorithms share: rollouts in dense chunks, and training on several ranks."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_stateful._files import PathOrFile
from sb3_stateful._options import call_options
from sb3_stateful.algorithms.base import StatefulAlgorithm
from sb3_stateful.cores.states import PolicyState
from sb3_stateful.data.chunks import Chunks, Minibatch
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.envs.normalization import running_statistics
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.training.collector import Step
from sb3_stateful.training.ranks import ProgressBar, Ranks

_SAME_ON_ALL_RANKS = ("n_envs", "n_steps", "batch_size", "bptt_steps", "n_epochs", "target_kl", "num_timesteps")


class OnPolicy(StatefulAlgorithm, OnPolicyAlgorithm):
    """A subclass writes ``_make_policy``, and a ``train`` that takes steps on :meth:`_minibatches`."""

    policy: RecurrentPolicy
    rollout_buffer: ChunkBuffer
    batch_size: int | None
    n_epochs: int
    normalize_advantage: bool

    # The model's dict holds each of these two as it was given, where None means that it follows the other settings.

    @property
    def bptt_steps(self) -> int:
        return min(vars(self)["bptt_steps"] or self.batch_size or self.n_steps, self.n_steps)

    @bptt_steps.setter
    def bptt_steps(self, steps: int | None) -> None:
        vars(self)["bptt_steps"] = steps

    @property
    def refresh_states(self) -> bool:
        given = vars(self)["refresh_states"]
        return vars(self)["bptt_steps"] is not None if given is None else given

    @refresh_states.setter
    def refresh_states(self, refresh: bool | None) -> None:
        vars(self)["refresh_states"] = refresh

    def _option_changed(self, name: str) -> None:
        if name in ("gamma", "gae_lambda"):
            setattr(self.rollout_buffer, name, getattr(self, name))
        elif name in ("bptt_steps", "n_steps"):
            self._warn_if_bptt_is_cut()

    def _unused_options(self) -> dict[str, str]:
        return {} if self.use_sde else {"sde_sample_freq": "use_sde is off"}

    def _warn_if_bptt_is_cut(self) -> None:
        if (vars(self)["bptt_steps"] or 0) > self.n_steps:
            warnings.warn(
                f"bptt_steps={vars(self)['bptt_steps']} is cut to n_steps={self.n_steps}, since no gradient can leave "
                "its rollout. Raise n_steps to let it travel further.",
                stacklevel=4,
            )

    def _build(self) -> None:
        self._ranks = Ranks(self.device)
        self.device = self._ranks.device
        if self._ranks.rank:
            self.verbose = 0
        self._warn_if_bptt_is_cut()
        if self.verbose:
            print(f"Gradients travel back at most bptt_steps={self.bptt_steps} steps")
        spaces = (self.observation_space, self.action_space)
        settings = {"gae_lambda": self.gae_lambda, "gamma": self.gamma, "n_envs": self.n_envs}
        self.rollout_buffer = ChunkBuffer(self.n_steps, *spaces, self.device, bptt_steps=self.bptt_steps, **settings)
        self.set_random_seed(self.seed)
        self.policy = self._make_policy().to(self.device)

    def _make_policy(self) -> RecurrentPolicy:
        raise NotImplementedError

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed Python, NumPy, torch and the envs. Each rank of a distributed run gets seeds of its own."""
        if seed is None and self._ranks.size > 1:  # The script may have seeded every rank alike.
            seed = int(np.random.randint(2**30))
        super().set_random_seed(None if seed is None else seed + self._ranks.rank * self.n_envs)

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool = True,
    ) -> Self:
        """Train, with SB3's arguments.

        :param use_masking: Whether to find and apply the env's action masks.
        """
        (self.use_masking,) = call_options(use_masking=use_masking)
        self._ranks.join(self.policy, running_statistics(self._vec_normalize_env))
        settings = {name: getattr(self, name) for name in _SAME_ON_ALL_RANKS}
        self._ranks.require_same(settings | {"total_timesteps": total_timesteps})
        if self._ranks.rank:
            self.set_logger(Logger(None, []))
        name, show_progress = tb_log_name or self.algorithm_name, self._ranks.rank == 0 and progress_bar
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, show_progress)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback)
        return super()._init_callback([callback, ProgressBar()]) if progress_bar else callback

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: ChunkBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. Return ``False`` if a callback, on any rank, asked to stop."""
        self._learn_from(env)
        rollout_buffer.buffer_size, rollout_buffer.bptt_steps = n_rollout_steps, min(self.bptt_steps, n_rollout_steps)
        rollout_buffer.reset()
        callback.on_rollout_start()
        go_on = all(self._collect_step(env, callback, rollout_buffer, step) for step in range(n_rollout_steps))
        self._ranks.merge_statistics(running_statistics(self._vec_normalize_env))
        go_on, self.num_timesteps = self._ranks.agree(go_on, self.num_timesteps)
        if go_on:
            last = self.collector.current()
            rollout_buffer.compute_returns_and_advantage(self._values(last.observations, last.state), last.starts)
            callback.on_rollout_end()
        return go_on

    def _collect_step(self, env: VecEnv, callback: BaseCallback, rollout_buffer: ChunkBuffer, n_steps: int) -> bool:
        """Callbacks read this method's local variables, so those that SB3 has keep SB3's names."""
        if self.use_sde and (n_steps == 0 or (self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0)):
            self.policy.reset_noise(env.num_envs)
        record = self.collector.current()
        action_masks = self.collector.masks(record)
        with torch.no_grad():
            obs_tensor, episode_starts = (
                obs_as_tensor(record.observations, self.device),
                torch.from_numpy(record.starts),
            )
            masks = None if action_masks is None else torch.as_tensor(action_masks, device=self.device)
            output = self.policy.unroll(obs_tensor, record.state, episode_starts.unsqueeze(0), masks)
            sampled = output.distribution.sample()
            values, log_probs = output.values.unsqueeze(1), output.distribution.log_prob(sampled)
        actions = sampled.numpy(force=True)
        clipped_actions = self.policy.env_actions(actions)

        step = self.collector.step(clipped_actions, output.state)
        new_obs, rewards, dones, infos = step.after.observations, step.rewards, step.dones, step.infos
        self.num_timesteps += env.num_envs * self._ranks.size
        if not self._report(step, callback, locals()):
            return False
        rewards = self._bootstrapped(step)
        rollout_buffer.add(
            record.observations, actions, rewards, record.starts, values, log_probs, action_masks, record.state
        )
        return True

    def _bootstrapped(self, step: Step) -> np.ndarray:
        """The rewards. Where an episode stops without terminating, the value of what would have followed is added."""
        envs, final_observations = step.truncated(self.collector.current())
        if not envs:
            return step.rewards
        values = self._values(final_observations, step.after.state.map(lambda part: part[envs]))
        rewards = step.rewards.astype(np.float32)
        rewards[envs] += self.gamma * values.numpy(force=True)
        return rewards

    @torch.no_grad()
    def _values(self, observations: Any, state: PolicyState) -> Tensor:
        """The values of observations that go on from ``state``."""
        obs = obs_as_tensor(observations, self.device)
        n_envs = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        return self.policy.unroll(obs, state, torch.zeros(1, n_envs, dtype=torch.bool), None).values

    def _minibatches(self) -> Iterator[tuple[int, Minibatch]]:
        """Those of every epoch, each with its epoch's number. Nothing here waits for the device."""
        chunks = Chunks(self.rollout_buffer, self.batch_size, self.normalize_advantage, self._ranks.total)
        for epoch in range(self.n_epochs):
            if epoch and self.refresh_states:
                chunks.refresh_states(lambda b, state: self.policy.unroll(b.observations, state, b.starts, None).state)
            self._n_updates += 1
            yield from ((epoch, batch) for batch in chunks.epoch())

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_ranks"]

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does, with the state of the episodes in progress and ``VecNormalize``'s observation statistics.

        A failed save leaves the old file whole. In a distributed run, only rank 0 writes.
        """
        if self._ranks.rank == 0:
            super().save(path, exclude, include)
