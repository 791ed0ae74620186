"""Reading a model that does not name its algorithm: one of format 1, or one that a stock algorithm saved."""

import io
import pickle
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.envs.team import Team

_FLAGS = re.compile(
    "shared_lstm|enable_critic_lstm|share_features_extractor|normalize_images|ortho_init|use_sde|full_std|use_expln|"
    "squash_output|carry_state|bias|recurrent|learn_(beta|alpha|threshold)|reset_delay|detach_reset"
)
_STOCK_BUFFERS = "stable_baselines3.common.buffers", "sb3_contrib.common.maskable.buffers"


def algorithm_of(attributes: dict[str, Any]) -> str | None:
    """Which of our algorithms can open a file with these attributes, if any."""
    if "logit_penalty" in attributes:
        return "MATD3" if attributes.get("_saved_n_critics") == 2 else "MADDPG"
    return "StatefulPPO" if "clip_range" in attributes else None


def loads(data: bytes) -> Any:
    """``pickle.loads``, which also reads a game that this format saved with its model."""
    return _Unpickler(io.BytesIO(data)).load()


class _Team(Team):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["spaces"], state["state_space"])


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """A team is built again from its spaces, so its other parts are not needed."""
        if module.startswith("sb3_stateful.maddpg."):
            return _Team if name == "Team" else SimpleNamespace
        return super().find_class(module, name)


def upgrade(data: dict[str, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """The unpickled ``data`` as format 2 holds it. ``attributes`` is the file's JSON, before any ``custom_objects``."""
    data = dict(data)
    data["policy_kwargs"] = _with_flags_as_they_were_read(data.get("policy_kwargs", {}))
    data["use_masking"] = data.pop("_use_masking", True)
    if data.pop("_out_of_step", False):
        data["_last_obs"] = None
    state = data.pop("_saved_state", None)
    if "logit_penalty" in data:
        return _upgrade_team(data) | {"_last_state": state}
    data["_last_state"] = None if state is None else [part for network in state for part in network]
    data["_statistics"] = None if data.get("_last_original_obs") is None else {}  # They were not saved.
    # PPO and MaskablePPO save the class that they chose.
    if getattr(data.get("rollout_buffer_class"), "__module__", None) in _STOCK_BUFFERS:
        data["rollout_buffer_class"] = None
    if "bptt_steps" in attributes:  # It held the values in use. One that equals its default counts as derived.
        is_given = attributes["bptt_steps"] != min(attributes["n_steps"], attributes["batch_size"] or np.inf)
        data["bptt_steps"] = attributes["bptt_steps"] if is_given else None
        data["refresh_states"] = None if data["refresh_states"] == is_given else data["refresh_states"]
    return data


def _upgrade_team(data: dict[str, Any]) -> dict[str, Any]:
    data.pop("_saved_n_critics", None)
    data["_flat_critics"] = True
    data["_replay"] = data.pop("_saved_replay", None)
    data["_statistics"] = _by_key(data.pop("_saved_normalizer", None), data["observation_space"])
    names = {"episode": "_episode_returns", "discounted": "_discounted_returns"}
    names |= {"recent": "_recent_returns", "moments": "_return_moments"}
    data["_returns"] = {new: data.pop(old) for new, old in names.items() if old in data}
    return data


def _by_key(flat: Any, space: spaces.Space) -> dict[Any, Any] | None:
    """Format 1 held ``(mean, std, limit)`` over the flattened features, without a joint observation's flags."""
    if flat is None:
        return None
    columns = np.repeat([[0], [1], [np.inf]], spaces.flatdim(space), 1)
    columns[:, : len(flat[0])] = flat
    parts = parts_of(space)
    pieces = np.split(columns, np.cumsum([spaces.flatdim(part) for part in parts.values()])[:-1], 1)
    return {
        key: tuple(piece.reshape(3, *part.shape or ()))
        for (key, part), piece in zip(parts.items(), pieces, strict=True)
        if np.isfinite(piece[2]).any() or (piece[1] != 1).any()
    }


def _with_flags_as_they_were_read(options: Any, name: str = "") -> Any:
    """Any text counted as True, even ``"false"``, and the saved weights are those of the network that this gave."""
    if isinstance(options, dict):
        return {key: _with_flags_as_they_were_read(value, key) for key, value in options.items()}
    return bool(options) if isinstance(options, str) and _FLAGS.fullmatch(str(name)) else options
