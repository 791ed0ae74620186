"""What on-policy algorithms share: the options of chunks, the frame of a rollout, and training on several ranks."""

import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_stateful._files import PathOrFile
from sb3_stateful._options import call_options
from sb3_stateful.algorithms.base import StatefulAlgorithm
from sb3_stateful.compat.sb3_contrib_policies import FEED_FORWARD
from sb3_stateful.envs.normalization import running_statistics
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.training.ranks import ProgressBar, Ranks

_SAME_ON_ALL_RANKS = ("n_envs", "n_steps", "batch_size", "bptt_steps", "n_epochs", "target_kl", "num_timesteps")


def is_feed_forward(policy_class: Any) -> bool:
    return policy_class in FEED_FORWARD or (
        isinstance(policy_class, type) and issubclass(policy_class, FeedForwardPolicy)
    )


class OnPolicy(StatefulAlgorithm, OnPolicyAlgorithm):
    """A subclass extends ``_build``, writes the three stages of a rollout, and trains with :class:`PPOUpdate`."""

    rollout_buffer: Any
    batch_size: int | None
    n_epochs: int
    normalize_advantage: bool
    target_kl: float | None
    clip_range: Any
    clip_range_vf: Any

    # The model's dict holds each of these two as it was given, where None means that it follows the other settings.

    @property
    def bptt_steps(self) -> int:
        derived = 1 if is_feed_forward(self.policy_class) else self.batch_size  # Stock PPO shuffles single steps.
        return min(vars(self)["bptt_steps"] or derived or self.n_steps, self.n_steps)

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
        unused = super()._unused_options() | ({} if self.use_sde else {"sde_sample_freq": "use_sde is off"})
        return unused | ({"refresh_states": "the policy has no memory"} if is_feed_forward(self.policy_class) else {})

    def _warn_if_bptt_is_cut(self) -> None:
        if (vars(self)["bptt_steps"] or 0) > self.n_steps:
            warnings.warn(
                f"bptt_steps={vars(self)['bptt_steps']} is cut to n_steps={self.n_steps}, since no gradient can leave "
                "its rollout. Raise n_steps to let it travel further.",
                stacklevel=4,
            )

    def _build(self) -> None:
        self.ranks = Ranks(self.device)
        self.device = self.ranks.device
        if self.ranks.rank:
            self.verbose = 0
        self._warn_if_bptt_is_cut()
        if self.verbose and not is_feed_forward(self.policy_class):
            print(f"Gradients travel back at most bptt_steps={self.bptt_steps} steps")
        self.set_random_seed(self.seed)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed Python, NumPy, torch and the envs. Each rank of a distributed run gets seeds of its own."""
        if seed is None and self.ranks.size > 1:  # The script may have seeded every rank alike.
            seed = int(np.random.randint(2**30))
        super().set_random_seed(None if seed is None else seed + self.ranks.rank * self.n_envs)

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
        self.policy.optimize_new_parameters()
        self.ranks.join(self.policy, running_statistics(self._vec_normalize_env))
        settings = {name: getattr(self, name) for name in _SAME_ON_ALL_RANKS}
        self.ranks.require_same(settings | {"total_timesteps": total_timesteps})
        if self.ranks.rank:
            self.set_logger(Logger(None, []))
        rollout = self.n_steps * self.n_envs * self.ranks.size
        if self._has_falling_rate() and 0 < call_options(total_timesteps=total_timesteps)[0] <= rollout:
            warnings.warn(
                f"This call of learn is one rollout of {rollout} steps, after which the learning "
                "rate has fallen to 0, so nothing is learned. Give it the whole run, or a constant learning_rate.",
                stacklevel=2,
            )
        name, show_progress = tb_log_name or self.algorithm_name, self.ranks.rank == 0 and progress_bar
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, show_progress)

    def _has_falling_rate(self) -> bool:
        return isinstance(rate := self.learning_rate, LinearSchedule) and rate.end == 0 < rate.start

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback)
        return super()._init_callback([callback, ProgressBar()]) if progress_bar else callback

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. Return ``False`` if a callback, on any rank, asked to stop."""
        self._learn_from(env)
        buffer = self._begin_rollout(rollout_buffer, n_rollout_steps)
        callback.on_rollout_start()
        callback.update_locals({"env": env, "rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps})
        go_on = self._play_rollout(buffer, callback)
        self.ranks.wait_for_all()
        self.ranks.merge_statistics(running_statistics(self._vec_normalize_env))
        go_on, self.num_timesteps = self.ranks.agree(go_on, self.num_timesteps)
        if go_on:
            self._finish_rollout(buffer, callback)
            callback.on_rollout_end()
            self.ranks.wait_for_all()
        return go_on

    def _begin_rollout(self, rollout_buffer: Any, n_steps: int) -> Any:
        """Empty the buffer. Return what the next two methods get."""
        raise NotImplementedError

    def _play_rollout(self, buffer: Any, callback: BaseCallback) -> bool:
        raise NotImplementedError

    def _finish_rollout(self, buffer: Any, callback: BaseCallback) -> None:
        """Compute the returns and the advantages."""
        raise NotImplementedError

    def _needs_new_noise(self, n_steps: int) -> bool:
        return self.use_sde and (n_steps == 0 or (self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0))

    def clip_ranges(self) -> tuple[float, float | None]:
        """Those of the policy and of the values, as their schedules have them now."""
        progress = self._current_progress_remaining
        return self.clip_range(progress), None if self.clip_range_vf is None else self.clip_range_vf(progress)

    def _log_update(self, measured: dict[str, float], n_epochs: int) -> None:
        self._n_updates += n_epochs
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in (
            measured | dict(zip(("clip_range", "clip_range_vf"), self.clip_ranges(), strict=True))
        ).items():
            if value is not None:
                self.logger.record(f"train/{name}", value)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Load weights and the optimiser's state as SB3 does. If they are another network's, nothing is changed."""
        self.policy.optimize_new_parameters()
        super().set_parameters(load_path_or_dict, exact_match, device)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "ranks"]

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does, with the state of the episodes in progress and ``VecNormalize``'s observation statistics.

        A failed save leaves the old file whole. In a distributed run, only rank 0 writes.
        """
        self.policy.optimize_new_parameters()
        if self.ranks.rank == 0:
            super().save(path, exclude, include)
