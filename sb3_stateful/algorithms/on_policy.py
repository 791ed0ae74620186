"""PPO, for one agent or for each group of a game, on one rank or several."""

import warnings
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sb3_stateful._transfer import to_device
from sb3_stateful._values import Count, Flag, Limit, Maybe, Number, Scheduled, Share, Weight, Whole
from sb3_stateful.algorithms.base import StatefulAlgorithm, timed_update
from sb3_stateful.algorithms.casting import classes_in
from sb3_stateful.algorithms.config import Config, GradientLimit, LearningRate, Option
from sb3_stateful.algorithms.loop import Moment, begin_rollout, end_rollout, play
from sb3_stateful.algorithms.policy_classes import has_core
from sb3_stateful.algorithms.ppo_update import PPOUpdate
from sb3_stateful.algorithms.shown import Getters
from sb3_stateful.compat.buffers import MirroredBuffer
from sb3_stateful.data.advantages import RunningSpread
from sb3_stateful.data.rollout import ChunkBuffer
from sb3_stateful.envs.normalization import running_statistics
from sb3_stateful.training.acting import Turn
from sb3_stateful.training.collector import Step
from sb3_stateful.training.device_rollout import DeviceRollout
from sb3_stateful.training.outcomes import Outcomes
from sb3_stateful.training.ranks import ProgressBar, Ranks
from sb3_stateful.training.rollouts import SoloRollout, TeamRollout

_SAME_ON_ALL_RANKS = ("n_envs", "n_steps", "batch_size", "bptt_steps", "n_epochs", "target_kl", "num_timesteps")


class OnPolicyConfig(Config):
    positional: ClassVar[Any] = (
        *("learning_rate", "n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "clip_range", "clip_range_vf"),
        *("normalize_advantage", "ent_coef", "vf_coef", "max_grad_norm", "use_sde", "sde_sample_freq"),
    )
    learning_rate: LearningRate = 3e-4
    n_steps: Count = 128
    batch_size: Maybe[Count] = 128
    n_epochs: Count = 10
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    clip_range: Scheduled[Limit] = 0.2
    clip_range_vf: Maybe[Scheduled[Annotated[Limit, Field(gt=0)]]] = None
    normalize_advantage: Flag | Literal["running"] = True
    ent_coef: Scheduled[Number] = 0.0
    vf_coef: Weight = 0.5
    max_grad_norm: GradientLimit = 0.5
    use_sde: Flag = False
    sde_sample_freq: Whole = -1
    target_kl: Maybe[Limit] = None
    bptt_steps: Maybe[Count] = None
    refresh_states: Maybe[Flag] = None


def _bptt_steps(model: "OnPolicy", given: int | None) -> int:
    derived = model.batch_size if model._has_core else 1  # Stock PPO shuffles single steps.
    return min(given or derived or model.n_steps, model.n_steps)


class OnPolicy(StatefulAlgorithm, OnPolicyAlgorithm):  # type: ignore[misc]
    rollout_buffer: Any
    """A :class:`ChunkBuffer`, or one of SB3's that a user has put in its place. In a game, a :class:`TeamRollout`."""
    batch_size: int | None
    bptt_steps = Option(_bptt_steps)
    refresh_states = Option(lambda model, given: model.config.bptt_steps is not None if given is None else given)
    clip_range = Option(lambda _, given: FloatSchedule(given))
    clip_range_vf = Option(lambda _, given: None if given is None else FloatSchedule(given))
    _mirror: MirroredBuffer | None = None

    @property
    def _has_core(self) -> bool:
        return any(map(has_core, classes_in(self.policy_class)))

    def _option_changed(self, name: str) -> None:
        super()._option_changed(name)
        if name in ("gamma", "gae_lambda"):
            setattr(self.rollout_buffer, name, getattr(self, name))
        elif name in ("bptt_steps", "n_steps"):
            self._warn_if_bptt_is_cut()

    def _unused_options(self) -> dict[str, str]:
        unused = super()._unused_options() | ({} if self.use_sde else {"sde_sample_freq": "use_sde is off"})
        return unused | ({} if self._has_core else {"refresh_states": "the policy has no memory"})

    def _warn_if_bptt_is_cut(self) -> None:
        if (self.config.bptt_steps or 0) > self.n_steps:
            warnings.warn(
                f"bptt_steps={self.config.bptt_steps} is cut to n_steps={self.n_steps}, since no gradient can leave "
                "its rollout. Raise n_steps to let it travel further.",
                stacklevel=4,
            )

    def _make_ranks(self) -> Ranks:
        return Ranks(self.device)

    def _setup_model(self) -> None:
        if self.use_sde and "game" in vars(self) and not self.game.team.continuous.any():
            raise ValueError("use_sde=True needs Box actions, and no agent has any. Leave it out.")
        super()._setup_model()
        if self.ranks.rank:
            self.verbose = 0
        self._warn_if_bptt_is_cut()
        if self.verbose and self._has_core:
            print(f"Gradients travel back at most bptt_steps={self.bptt_steps} steps")
        self.rollout_buffer = self._make_buffer()
        self._spreads = [RunningSpread() for _ in self.policy.groups]

    def _make_buffer(self) -> Any:
        if not self.game.is_solo:
            return TeamRollout(self.acting, self.n_envs, self.n_steps)  # type: ignore[arg-type]
        settings: Any = {"gae_lambda": self.gae_lambda, "gamma": self.gamma, "n_envs": self.n_envs}
        chosen = getattr(self.config, "rollout_buffer_class", None)
        settings |= self.rollout_buffer_kwargs if chosen else {"bptt_steps": self.bptt_steps}
        return (chosen or ChunkBuffer)(self.n_steps, self.observation_space, self.action_space, self.device, **settings)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed Python, NumPy, torch and the envs. Each rank of a distributed run gets seeds of its own."""
        if seed is None and self.ranks.size > 1:  # The script may have seeded every rank alike.
            seed = int(np.random.randint(2**30))
        super().set_random_seed(None if seed is None else seed + self.ranks.rank * self.n_envs)

    def _setup_learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self.policy.prepare()
        self.ranks.join(self.policy, self._running_statistics())
        settings = {name: getattr(self, name) for name in _SAME_ON_ALL_RANKS}
        self.ranks.require_same(settings | {"total_timesteps": total_timesteps})
        if self.ranks.rank:
            self.set_logger(Logger(None, []))
        return super()._setup_learn(total_timesteps, *args, **kwargs)

    def _running_statistics(self) -> list[RunningMeanStd]:
        """Those that all ranks share."""
        statistics = running_statistics(self._vec_normalize_env)
        return statistics if self.game.is_solo else [*statistics, self._returns.moments]

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback)
        return super()._init_callback([callback, ProgressBar()]) if progress_bar and not self.ranks.rank else callback

    def _rollout_steps(self) -> int:
        return self.n_steps

    def _collect(self, callback: BaseCallback, log_interval: int | None, n_steps: int | None) -> bool:
        assert self.env is not None
        n_steps = n_steps if n_steps and self._has_own_buffer else self.n_steps
        return self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=n_steps)

    def _learn_from_rollout(self, iteration: int, log_interval: int | None) -> None:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        if log_interval is not None and iteration % log_interval == 0:
            self.dump_logs(iteration)
        self.train()

    @property
    def _has_own_buffer(self) -> bool:
        return isinstance(self.rollout_buffer, ChunkBuffer | TeamRollout)

    def _choose_players(self) -> None:
        """Called before each rollout, after any callback that may save the model."""

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fill the buffer. Return ``False`` if a callback, on any rank, asked to stop."""
        self._learn_from(env)
        rollout = self._begin_rollout(rollout_buffer, n_rollout_steps)
        begin_rollout(self, callback)
        self._choose_players()
        callback.update_locals({"env": env, "rollout_buffer": rollout_buffer, "n_rollout_steps": n_rollout_steps})
        may_stay = type(rollout_buffer) is ChunkBuffer and isinstance(rollout, SoloRollout) and rollout.bonus is None
        if (envs := self._device_envs(may_stay)) is not None:
            kept = DeviceRollout(envs, self.policy, rollout_buffer, self.gamma)
            go_on = play(self, envs, _Collection(self, kept, n_rollout_steps), callback)
            envs.hand_over()
            kept.fill_buffer()
        else:
            go_on = play(self, self.collector, _Collection(self, rollout, n_rollout_steps), callback)
        self.ranks.wait_for_all()
        self.ranks.merge_statistics(self._running_statistics())
        go_on, self.num_timesteps = self.ranks.agree(go_on, self.num_timesteps)
        if go_on:
            values = rollout.finish(self.collector.current())
            if not self._has_core:  # Stock PPO shows these, and RecurrentPPO does not.
                callback.update_locals({"values": values, "n_steps": n_rollout_steps})
            end_rollout(self, callback)
            self.ranks.wait_for_all()
        return go_on

    def _begin_rollout(self, buffer: Any, n_steps: int) -> SoloRollout | TeamRollout:
        bptt_steps = min(self.bptt_steps, n_steps)
        if isinstance(buffer, TeamRollout):
            outcomes = Outcomes(self.game, self.collector.env, self._returns, keeps_raw=False)
            buffer.begin(n_steps, bptt_steps, self.gamma, self.gae_lambda, outcomes)
            return buffer
        buffer = self._chunk_buffer(buffer)
        buffer.buffer_size = n_steps
        buffer.bptt_steps = bptt_steps
        buffer.reset()
        return SoloRollout(self.policy, buffer, self.collector, self.gamma, self._bonus(n_steps))

    def _bonus(self, n_steps: int) -> Callable[[Step], np.ndarray] | None:
        """What to add to the rewards of each of the next ``n_steps``, if anything."""

    def _chunk_buffer(self, buffer: Any) -> ChunkBuffer:
        if isinstance(buffer, ChunkBuffer):
            return buffer
        if self._mirror is None or self._mirror.theirs is not buffer:
            self._mirror = MirroredBuffer(buffer, self.policy.lstm_actor.packed, self.bptt_steps)
        return self._mirror

    def last_rollouts(self) -> list[ChunkBuffer]:
        """Each group's last rollout, with any changes that callbacks have made to it."""
        if isinstance(self.rollout_buffer, TeamRollout):
            return list(self.rollout_buffer.buffers)
        buffer = self._chunk_buffer(self.rollout_buffer)
        return [buffer.updated() if isinstance(buffer, MirroredBuffer) else buffer]

    @timed_update
    def train(self) -> None:
        """Update each group on its own agents' moves."""
        self._update_learning_rate(list(self._optimizers().values()))
        weights = self._firing_weights()
        updates = {}
        measured: dict[str, dict[Any, float]] = {}
        for index, (policy, rollout) in enumerate(zip(self.policy.groups, self.last_rollouts(), strict=True)):
            if self.game.is_solo or self.ranks.most(int(rollout.played.any())):
                weight = None if weights is None else weights[index, None]
                update = updates[index] = PPOUpdate(self, policy, rollout, self._spreads[index], weight)
                agents = self._learners_in(index)
                for name, value in update.run().items():
                    measured.setdefault(name, {}).update(dict.fromkeys(agents, value))
                for agent in agents:
                    self._log.record_firing(self.logger, agent, update.log.layer_rates())
        for name, values in measured.items():
            self._log.record(self.logger, f"train/{name}", values)
        self._n_updates += max((update.n_epochs for update in updates.values()), default=0)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name in ("clip_range", "clip_range_vf"):
            if (schedule := getattr(self, name)) is not None:
                self.logger.record(f"train/{name}", schedule(self._current_progress_remaining))
        logs = [updates[index].log if index in updates else None for index in range(len(self.policy.groups))]
        n_steps = max(len(log or ()) for log in logs)
        self._steer_firing(lambda: [log.mean_firing_rate() if log else 0.0 for log in logs], n_steps)

    def _learners_in(self, group: int) -> list[Any]:
        indices = [0] if self.game.is_solo else self.policy.layout[group].agents
        return [agent for agent in map(self.agents.__getitem__, indices) if agent not in self._fixed]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_mirror", "_spreads"]

    def _saved_parts(self, include: set[str]) -> dict[str, Any]:
        return {"spreads": [vars(spread) for spread in self._spreads]}

    def _restore_parts(self, data: Mapping[str, Any]) -> None:
        for spread, saved in zip(self._spreads, data.get("spreads", ()), strict=False):
            vars(spread).update(saved)

    def _saved_run(self) -> Any:
        """A whole rollout that is still to be learned from, or else a game's open moves."""
        buffer = self.rollout_buffer
        if self._has_rollout and self._has_own_buffer and self.ranks.size == 1:
            return {"rollout": buffer.as_data(), "is_whole": True}
        if isinstance(buffer, TeamRollout) and self._shown is None:  # During on_step, that step is not yet stored.
            return {"rollout": buffer.open_moves().as_data(), "is_whole": False}
        return None

    def _restore_run(self, data: Any) -> None:
        if data is not None and self._has_own_buffer and self.ranks.size == 1:
            self.rollout_buffer.restore(tree_map_only(Tensor, lambda each: each.to(self.device), data["rollout"]))
            self._has_rollout = data["is_whole"]


class _Collection:
    """One rollout's :class:`Experience`."""

    def __init__(self, model: OnPolicy, rollout: Any, n_steps: int) -> None:
        self._model = model
        self._n_steps = n_steps
        self._use_sde = model.use_sde
        self.store = rollout.store

    def begin_step(self, n_steps: int) -> bool:
        if self._use_sde and n_steps < self._n_steps:
            interval = self._model.sde_sample_freq
            if n_steps == 0 or (interval > 0 and n_steps % interval == 0):
                self._model.policy.reset_noise(self._model.n_envs)
        return n_steps < self._n_steps

    def explore(self, turn: Turn) -> Turn:
        return turn

    def shown(self) -> Getters:
        model = self._model
        if not model.game.is_solo:
            return {"actions": attrgetter("env_actions")}

        def tensor(path: str) -> Callable[[Moment], Any]:
            return lambda moment: to_device(attrgetter(path)(moment), model.device)

        def lstm_states(moment: Moment) -> Any:
            return model.policy.lstm_actor.packed(moment.turn.state, getters["values"](moment))

        getters: dict[str, Callable[[Moment], Any]] = {
            "obs_tensor": tensor("turn.record.observations"),
            "episode_starts": lambda moment: tensor("turn.record.starts")(moment).float(),
            "values": lambda moment: tensor("turn.decisions.values")(moment)[:, None],
            "log_probs": tensor("turn.decisions.log_probs"),
            "actions": attrgetter("turn.actions"),
            "clipped_actions": attrgetter("env_actions"),
        }
        return getters | ({"lstm_states": lstm_states} if model._has_core else {})
