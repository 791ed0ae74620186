"""SB3's features extractors, for an agent whose observation is stored flat."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import Tensor, nn

from sb3_stateful.envs.spaces import parts_of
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
