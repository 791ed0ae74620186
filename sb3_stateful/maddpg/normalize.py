"""What ``VecNormalize`` does to observations, as arrays over a joint observation's features."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from sb3_stateful.maddpg.team import Team


class Normalizer(NamedTuple):
    """``clip((features - mean) / std, -limit, limit)``. Each is float32, with one entry per feature."""

    mean: np.ndarray
    std: np.ndarray
    limit: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        scaled = (features - self.mean) / self.std
        return np.minimum(np.maximum(scaled, -self.limit, out=scaled), self.limit, out=scaled)

    def of(self, columns: slice) -> "Normalizer":
        return Normalizer(self.mean[columns], self.std[columns], self.limit[columns])


class NormalizingLayer(nn.Module):
    """A :class:`Normalizer` for tensors."""

    def __init__(self, normalizer: Normalizer) -> None:
        super().__init__()
        self.mean, self.std, self.limit = (nn.Buffer(torch.tensor(part)) for part in normalizer)

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.std).maximum(-self.limit).minimum(self.limit)


def normalizer_of(normalize: VecNormalize | None, team: Team) -> Normalizer | None:
    """The statistics as they are now, or ``None`` if observations are not normalised."""
    if normalize is None or not normalize.norm_obs:
        return None
    space, statistics = normalize.observation_space, normalize.obs_rms
    parts: list[tuple[spaces.Space, Any]] = [(space, statistics)]
    if isinstance(space, spaces.Dict) and isinstance(statistics, dict):  # a Gymnasium env's own observation
        parts = [(part, statistics.get(key)) for key, part in space.spaces.items()]
    columns = []
    for part, moments in parts:
        values = np.repeat([[0], [1], [np.inf]], spaces.flatdim(part), 1)
        if moments is not None:
            values[0], values[1] = moments.mean.ravel(), np.sqrt(moments.var.ravel() + normalize.epsilon)
            values[2] = normalize.clip_obs
        columns.append(values)
    return Normalizer(*np.concatenate(columns, 1)[:, : team.n_features].astype(np.float32))
