"""What all our algorithms add to SB3's base: checked options, one policy, one step loop, and a model that is whole."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor

from sb3_stateful._options import warn_of_no_effect
from sb3_stateful._random import Generators
from sb3_stateful._values import Steps, Whole, flag, rule
from sb3_stateful.algorithms import files, hosting, loop, playing
from sb3_stateful.algorithms.casting import classes_in, policy_for
from sb3_stateful.algorithms.config import GameOptions, Option
from sb3_stateful.algorithms.policy_classes import (
    ALIASES,
    class_named,
    has_core,
    refuse_overrides,
)
from sb3_stateful.envs.batched import as_vec_env
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.normalization import UNKNOWN, KeptFinite, Statistics
from sb3_stateful.envs.team import Agent
from sb3_stateful.kernels.backend import check_device
from sb3_stateful.networks.options import ON_POLICY, Role
from sb3_stateful.networks.sequences import SequenceBatch, SequenceOutput
from sb3_stateful.plans import graphs
from sb3_stateful.plans.planner import planners_in
from sb3_stateful.training.acting import Acting, TeamActing
from sb3_stateful.training.collector import Collector, Record
from sb3_stateful.training.firing_penalty import FiringPenalty
from sb3_stateful.training.log import AgentLog, record_statistics
from sb3_stateful.training.on_device import OnDevice
from sb3_stateful.training.opponents import Opponents
from sb3_stateful.training.outcomes import AgentReturns
from sb3_stateful.training.pruning import Pruning
from sb3_stateful.training.ranks import Ranks
from sb3_stateful.training.schedules import Schedules, progress_after
from sb3_stateful.training.snapshots import Snapshots
from sb3_stateful.training.timing import Timing

Train = TypeVar("Train", bound=Callable[..., None])

_steps = rule(Steps)
_interval = rule(Whole, optional=True)


def _record_field(field: str) -> property:
    """One of SB3's attributes for the last step, which callbacks and scripts read and write."""

    def read(model: "StatefulAlgorithm") -> Any:
        model._catch_up()
        return getattr(model._shown or model.collector.record, field, None)

    def write(model: "StatefulAlgorithm", value: Any) -> None:
        model._catch_up()
        collector = model.collector
        model._shown = None
        if field == "observations":
            collector.drop() if value is None else collector.adopt(value)
        elif collector.record is not None and value is not None:
            value = np.array(value, bool) if field == "starts" else value
            collector.record = collector.record._replace(**{field: value})

    return property(read, write)


def timed_update(train: Train) -> Train:
    """Count an algorithm's ``train`` as the update in :func:`speed_report`."""

    @functools.wraps(train)
    def timed(model: "StatefulAlgorithm", *args: Any, **kwargs: Any) -> None:
        model._schedules.check(model.config, model._current_progress_remaining)
        model._has_rollout = False
        began = perf_counter()
        train(model, *args, **kwargs)
        model.collector.timing.update += perf_counter() - began

    return cast(Train, timed)


class StatefulAlgorithm(BaseAlgorithm):
    """Goes before one of SB3's algorithms among the bases, whose constructor only sets the options that it replaces."""

    algorithm_name: ClassVar[str]
    """What its files are marked with. A user's subclass inherits it, so that either class opens them."""
    Config: ClassVar[Any]
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = ALIASES
    policy: Any
    config: Any
    game: Game
    use_masking = True
    _needs_masks = False
    _rollout_start = 0
    """``num_timesteps`` when the rollout in progress began, or if there is none, when the last one had ended."""
    _lateness = 0
    """If that rollout catches up after a stop, how many steps after an unstopped run's it began."""
    _has_rollout = False
    """Whether that rollout is whole, and still to be learned from."""
    _on_device: OnDevice | None = None
    """What plays an env that gives tensors, during ``learn``."""
    _was_loaded = False
    """Until it learns or is seeded."""
    _altered_id: str | None = None
    """The id that ``recommended`` made the envs from, if it changed them."""
    _flattens_images: ClassVar[bool] = False
    """Whether ``"MlpPolicy"`` gives an image no CNN."""

    _stats_window_size: Any = Option(name="stats_window_size")
    lr_schedule: Any = Option(lambda _, given: FloatSchedule(given), "learning_rate")
    _last_obs: Any = _record_field("observations")
    _last_original_obs: Any = _record_field("raw_observations")
    _last_episode_starts: Any = _record_field("starts")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """An algorithm's ``Config`` gives it its attributes, and its constructor's signature."""
        super().__init_subclass__(**kwargs)
        if "Config" not in vars(cls):
            return
        for name in cls.Config.model_fields:
            if not isinstance(inspect.getattr_static(cls, name, None), Option):
                setattr(cls, name, Option(name=name))
        if "__init__" not in vars(cls):

            def construct(self: Any, *args: Any, **options: Any) -> None:
                super(cls, self).__init__(*args, **options)

            construct.__signature__ = cls.Config.signature()  # type: ignore[attr-defined]
            cls.__init__ = construct  # type: ignore[method-assign]

    def __init__(self, policy: str | type[BasePolicy], env: Any, *args: Any, **options: Any) -> None:
        options = self.Config.signature().bind(self, policy, env, *args).arguments | options
        named = self._named(options.pop("policy"))
        is_built_now = options.pop("_init_setup_model", True)
        del options["self"], options["env"]
        defaults = {} if any(map(has_core, classes_in(named))) else self.Config.without_memory
        config = self.Config.read(self.algorithm_name, {"device": "auto"} | defaults | options)
        self.collector = Collector()
        self._shown: Record | None = None
        """During ``on_step``, SB3's attributes still show what the step started from."""
        self.config = config.model_copy()  # SB3's constructor assigns its own defaults.
        super_init: Any = BaseAlgorithm.__init__
        super_init(self, named, None, config.learning_rate, verbose=config.verbose, device=config.device)  # type: ignore[attr-defined]
        check_device(self.device)
        self.config = config
        self._statistics: Statistics | None = None
        """Those of an earlier env, until the model learns from this one."""
        self._fixed: frozenset[Agent] = frozenset()
        """The names of the fixed agents, which a file keeps although it does not keep their players."""
        self._changed_by_load: frozenset[str] = frozenset()
        self._policy_defaults: dict[str, Any] | None = None
        self._firing_penalty = FiringPenalty()
        self._schedules = Schedules()
        self._snapshots: Snapshots | None = None
        if env is not None:
            hosting.take_env(self, env)
        if is_built_now:
            for policy_class in classes_in(named):
                refuse_overrides(policy_class)
            self._setup_model()
            self._warn_of_unused(config.given)

    @classmethod
    def _named(cls, policy: Any) -> Any:
        """The class that ``policy`` stands for, or in a game perhaps one for each agent."""
        if cls._plays_games() and isinstance(policy, Mapping):
            return {agent: class_named(each, cls.policy_aliases) for agent, each in policy.items()}
        return class_named(policy, cls.policy_aliases)

    @classmethod
    def _plays_games(cls) -> bool:
        return issubclass(cls.Config, GameOptions)

    # Options

    def _option_changed(self, name: str) -> None:
        """Called when an option of a model that is already built has been set."""
        self._warn_of_unused([name])
        if name == "fixed_agents":
            self._seat(self.game.team.by_agent(self.config.fixed_agents or {}))
        elif name == "cuda_graphs":
            self._choose_graphs()

    def _setup_lr_schedule(self) -> None:
        """``lr_schedule`` always follows ``learning_rate``."""

    def _unused_options(self) -> dict[str, str]:
        """The options that do nothing in this model, each with the reason."""
        return {} if graphs.serves(self.device) else {"cuda_graphs": f"the model is on the device {self.device}"}

    def _warn_of_unused(self, names: Iterable[str]) -> None:
        for name, reason in self._unused_options().items():
            if name in names and np.any(getattr(self.config, name) != self.Config.default(name)):
                warn_of_no_effect(name, reason)

    # The env

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, monitor_wrapper)

    def _check_game(self, game: Game, env: VecEnv) -> None:
        """Raise if this algorithm cannot play it."""

    set_env = hosting.set_env

    @property
    def statistics(self) -> Statistics | None:
        """Those of the ``VecNormalize`` that the model was trained under."""
        return self._statistics or Statistics.of(self._vec_normalize_env)

    # Building

    def _setup_model(self) -> None:
        if "game" not in vars(self):
            raise ValueError(f"{self.algorithm_name} needs an env, or a file from {self.algorithm_name}.save().")
        self.ranks = self._make_ranks()
        self.config.device = self.ranks.device
        self._generators = Generators(self.device)
        if not self._was_loaded:
            self.set_random_seed(self.seed)
        self.policy = policy_for(self).to(self.device)
        self.policy.prepare()
        self._pruning()  # It checks target_fan_in against the layers.
        self._returns = AgentReturns(self.n_envs, len(self.agents), self.config.stats_window_size)
        self._log = AgentLog(self.game)
        given = getattr(self.config, "fixed_agents", None)
        named = set(self.game.team.by_agent(given or {}))
        self._seat(self._fixed if given != {} and named < self._fixed else named)
        self._choose_graphs()
        self.collector.attach(self.env, self.policy.initial_state)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model's own generators, and as in SB3 the envs and the program's."""
        super().set_random_seed(seed)
        if seed is not None:
            self._generators.seed(seed)
            self._was_loaded = False

    def _make_ranks(self) -> Ranks:
        return Ranks(self.device, is_alone=True)

    def _role(self) -> Role:
        return ON_POLICY

    def _default_networks(self, policy_class: Any) -> dict[str, Any]:
        """The options beneath the user's ``policy_kwargs``."""
        return {}

    def _choose_graphs(self) -> None:
        for planner in planners_in(self.policy):
            planner.uses_graphs = self.config.cuda_graphs and graphs.serves(self.device)
        self.acting.refresh()

    def _seat(self, fixed: Iterable[Agent]) -> None:
        self._opponents = Opponents(self.game.team, getattr(self.config, "fixed_agents", None) or {})
        self._fixed = frozenset(fixed)
        if self.game.is_solo:
            self.acting = Acting(self.policy)
            return
        self.policy.fix(self._fixed)
        self.acting = TeamActing(self.policy, self._opponents, self._snapshots)

    @property
    def agents(self) -> list[Agent]:
        """The agents' names, in the order of every array that has an entry for each."""
        return list(self.game.team.agents)

    def _optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """By the path of each, from the model."""
        owners = {"policy": self.policy}
        if not self.game.is_solo:
            owners = {f"policy.groups.{index}": policy for index, policy in enumerate(self.policy.groups)}
        return {f"{path}.{name}": getattr(policy, name) for path, policy in owners.items() for name in policy.trained}

    # Learning

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        use_masking: bool | None = None,
        *,
        resume: bool = False,
    ) -> Self:
        """Train, with SB3's arguments.

        :param use_masking: By default, the env's action masks are applied if it has any. With ``True`` it must have
            some, and with ``False`` they are ignored.
        :param resume: Whether to train until ``num_timesteps`` reaches ``total_timesteps``, on the schedules of one run
            of that length. For a new model that is plain ``learn``.
        """
        total_timesteps = _steps("total_timesteps", total_timesteps)
        if total_timesteps == math.inf and isinstance(self.config.target_firing_rate, float):
            raise ValueError(
                "A target_firing_rate that is a number is approached as the run goes by, which needs a finite "
                "total_timesteps. To hold a rate from the start, give a schedule: lambda _: rate."
            )
        self.use_masking = use_masking is None or flag("use_masking", use_masking)
        self._needs_masks = self.use_masking and use_masking is not None
        if not (self.use_masking or self.game.is_solo):
            raise ValueError(
                "A game's masks always apply, since an illegal move is an error there. Leave out use_masking."
            )
        resume = flag("resume", resume) and self.num_timesteps > 0
        reset_num_timesteps = flag("reset_num_timesteps", reset_num_timesteps) and not resume
        arguments = _interval("log_interval", log_interval), tb_log_name or self.algorithm_name, reset_num_timesteps
        self.collector.timing = Timing(planners_in(self.policy))
        try:
            with torch.enable_grad():  # Ctrl-C can land between the two halves of a no_grad, and leave gradients off.
                loop.learn(self, total_timesteps, callback, *arguments, flag("progress_bar", progress_bar), resume)
        finally:
            if self._on_device is not None:
                self._on_device.abandon()
            self._on_device = None
            self._shown = None
            self._needs_masks = False
            self.collector.timing.stop()
        if self.verbose:
            print(self.collector.timing.report.line)
        return self

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn from. Call set_env(env), or pass env= to load.")
        self._schedules.check(self.config)
        self.players()
        if self._fixed.issuperset(self.agents):
            raise ValueError("Every agent is in fixed_agents, so none is left to learn. Leave one out.")
        self.policy.prepare()
        self.acting.refresh()
        playing.warn_of_layers_outside_the_policy(self)
        self._learn_from(self.env)
        playing.refuse_normalized_sets(self)
        # A joint observation holds its own masks.
        self.collector.begin(self.use_masking and self.game.is_solo, self.policy.actions.layout)
        if reset_num_timesteps:
            self.collector.drop()
            self._returns.recent.clear()
            self._has_rollout = False
            self._rollout_start = 0
            self._lateness = 0
        self._seed_run(self.env, is_new=reset_num_timesteps)
        with KeptFinite(self._vec_normalize_env):  # SB3 resets the envs here if there is no record.
            total_and_callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        playing.note_masking(self, self._needs_masks)
        return total_and_callback

    def _seed_run(self, env: VecEnv, is_new: bool) -> None:
        if not self._generators.are_seeded or (is_new and self.seed is None):
            self._generators.seed_from_program(self.ranks.rank)
        # A script that is run again seeds its envs as before, and they would replay the first episodes.
        if self._was_loaded and self.collector.record is None and not (is_new and self.seed is None):
            with self._generators.in_use():
                env.seed(int(np.random.randint(2**30)))
        self._was_loaded = False

    def _rollout_steps(self) -> int | None:
        """How many steps each env takes between two updates, if that is known."""
        raise NotImplementedError

    def _collect(self, callback: BaseCallback, log_interval: int | None, n_steps: int | None) -> bool:
        """Call ``collect_rollouts``, for ``n_steps`` if they are given. Return whether to go on."""
        raise NotImplementedError

    def _learn_from_rollout(self, iteration: int, log_interval: int | None) -> None:
        raise NotImplementedError

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = progress_after(self._rollout_start, num_timesteps, total_timesteps)

    def _learn_from(self, env: VecEnv) -> None:
        """Get ready for a rollout in ``env``. From now on the networks see what it gives."""
        if env is not self.collector.env:
            self._vec_normalize_env = unwrap_vec_normalize(env)
            self.collector.attach(env, self.policy.initial_state)
            self.collector.drop()
            self.acting.refresh()
        if self._statistics is not None and self._vec_normalize_env is None:
            UNKNOWN.scalings()
        self._statistics = None
        self.policy.set_training_mode(False)

    def _device_envs(self, may_stay: bool, log_interval: int | None = None) -> OnDevice | None:
        """What plays the next rollout, if that can stay on the device."""
        if not (may_stay and self._on_device is not None and self._on_device.env is self.collector.env):
            self._catch_up()
            self._on_device = None
            if may_stay and self.game.is_solo and OnDevice.serves(self.collector, self.policy):
                take_episodes = functools.partial(self._take_episodes, log_interval)
                self._on_device = OnDevice(self.collector, self.policy, take_episodes)
        return self._on_device

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """ManiSkill has its running counts under ``"episode"`` at every step, which SB3 would take for an end."""
        for info in infos:
            if info.get("episode") is not None and "r" not in info["episode"]:
                del info["episode"]
        super()._update_info_buffer(infos, dones)

    def _take_episodes(self, log_interval: int | None, infos: list[dict[str, Any]]) -> None:
        self._update_info_buffer(infos)

    def _catch_up(self) -> None:
        """Read from the device what the host has not yet seen."""
        if self._on_device is not None:
            self._on_device.hand_over()

    def extra_loss(self, batch: SequenceBatch, output: SequenceOutput) -> Tensor | None:
        """Override this to add a scalar to the actor's loss on each minibatch. It is logged as ``train/extra_loss``.

        A layer that it needs is trained and saved if it is an attribute of the policy. In a game, it is called for
        each group of agents, and the layer belongs on each of ``policy.groups``.

        :param batch: Its ``observations``, ``actions``, ``episode_starts``, ``action_masks``, ``returns``,
            ``advantages`` and ``weights``, each ``[T, B, ...]``, and the ``policy`` that it trains. A mean over the
            batch is ``(x * weights).sum()``, which leaves out the rows that only fill it.
        :param output: What :meth:`RecurrentPolicy.evaluate_sequence` gives for that batch.
        """
        return None

    def _own_extra_loss(self) -> Any:
        return None if getattr(self.extra_loss, "__func__", None) is StatefulAlgorithm.extra_loss else self.extra_loss

    def _pruning(self) -> Pruning:
        return Pruning(self.policy.groups, self.config.target_fan_in)

    @property
    def _run_remaining(self) -> float:
        """SB3's remaining progress, but 0 for the last update."""
        return 0.0 if self.num_timesteps >= self._total_timesteps > 0 else self._current_progress_remaining

    def _firing_weights(self) -> Tensor | None:
        """The weight of each group's firing rate in its loss, if any. As a tensor, it is an input of a plan."""
        config = self.config
        if config.firing_rate_coef == 0 and config.target_firing_rate is None:
            return None
        steered = 0.0 if config.target_firing_rate is None else self._firing_penalty.weight
        return torch.from_numpy(np.full(len(self.policy.groups), config.firing_rate_coef + steered, np.float32))

    def _steer_firing(self, rates: Callable[[], list[float]], n_steps: int) -> None:
        """Call this after ``n_steps`` optimiser steps. ``rates`` measures each group's."""
        if (target := self.config.target_firing_rate) is not None:
            penalty = self._firing_penalty
            penalty.steer(np.array(rates()), target, self._run_remaining, n_steps)
            self.logger.record("train/allowed_firing_rate", float(penalty.allowed.mean()))
            self.logger.record("train/firing_rate_coef", self.config.firing_rate_coef + float(penalty.weight.mean()))

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        """Write SB3's log, with each agent's mean return and the env's own statistics of its episodes."""
        record_statistics(self.logger, self.ep_info_buffer or ())
        if self._returns.recent:
            for agent, value in zip(self.agents, np.mean(self._returns.recent, 0).tolist(), strict=True):
                self._log.record_for(self.logger, "rollout/return", agent, value)
        super().dump_logs(*args, **kwargs)

    # Acting

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Act on one observation, or on one for each env. Return the action and the state to pass next time.

        :param observation: As the training env gives it, so already normalised if that has a ``VecNormalize``.
        :param state: What the last call returned: arrays with the env on axis 1. ``None`` starts afresh.
        :param episode_start: One flag per env, set where its state is to be reset before it acts.
        :param deterministic: Whether to take the most likely action, rather than sample one. As in TD3, the continuous
            actions of StatefulTD3 and MADDPG get no noise either way.
        :param action_masks: One mask per env. A :class:`MultiAgentEnv`'s observation holds its own.
        """
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    predict_agents = playing.predict_agents
    _own_moves = playing.own_moves
    players = playing.players
    agent_actor = playing.agent_actor

    # Saving

    save = files.save
    load = classmethod(files.load)  # type: ignore[assignment]
    set_parameters = files.set_parameters

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *self._optimizers()], []

    def _saved_parts(self, include: set[str]) -> dict[str, Any]:
        """What a file holds of this kind of algorithm in particular, as plain data."""
        return {}

    def _restore_parts(self, data: Mapping[str, Any]) -> None:
        """Take back what :meth:`_saved_parts` gave, now that the model is built."""

    def _saved_run(self) -> Any:
        """What this kind of algorithm needs to go on in as many envs as it has now, as plain data."""

    def _restore_run(self, data: Any) -> None:
        """Take back what :meth:`_saved_run` gave."""
