"""A model's ``save``, ``load`` and ``set_parameters``. ``docs/saving.md`` describes the file."""

import json
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json, recursive_getattr, recursive_setattr, save_to_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful._options import reject_unknown
from sb3_stateful._values import flag
from sb3_stateful.compat.upgrade import fit_progress, upgrade_parameters
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.normalization import Statistics
from sb3_stateful.networks.reparametrized import picklable
from sb3_stateful.training import saving

# The objects that a model is built of. A file holds their data in entries of its own, or they are made afresh.
_PARTS = {"config", "game", "collector", "acting", "ranks", "lr_schedule", "_shown", "_needs_masks", "_log"}
_PARTS |= {"_opponents", "_statistics", "_returns", "_firing_penalty", "_snapshots", "_policy_defaults", "_fixed"}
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
    if self.ranks.rank:
        return
    exclude = set(exclude or ())
    include = set(include or ())
    config = {name: value for name, value in self.config if name not in (*_NOT_SAVED, *(exclude - include))}
    statistics = self.statistics
    data = attributes_of(self, exclude, include) | saving.record_as_data(self.collector.record)
    data["_algorithm"] = self.algorithm_name
    data["_config"] = json.loads(data_to_json(picklable(config)))
    data["_parts"] = self._saved_parts(include) | {
        "game": self.game.as_data(),
        "policy_defaults": self._policy_defaults,
        "structure": saving.structure_of(self),
        "statistics": None if statistics is None else statistics._asdict(),
        "fixed": self._fixed,
        "returns": vars(self._returns),
        "firing_penalty": vars(self._firing_penalty),
    }
    variables = {name: recursive_getattr(self, name) for name in self._get_torch_save_params()[1]}
    with atomic_write(path, "zip") as file:
        save_to_zip_file(file, data, self.get_parameters(), variables)


def load(
    cls: Any,
    path: PathOrFile,
    env: GymEnv | None = None,
    device: torch.device | str = "auto",
    custom_objects: dict[str, Any] | None = None,
    print_system_info: bool = False,
    force_reset: bool = True,
    **kwargs: Any,
) -> Any:
    """Load a saved model, with SB3's arguments.

    :param env: Unless it has statistics of its own, it gets those of the ``VecNormalize`` that the model had.
    :param force_reset: With ``False``, the episodes that were in progress go on, memory included.
    :param kwargs: Options to change. They are checked, and the settings derived from them follow.
    """
    if print_system_info:
        print("== CURRENT SYSTEM INFO ==")
        get_system_info()
    custom_objects = custom_objects or {}
    saved = saving.read_model(path, cls, device, custom_objects, print_system_info)
    attributes = {name: value for name, value in saved.attributes.items() if name not in saving.RECORD}
    saved_env = attributes.pop("env", None)
    model = unbuilt(cls, attributes, device)
    _take_options(model, saved.config, custom_objects, kwargs)
    model.game = Game.from_data(saved.parts["game"])
    model._policy_defaults = saved.parts["policy_defaults"]
    model._fixed = saved.parts["fixed"]
    model._statistics = _statistics_in(saved)
    if env is not None or saved_env is not None:
        model._take_env(saved_env if env is None else env)
    model._setup_model()
    model._warn_of_unused(kwargs)

    fit_progress(saved, model)
    parameters = upgrade_parameters(saved.parameters, saved.parts["structure"]["optimizers"], model)
    saving.restore_structure(model.policy, saved.parts["structure"])
    model.set_parameters(parameters, device=device)
    for name, variable in saved.variables.items():
        if variable is not None:
            recursive_setattr(model, f"{name}.data", variable.data)
    vars(model._firing_penalty).update(saved.parts["firing_penalty"])
    model._returns.restore(saved.parts["returns"])
    model._restore_parts(saved.parts)
    if env is None or not flag("force_reset", force_reset):
        model.collector.record = saving.record_from_data(saved.attributes, model)
    for name in ("ep_info_buffer", "ep_success_buffer"):
        if (episodes := getattr(model, name)) is not None:
            setattr(model, name, deque(episodes, model.stats_window_size))
    model.policy.reset_noise()
    return model


def unbuilt(cls: Any, attributes: Mapping[str, Any], device: Any) -> Any:
    model = cls(policy=attributes["policy_class"], env=None, device=device, _init_setup_model=False)
    vars(model).update(attributes)
    return model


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


def _statistics_in(saved: saving.SavedModel) -> Statistics | None:
    return None if saved.parts["statistics"] is None else Statistics(**saved.parts["statistics"])


def set_parameters(
    self: Any, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
) -> None:
    """Load weights and the optimisers' state as SB3 does. If they are another network's, nothing is changed.

    With a file's weights come the ``VecNormalize`` statistics that they were trained under.
    """
    exact_match = flag("exact_match", exact_match)
    self.policy.prepare()
    if isinstance(load_path_or_dict, dict):
        parameters = dict(upgrade_parameters(load_path_or_dict, {}, self))
        statistics = None
        source = "The state_dict"
    else:
        saved = saving.read_model(load_path_or_dict, type(self), device, {"env": None}, False)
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


def _adopt(model: Any, statistics: Statistics) -> None:
    if model.get_vec_normalize_env() is not None:
        statistics.give_to(model.get_vec_normalize_env())
    elif model.env is not None:
        model.set_env(statistics.around(model.env))
    model._statistics = statistics
    model.collector.drop()  # Its observations were normalised with other statistics.
