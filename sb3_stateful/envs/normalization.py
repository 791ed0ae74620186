"""What ``VecNormalize`` does to observations, kept apart from the env so that it can outlast it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from torch import Tensor, nn

from sb3_stateful.envs.spaces import parts_of


class Normalizer(NamedTuple):
    """``clip((x - mean) / std, -limit, limit)``, with three arrays of the shape of one ``x``."""

    mean: np.ndarray
    std: np.ndarray
    limit: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        scaled = (x - self.mean) / self.std
        return np.minimum(np.maximum(scaled, -self.limit), self.limit).astype(np.float32, copy=False)

    def of(self, columns: slice) -> "Normalizer":
        return Normalizer(self.mean[columns], self.std[columns], self.limit[columns])


class NormalizingLayer(nn.Module):
    """A :class:`Normalizer` for tensors."""

    def __init__(self, normalizer: Normalizer) -> None:
        super().__init__()
        self.mean, self.std, self.limit = (nn.Buffer(torch.tensor(part)) for part in normalizer)

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.std).maximum(-self.limit).minimum(self.limit)


Statistics = dict[Any, Normalizer]
"""One for each key that is normalised. An observation that is not a Dict has the key ``None``."""


def statistics_of(normalize: VecNormalize | None) -> Statistics | None:
    """The statistics as they are now, or ``None`` if observations are not normalised."""
    if normalize is None or not normalize.norm_obs:
        return None
    by_key: dict[Any, Any] = normalize.obs_rms if isinstance(normalize.obs_rms, dict) else {None: normalize.obs_rms}
    return {
        key: Normalizer(each.mean, np.sqrt(each.var + normalize.epsilon), np.full_like(each.mean, normalize.clip_obs))
        for key, each in by_key.items()
    }


def trained_statistics(model: Any) -> Statistics | None:
    """Those that ``model`` was trained under. They are empty if it had a ``VecNormalize``, but no longer knows it."""
    if hasattr(model, "observation_statistics"):
        return model.observation_statistics
    if isinstance(model, BaseAlgorithm) and (normalize := model.get_vec_normalize_env()) is not None:
        return statistics_of(normalize)
    # Of SB3's own, only an on-policy one shows after loading that it had one.
    return {} if isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None else None


def flat_normalizer(statistics: Statistics | None, space: spaces.Space, n_features: int) -> Normalizer | None:
    """``statistics`` in float32, for the first ``n_features`` columns of an observation that has been flattened."""
    if not statistics:
        return None
    columns = [
        np.reshape(statistics[key], (3, -1)) if key in statistics else np.repeat([[0], [1], [np.inf]], size, 1)
        for key, size in ((key, spaces.flatdim(part)) for key, part in parts_of(space).items())
    ]
    return Normalizer(*np.concatenate(columns, 1)[:, :n_features].astype(np.float32))


class FrozenNormalize(VecEnvWrapper):
    """Normalises observations with statistics that do not move, and leaves rewards as they are."""

    def __init__(self, venv: VecEnv, statistics: Statistics) -> None:
        super().__init__(venv)
        self._statistics = statistics

    def reset(self) -> Any:
        return normalized(self.venv.reset(), self._statistics)

    def step_wait(self) -> Any:
        observations, *rest = self.venv.step_wait()
        return normalized(observations, self._statistics), *rest


def normalized(observations: Any, statistics: Statistics) -> Any:
    if not isinstance(observations, dict):
        return statistics[None](observations)
    return observations | {key: normalizer(observations[key]) for key, normalizer in statistics.items()}


def running_statistics(normalize: VecNormalize | None) -> list[RunningMeanStd]:
    if normalize is None:
        return []
    of_obs = vars(normalize).get("obs_rms", {})
    return [normalize.ret_rms, *(of_obs.values() if isinstance(of_obs, dict) else [of_obs])]


class KeptFinite:
    """One NaN would ruin VecNormalize's statistics for good. If that happens inside ``with``, they are put back."""

    def __init__(self, normalize: VecNormalize | None) -> None:
        self._before = [(each, vars(each).copy()) for each in running_statistics(normalize)] if normalize else ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        if error is not None:
            for statistics, before in self._before:
                if not np.isfinite(statistics.var).all():
                    vars(statistics).update(before)
