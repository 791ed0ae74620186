"""Reading a small image whose numbers name things, as MiniGrid's do."""

import math
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn

from sb3_stateful.networks.by_part import ByPartExtractor

_N_SYMBOLS = 32
_CODE_SIZE = 0.4


class SymbolExtractor(ByPartExtractor):
    """Flattens an observation, but gives each number in a grid of symbols a fixed random code.

    As numbers, MiniGrid's key and ball, 5 and 6, are nearly the same. An image counts as symbols if all its numbers are
    below 32, and otherwise as brightness. Either way it gives one more feature for each cell than it has channels.

    :param observation_space: An image, or a Dict that holds some. They must be divided by 255, as they are by default.
    """

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space, lambda part: _Grid(part) if is_image_space(part) else None)


class _Grid(nn.Module):
    def __init__(self, space: Any) -> None:
        super().__init__()
        n_channels, *sides = space.shape
        self.size = math.prod(sides) * (n_channels + 1)
        codes = torch.randn(n_channels, _N_SYMBOLS, n_channels + 1) * _CODE_SIZE
        codes[:, 0] = 0  # An empty cell is no input.
        self.codes = nn.Buffer(codes.flatten(0, 1))
        self.first_code = nn.Buffer(_N_SYMBOLS * torch.arange(n_channels).view(-1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        brightness = images.flatten(2)
        numbers = brightness * 255 + 0.5
        index = (numbers.clamp(0, _N_SYMBOLS - 1) + self.first_code).long()
        coded = nn.functional.embedding(index, self.codes).sum(1)
        are_symbols = numbers.amax((1, 2), keepdim=True) < _N_SYMBOLS
        plain = torch.cat([brightness, torch.zeros_like(brightness[:, :1])], 1).mT
        return torch.where(are_symbols, coded, plain).flatten(1)
