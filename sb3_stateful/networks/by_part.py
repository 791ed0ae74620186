"""What the extractors for small grids share."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_stateful.envs.spaces import parts_of


class ByPartExtractor(BaseFeaturesExtractor):
    """:param reader_for: Gives a part's module, which has a ``size``, or ``None`` to flatten that part."""

    def __init__(self, observation_space: spaces.Space, reader_for: Callable[[Any], Any]) -> None:
        parts = parts_of(observation_space)
        readers = list(map(reader_for, parts.values()))
        pairs = zip(readers, parts.values(), strict=True)
        super().__init__(observation_space, sum(own.size if own else spaces.flatdim(part) for own, part in pairs))
        self._keys = list(parts)
        self.readers = nn.ModuleList(own or nn.Flatten() for own in readers)

    def forward(self, observations: Any) -> Tensor:
        parts = [observations if key is None else observations[key] for key in self._keys]
        return torch.cat([read(part) for read, part in zip(self.readers, parts, strict=True)], 1)
