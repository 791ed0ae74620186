"""Features from the flat rows in which a game holds its observations."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_stateful.networks.boards import BoardExtractor
from sb3_stateful.networks.features import Extraction, Observation, preprocess


class RowExtractor(BaseFeaturesExtractor):
    """For flattened observations side by side. Each gets its shape back, and then its own extractor.

    Views of a board share theirs.

    :param parts: The space of each, and how to read it, which may leave keys out.
    :param n_more: The number of columns after those, which are passed on. Any further ones are not read.
    """

    def __init__(self, parts: Sequence[tuple[spaces.Space, Extraction]], n_more: int = 0) -> None:
        sizes = [spaces.flatdim(space) for space, _ in parts]
        are_plain = [how.only_flattens and how.normalize_images and how.space == space for space, how in parts]
        nets: list[nn.Module] = []
        for part, is_plain in zip(parts, are_plain, strict=True):
            first = list(parts).index(part)
            is_shared = first < len(nets) and issubclass(part[1].extractor_class, BoardExtractor)
            nets.append(nn.Identity() if is_plain else nets[first] if is_shared else _Shaped(*part))
        widths = (getattr(net, "features_dim", size) for net, size in zip(nets, sizes, strict=True))
        super().__init__(parts[0][0], sum(widths) + n_more)
        self._sizes = [*sizes, n_more]
        self.nets = None if all(are_plain) else nn.ModuleList([*nets, nn.Identity()])

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows[:, : sum(self._sizes)]
        if self.nets is None:
            return rows
        return torch.cat([net(part) for net, part in zip(self.nets, rows.split(self._sizes, 1), strict=True)], 1)


class _Shaped(nn.Module):
    def __init__(self, space: spaces.Space, extraction: Extraction) -> None:
        super().__init__()
        self._space = space
        self._extraction = extraction
        self.net = extraction.build()
        self.features_dim = int(self.net.features_dim)

    def forward(self, rows: Tensor) -> Tensor:
        return self._extraction.features(self.net, unflattened(rows, self._space, self._extraction.normalize_images))


def with_id(rows: Any, agent_id: Sequence[float]) -> Any:
    return torch.cat([rows, rows.new_tensor(agent_id).expand(rows.shape[0], -1)], 1) if agent_id else rows


def unflattened(rows: Tensor, space: spaces.Space, normalize_images: bool) -> Any:
    """From flat rows to what :func:`preprocess` gives."""
    if isinstance(space, spaces.Dict):
        columns = rows.split([spaces.flatdim(part) for part in space.values()], 1)
        return {key: unflattened(x, space[key], normalize_images) for x, key in zip(columns, space, strict=True)}
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        return rows
    shaped = rows.unflatten(1, space.shape or (1,))
    return shaped * 255 if not normalize_images and is_image_space(space) else shaped


def flattened(obs: Observation, space: spaces.Space) -> Tensor:
    """From a batch of an agent's own observations to flat rows. A key that is missing gives zeros."""
    if not isinstance(space, spaces.Dict):
        return preprocess(obs, space, normalize_images=True).flatten(1)
    assert isinstance(obs, dict)
    first = next(iter(obs.values()))
    parts = (
        flattened(obs[key], part) if key in obs else first.new_zeros(first.shape[0], spaces.flatdim(part))
        for key, part in space.items()
    )
    return torch.cat(list(parts), 1)
