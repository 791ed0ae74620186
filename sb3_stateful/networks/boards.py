"""A small residual CNN for a board, which is too small for SB3's."""

from typing import Any

from gymnasium import spaces
from torch import Tensor, nn

from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.networks.by_part import ByPartExtractor
from sb3_stateful.networks.features import SMALLEST_CNN_SIDE

_SMALLEST_SIDE = 3


def is_board(space: spaces.Space) -> bool:
    """Whether it is planes of a grid whose sides are from 3 to 35 cells."""
    shape = space.shape or ()
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(shape) != 3:
        return False
    return _SMALLEST_SIDE <= min(shape[:2] if _has_planes_last(shape) else shape[1:]) < SMALLEST_CNN_SIDE


def _has_planes_last(shape: tuple[int, ...]) -> bool:
    """Two equal sides are a square board's. Without them, the planes are fewer than the cells of a side."""
    first, middle, last = shape
    return first == middle or (middle != last and last <= first)


class BoardExtractor(ByPartExtractor):
    """Puts each board through 3 x 3 convolutions that keep its size, and flattens that and any other keys.

    :param observation_space: A board's planes, first or last, or a Dict that holds some.
    :param channels: The number of features in each cell.
    :param n_blocks: The number of residual blocks, each of two convolutions, after the first convolution.
    """

    def __init__(self, observation_space: spaces.Space, channels: int = 16, n_blocks: int = 1) -> None:
        parts = parts_of(observation_space)
        if not any(map(is_board, parts.values())):
            raise ValueError(
                f"BoardExtractor needs a grid of shape [H, W, C] or [C, H, W], but got {observation_space}."
            )
        super().__init__(observation_space, lambda part: _Tower(part, channels, n_blocks) if is_board(part) else None)


class _Tower(nn.Module):
    def __init__(self, space: Any, channels: int, n_blocks: int) -> None:
        super().__init__()
        self._has_planes_last = _has_planes_last(space.shape)
        n_planes = space.shape[-1 if self._has_planes_last else 0]
        self.size = spaces.flatdim(space) // n_planes * channels
        self.first = _convolution(n_planes, channels)
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(channels, channels), nn.ReLU(), _convolution(channels, channels))
            for _ in range(n_blocks)
        )

    def forward(self, boards: Tensor) -> Tensor:
        x = self.first(boards.movedim(3, 1) if self._has_planes_last else boards).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        return x.movedim(1, 3).flatten(1)


def _convolution(n_in: int, n_out: int) -> nn.Conv2d:
    return nn.Conv2d(n_in, n_out, 3, padding=1)
