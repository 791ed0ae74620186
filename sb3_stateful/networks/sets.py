"""Observations that are sets of rows: their options, and an extractor for which order and padding change nothing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_stateful.envs.spaces import parts_of
from sb3_stateful.masking.layout import is_mask_key
from sb3_stateful.networks.features import DictExtractor
from sb3_stateful.plans.trees import tensors_in

Entities = Mapping[str, str | None]
"""For the key of each set, the key that flags the rows that exist."""
ROW_WIDTH = 32


class Rows(NamedTuple):
    """A batch of sets."""

    values: Tensor
    """``[N, n_rows, F]``, with zeros in the rows that do not exist."""
    present: Tensor | None
    """bool ``[N, n_rows]``"""

    @classmethod
    def of(cls, obs: Mapping[str, Tensor], key: str, flags: str | None) -> "Rows":
        if flags is None:
            return cls(obs[key].float(), None)
        present = obs[flags].float() > 0
        return cls(torch.where(present[:, :, None], obs[key].float(), 0), present)


def sets_in(space: spaces.Space, entities: Entities) -> dict[str, str | None]:
    """Those of ``entities`` that ``space`` has, checked."""
    parts: Any = parts_of(space)
    found = {key: flags for key, flags in entities.items() if key in parts}
    for key, flags in found.items():
        if not isinstance(parts[key], spaces.Box | spaces.MultiBinary) or len(parts[key].shape) != 2:
            raise ValueError(
                f"entities names {key!r}, which must be a Box of shape [rows, features], but is {parts[key]}."
            )
        if flags is None and f"{key}_present" in parts:
            raise ValueError(
                f"entities takes all rows of {key!r} to exist. To skip padding, give {{{key!r}: '{key}_present'}}."
            )
        if flags is not None and getattr(parts.get(flags), "shape", None) != parts[key].shape[:1]:
            received = f"is {parts[flags]}" if flags in parts else f"the keys that are seen with it are {list(parts)}"
            raise ValueError(
                f"entities has {flags!r} flag the rows of {key!r}, so it needs the shape {parts[key].shape[:1]}, "
                f"but {received}."
            )
        if flags is not None and not isinstance(parts[flags], spaces.Box | spaces.MultiBinary):
            raise ValueError(
                f"entities has {flags!r} flag rows, so it must be a MultiBinary or a Box, but is {parts[flags]}."
            )
    return found


class SetExtractor(BaseFeaturesExtractor):
    """Each row, beside the other keys, goes through two layers. A set gives their mean, their maximum and its size.

    A mask is no input, since its entries follow the order of the rows.

    :param row_width: The width of those layers.
    """

    def __init__(self, observation_space: spaces.Dict, entities: Entities, row_width: int = ROW_WIDTH) -> None:
        taken = {*entities, *entities.values()}
        others = {key: part for key, part in observation_space.items() if key not in taken and not is_mask_key(key)}
        flat = [(key, spaces.flatten_space(x) if isinstance(x, spaces.Dict) else x) for key, x in others.items()]
        rest = DictExtractor(spaces.Dict(flat)) if others else None
        n_others = 0 if rest is None else rest.features_dim
        super().__init__(observation_space, n_others + len(entities) * (2 * row_width + 1))
        self._entities = dict(entities)
        self._others = list(others)
        self.rest = rest
        shapes: Any = (observation_space[key].shape for key in entities)
        self.encoders = nn.ModuleList(_SetEncoder(n_features, n_others, row_width) for _, n_features in shapes)

    def forward(self, observations: dict[str, Any]) -> Tensor:
        others = [] if self.rest is None else [self.rest({key: _joined(observations[key]) for key in self._others})]
        pairs = zip(self.encoders, self._entities.items(), strict=True)
        return torch.cat([*others, *(encode(Rows.of(observations, *keys), *others) for encode, keys in pairs)], 1)


def _joined(part: Any) -> Tensor:
    """Only a game's observations are still nested here."""
    return part if isinstance(part, Tensor) else torch.cat([each.flatten(1) for each in tensors_in(part)], 1)


class _SetEncoder(nn.Module):
    def __init__(self, n_features: int, n_others: int, width: int) -> None:
        super().__init__()
        self.row = nn.Linear(n_features, width)
        self.others = nn.Linear(n_others, width, bias=False) if n_others else None
        self.second = nn.Linear(width, width)

    def forward(self, rows: Rows, others: Tensor | None = None) -> Tensor:
        hidden = self.row(rows.values)
        hidden = hidden if self.others is None else hidden + self.others(others)[:, None]
        flags = torch.ones_like(rows.values[:, :, :1]) if rows.present is None else rows.present[:, :, None].float()
        codes = self.second(hidden.relu()).relu() * flags
        count = flags.sum(1)
        return torch.cat([codes.sum(1) / count.clamp(min=1), codes.amax(1), (1 + count).log() / 2], 1)
