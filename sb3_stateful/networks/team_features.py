"""SB3's features extractors, for observations that are stored flat."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import Tensor, nn

from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.envs.team import Team
from sb3_stateful.networks.features import DictExtractor, default_extractor, extractor_options


class Extractor(nn.Module):
    """An SB3 features extractor, which is given the flattened observation back in the shape that it expects."""

    def __init__(self, space: spaces.Space, options: dict[str, Any]) -> None:
        super().__init__()
        self._space = space
        options = extractor_options(channels_first(space), options)
        self.net = options["features_extractor_class"](channels_first(space), **options["features_extractor_kwargs"])
        self.features_dim = int(self.net.features_dim)

    def forward(self, features: Tensor) -> Tensor:
        return self.net(_unflatten(features, self._space))


Part = tuple[spaces.Space, dict[str, Any]]
"""A space, and the options that choose its extractor."""


class PartsExtractor(BaseFeaturesExtractor):
    """For several flattened observations side by side, or a dict of such rows. Each that needs one has an extractor.

    :param parts: For each key, or for the key ``None``, what its row starts with. Any further columns are passed on.
    """

    def __init__(self, observation_space: spaces.Space, parts: dict[Any, list[Part]]) -> None:
        sizes, nets = [], []
        for key, row in parts_of(observation_space).items():
            own = [spaces.flatdim(space) for space, _ in parts[key]]
            sizes += [*own, spaces.flatdim(row) - sum(own)]
            nets += [
                *(Extractor(*part) if needs_extractor(*part) else nn.Identity() for part in parts[key]),
                nn.Identity(),
            ]
        widths = (getattr(net, "features_dim", size) for net, size in zip(nets, sizes, strict=True))
        super().__init__(observation_space, sum(widths))
        self._sizes, self._keys, self.nets = sizes, list(parts_of(observation_space)), nn.ModuleList(nets)

    def forward(self, rows: Any) -> Tensor:
        rows = torch.cat([rows[key] for key in self._keys], 1) if isinstance(rows, dict) else rows
        return torch.cat([net(part) for net, part in zip(self.nets, rows.split(self._sizes, 1), strict=True)], 1)


def game_parts(team: Team, options: dict[str, Any]) -> list[Part]:
    """What critics see of the game. A user's extractor is for observations, so a state gets the default one."""
    return [(space, options if team.state_space is None else {}) for space in team.seen_by_critics()[1]]


def needs_extractor(space: spaces.Space, options: dict[str, Any]) -> bool:
    """Whether the agent's features are more than its flattened observation."""
    if (chosen := options.get("features_extractor_class")) is not None:
        return chosen is not FlattenExtractor
    parts = parts_of(space).values()
    return any(default_extractor(channels_first(part)) not in (FlattenExtractor, DictExtractor) for part in parts)


def _is_channels_last(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space)


def channels_first(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, channels_first(part)) for key, part in space.spaces.items()])
    return spaces.Box(0, 255, np.roll(space.shape or (), 1).tolist(), np.uint8) if _is_channels_last(space) else space


def _unflatten(features: Tensor, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        columns = features.split([spaces.flatdim(part) for part in space.spaces.values()], 1)
        return {key: _unflatten(x, part) for x, (key, part) in zip(columns, space.spaces.items(), strict=True)}
    if not isinstance(space, spaces.Box | spaces.MultiBinary):  # It is one-hot already.
        return features
    shaped = features.unflatten(1, space.shape or (1,))
    return shaped.permute(0, 3, 1, 2) if _is_channels_last(space) else shaped
