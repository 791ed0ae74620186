"""The form in which replay keeps observations and actions, which is the smallest that loses nothing."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_stateful.envs.actions import ActionMap
from sb3_stateful.envs.games import Game
from sb3_stateful.envs.normalization import Statistics
from sb3_stateful.envs.spaces import n_choices, parts_of


class Packing:
    """A plain env's observations are kept as they come. A team's features are floats, of which pixels become bytes."""

    def __init__(self, game: Game) -> None:
        team = game.team
        self._game = game
        if game.is_solo:
            parts = parts_of(team.members[0].observation_space)
        else:
            self._is_pixel = team.is_pixel()
            n_pixels = int(self._is_pixel.sum())
            parts = {"floats": spaces.Box(-np.inf, np.inf, (team.n_features - n_pixels,), team.dtype)}  # type: ignore[arg-type]
            parts |= {"pixels": spaces.Box(0, 255, (n_pixels,), np.uint8)} if n_pixels else {}
        self.space = spaces.Dict(list(parts.items()))
        # A row that was never written holds zeros, which need not be in a discrete space.
        shifted: Any = {key: part for key, part in parts.items() if np.any(getattr(part, "start", 0))}
        self.ranges = {key: (each.start, each.start + n_choices(each) - 1) for key, each in shifted.items()}
        actions = ActionMap.joined([member.actions for member in team.members])
        owners = np.repeat(np.arange(team.n_agents), [member.actions.width for member in team.members])
        self.encoding = *actions.encoding, owners
        """For each column of an action as critics read it: its axis, its choice or else -1, and its agent."""

    def packed(self, observations: Any) -> dict[Any, np.ndarray]:
        if self._game.is_solo:
            return observations if isinstance(observations, dict) else {None: observations}
        if "pixels" not in self.space.spaces:
            return {"floats": observations}
        pixels = np.rint(observations[..., self._is_pixel] * 255).astype(np.uint8)
        return {"floats": observations[..., ~self._is_pixel], "pixels": pixels}

    def unpacked(self, parts: dict[Any, np.ndarray], statistics: Statistics | None) -> Any:
        """The observations, under ``statistics`` if there are any."""
        team = self._game.team
        for key, ends in self.ranges.items():
            parts[key].clip(*ends, out=parts[key])
        observations: Any = parts.get(None, parts) if self._game.is_solo else parts["floats"]
        if not self._game.is_solo and "pixels" in parts:
            observations = np.empty((*observations.shape[:-1], team.n_features), team.dtype)
            observations[..., self._is_pixel] = parts["pixels"] / np.float32(255)
            observations[..., ~self._is_pixel] = parts["floats"]
        if statistics is None:
            return observations
        return statistics.applied_to(observations, None if self._game.is_solo else slice(team.n_features))


def as_bytes(array: np.ndarray, n_axes: int) -> np.ndarray:
    """The same memory, with the bytes of all that follows its first ``n_axes`` as one more axis."""
    return array.reshape(*array.shape[:n_axes], -1).view(np.uint8)
