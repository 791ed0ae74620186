"""What a file of format 2 says, in today's terms. Its team algorithms built other networks from the same options."""

import pkgutil
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_stateful._values import is_none
from sb3_stateful.data.packing import Packing
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.normalization import UNKNOWN, Statistics
from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.envs.team import Team, role_of
from sb3_stateful.masking.layout import MASK_KEY, MaskLayout
from sb3_stateful.networks.options import Role

_EPSILON = 1e-8  # VecNormalize's default
_POLICIES = {"MlpPolicy": "FeedForwardPolicy"} | {name: name for name in ("RecurrentPolicy", "SpikingPolicy")}
_HEADS: dict[str, Any] = {"actions": "differentiable", "gaussian": "squashed_gaussian", "values": "action_values"}


def policy_class(saved: Any) -> Any:
    """Off policy, a file holds only a name."""
    if not isinstance(saved, str):
        return saved
    return pkgutil.resolve_name(f"sb3_stateful:{_POLICIES[saved]}")


def name_normalized_keys(options: dict[str, Any], game: Game, is_mappo: bool) -> None:
    """On policy, have ``options`` give statistics to the parts that had them: under MAPPO all, and else no image."""
    if options.get("normalize_observations") and (is_mappo or not options.get("normalize_images", True)):
        parts: Any = {}
        game.team.columns_of(parts.__setitem__)
        boxes = (key for key, part in parts.items() if isinstance(part, spaces.Box) and not is_image_space(part))
        options["normalize_observations"] = list(parts) if is_mappo else [key for key in boxes if key != MASK_KEY]


def complete_defaults(defaults: dict[str, Any], saved: Any, options: dict[str, Any], flat_critics: bool) -> None:
    """Add those that went without saying in a team. A user's ``net_arch`` replaced a default one whole.

    :param saved: The policy's class, which off policy is a name.
    """
    net_arch = defaults.get("net_arch") if is_none(options.get("net_arch")) else {}
    if isinstance(saved, str):
        implied = {"pi": [64, 64] if saved == "MlpPolicy" else [64], "qf": [64, 64]}
        defaults["net_arch"] = net_arch if isinstance(net_arch, list) else implied
        defaults.setdefault("activation_fn", "silu")
        defaults["share_features_extractor"] = False
        defaults["critic_extractor_class"] = FlattenExtractor if flat_critics else None
    elif not saved._spiking:
        defaults["net_arch"] = [64, 64] if net_arch is None else net_arch


def policy_arguments(cls: Any, data: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class and the arguments of a policy that was saved alone."""
    if "game" not in data:
        name_normalized_keys(data, Game.solo(data["observation_space"], data["action_space"]), is_mappo=False)
        return cls, data
    game = Game.from_data({"turns": False} | data["game"])
    saved = data.get("name") or data["policy_class"]
    options = data["options"]
    defaults = {"n_critics": data.get("n_critics") or 1}
    complete_defaults(defaults, saved, options, data.get("flat_critics", True))
    role = Role(defaults=defaults)
    if "name" in data:
        role = role._replace(
            head=_HEADS[data.get("outputs", "actions")],
            critic="q" if data["n_critics"] else None,
            n_context=data.get("has_flags", 1),
            action_width=game.team.action_width,
        )
    else:
        name_normalized_keys(options, game, is_mappo=True)
    first = {name: data[name] for name in ("observation_space", "action_space", "lr_schedule")}
    if game.is_solo:
        return policy_class(saved), first | options | {"role": role}
    team = {"game": game.as_data(), "policy_class": policy_class(saved), "options": options, "role": role}
    sharing = {name: data.get(name, True) for name in ("share_parameters", "centralized_critic")}
    sharing["share_parameters"] = as_shared_then(sharing["share_parameters"], game.team)
    return pkgutil.resolve_name("sb3_stateful.policies.team:TeamPolicy"), first | team | sharing


def as_shared_then(share_parameters: Any, team: Team) -> Any:
    """``True`` grouped only the agents whose names differ in a final number."""
    roles = [(role_of(agent), pair) for agent, pair in team.spaces.items()]
    return any(roles.count(role) > 1 for role in roles) if share_parameters is True else share_parameters


def snapshots_of(saved: dict[str, Any], last_taken: int) -> dict[str, Any]:
    """A file did not say which snapshot was playing, so the newest goes on."""
    snapshots = [{"weights": weights, "num_timesteps": last_taken} for weights in saved["weights"]]
    rivals = [len(snapshots) - 1 if agents.any() else None for agents in saved["plays"]]
    return {"plays": saved["plays"], "rivals": rivals, "snapshots": snapshots, "n_kept": len(snapshots), "rating": 0.0}


def statistics_of(saved: dict[Any, Any], count: int, returns: dict[str, Any]) -> Statistics:
    """From ``(mean, std, limit)`` by key. Only a team kept the moments of its returns."""
    if not saved:
        return UNKNOWN
    moments = {key: {"mean": mean, "var": std**2 - _EPSILON, "count": count} for key, (mean, std, _) in saved.items()}
    settings: Any = {"clip_obs": min(limit.min() for _, _, limit in saved.values()), "epsilon": _EPSILON}
    settings["norm_obs_keys"] = None if None in saved else list(saved)
    if "moments" not in returns:
        return Statistics(settings, moments, {})
    of_returns = {name: np.mean(value) for name, value in vars(returns["moments"]).items()}
    return Statistics(settings | {"norm_reward": of_returns["count"] >= 1}, moments, of_returns)


def by_group(state: list[np.ndarray], model: Any) -> list[np.ndarray]:
    """The parts of a :class:`TeamState`, from each agent's in turn. All count as moved, since none needs a reset."""
    parts = iter(state)
    by_agent = [[next(parts) for _ in own] for own in model.policy.actor_state(1)]
    by_part = (zip(*(by_agent[agent] for agent in group.agents), strict=True) for group in model.policy.layout)
    has_moved = np.ones((model.n_envs, len(by_agent)), np.float32)
    return [np.concatenate(np.stack(part, 1)) for group in by_part for part in group] + [has_moved]


def upgrade_replay(archive: dict[str, Any], game: Game) -> dict[str, Any]:
    """Observations were flat rows, whose pixels may be kept apart, and choices were one-hot."""
    if "features" not in archive:
        return archive
    members = game.team.members
    archive = {"truncated": archive.get("cut")} | archive  # Format 1's name
    if "pixels" not in archive:
        packed = Packing(game._replace(is_solo=False)).packed(archive["features"])
        archive |= {"features": packed["floats"], "pixels": packed.get("pixels")}
    parts = [archive["features"], archive["pixels"]]
    if game.is_solo:
        unread = parts
        parts = []
        for space in parts_of(members[0].observation_space).values():
            is_image = is_image_space(space)
            flat, unread[is_image] = np.split(unread[is_image], [spaces.flatdim(space)], 2)
            values = _choices(flat, space) + space.start if hasattr(space, "start") else flat
            parts.append(values.reshape(*flat.shape[:2], *space.shape or ()).astype(space.dtype, copy=False))
    actions = [_choices(archive["actions"][..., member.encoded], member.actions.space) for member in members]
    observations = {f"observations_{index}": part for index, part in enumerate(parts)}
    return archive | observations | {"actions": np.concatenate(actions, 2)}


def _choices(encoded: np.ndarray, space: spaces.Space) -> np.ndarray:
    if isinstance(space, spaces.Box):
        return encoded
    return np.stack([axis.argmax(2) for axis in MaskLayout(space).axes(encoded)], 2)
