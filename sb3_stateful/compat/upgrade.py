"""Turning a file of an earlier format, or one that a stock algorithm saved, into today's form at the door."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.vec_env.patch_gym import _convert_space

from sb3_stateful._files import FORMAT_VERSION, UnfitFileError
from sb3_stateful.compat import format2
from sb3_stateful.compat.weights import Translation
from sb3_stateful.envs.games import Game

_STALE = ("_algorithm", "lr_schedule", "exploration_rate", "_mid_step", "rollout_buffer_class", "rollout_buffer_kwargs")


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
    config = {name: data.pop(name) for name in options if name in data}
    data |= {name: _convert_space(data[name]) for name in ("observation_space", "action_space")}
    description = data.pop("_game_description", None)
    game = (
        Game.from_data({"turns": False} | description)
        if description
        else Game.solo(data["observation_space"], data["action_space"])
    )
    saved_class = data["policy_class"]
    data["policy_class"] = format2.policy_class(saved_class)
    defaults = data.pop("_policy_defaults", {})
    if description:
        defaults = format2.team_defaults(
            saved_class, config["policy_kwargs"], defaults, data.pop("_flat_critics", False)
        )
    if "tau" not in config:
        config["policy_kwargs"] = format2.options_of(config["policy_kwargs"], game, bool(description))
        config["use_sde"] = config.get("use_sde", False) and game.team.continuous.any()
    elif "share_parameters" in config:
        defaults["n_critics"] = 2 if "policy_delay" in config else 1
    if issubclass(data["policy_class"], MaskableActorCriticPolicy):
        parameters["policy"]["masking"] = torch.ones(())

    parts = {name: data.pop(f"_{name}", None) for name in ("statistics", "replay", "snapshots")}
    parts |= {"game": game.as_data(), "policy_defaults": defaults, "fixed": data.pop("_fixed", frozenset())}
    parts |= {"returns": data.pop("_returns", {}), "firing_penalty": data.pop("_firing_penalty_state", {})}
    parts["structure"] = structure = data.pop("_structure", {"reparametrizations": {}, "optimizers": {}})
    structure["optimizers"] = {f"policy.{name}": each for name, each in structure["optimizers"].items()}
    if parts["statistics"] is not None:
        count = max(data["num_timesteps"], 1)
        parts["statistics"] = format2.statistics_of(
            parts["statistics"], count, parts["returns"].get("moments")
        )._asdict()
    attributes = {name: value for name, value in data.items() if name not in _STALE}
    return SavedModel(attributes, config, parts, parameters, variables)


def _is_earlier_team(weights: dict[str, Any]) -> bool:
    return "masked" in weights and weights["format_version"] < FORMAT_VERSION


def fit_progress(saved: SavedModel, model: Any) -> None:
    """Now that ``model`` is built, rearrange what a team's file holds beside its weights and optimisers."""
    if not _is_earlier_team(weights := saved.parameters["policy"]):
        return
    policy = model.policy
    parts = saved.parts
    Translation(policy, weights).reparametrize(parts["structure"]["reparametrizations"])
    parts["structure"]["reparametrizations"] = {}
    state = saved.attributes.get("_last_state")
    if parts["snapshots"] is not None:  # MAPPO
        for index, snapshot in enumerate(parts["snapshots"]["weights"]):
            tensors = {f"networks.{name}": torch.from_numpy(x) for name, x in snapshot.items()}
            ours = Translation(policy, weights | tensors).weights()
            parts["snapshots"]["weights"][index] = {
                name: ours[f"groups.{name}"].numpy(force=True) for name in policy.groups.state_dict()
            }
        if state is not None and model.game.is_solo:
            state.pop()  # Whether each agent has moved
    elif not model.game.is_solo:
        for name, by_agent in parts["firing_penalty"].items():
            if np.ndim(by_agent):
                parts["firing_penalty"][name] = np.array([by_agent[group.agents].mean() for group in policy.layout])
        if state is not None:
            has_moved = np.ones((len(saved.attributes["_last_episode_starts"]), len(model.agents)), np.float32)
            saved.attributes["_last_state"] = [*format2.by_group(state, policy), has_moved]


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
    theirs = {path.removeprefix("policy."): (each, described.pop(path, None)) for path, each in parameters.items()}
    ours = {path: each for path, each in parameters.items() if not path.startswith("policy.")}
    try:
        ours["policy"] = translation.weights()
        for path, live in model._optimizers().items():
            if source := translation.source(path.removeprefix("policy."), theirs):
                saved, description = theirs[source]
                optimizer_class, groups = description or (type(live), None)
                ours[path] = translation.optimizer(live, source, saved, groups)
                described[path] = optimizer_class, [group["params"] for group in ours[path]["param_groups"]]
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
