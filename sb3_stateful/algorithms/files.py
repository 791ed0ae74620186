"""A model's ``save``, ``load`` and ``set_parameters``. ``docs/saving.md`` describes the file."""

import copy
import itertools
import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr, save_to_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import VecEnv
from torch.utils._pytree import tree_map

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful._options import reject_unknown
from sb3_stateful._random import leaving_no_trace
from sb3_stateful._values import flag
from sb3_stateful.algorithms.hosting import take_env, vec_env_for
from sb3_stateful.algorithms.other_team import fitted_weights, groups_for, sources_in
from sb3_stateful.algorithms.resizing import is_resized
from sb3_stateful.compat.upgrade import SavedModel, fit_progress, upgrade_parameters
from sb3_stateful.envs.copies import is_recipe
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.normalization import Statistics
from sb3_stateful.networks.reparametrized import picklable
from sb3_stateful.training import saving, schedules
from sb3_stateful.training.archive import Reader, as_entries
from sb3_stateful.training.evaluations import SCORE

# The objects that a model is built of. A file holds their data in entries of its own, or they are made afresh.
_PARTS = {"config", "game", "collector", "acting", "ranks", "_schedules", "_shown", "_needs_masks", "_log"}
_PARTS |= {"_opponents", "_statistics", "_returns", "_firing_penalty", "_snapshots", "_policy_defaults", "_fixed"}
_PARTS |= {"_generators", "_has_rollout", "_was_loaded", "_changed_by_load", "_on_device"}
_WITHOUT_EXPERIENCE = {"run": None, "replay": None}
_NOT_SAVED = ("device", "fixed_agents")


def attributes_of(model: Any, exclude: Iterable[str] = (), include: Iterable[str] = ()) -> dict[str, Any]:
    """SB3's counters and the spaces, and whatever a user or a subclass has set."""
    state_dicts, variables = model._get_torch_save_params()
    left_out = {*exclude, *model._excluded_save_params()} - set(include) | {"replay_buffer", "rollout_buffer"}
    left_out |= _PARTS | {name.partition(".")[0] for name in state_dicts + variables}
    return {name: value for name, value in vars(model).items() if name not in left_out}


def save(
    self: Any, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
) -> None:
    """Save as SB3 does, with the state of the episodes in progress and ``VecNormalize``'s statistics.

    A failed save leaves the old file whole. In a distributed run, only rank 0 writes.
    """
    self.policy.prepare()
    self._catch_up()
    if self.ranks.rank:
        return
    exclude = set(exclude or ())
    include = set(include or ())
    config = {name: value for name, value in self.config if name not in (*_NOT_SAVED, *(exclude - include))}
    for name in config.keys() & schedules.SCHEDULED:
        config[name] = self._schedules.as_data(name, config[name], _progress_ahead(self))
    statistics = self.statistics
    data = attributes_of(self, exclude, include) | saving.record_as_data(self.collector.record)
    if data.get("ep_info_buffer"):  # A Monitor's info_keywords may be any objects, which would need trust to load.
        data["ep_info_buffer"] = deque(tree_map(_plain, dict(episode)) for episode in data["ep_info_buffer"])
    data["_algorithm"] = self.algorithm_name
    data["_config"] = as_entries(picklable(config))
    data["_parts"] = self._saved_parts(include) | {
        "game": self.game.as_data(),
        "policy_defaults": self._policy_defaults,
        "structure": saving.structure_of(self),
        "statistics": None if statistics is None else statistics._asdict(),
        "fixed": self._fixed,
        "returns": vars(self._returns),
        "firing_penalty": vars(self._firing_penalty),
        "run": {
            "generators": self._generators.as_data(),
            "memories": self._opponents.memories,
            "own": self._saved_run(),
        },
    }
    variables = {name: recursive_getattr(self, name) for name in self._get_torch_save_params()[1]}
    with atomic_write(path, "zip") as file:
        save_to_zip_file(file, as_entries(data), self.get_parameters(), variables)


def _plain(value: Any) -> Any:
    return value if type(value).__module__ in ("builtins", "numpy") else str(value)


def _progress_ahead(model: Any) -> Iterator[float]:
    """What a schedule will be asked at the next updates, if their spacing stays as it is."""
    total = model._total_timesteps
    spacing = (model._rollout_steps() or 1) * model.n_envs * model.ranks.size
    starts = itertools.islice(itertools.count(model._rollout_start, spacing), schedules.MOST_UPDATES)
    for start in itertools.takewhile(lambda start: start < total < math.inf, starts):
        yield schedules.progress_after(start, start + spacing, total)


def load(
    cls: Any,
    path: PathOrFile,
    env: GymEnv | None = None,
    device: torch.device | str = "auto",
    custom_objects: dict[str, Any] | None = None,
    print_system_info: bool = False,
    force_reset: bool = True,
    *,
    trusted: bool = False,
    **kwargs: Any,
) -> Any:
    """Load a saved model, with SB3's arguments.

    :param env: Unless it has statistics of its own, it gets those of the ``VecNormalize`` that the model had. Of an id
        or a function, as many copies are made as the model had. With ``entities``, its sets may have other sizes. A
        team that shares its actors may have another number of agents, and its critics' first layers then start afresh.
    :param custom_objects: What is to replace entries of the file, and classes and functions that it may name.
    :param trusted: Whether any code in the file may run.
    :param force_reset: With ``False``, the episodes that were in progress go on, memory included.
    :param kwargs: Options to change. They are checked, and the settings derived from them follow.
    """
    if print_system_info:
        print("== CURRENT SYSTEM INFO ==")
        get_system_info()
    custom_objects = custom_objects or {}
    saved = Reader(path, custom_objects, kwargs, flag("trusted", trusted)).model(cls, print_system_info)
    attributes = {name: value for name, value in saved.attributes.items() if name not in (*saving.RECORD, SCORE)}
    saved_env = attributes.pop("env", None)
    env_to_take = saved_env if env is None and isinstance(saved_env, VecEnv) else env
    model = unbuilt(cls, {"_rollout_start": attributes.get("num_timesteps", 0)} | attributes, device)
    model._was_loaded = True
    model._changed_by_load = frozenset({*kwargs, *custom_objects})
    _take_options(model, saved.config, custom_objects, kwargs)
    model.game = Game.from_data(saved.parts["game"])
    model._policy_defaults = saved.parts["policy_defaults"]
    model._fixed = saved.parts["fixed"]
    model._statistics = _statistics_in(saved)
    with leaving_no_trace(model.device, model.seed):
        if env_to_take is not None:
            env_to_take = vec_env_for(model, env_to_take)
            if _has_other_size(model, env_to_take):
                return _for_other_team(model, saved, env_to_take, device)
            if model.game.is_solo and is_resized(model, model._wrap_env(env_to_take)):
                del model.game
                saved = saved._replace(parts=saved.parts | _WITHOUT_EXPERIENCE)
                force_reset = True
            take_env(model, env_to_take)
        model._setup_model()
        model._warn_of_unused(kwargs)
        _restore(model, saved, device)
    _restore_run(model, saved)
    goes_on = env is None or not (flag("force_reset", force_reset) or is_recipe(env))
    if goes_on and not model.ranks.rank:
        model.collector.record = saving.record_from_data(saved.attributes, model)
    return model


def _has_other_size(model: Any, env: VecEnv) -> bool:
    game = Game.of(env)
    return not (game.is_solo or model.game.is_solo) and game.team.n_agents != model.game.team.n_agents


def _for_other_team(model: Any, saved: SavedModel, env: VecEnv, device: torch.device | str) -> Any:
    """A new model for ``env``, with the actors of the file. ``model`` is built for the file's own game on the way."""
    if model._statistics is not None and model._statistics.observations is not None:
        raise ValueError(
            f"The model plays {model.game.team}, and the env is another game, which its VecNormalize statistics do not "
            "fit. Train with normalize_observations=True in their place."
        )
    players = model.config.fixed_agents
    model.config.fixed_agents = None  # They are the new game's.
    model._setup_model()
    _restore(model, saved._replace(parts=saved.parts | _WITHOUT_EXPERIENCE), device)

    twin = unbuilt_twin(model)
    twin._was_loaded = True
    twin.config.fixed_agents = players
    del twin.game
    take_env(twin, env)
    sources = sources_in(model.policy, twin.game.team)
    twin._fixed = frozenset(agent for agent, source in sources.items() if source in model._fixed)
    if isinstance(model.policy_class, dict):
        parts = model.policy_class, model.policy_kwargs, model._policy_defaults
        renamed = ({str(agent): part[str(source)] for agent, source in sources.items()} for part in parts)
        twin.policy_class, twin.config.policy_kwargs, twin._policy_defaults = renamed
    twin.config.share_parameters = groups_for(model.policy, sources)
    twin._setup_model()
    twin.policy.load_state_dict(fitted_weights(model.policy, twin.policy, sources))
    return twin


def _restore(model: Any, saved: SavedModel, device: torch.device | str) -> None:
    fit_progress(saved, model)
    parameters = upgrade_parameters(saved.parameters, saved.parts["structure"]["optimizers"], model)
    saving.restore_structure(model.policy, saved.parts["structure"])
    model.set_parameters(parameters, device=device)
    for name, variable in saved.variables.items():
        if variable is not None:
            recursive_setattr(model, f"{name}.data", variable.data.to(model.device))
    vars(model._firing_penalty).update(saved.parts["firing_penalty"])
    model._returns.restore(saved.parts["returns"])
    model._restore_parts(saved.parts)
    for name in ("ep_info_buffer", "ep_success_buffer"):
        if (episodes := getattr(model, name)) is not None:
            setattr(model, name, deque(episodes, model.stats_window_size))
    model.policy.reset_noise()


def _restore_run(model: Any, saved: SavedModel) -> None:
    run = saved.parts["run"] or {}
    if run.get("generators") and model.seed in (None, saved.config.get("seed")):
        model._generators.restore(run["generators"], model.ranks.rank)
    elif model.seed is not None:
        model._generators.seed(model.seed, model.num_timesteps, model.ranks.rank)
    if run and model.n_envs == saved.attributes.get("n_envs"):
        model._opponents.memories = run["memories"]
        model._restore_run(run["own"])


def unbuilt(cls: Any, attributes: Mapping[str, Any], device: Any) -> Any:
    model = cls(policy=attributes["policy_class"], env=None, device=device, _init_setup_model=False)
    vars(model).update(attributes)
    return model


def unbuilt_twin(model: Any) -> Any:
    """It has the settings, the counters and the game of ``model``."""
    twin = unbuilt(type(model), copy.deepcopy(attributes_of(model, ["_custom_logger"])), model.device)
    twin.config = model.config.model_copy()
    twin.game = model.game
    twin._policy_defaults = model._policy_defaults
    twin._statistics = model._statistics
    return twin


def without_env(model: Any) -> Any:
    """A copy that acts as ``model`` does."""
    twin = unbuilt_twin(model)
    twin._statistics = model.statistics
    twin._fixed = model._fixed
    twin._was_loaded = True  # Building it must not seed the program.
    with leaving_no_trace(model.device):
        twin._setup_model()
        saving.restore_structure(twin.policy, saving.structure_of(model))
    twin.policy.load_state_dict(model.policy.state_dict())
    return twin


def _take_options(model: Any, saved: dict[str, Any], custom_objects: Mapping[str, Any], given: dict[str, Any]) -> None:
    """A saved value is converted but never refused. One that the caller gives is checked as in the constructor."""
    known = model.Config.model_fields
    reject_unknown(f"{model.algorithm_name}.load", [name for name in given if not hasattr(model, name)], known)
    for name in saved.keys() & known.keys() - given.keys():
        try:
            setattr(model.config, name, saved[name])
        except ValueError as error:
            if name in custom_objects:
                raise
            vars(model.config)[name] = saved[name]
            warnings.warn(f"The saved value is kept, but change it before you train on: {error}", stacklevel=3)
    if given.get("policy_kwargs", saved.get("policy_kwargs")) != saved.get("policy_kwargs"):
        raise ValueError(
            f"policy_kwargs cannot be changed by load: the file has {saved.get('policy_kwargs')}, and got "
            f"{given['policy_kwargs']}. Leave them out."
        )
    for name, value in given.items():
        setattr(model, name, value)


def _statistics_in(saved: SavedModel) -> Statistics | None:
    return None if saved.parts["statistics"] is None else Statistics(**saved.parts["statistics"])


def set_parameters(
    self: Any,
    load_path_or_dict: Any,
    exact_match: bool = True,
    device: torch.device | str = "auto",
    *,
    trusted: bool = False,
) -> None:
    """Load weights and the optimisers' state as SB3 does. If they are another network's, nothing is changed.

    With a file's weights come the ``VecNormalize`` statistics that they were trained under.

    :param trusted: Whether any code in the file may run.
    """
    exact_match = flag("exact_match", exact_match)
    self.policy.prepare()
    if isinstance(load_path_or_dict, dict):
        parameters = dict(upgrade_parameters(load_path_or_dict, {}, self))
        statistics = None
        source = "The state_dict"
    else:
        own = {"policy_kwargs": self.policy_kwargs, "optimizers": list(map(type, self._optimizers().values()))}
        reader = Reader(load_path_or_dict, {"env": None, "action_noise": None}, own, flag("trusted", trusted))
        saved = reader.model(type(self))
        parameters = upgrade_parameters(saved.parameters, saved.parts["structure"]["optimizers"], self)
        statistics = _statistics_in(saved)
        source = f"{load_path_or_dict}, saved with policy_kwargs={saved.config.get('policy_kwargs')},"
    if "policy" in parameters:
        saving.check_weights_fit(
            getattr(self.policy, "_orig_mod", self.policy), parameters["policy"], exact_match, source
        )
    for name, optimizer in self._optimizers().items():
        if name in parameters:
            parameters[name] = saving.with_local_execution(parameters[name], optimizer)
    if statistics is not None and statistics.observations is not None:
        _adopt(self, statistics)
    BaseAlgorithm.set_parameters(self, parameters, exact_match, device)
    self._has_rollout = False  # Other weights played it.


def _adopt(model: Any, statistics: Statistics) -> None:
    if model.get_vec_normalize_env() is not None:
        statistics.give_to(model.get_vec_normalize_env())
    elif model.env is not None:
        model.set_env(statistics.around(model.env))
    model._statistics = statistics
    model.collector.drop()  # Its observations were normalised with other statistics.
