"""What on-policy algorithms share: rollouts in dense chunks, and training on several ranks."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from sb3_stateful._files import PathOrFile
from sb3_stateful._options import call_options
from sb3_stateful.algorithms.base import StatefulAlgorithm, is_watching
from sb3_stateful.compat.buffers import MirroredBuffer
from sb3_stateful.compat.recurrent_ppo import warn_of_overrides
from sb3_stateful.compat.sb3_contrib_policies import FEED_FORWARD
from sb3_stateful.cores.states import PolicyState
from sb3_stateful.data.chunks import Chunks, Minibatch
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.envs.normalization import running_statistics
from sb3_stateful.networks.inference import Decision, decider, look_ahead
from sb3_stateful.plans.transfer import to_device
from sb3_stateful.policies.feed_forward import FeedForwardPolicy
from sb3_stateful.policies.recurrent import RecurrentPolicy
from sb3_stateful.training.collector import Record, Step
from sb3_stateful.training.device_rollout import DeviceRollout
from sb3_stateful.training.ranks import ProgressBar, Ranks

_SAME_ON_ALL_RANKS = ("n_envs", "n_steps", "batch_size", "bptt_steps", "n_epochs", "target_kl", "num_timesteps")


def is_feed_forward(policy_class: Any) -> bool:
    return policy_class in FEED_FORWARD or (
        isinstance(policy_class, type) and issubclass(policy_class, FeedForwardPolicy)
    )


class OnPolicy(StatefulAlgorithm, OnPolicyAlgorithm):
    """A subclass writes ``_make_policy``, and a ``train`` that takes steps on :meth:`_minibatches`."""

    policy: RecurrentPolicy
    rollout_buffer: RolloutBuffer
    """Ours is a :class:`ChunkBuffer`, but a user may put one of SB3's or sb3-contrib's in its place."""
    _mirror: MirroredBuffer | None = None
    batch_size: int | None
    n_epochs: int
    normalize_advantage: bool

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
        self._ranks = Ranks(self.device)
        self.device = self._ranks.device
        if self._ranks.rank:
            self.verbose = 0
        self._warn_if_bptt_is_cut()
        if self.verbose and not is_feed_forward(self.policy_class):
            print(f"Gradients travel back at most bptt_steps={self.bptt_steps} steps")
        spaces = (self.observation_space, self.action_space)
        settings: dict[str, Any] = {"gae_lambda": self.gae_lambda, "gamma": self.gamma, "n_envs": self.n_envs}
        settings |= self.rollout_buffer_kwargs if self.rollout_buffer_class else {"bptt_steps": self.bptt_steps}
        self.rollout_buffer = (self.rollout_buffer_class or ChunkBuffer)(self.n_steps, *spaces, self.device, **settings)
        self.set_random_seed(self.seed)
        self.policy = self._make_policy().to(self.device)
        warn_of_overrides(self.policy)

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
        self.policy.optimize_new_parameters()
        self._warn_of_layers_outside_the_policy()
        self._ranks.join(self.policy, running_statistics(self._vec_normalize_env))
        settings = {name: getattr(self, name) for name in _SAME_ON_ALL_RANKS}
        self._ranks.require_same(settings | {"total_timesteps": total_timesteps})
        if self._ranks.rank:
            self.set_logger(Logger(None, []))
        name, show_progress = tb_log_name or self.algorithm_name, self._ranks.rank == 0 and progress_bar
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, show_progress)

    def _warn_of_layers_outside_the_policy(self) -> None:
        optimizers = (each for each in (self.policy.optimizer, *vars(self).values()) if isinstance(each, Optimizer))
        trained = {each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
        for name, layer in vars(self).items():
            weights = layer.parameters() if isinstance(layer, nn.Module) and name != "policy" else ()
            if any(each.requires_grad and each not in trained for each in weights):
                warnings.warn(
                    f"No optimiser trains model.{name}. To have it trained and saved, make it model.policy.{name}. If "
                    "it is meant to stay as it is, call its requires_grad_(False).",
                    stacklevel=3,
                )

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback)
        return super()._init_callback([callback, ProgressBar()]) if progress_bar else callback

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer. Return ``False`` if a callback, on any rank, asked to stop."""
        self._learn_from(env)
        buffer = self._chunk_buffer(rollout_buffer)
        buffer.buffer_size, buffer.bptt_steps = n_rollout_steps, min(self.bptt_steps, n_rollout_steps)
        buffer.reset()
        callback.on_rollout_start()
        callback.update_locals({"env": env, "rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps})
        go_on = (self._fill_on_device if self._stays_on_device(buffer) else self._fill)(buffer, callback)
        self._ranks.wait_for_all()
        self._ranks.merge_statistics(running_statistics(self._vec_normalize_env))
        go_on, self.num_timesteps = self._ranks.agree(go_on, self.num_timesteps)
        if go_on:
            last = self.collector.current()
            values = self._values(last.observations, last.state).unsqueeze(1)
            buffer.compute_returns_and_advantage(values, last.starts)
            if is_feed_forward(self.policy_class):  # Stock PPO shows these, and RecurrentPPO does not.
                callback.update_locals({"values": values, "n_steps": n_rollout_steps})
            callback.on_rollout_end()
            self._ranks.wait_for_all()
        return go_on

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
            self._renew_noise(n_steps)
            if decide is None or is_watched:
                decide = decider(policy, record.observations, record.state, record.starts, masks)
            actions, values, log_probs, state = decision = decide(
                record.observations, record.state, record.starts, masks
            )
            env_actions = policy.env_actions(actions)
            collector.timing.acting += perf_counter() - began

            step = collector.step(env_actions, state)
            self.num_timesteps += buffer.n_envs * self._ranks.size
            if not self._report(step, callback, partial(self._locals, step, decision, env_actions, masks, n_steps)):
                return False
            rewards, following = step.rewards, collector.current() if is_watched else step.after
            if True in following.starts.tolist():
                rewards, buffer.played[n_steps] = self._bootstrapped(step, following), step.played
            buffer.add(record.observations, actions, rewards, record.starts, values, log_probs, masks, record.state)
            record = following
        return True

    def _renew_noise(self, n_steps: int) -> None:
        if self.use_sde and (n_steps == 0 or (self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0)):
            self.policy.reset_noise(self.n_envs)

    def _stays_on_device(self, buffer: ChunkBuffer) -> bool:
        self.collector.current()  # Only a reset shows whether the env gives tensors.
        return DeviceRollout.serves(self.collector.env, self.device) and not isinstance(buffer, MirroredBuffer)

    def _fill_on_device(self, buffer: ChunkBuffer, callback: BaseCallback) -> bool:
        """:meth:`_fill` for an env that gives tensors. Callbacks find tensors among the locals."""
        rollout, go_on = DeviceRollout(self.collector, self.policy, self.gamma, buffer.bptt_steps), True
        for n_steps in range(buffer.buffer_size):
            self._renew_noise(n_steps)
            shown = rollout.step()
            self.num_timesteps += buffer.n_envs * self._ranks.size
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

    def _minibatches(self) -> Iterator[tuple[int, Minibatch]]:
        """Those of every epoch, each with its epoch's number. Nothing here waits for the device."""
        chunks = Chunks(self.last_rollout(), self.batch_size, self.normalize_advantage, self._ranks.total)
        for epoch in range(self.n_epochs):
            if epoch and self.refresh_states:
                chunks.refresh_states(
                    lambda b, state: look_ahead(self.policy, "refresh", b.observations, state, b.starts)[1]
                )
            self._n_updates += 1
            yield from ((epoch, batch) for batch in chunks.epoch())

    def _update_normalizer(self) -> None:
        """Call this after an update, which must replay its rollout under the statistics that it was played with."""
        if self.policy.normalizer is not None:
            rollout = self.last_rollout()
            self.policy.normalizer.update(rollout.observations, rollout.played, self._ranks.total)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Load weights and the optimiser's state as SB3 does. If they are another network's, nothing is changed."""
        self.policy.optimize_new_parameters()
        super().set_parameters(load_path_or_dict, exact_match, device)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_ranks", "_mirror"]

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does, with the state of the episodes in progress and ``VecNormalize``'s observation statistics.

        A failed save leaves the old file whole. In a distributed run, only rank 0 writes.
        """
        self.policy.optimize_new_parameters()
        if self._ranks.rank == 0:
            super().save(path, exclude, include)
