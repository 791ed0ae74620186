"""Turning a file of an earlier format, or one that a stock algorithm saved, into today's form at the door."""

import copy
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_stateful._files import FORMAT_VERSION, UnfitFileError
from sb3_stateful.compat import format2
from sb3_stateful.compat.weights import Translation
from sb3_stateful.envs.games import Game

_PARTS: dict[str, Any] = {
    **dict.fromkeys(("statistics", "replay", "snapshots", "run")),
    "policy_defaults": {},
    "fixed": frozenset(),
    "returns": {},
    "firing_penalty": {},
    "structure": {"reparametrizations": {}, "optimizers": {}},
}
STALE = ("_algorithm", "lr_schedule", "rollout_buffer", "_last_lstm_states", "exploration_rate", "_mid_step")
"""Entries of earlier formats that are never read."""
_ONLY_OPTIONS = ("policy_delay", "rollout_buffer_class", "rollout_buffer_kwargs")
"""Algorithms that have no such option saved these too."""


class SavedModel(NamedTuple):
    attributes: dict[str, Any]
    """SB3's counters, the spaces, the policy's class, the episodes in progress, and whatever a user had set."""
    config: dict[str, Any]
    parts: dict[str, Any]
    parameters: dict[str, Any]
    variables: dict[str, Any]


def split(data: dict[str, Any], options: Collection[str], parameters: Any, variables: Any) -> SavedModel:
    """From the flat attributes of format 2. ``options`` are the algorithm's."""
    data["stats_window_size"] = data.pop("_stats_window_size", 100)
    data["_firing_penalty"] = data.pop("_firing_penalty_state", {})
    config = {name: data.pop(name) for name in options if name in data}
    parts = {name: data.pop(f"_{name}", default) for name, default in copy.deepcopy(_PARTS).items()}
    spaces = {name: _convert_space(data[name]) for name in ("observation_space", "action_space")}
    team = data.pop("_game_description", None)
    game = Game.from_data({"turns": False} | team) if team else Game.solo(**spaces)
    parts["game"] = game.as_data()
    saved_class = data["policy_class"]
    if team:
        flat_critics = data.pop("_flat_critics", False)
        format2.complete_defaults(parts["policy_defaults"], saved_class, config["policy_kwargs"], flat_critics)
    if "share_parameters" in config:
        config["share_parameters"] = format2.as_shared_then(config["share_parameters"], game.team)
    if parts["snapshots"]:
        parts["snapshots"] = format2.snapshots_of(parts["snapshots"], data.pop("_last_snapshot", 0))
    if "tau" not in config:
        format2.name_normalized_keys(config["policy_kwargs"], game, is_mappo=bool(team))
        config["use_sde"] = config.get("use_sde") and game.team.continuous.any()
    elif "share_parameters" in config:
        parts["policy_defaults"]["n_critics"] = 2 if "policy_delay" in config else 1
    if "sb3_contrib.common.maskable" in str(saved_class):
        parameters["policy"]["masking"] = torch.ones(())
    if (statistics := parts["statistics"]) is not None:
        parts["statistics"] = format2.statistics_of(statistics, data["num_timesteps"], parts["returns"])._asdict()
    data = {name: value for name, value in data.items() if name not in _ONLY_OPTIONS}
    data |= spaces | {"policy_class": format2.policy_class(saved_class)}
    return SavedModel(data, config, parts, parameters, variables)


def _is_earlier_team(weights: dict[str, Any]) -> bool:
    return "masked" in weights and weights["format_version"] < FORMAT_VERSION


def fit_progress(saved: SavedModel, model: Any) -> None:
    """Now that ``model`` is built, rearrange what a team's file holds beside its weights and optimisers."""
    if not _is_earlier_team(weights := saved.parameters["policy"]):
        return
    policy = model.policy
    Translation(policy, weights).reparametrize(saved.parts["structure"].pop("reparametrizations"))
    state = saved.attributes.get("_last_state")
    if snapshots := saved.parts["snapshots"]:  # MAPPO
        for snapshot in (each["weights"] for each in snapshots["snapshots"]):
            tensors = {f"networks.{name}": torch.from_numpy(snapshot.pop(name)) for name in list(snapshot)}
            ours = Translation(policy, weights | tensors).weights()
            snapshot |= {name: ours[f"groups.{name}"].numpy(force=True) for name in policy.groups.state_dict()}
        if state and model.game.is_solo:
            state.pop()  # Whether the agent has moved
    elif not model.game.is_solo:
        penalty = saved.parts["firing_penalty"]
        for name, by_agent in penalty.items():
            if np.ndim(by_agent):
                penalty[name] = np.array([by_agent[group.agents].mean() for group in policy.layout])
        if state is not None:
            saved.attributes["_last_state"] = format2.by_group(state, model)


def upgrade_parameters(parameters: dict[str, Any], described: dict[str, Any], model: Any) -> dict[str, Any]:
    """What ``get_parameters`` gave, under the names of ``model``.

    :param described: The file's class and groups for each optimiser, if it has them. They are renamed in place.
    """
    weights = parameters.get("policy", {})
    is_stock = "value_net.weight" in weights and not any(
        name.startswith(("format_version", "actor_core.")) for name in weights
    )
    if not (is_stock or _is_earlier_team(weights)):
        return parameters
    translation = Translation(getattr(model.policy, "_orig_mod", model.policy), weights)
    ours = {path: each for path, each in parameters.items() if not path.startswith("policy.")}
    theirs = {path.removeprefix("policy."): None for path in parameters} | described
    described.clear()
    try:
        ours["policy"] = translation.weights()
        for path, live in model._optimizers().items():
            if source := translation.source(name := path.removeprefix("policy."), theirs):
                optimizer_class, groups = theirs[source] or (type(live), None)
                ours[path] = translation.optimizer(live, source, parameters[f"policy.{source}"], groups)
                described[name] = optimizer_class, [group["params"] for group in ours[path]["param_groups"]]
    except (IndexError, RuntimeError, ValueError) as error:
        raise UnfitFileError(
            "The saved policy is another network than this model has, or its optimiser was replaced. Build the model "
            "with the policy_kwargs that it was saved with, or give set_parameters only {'policy': weights}, with "
            "exact_match=False."
        ) from error
    return ours


def built_policy(cls: Any, contents: dict[str, Any]) -> Any:
    """The policy that ``contents``, from ``policy.save``, describe. They are then in today's form."""
    weights = contents["state_dict"]
    if weights["format_version"] >= FORMAT_VERSION:
        return cls(**contents["data"])
    cls, arguments = format2.policy_arguments(cls, contents["data"])
    policy = cls(**arguments)
    if _is_earlier_team(weights):
        translation = Translation(policy, weights)
        translation.reparametrize(contents.pop("reparametrizations", {}))
        contents["state_dict"] = translation.weights()
    return policy
