"""What all our algorithms add to SB3's base: checked options, a collector, and files that hold all it takes to act."""

import copy
import functools
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr, recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_stateful._files import PathOrFile, atomic_write, saved_path
from sb3_stateful._options import (
    ALGORITHM_OPTIONS,
    call_options,
    converted,
    describe_unknown,
    option_defaults,
    warn_of_no_effect,
)
from sb3_stateful._values import Rule
from sb3_stateful.compat.sb3_contrib_policies import translate_parameters
from sb3_stateful.envs.normalization import KeptFinite, Normalizer, Statistics, statistics_of
from sb3_stateful.networks.reparametrized import picklable
from sb3_stateful.plans import graphs
from sb3_stateful.plans.planner import planners_in
from sb3_stateful.training import saving
from sb3_stateful.training.collector import Collector, Record, Step
from sb3_stateful.training.firing import FiringRates
from sb3_stateful.training.firing_penalty import FiringPenalty
from sb3_stateful.training.timing import Timing

Train = TypeVar("Train", bound=Callable[..., None])

# The options that only take effect while the model is built, and how to change each afterwards.
_FIXED = {
    "policy_kwargs": "build a new model",
    "centralized_critic": "build a new model",
    "use_sde": "build a new model",
    "share_parameters": "build a new model",
    "buffer_size": "give it to load",
    "seed": "call set_random_seed",
    "device": "give it to load",
    "stats_window_size": "give it to load",
}


def _record_field(field: str) -> property:
    """One of SB3's attributes for the last step, which callbacks and scripts read and write."""

    def read(model: "StatefulAlgorithm") -> Any:
        return getattr(model._shown or model.collector.record, field, None)

    def write(model: "StatefulAlgorithm", value: Any) -> None:
        collector, model._shown = model.collector, None
        if field == "observations":
            collector.drop() if value is None else collector.adopt(value)
        elif collector.record is not None and value is not None:
            collector.record = collector.record._replace(
                **{field: np.array(value, bool) if field == "starts" else value}
            )

    return property(read, write)


def timed_update(train: Train) -> Train:
    """Count an algorithm's ``train`` as the update in :func:`speed_report`."""

    @functools.wraps(train)
    def timed(model: "StatefulAlgorithm", *args: Any, **kwargs: Any) -> None:
        began = perf_counter()
        train(model, *args, **kwargs)
        model.collector.timing.update += perf_counter() - began

    return cast(Train, timed)


def is_watching(callback: BaseCallback) -> bool:
    """Whether it is more than what SB3 makes of ``callback=None``."""
    return type(callback) is not ConvertCallback or callback.callback is not None


class StatefulAlgorithm(BaseAlgorithm):
    """Goes before one of SB3's algorithms among the bases. A subclass builds its policy and buffer in ``_build``."""

    policy: Any
    algorithm_name: ClassVar[str]
    """What its files are marked with. A user's subclass inherits it, so that either class opens them."""
    use_masking, cuda_graphs = True, False
    firing_rate_coef: float
    target_firing_rate: float | Schedule | None
    _rules: ClassVar[dict[str, Rule]] = ALGORITHM_OPTIONS

    _last_obs: Any = _record_field("observations")
    _last_original_obs: Any = _record_field("raw_observations")
    _last_episode_starts: Any = _record_field("starts")

    def __init__(self, **options: Any) -> None:
        self.collector, self._firing_rates, self._firing_penalty = Collector(), FiringRates(), FiringPenalty()
        self._shown: Record | None = None
        """During ``on_step``, SB3's attributes still show what the step started from."""
        self._statistics: dict[Any, Any] | None = None
        """Those of an earlier env, until the model learns from this one."""
        super().__init__(**converted(options, self._rules))

    # Options

    def __setattr__(self, name: str, value: Any) -> None:
        """Every option comes through here, from the constructor, from ``load`` or from a callback."""
        if name not in self._rules:
            return super().__setattr__(name, value)
        value, is_built = self._rules[name](name, value), "policy" in vars(self)
        attribute = "_stats_window_size" if name == "stats_window_size" else name
        if is_built and name in _FIXED and value != vars(self).get(attribute):
            warn_of_no_effect(f"Changing {name}", f"the model is already built. To change it, {_FIXED[name]}")
        super().__setattr__(attribute, value)
        if name == "learning_rate":
            self._setup_lr_schedule()
        if is_built:
            self._warn_of_unused([name])
            self._option_changed(name)
            self._choose_graphs()

    def _option_changed(self, name: str) -> None:
        """Called when an option of a model that is already built has been set."""

    def _unused_options(self) -> dict[str, str]:
        """The options that do nothing in this model, each with the reason."""
        return {} if graphs.serves(self.device) else {"cuda_graphs": f"the model is on the device {self.device}"}

    def _warn_of_unused(self, names: Iterable[str]) -> None:
        for name, reason in self._unused_options().items():
            if name in names and np.any(vars(self)[name] != option_defaults(type(self))[name]):
                warn_of_no_effect(name, reason)

    # Building

    def _setup_model(self) -> None:
        if "observation_space" not in vars(self):
            raise ValueError(f"{self.algorithm_name} needs an env, or a file from {self.algorithm_name}.save().")
        self._build()
        self._choose_graphs()
        self.collector.attach(self.env, self.policy.initial_state)
        if "_algorithm" not in vars(self):  # A loaded model has had these warnings.
            self._warn_of_unused(vars(self))

    def _choose_graphs(self) -> None:
        for planner in planners_in(self.policy):
            planner.uses_graphs = self.cuda_graphs and graphs.serves(self.device)

    def _build(self) -> None:
        raise NotImplementedError

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. The model keeps the statistics that it was trained under, until it learns from ``env``."""
        statistics = self.observation_statistics
        super().set_env(maybe_make_env(env, self.verbose), *call_options(force_reset=force_reset))
        self._statistics = statistics
        self.collector.attach(self.env, self.policy.initial_state)

    @property
    def observation_statistics(self) -> Statistics | None:
        """Those of the ``VecNormalize`` that the model was trained under. They are empty if its file lacks them."""
        if self._statistics is None:
            return statistics_of(self._vec_normalize_env)
        return {key: Normalizer(*parts) for key, parts in self._statistics.items()}

    # Collecting

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int,
        callback: MaybeCallback,
        log_interval: int,
        tb_log_name: str,
        reset_num_timesteps: bool,
        progress_bar: bool,
    ) -> Self:
        total_timesteps, log_interval, reset, progress_bar = call_options(
            total_timesteps=total_timesteps,
            log_interval=log_interval,
            reset_num_timesteps=reset_num_timesteps,
            progress_bar=progress_bar,
        )
        if total_timesteps == math.inf and isinstance(self.target_firing_rate, float):
            raise ValueError(
                "A target_firing_rate that is a number is approached as the run goes by, which needs a finite "
                "total_timesteps. To hold a rate from the start, give a schedule: lambda _: rate."
            )
        self.collector.timing = Timing()
        try:
            with torch.enable_grad():  # Ctrl-C can land between the two halves of a no_grad, and leave gradients off.
                super().learn(total_timesteps, callback, log_interval, tb_log_name, reset, progress_bar)  # type: ignore[safe-super]
        finally:
            self._shown = None
            self.collector.timing.stop([planner.obstacles for planner in planners_in(self.policy)])
        if self.verbose:
            print(self.collector.timing.report.line)
        return self

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn from. Call set_env(env), or pass env= to load.")
        self._learn_from(self.env)
        self.collector.begin(self.use_masking)
        if reset_num_timesteps:
            self.collector.drop()
        with KeptFinite(self._vec_normalize_env):  # SB3 resets the envs here if there is no record.
            return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _learn_from(self, env: VecEnv) -> None:
        """Get ready for a rollout in ``env``. From now on the networks see what it gives."""
        if env is not self.collector.env:
            self._vec_normalize_env = unwrap_vec_normalize(env)
            self.collector.attach(env, self.policy.initial_state)
            self.collector.drop()
        if self._statistics and statistics_of(self._vec_normalize_env) is None:
            warnings.warn(
                "This model was trained under VecNormalize, but now learns from observations that are not normalised. "
                "To go on as before, wrap the env with VecNormalize.load(path, env).",
                stacklevel=2,
            )
        self._statistics = None
        self.policy.set_training_mode(False)

    def _report(self, step: Step, callback: BaseCallback, locals_: Callable[[], dict[str, Any]]) -> bool:
        """Show a step to the callback, if there is one, and count its finished episodes. Return whether to go on."""
        go_on = True
        if is_watching(callback):
            self._shown, began = step.before, perf_counter()
            callback.update_locals(locals_())
            go_on = callback.on_step()
            self._shown = None
            self.collector.timing.callbacks += perf_counter() - began
        if True in step.dones.tolist():  # A VecMonitor takes a step that only resets for an episode.
            for env in np.flatnonzero(~step.played):
                step.infos[env].pop("episode", None)
        self._update_info_buffer(step.infos, step.dones)
        return go_on

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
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

    # Firing rates

    def _firing_weights(self, n_actors: int) -> torch.Tensor | None:
        """The weight of each actor's firing rate in its loss, if any. As a tensor, it is an input of a plan."""
        if self.firing_rate_coef == 0 and self.target_firing_rate is None:
            return None
        steered = 0.0 if self.target_firing_rate is None else self._firing_penalty.weight
        return torch.from_numpy(np.full(n_actors, self.firing_rate_coef + steered, np.float32))

    def _steer_firing(self, rates: Callable[[], list[float]], n_steps: int) -> None:
        """Call this after ``n_steps`` optimiser steps. ``rates`` measures each actor's."""
        if self.target_firing_rate is not None:
            penalty = self._firing_penalty
            penalty.steer(np.array(rates()), self.target_firing_rate, self._current_progress_remaining, n_steps)
            self.logger.record("train/allowed_firing_rate", float(penalty.allowed.mean()))
            self.logger.record("train/firing_rate_coef", self.firing_rate_coef + float(penalty.weight.mean()))

    # Saving

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "collector", "_shown", "_firing_rates", "_firing_penalty"]

    def _optimizer_names(self) -> list[str]:
        """The attributes of the policy that hold an optimiser."""
        return [name.removeprefix("policy.") for name in self._get_torch_save_params()[0] if name.startswith("policy.")]

    def _saved_data(self, include: set[str]) -> dict[str, Any]:
        """What a file holds beside the attributes: plain data, which needs no device and no class of ours."""
        statistics = self.observation_statistics
        return saving.record_as_data(self.collector.record) | {
            "_algorithm": self.algorithm_name,
            "_structure": saving.structure_of(self.policy, self._optimizer_names()),
            "_statistics": None if statistics is None else {key: tuple(each) for key, each in statistics.items()},
            "_firing_penalty_state": vars(self._firing_penalty),
            "policy_kwargs": picklable(self.policy_kwargs),
        }

    def _restore(self, data: dict[str, Any]) -> None:
        """Take back from ``data`` what :meth:`_saved_data` put there, now that the model is built."""
        vars(self._firing_penalty).update(vars(self).pop("_firing_penalty_state", {}))
        initial_state = self.policy.initial_state(self.n_envs)
        self.collector.record = saving.record_from_data(data, self.n_envs, initial_state, warn=self.env is not None)

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save as SB3 does, with the state of the episodes in progress and ``VecNormalize``'s observation statistics.

        A failed save leaves the old file whole.
        """
        include, plain = set(include or ()), copy.copy(self)
        vars(plain).update(self._saved_data(include))
        with atomic_write(path, "zip") as file:
            super(StatefulAlgorithm, plain).save(file, exclude, include - {"replay_buffer", "rollout_buffer"})

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load a saved model, with SB3's arguments.

        :param force_reset: With ``False``, the episodes that were in progress go on, memory included.
        :param kwargs: Options to change. They are checked, and the settings derived from them follow.
        """
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        custom_objects = custom_objects or {}
        data, parameters, variables = saving.read_model(
            path, cls.algorithm_name, device, custom_objects, print_system_info
        )
        data |= {name: _convert_space(data[name]) for name in ("observation_space", "action_space")}
        if env is not None:
            env = cls._wrap_env(maybe_make_env(env, data["verbose"]), data["verbose"])
            check_for_correct_spaces(env, data["observation_space"], data["action_space"])
            data["n_envs"] = env.num_envs
            if call_options(force_reset=force_reset)[0]:
                data["_last_obs"] = None
        saved_env = data.pop("env", None)
        env = saved_env if env is None else env
        model = cls._from_data(data, env, device, custom_objects, kwargs)
        if "_structure" in data:
            saving.restore_structure(model.policy, data["_structure"])
        model.set_parameters(parameters, device=device)
        for name, variable in variables.items():
            if variable is not None:
                recursive_setattr(model, f"{name}.data", variable.data)
        model._restore(data)
        for name in ("ep_info_buffer", "ep_success_buffer"):
            if (episodes := getattr(model, name)) is not None:
                setattr(model, name, deque(episodes, model._stats_window_size))
        if model.use_sde:
            model.policy.reset_noise()
        return model

    @classmethod
    def _from_data(
        cls, data: dict[str, Any], env: Any, device: Any, custom_objects: Mapping[str, Any], given: dict[str, Any]
    ) -> Self:
        """A model with the attributes in ``data`` and new weights."""
        model = cls(policy=data["policy_class"], env=env, device=device, _init_setup_model=False)  # type: ignore[call-arg]
        model._take_options(data, custom_objects, given)
        model._setup_model()
        model._warn_of_unused(given)
        return model

    def _take_options(self, data: dict[str, Any], custom_objects: Mapping[str, Any], given: dict[str, Any]) -> None:
        """A saved value is converted but never refused. One that the caller gives is checked as in the constructor."""
        vars(self).update({name: value for name, value in data.items() if name not in (*saving.RECORD, "_structure")})
        self._algorithm = self.algorithm_name
        for name in [name for name in data if name in self._rules and name not in given]:
            try:
                setattr(self, name, data[name])
            except ValueError as error:
                if name in custom_objects:
                    raise
                warnings.warn(f"The saved value is kept, but change it before you train on: {error}", stacklevel=3)
        if given.get("policy_kwargs", self.policy_kwargs) != self.policy_kwargs:
            raise ValueError(
                f"policy_kwargs cannot be changed by load: the file has {self.policy_kwargs}, and got "
                f"{given['policy_kwargs']}. Leave them out."
            )
        known = option_defaults(type(self))
        for name, value in given.items():
            if name not in known and (not hasattr(self, name) or name.startswith("replay_buffer_")):
                unknown = describe_unknown(self.algorithm_name, name, [each for each in known if each[0] != "_"])
                warnings.warn(f"{unknown} It is only set as an attribute.", stacklevel=3)
            setattr(self, name, value)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """Load weights and the optimisers' state as SB3 does. If they are another network's, nothing is changed."""
        (exact_match,), source = call_options(exact_match=exact_match), "The state_dict"
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            attributes = saving.read_attributes(load_path_or_dict, self.algorithm_name)
            source = f"{load_path_or_dict}, saved with {saving.describe_policy(attributes)},"
            parameters = load_from_zip_file(saved_path(load_path_or_dict, "zip"), load_data=False, device=device)[1]
        parameters = dict(translate_parameters(parameters, self.policy))
        if "policy" in parameters:
            saving.check_weights_fit(
                getattr(self.policy, "_orig_mod", self.policy), parameters["policy"], exact_match, source
            )
        for name in (f"policy.{name}" for name in self._optimizer_names()):
            if name in parameters:
                parameters[name] = saving.with_local_execution(parameters[name], recursive_getattr(self, name))
        super().set_parameters(parameters, exact_match, device)
