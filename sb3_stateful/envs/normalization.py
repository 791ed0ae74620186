"""What ``VecNormalize`` has learned, kept apart from the env so that it follows the model."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
    unwrap_vec_normalize,
)

from sb3_stateful.envs.batched import layers, with_channels_first
from sb3_stateful.envs.spaces import parts_of

_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_DEFAULT_LIMITS = {"clip_obs": 10.0, "epsilon": 1e-8}


class Scaling(NamedTuple):
    """``clip((x - mean) / std, -limit, limit)``, for arrays or for tensors."""

    mean: Any
    std: Any
    limit: float

    def __call__(self, x: Any) -> Any:
        return ((x - self.mean) / self.std).clip(-self.limit, self.limit)

    def of(self, columns: slice) -> "Scaling":
        return Scaling(self.mean[columns], self.std[columns], self.limit)


class Statistics(NamedTuple):
    """A ``VecNormalize`` as plain data. Moments are dicts of ``mean``, ``var`` and ``count``."""

    settings: dict[str, Any]
    observations: dict[Any, dict[str, Any]] | None
    """The moments of each key that is normalised, which is ``None`` for a space that is no Dict. They are ``None``
    altogether if a file shows that the model had statistics, but does not hold them."""
    returns: dict[str, Any]

    @classmethod
    def of(cls, normalize: VecNormalize | None) -> "Statistics | None":
        if normalize is None:
            return None
        moments = {key: dict(vars(each)) for key, each in _moments_by_key(normalize).items()}
        return cls({name: getattr(normalize, name) for name in _SETTINGS}, moments, dict(vars(normalize.ret_rms)))

    def scalings(self) -> dict[Any, Scaling]:
        if self.observations is None:
            raise ValueError(
                "This model was trained under VecNormalize, but its file lacks the statistics. Give it the env that "
                "VecNormalize.load(path, env) returns."
            )
        return {
            key: Scaling(each["mean"], np.sqrt(each["var"] + self.settings["epsilon"]), self.settings["clip_obs"])
            for key, each in self.observations.items()
        }

    def applied_to(self, observations: Any, columns: slice | None = None) -> Any:
        """:param columns: Those of a joint observation that ``observations`` hold, if they hold only some."""
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key, scaling in self.scalings().items():
            parts[key] = (scaling if columns is None else scaling.of(columns))(parts[key]).astype(np.float32)
        return parts if isinstance(observations, dict) else parts[None]

    def fit(self, env: VecEnv) -> bool:
        shapes = {key: part.shape for key, part in parts_of(env.observation_space).items()}
        return all(shapes.get(key) == each.mean.shape for key, each in self.scalings().items())

    def give_to(self, normalize: VecNormalize) -> None:
        theirs = _moments_by_key(normalize)
        if self.scalings() and not (self.fit(normalize) and theirs.keys() == self.scalings().keys()):
            raise ValueError(f"{self._described()}, which this VecNormalize does not. Build it as in training.")
        for key, moments in (self.observations or {}).items():
            vars(theirs[key]).update(copy.deepcopy(moments))
        vars(normalize.ret_rms).update(self.returns)
        for name, default in _DEFAULT_LIMITS.items():
            if getattr(normalize, name) == default:
                setattr(normalize, name, self.settings.get(name, default))

    def around(self, env: VecEnv) -> VecEnv:
        """``env`` under these statistics, unless it has its own. One without a ``VecNormalize`` gets one."""
        normalize = unwrap_vec_normalize(env)
        if normalize is None:
            env = env if self.fit(env) else with_channels_first(env)
            if not self.fit(env):
                raise ValueError(
                    f"{self._described()}, but this env gives {env.observation_space}. Put a new VecNormalize where "
                    "the training env had one, as beneath a VecFrameStack, and it will get the statistics."
                )
            env = normalize = VecNormalize(env, **self.settings)
        if is_unused(normalize):
            self.give_to(normalize)
        return env

    def _described(self) -> str:
        shapes = {key or "observations": each.mean.shape for key, each in self.scalings().items()}
        return f"This model was trained under a VecNormalize that normalised {shapes}"


UNKNOWN = Statistics({}, None, {})


def trained_statistics(model: Any) -> Statistics | None:
    """Those that ``model``, ours or SB3's, was trained under."""
    if hasattr(type(model), "statistics"):
        return model.statistics
    if isinstance(model, BaseAlgorithm) and (normalize := model.get_vec_normalize_env()) is not None:
        return Statistics.of(normalize)
    # Of SB3's own, only an on-policy one shows after loading that it had a VecNormalize.
    return UNKNOWN if isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None else None


@contextlib.contextmanager
def as_in_training(model: Any, env: VecEnv) -> Iterator[VecEnv]:
    """Yield ``env`` under the statistics of ``model``, unless it has its own. None move, and rewards stay raw."""
    with contextlib.ExitStack() as undo:
        if (own := unwrap_vec_normalize(env)) is not None:
            for moments in running_statistics(own):
                undo.callback(vars(moments).update, dict(vars(moments)))
        if (statistics := trained_statistics(model)) is not None:
            env = statistics.around(env)
        if (normalize := unwrap_vec_normalize(env)) is not None:
            for switch in ("training", "norm_reward"):
                undo.callback(setattr, normalize, switch, getattr(normalize, switch))
                setattr(normalize, switch, False)
        yield env


def last_to_change(env: VecEnv) -> VecNormalize | None:
    """The env's ``VecNormalize``, if no wrapper around it may change observations or rewards any further."""
    outermost = next(layer for layer in layers(env) if type(layer) not in (VecMonitor, VecCheckNan, VecVideoRecorder))
    return outermost if type(outermost) is VecNormalize else None


def is_unused(normalize: VecNormalize) -> bool:
    return all(moments.count < 1 for moments in running_statistics(normalize))


def _moments_by_key(normalize: VecNormalize) -> dict[Any, RunningMeanStd]:
    if not normalize.norm_obs:
        return {}
    return normalize.obs_rms if isinstance(normalize.obs_rms, dict) else {None: normalize.obs_rms}


def running_statistics(normalize: VecNormalize | None) -> list[RunningMeanStd]:
    return [] if normalize is None else [normalize.ret_rms, *_moments_by_key(normalize).values()]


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
